//! The options of `int8-static`. The doc comments of serialised types are part of the recipe schema.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::analysis::operators::{Operator, Property, QdqRule};
use crate::kernels::int8::Scheme;
use crate::onnx::{Node, Signature};
use crate::ops::options::{OptionError, is_false, is_true};
use crate::ops::shared::selection::Globs;
use crate::ops::shared::smoothing::Smoothing;
use crate::suggest;
use crate::targets::{Platform, Target};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Int8Static {
    activation_type: CodeType,
    weight_type: CodeType,
    /// One scale for each output channel of Conv, ConvTranspose, Gemm and MatMul weights.
    per_channel: bool,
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
    /// Centres the ranges of activations on zero.
    #[serde(skip_serializing_if = "is_false")]
    symmetric: bool,
    /// With false, the biases of layers stay in float.
    #[serde(skip_serializing_if = "is_true")]
    pub(super) quantize_bias: bool,
    /// The model takes and returns codes in place of floats.
    #[serde(skip_serializing_if = "is_false")]
    pub(super) quantize_io: bool,
    /// Other values for some nodes. Where several match, the last wins.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) overrides: Vec<Override>,
    /// Evens out the channels of each layer's input: true, or a strength from 0 to 1.
    #[serde(skip_serializing_if = "Smoothing::is_off")]
    pub(super) smooth: Smoothing,
    /// Makes up in each bias for the mean error of the layer's rounded weights.
    #[serde(skip_serializing_if = "is_false")]
    pub(super) bias_correction: bool,
    /// Which values get codes. The default is the `target` if that is an accelerator, "cpu" with `smooth`, and else "ort".
    #[serde(skip_serializing_if = "Option::is_none")]
    placement: Option<Placement>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Override {
    #[serde(rename = "match")]
    pub patterns: Globs,
    activation_type: Option<CodeType>,
    weight_type: Option<CodeType>,
    per_channel: Option<bool>,
    symmetric: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum CodeType {
    Int8,
    Uint8,
    Int16,
    Uint16,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RangeMethod {
    Minmax,
    Percentile,
    Entropy,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Placement {
    /// Around each node of `ops`, as ONNX Runtime's quantizer has them.
    Ort,
    /// Only where a CPU gains: before products with a weight, and along chains of convolutions.
    Cpu,
    /// Before layers, and on the shortcuts around convolutions.
    Tensorrt,
    /// Around every operator but Cast, with the scales that Qualcomm's NPUs require.
    Qnn,
}

/// How one node is quantized.
#[derive(Clone, Copy)]
pub struct NodeFormat {
    pub activations: Scheme,
    pub weights: Scheme,
    pub per_channel: bool,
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
            ops: ALL_OPS.iter().copied().map(str::to_owned).collect(),
            exclude: Globs::default(),
            only: Globs::default(),
            symmetric: false,
            quantize_bias: true,
            quantize_io: false,
            overrides: Vec::new(),
            smooth: Smoothing::default(),
            bias_correction: false,
            placement: None,
        }
    }
}

impl Int8Static {
    pub(super) fn check(&mut self) -> Result<(), OptionError> {
        for op in &self.ops {
            if Operator::standard(op).qdq_rule().is_none() {
                let hint = suggest::hint(op, ALL_OPS.iter().copied());
                let message = format!("`{op}` cannot be quantized; {hint}");
                return Err(OptionError::at("ops", &message));
            }
        }
        self.format(&[]).check()?;
        for (index, entry) in self.overrides.iter().enumerate() {
            let checked = entry.check().and_then(|()| self.format(&[entry]).check());
            checked.map_err(|error| error.inside("overrides", index))?;
        }
        OptionError::unless(
            self.percentile > 50.0 && self.percentile <= 100.0,
            "percentile",
            "expected a percentage above 50, such as 99.99",
        )?;
        OptionError::unless(
            !self.ops.is_empty(),
            "ops",
            "expected at least one operator",
        )?;
        self.smooth.normalize()
    }

    /// The same options, with the placement that the step's target asks for.
    pub(super) fn for_target(&self, target: Option<Target>) -> Self {
        let of_target = match target.map(|target| target.platform) {
            Some(Platform::Tensorrt) => Some(Placement::Tensorrt),
            Some(Platform::Qnn) => Some(Placement::Qnn),
            _ => None,
        };
        Self {
            placement: self.placement.or(of_target),
            ..self.clone()
        }
    }

    pub(super) fn placement(&self) -> Placement {
        match self.placement {
            Some(placement) => placement,
            None if self.smooth.is_off() => Placement::Ort,
            None => Placement::Cpu,
        }
    }

    pub(super) fn takes_weights_of(&self, node: &Node) -> bool {
        self.ops.contains(node.standard_op())
    }

    /// How to quantize a node, if its operator is among `ops`.
    pub(super) fn rule_for(&self, node: &Node) -> Option<QdqRule> {
        let operator = Operator::of(node);
        if let Some(rule) = operator.qdq_rule() {
            return self.ops.contains(node.standard_op()).then_some(rule);
        }
        let takes_every_operator =
            self.placement() == Placement::Qnn && self.ops.len() == ALL_OPS.len();
        let computes = !operator.has_any(&[Property::Casts, Property::ReadsOnlyShape])
            && !matches!(node.op_type(), "QuantizeLinear" | "DequantizeLinear")
            && node.bodies.is_empty();
        (takes_every_operator && computes).then_some(QdqRule::OwnRanges)
    }

    /// Of a node that these overrides match.
    pub(super) fn format(&self, overrides: &[&Override]) -> NodeFormat {
        let (mut activation_type, mut weight_type) = (self.activation_type, self.weight_type);
        let (mut per_channel, mut symmetric) = (self.per_channel, self.symmetric);
        for entry in overrides {
            activation_type = entry.activation_type.unwrap_or(activation_type);
            weight_type = entry.weight_type.unwrap_or(weight_type);
            per_channel = entry.per_channel.unwrap_or(per_channel);
            symmetric = entry.symmetric.unwrap_or(symmetric);
        }
        let weights = weight_type.scheme();
        NodeFormat {
            activations: Scheme {
                symmetric,
                ..activation_type.scheme()
            },
            weights: Scheme {
                symmetric: weights.signed,
                reduced: self.reduce_range,
                ..weights
            },
            per_channel,
        }
    }
}

impl Override {
    fn check(&self) -> Result<(), OptionError> {
        OptionError::unless(
            !self.patterns.is_empty(),
            "match",
            "expected at least one pattern",
        )?;
        let changes_type = self.activation_type.is_some() || self.weight_type.is_some();
        OptionError::unless(
            changes_type || self.per_channel.is_some() || self.symmetric.is_some(),
            "match",
            "add `activation_type`, `weight_type`, `per_channel` or `symmetric`",
        )
    }
}

impl CodeType {
    fn scheme(self) -> Scheme {
        Scheme {
            signed: matches!(self, Self::Int8 | Self::Int16),
            symmetric: false,
            reduced: false,
            wide: matches!(self, Self::Int16 | Self::Uint16),
        }
    }
}

impl NodeFormat {
    fn check(self) -> Result<(), OptionError> {
        OptionError::unless(
            self.is_wide() || !self.activations.signed || self.weights.signed,
            "weight_type",
            "ONNX Runtime has no kernels for int8 activations with uint8 weights",
        )
    }

    pub fn is_wide(self) -> bool {
        self.activations.wide || self.weights.wide
    }
}

/// The operators that can be quantized, by rule and then by name.
static ALL_OPS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let mut operators = BTreeSet::new();
    for name in Signature::operators() {
        if let Some(rule) = Operator::standard(name).qdq_rule() {
            operators.insert((rule, name));
        }
    }
    operators.into_iter().map(|(_, name)| name).collect()
});
