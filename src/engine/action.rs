//! An action is all that decides a step's result. Its JSON is hashed for the key and compared for explanations.

use std::collections::BTreeMap;

use anyhow::Result;
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::content::Content;
use super::report::Activity;
use crate::digest::Digest;
use crate::onnx::{Piece, pieces_of};
use crate::ops::{Configured, Context, Coverage};

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Action {
    op: String,
    version: u32,
    options: Value,
    inputs: BTreeMap<String, Digest>,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    /// The canonical graph, which names the pieces of its tensors.
    pub graph: Digest,
    pub coverage: Option<Coverage>,
    /// The graph and all its pieces, of which the cache holds those that the source does not.
    pub blobs: Vec<Digest>,
}

const MODEL: &str = "model";

impl Action {
    pub fn new(op: &Configured, model: Digest) -> Self {
        let inputs = [(MODEL.to_owned(), model)].into();
        Self { op: op.kind.name.to_owned(), version: op.kind.version, options: op.options.clone(), inputs }
    }

    pub fn key(&self) -> Result<Digest> {
        Ok(Digest::of_json(self)?)
    }

    pub fn execute(&self, op: &Configured, content: Content, activity: &Activity) -> Result<Outcome> {
        let context = Context { store: &content, progress: &|done, total| activity.progress(done, total) };
        let model = content.model(self.inputs[MODEL])?;
        let (mut model, coverage) = content.session.pool.install(|| op.op.apply(model, &context))?;
        let graph = content.session.store.put(&model.encode_to_vec())?;
        let blobs = pieces_of(&mut model).iter().map(Piece::id).chain([Ok(graph)]).collect::<Result<_>>()?;
        Ok(Outcome { graph, coverage, blobs })
    }

    /// How this action differs from an earlier one of the same step.
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        if self.op != earlier.op {
            return vec![format!("the op changed from {} to {}", earlier.op, self.op)];
        }
        let mut changes = Vec::new();
        if self.version != earlier.version {
            changes.push(format!("this qbuild has another version of {}", self.op));
        }
        compare("", &earlier.options, &self.options, &mut changes);
        let changed_inputs = self.inputs.iter().filter(|(name, digest)| earlier.inputs.get(*name) != Some(digest));
        changes.extend(changed_inputs.map(|(name, _)| format!("its input {name} changed")));
        changes
    }
}

fn compare(path: &str, before: &Value, after: &Value, changes: &mut Vec<String>) {
    if let (Value::Object(before), Value::Object(after)) = (before, after) {
        for key in after.keys().chain(before.keys().filter(|key| !after.contains_key(*key))) {
            let [before, after] = [before, after].map(|options| options.get(key).unwrap_or(&Value::Null));
            compare(&if path.is_empty() { key.clone() } else { format!("{path}.{key}") }, before, after, changes);
        }
    } else if before != after {
        let [before, after] =
            [before, after].map(|value| if value.is_null() { "unset".to_owned() } else { value.to_string() });
        changes.push(format!("{path} changed from {before} to {after}"));
    }
}
