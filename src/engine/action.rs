//! An action is all that decides a step's result. Its JSON is hashed for the key and compared for explanations.

use std::collections::BTreeMap;

use anyhow::Result;
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Session;
use super::content::Content;
use super::dataset::Feed;
use super::lab::Calibrator;
use crate::digest::Digest;
use crate::onnx::{Interface, pieces_of};
use crate::ops::{Configured, Context, Coverage, Lab};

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
    pub interface: Interface,
    /// About the size of the model as one file.
    pub bytes: u64,
    /// The graph, and those of its pieces that the source does not have.
    pub blobs: Vec<Digest>,
}

const MODEL: &str = "model";

impl Action {
    pub fn new(session: &Session, op: &Configured, model: Digest, calibration: Option<Feed>) -> Result<Self> {
        let mut inputs = BTreeMap::from([(MODEL.to_owned(), model)]);
        if let Some(feed) = calibration {
            inputs.extend([
                ("calibration".to_owned(), feed.digest()?),
                ("ONNX Runtime".to_owned(), session.runtime()?.digest()),
            ]);
        }
        Ok(Self { op: op.kind.name.to_owned(), version: op.kind.version, options: op.options.clone(), inputs })
    }

    pub fn key(&self) -> Result<Digest> {
        Ok(Digest::of_json(self)?)
    }

    pub fn execute(
        &self,
        op: &Configured,
        content: Content,
        calibration: Option<Feed>,
        label: &str,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<Outcome> {
        let subject = Digest::of_json(&self.inputs)?;
        let calibrator = calibration.map(|feed| Calibrator { content, feed, subject, label });
        let lab = calibrator.as_ref().map(|calibrator| calibrator as &dyn Lab);
        let context = Context { pool: &content.session.pool, lab, store: &content, progress };
        let (mut model, coverage) = op.op.apply(content.model(self.inputs[MODEL])?, &context)?;
        let (encoded, pieces) = (model.encode_to_vec(), pieces_of(&mut model));
        let graph = content.session.store.put(&encoded)?;
        let bytes = encoded.len() as u64 + pieces.iter().map(|piece| piece.length).sum::<u64>();
        let mut blobs = vec![graph];
        for piece in pieces {
            blobs.extend(content.source.locate(content.session, piece.id()?)?.is_none().then_some(piece.id()?));
        }
        Ok(Outcome { graph, coverage, interface: Interface::of(&model), bytes, blobs })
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
