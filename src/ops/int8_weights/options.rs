//! The options of `int8-weights`. The doc comments of serialised types are part of the recipe schema.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::analysis::operators::{Operator, Property};
use crate::onnx::{Node, Signature};
use crate::ops::options::OptionError;
use crate::ops::shared::pass::LARGE_ELEMENTS;
use crate::ops::shared::selection::Globs;
use crate::suggest;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Int8Weights {
    /// Smaller weights stay in float.
    pub(super) min_elements: usize,
    pub(super) exclude: Globs,
    pub(super) only: Globs,
    /// When the runtime turns the weights back into floats.
    #[serde(skip_serializing_if = "Expansion::is_at_each_run")]
    pub(super) expand: Expansion,
    /// The operators whose constants are converted. With `expand = "load"` the default is all that have weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) ops: Option<BTreeSet<String>>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Expansion {
    /// At every run, which saves memory and costs time.
    Run,
    /// Once, so that the model has the speed and takes the memory of fp32.
    Load,
}

impl Expansion {
    fn is_at_each_run(&self) -> bool {
        *self == Self::Run
    }
}

impl Default for Int8Weights {
    fn default() -> Self {
        Self {
            min_elements: LARGE_ELEMENTS,
            exclude: Globs::default(),
            only: Globs::default(),
            expand: Expansion::Run,
            ops: None,
        }
    }
}

impl Int8Weights {
    pub(super) fn check(&self) -> Result<(), OptionError> {
        let Some(ops) = &self.ops else {
            return Ok(());
        };
        if let Some(op) = ops
            .iter()
            .find(|op| Signature::operators().all(|known| known != *op))
        {
            let hint = match suggest::nearest(op, Signature::operators()) {
                Some(known) => format!("did you mean `{known}`?"),
                None => "name one as the graph does, such as `ConvTranspose`".to_owned(),
            };
            return Err(OptionError::at(
                "ops",
                &format!("`{op}` is no operator; {hint}"),
            ));
        }
        OptionError::unless(!ops.is_empty(), "ops", "expected at least one operator")
    }

    /// Otherwise it takes only what OptiMix's script does.
    pub(super) fn takes_every_kind(&self) -> bool {
        self.ops.is_some() || self.expand == Expansion::Load
    }

    pub(super) fn takes_weights_of(&self, node: &Node) -> bool {
        match &self.ops {
            Some(ops) => ops.contains(node.op_type()),
            None if self.takes_every_kind() => has_weights(node),
            None => matches!(node.standard_op(), "Conv" | "Gemm" | "MatMul"),
        }
    }
}

pub fn has_weights(node: &Node) -> bool {
    (0..node.inputs.len()).any(|index| is_weight_input(node, index))
}

pub fn is_weight_input(node: &Node, index: usize) -> bool {
    let operator = Operator::of(node);
    operator.has(Property::WeightAt(index)) || (operator.has(Property::Layer) && index < 2)
}
