//! All that decides a step's result. Its JSON is hashed to find the result, and compared to explain a rebuild.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::digest::Digest;
use crate::ops::ConfiguredOp;

#[derive(PartialEq, Serialize, Deserialize)]
pub struct StepKey {
    op: String,
    version: u32,
    options: Value,
    inputs: BTreeMap<String, Digest>,
}

impl StepKey {
    pub fn new(op: &ConfiguredOp, inputs: BTreeMap<String, Digest>) -> Self {
        Self {
            op: op.kind.name.to_owned(),
            version: op.kind.version,
            options: op.options.clone(),
            inputs,
        }
    }

    pub fn digest(&self) -> Result<Digest> {
        Ok(Digest::of_json(self)?)
    }

    /// How this key differs from an earlier one of the same step.
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        if self.op != earlier.op {
            return vec![format!("the op changed from {} to {}", earlier.op, self.op)];
        }
        let mut changes = Vec::new();
        if self.version != earlier.version {
            changes.push(format!("this qbuild has another version of {}", self.op));
        }
        compare_options("", &earlier.options, &self.options, &mut changes);
        let dropped = earlier
            .inputs
            .keys()
            .filter(|name| !self.inputs.contains_key(*name));
        for name in self.inputs.keys().chain(dropped) {
            if self.inputs.get(name) != earlier.inputs.get(name) {
                changes.push(format!("its input {name} changed"));
            }
        }
        changes
    }
}

fn compare_options(path: &str, before: &Value, after: &Value, changes: &mut Vec<String>) {
    if let (Value::Object(old), Value::Object(new)) = (before, after) {
        let dropped = old.keys().filter(|key| !new.contains_key(*key));
        for key in new.keys().chain(dropped) {
            let path = if path.is_empty() {
                key.clone()
            } else {
                format!("{path}.{key}")
            };
            compare_options(&path, &before[key], &after[key], changes);
        }
    } else if before != after && path.starts_with("env.") {
        // It may be a token.
        changes.push(format!("{path} changed"));
    } else if before != after {
        changes.push(format!(
            "{path} changed from {} to {}",
            spell(before),
            spell(after)
        ));
    }
}

fn spell(option: &Value) -> String {
    if option.is_null() {
        "unset".to_owned()
    } else {
        option.to_string()
    }
}
