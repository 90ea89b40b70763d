//! The options of `int8-static`. The doc comments of serialised types are part of the recipe schema.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::analysis::operators::{Operator, QdqRule};
use crate::kernels::int8::Scheme;
use crate::onnx::{Node, Signature};
use crate::ops::options::OptionError;
use crate::ops::shared::selection::Globs;
use crate::suggest;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Int8Static {
    activation_type: CodeType,
    weight_type: CodeType,
    /// One scale for each output channel of Conv, ConvTranspose, Gemm and MatMul weights.
    pub(super) per_channel: bool,
    /// Seven-bit weights, which cannot saturate on x86 CPUs without VNNI.
    reduce_range: bool,
    /// How the range of an activation is chosen.
    pub(super) method: RangeMethod,
    /// The share of values, in percent, that the `percentile` method keeps in range.
    pub(super) percentile: f64,
    /// The operators to quantize.
    ops: BTreeSet<String>,
    pub(super) exclude: Globs,
    pub(super) only: Globs,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum CodeType {
    Int8,
    Uint8,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RangeMethod {
    Minmax,
    Percentile,
    Entropy,
}

impl Default for Int8Static {
    fn default() -> Self {
        Self {
            activation_type: CodeType::Uint8,
            weight_type: CodeType::Int8,
            per_channel: false,
            reduce_range: false,
            method: RangeMethod::Minmax,
            percentile: 99.999,
            ops: known_operators().map(str::to_owned).collect(),
            exclude: Globs::default(),
            only: Globs::default(),
        }
    }
}

impl Int8Static {
    pub(super) fn check(&self) -> Result<(), OptionError> {
        for op in &self.ops {
            if Operator::standard(op).qdq_rule().is_none() {
                let hint = suggest::hint(op, known_operators());
                let message = format!("`{op}` cannot be quantized; {hint}");
                return Err(OptionError::at("ops", &message));
            }
        }
        OptionError::unless(
            self.activation_type == CodeType::Uint8 || self.weight_type == CodeType::Int8,
            "weight_type",
            "ONNX Runtime has no kernels for int8 activations with uint8 weights",
        )?;
        OptionError::unless(
            self.percentile > 50.0 && self.percentile <= 100.0,
            "percentile",
            "expected a percentage above 50, such as 99.99",
        )?;
        OptionError::unless(
            !self.ops.is_empty(),
            "ops",
            "expected at least one operator",
        )
    }

    pub(super) fn takes_weights_of(&self, node: &Node) -> bool {
        self.ops.contains(node.standard_op())
    }

    /// How to quantize a node, if its operator is among `ops`.
    pub(super) fn rule_for(&self, node: &Node) -> Option<QdqRule> {
        if !self.ops.contains(node.standard_op()) {
            return None;
        }
        Operator::of(node).qdq_rule()
    }

    pub(super) fn activation_scheme(&self) -> Scheme {
        Scheme {
            signed: self.activation_type == CodeType::Int8,
            symmetric: false,
            reduced: false,
        }
    }

    pub(super) fn weight_scheme(&self) -> Scheme {
        let signed = self.weight_type == CodeType::Int8;
        Scheme {
            signed,
            symmetric: signed,
            reduced: self.reduce_range,
        }
    }
}

/// The operators that can be quantized, by rule and then by name.
fn known_operators() -> impl Iterator<Item = &'static str> {
    let mut operators = BTreeSet::new();
    for name in Signature::operators() {
        if let Some(rule) = Operator::standard(name).qdq_rule() {
            operators.insert((rule, name));
        }
    }
    operators.into_iter().map(|(_, name)| name)
}
