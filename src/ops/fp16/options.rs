//! The options of `fp16`.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::onnx::NodeId;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::selection::Globs;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Fp16 {
    /// Keeps the model's inputs and outputs in float32: all, none, or those that a list of globs names.
    pub(super) keep_io_types: KeptTypes,
    /// Operators that stay in float32, besides those that must.
    pub(super) keep_ops: BTreeSet<String>,
    pub(super) exclude: Globs,
    pub(super) only: Globs,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false or a list of names")]
pub(super) enum KeptTypes {
    All(bool),
    Named(Globs),
}

impl Default for Fp16 {
    fn default() -> Self {
        Self {
            keep_io_types: KeptTypes::All(true),
            keep_ops: BTreeSet::new(),
            exclude: Globs::default(),
            only: Globs::default(),
        }
    }
}

impl Fp16 {
    /// Why the recipe keeps a node in float32, if it does.
    pub(super) fn veto(&self, pass: &Pass, node: NodeId) -> Option<&'static str> {
        if let Some(reason) = pass.veto(node) {
            return Some(reason);
        }
        if self.keep_ops.contains(pass.graph[node].op_type()) {
            return Some("in `keep_ops`");
        }
        None
    }
}
