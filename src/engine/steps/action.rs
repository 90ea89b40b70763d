//! An action is all that decides a step's result. Its JSON is hashed for the key and compared for explanations.

use std::collections::BTreeMap;

use anyhow::Result;
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::commands;
use super::lab::Bench;
use crate::digest::Digest;
use crate::onnx::{Interface, ModelProto, pieces_of};
use crate::ops::{Command, ConfiguredOp, Context, Coverage, Goal, ModelRunner};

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

/// Fails if a source changed meanwhile.
pub fn execute(
    bench: &Bench,
    op: &ConfiguredOp,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Outcome> {
    let content = bench.content;
    let run_command = &|command: &Command, model: &[u8]| {
        Ok(commands::convert(bench, command, &ModelProto::decode(model)?)?.encode_to_vec())
    };
    let context = Context {
        tensors: content.evaluator(),
        runner: bench.calibration.map(|_| bench as &dyn ModelRunner),
        run_command,
        progress,
    };
    let apply = || {
        op.op
            .apply(&content.session.store.read(bench.input)?, &context)
    };
    let crate::ops::Converted {
        model: encoded,
        coverage,
    } = content.source.while_unchanged(content.session, apply)?;
    let pieces = crate::onnx::stored_pieces(&encoded)?;
    let graph = content.session.store.put(&encoded)?;
    let bytes = crate::onnx::lay_out(
        &encoded,
        &crate::onnx::DataFiles {
            wanted: None,
            name: "data".into(),
            chunk_bytes: None,
        },
    )
    .map(|(file, data)| file.length + data.iter().map(|(_, plan)| plan.length).sum::<u64>())?;
    let mut blobs = vec![graph];
    for piece in pieces {
        blobs.extend(
            content
                .source
                .locate(content.session, piece.id()?)?
                .is_none()
                .then_some(piece.id()?),
        );
    }
    Ok(Outcome {
        graph,
        coverage,
        interface: Interface::of_encoded(&encoded)?,
        bytes,
        blobs,
    })
}

impl Action {
    pub fn new(op: &ConfiguredOp, inputs: impl IntoIterator<Item = (String, Digest)>) -> Self {
        let inputs = inputs.into_iter().collect();
        Self {
            op: op.kind.name.to_owned(),
            version: op.kind.version,
            options: op.options.clone(),
            inputs,
        }
    }

    pub fn of_step(bench: &Bench, op: &ConfiguredOp) -> Result<Self> {
        let (content, mut inputs) = (bench.content, vec![("model", bench.input)]);
        if let Some(feed) = bench.calibration {
            inputs.extend([
                ("calibration", feed.digest()?),
                ("ONNX Runtime", content.session.runtime()?.digest()),
            ]);
        }
        if op.op.goal() == Some(Goal::Size) {
            inputs.push((
                "data layout",
                Digest::of_json(&(
                    bench.layout.wanted,
                    bench.layout.name.len(),
                    bench.layout.chunk_bytes,
                ))?,
            ));
        }
        if let Some((gate, feed)) = bench.gate {
            inputs.push((
                "gate",
                Digest::of_json(&(gate, feed.digest()?, content.source.digest()))?,
            ));
        }
        let inputs = inputs
            .into_iter()
            .map(|(name, digest)| (name.to_owned(), digest));
        Ok(Self::new(op, inputs.chain(commands::digests(&bench.files))))
    }

    pub fn key(&self) -> Result<Digest> {
        Ok(Digest::of_json(self)?)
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
        let changed_inputs = self
            .inputs
            .iter()
            .filter(|(name, digest)| earlier.inputs.get(*name) != Some(digest));
        let gone = earlier
            .inputs
            .iter()
            .filter(|(name, _)| !self.inputs.contains_key(*name));
        changes.extend(
            changed_inputs
                .chain(gone)
                .map(|(name, _)| format!("its input {name} changed")),
        );
        changes
    }
}

fn compare(path: &str, before: &Value, after: &Value, changes: &mut Vec<String>) {
    if let (Value::Object(before), Value::Object(after)) = (before, after) {
        for key in after
            .keys()
            .chain(before.keys().filter(|key| !after.contains_key(*key)))
        {
            let [before, after] =
                [before, after].map(|options| options.get(key).unwrap_or(&Value::Null));
            compare(
                &if path.is_empty() {
                    key.clone()
                } else {
                    format!("{path}.{key}")
                },
                before,
                after,
                changes,
            );
        }
    } else if before != after && path.starts_with("env.") {
        // It may be a token.
        changes.push(format!("{path} changed"));
    } else if before != after {
        let [before, after] = [before, after].map(|value| {
            if value.is_null() {
                "unset".to_owned()
            } else {
                value.to_string()
            }
        });
        changes.push(format!("{path} changed from {before} to {after}"));
    }
}
