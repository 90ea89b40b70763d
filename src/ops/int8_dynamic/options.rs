//! The options of `int8-dynamic`. The doc comments of serialised types are part of the recipe schema.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::kernels::int8::Scheme;
use crate::onnx::{Graph, Node};
use crate::ops::options::OptionError;
use crate::ops::shared::selection::Globs;
use crate::ops::shared::smoothing::Smoothing;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Int8Dynamic {
    /// `auto` is uint8 if the model has a Conv, GroupQueryAttention or MultiHeadAttention, and otherwise int8.
    weight_type: WeightType,
    /// One scale for each output channel of MatMul, Gemm, LSTM and Attention weights.
    pub(super) per_channel: bool,
    /// Seven-bit weights, which cannot saturate on x86 CPUs without VNNI.
    reduce_range: bool,
    /// Centres the range of weights on zero. The default is true for int8 and false for uint8.
    symmetric: Option<bool>,
    /// Also quantizes products of two activations.
    pub(super) activation_matmuls: bool,
    /// The operators to quantize.
    ops: BTreeSet<DynamicOperator>,
    pub(super) exclude: Globs,
    pub(super) only: Globs,
    /// Lets a pattern match nothing, for lists that several models share.
    allow_unmatched: bool,
    /// Evens out the channels of the input of each MatMul and Gemm: true, or a strength from 0 to 1. Needs `calibration`.
    #[serde(skip_serializing_if = "Smoothing::is_off")]
    pub(super) smooth: Smoothing,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum WeightType {
    Int8,
    Uint8,
    Auto,
}

// The operators that have a form on codes. Cache keys list them in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum DynamicOperator {
    MatMul,
    Gemm,
    Conv,
    Gather,
    Transpose,
    #[serde(rename = "LSTM")]
    Lstm,
    Attention,
    EmbedLayerNormalization,
}

impl DynamicOperator {
    /// `None` for a Gemm too, which is quantized as the MatMul that is split from it.
    pub fn of(node: &Node) -> Option<Self> {
        match (node.standard_op(), node.microsoft_op()) {
            ("MatMul", _) => Some(Self::MatMul),
            ("Conv", _) => Some(Self::Conv),
            ("Gather", _) => Some(Self::Gather),
            ("Transpose", _) => Some(Self::Transpose),
            ("LSTM", _) => Some(Self::Lstm),
            (_, "Attention") => Some(Self::Attention),
            (_, "EmbedLayerNormalization") => Some(Self::EmbedLayerNormalization),
            _ => None,
        }
    }
}

impl Default for Int8Dynamic {
    fn default() -> Self {
        Self {
            weight_type: WeightType::Int8,
            per_channel: false,
            reduce_range: false,
            symmetric: None,
            activation_matmuls: false,
            ops: BTreeSet::from([
                DynamicOperator::MatMul,
                DynamicOperator::Gemm,
                DynamicOperator::Conv,
                DynamicOperator::Gather,
                DynamicOperator::Transpose,
                DynamicOperator::Lstm,
                DynamicOperator::Attention,
                DynamicOperator::EmbedLayerNormalization,
            ]),
            exclude: Globs::default(),
            only: Globs::default(),
            allow_unmatched: false,
            smooth: Smoothing::default(),
        }
    }
}

impl Int8Dynamic {
    pub(super) fn check_and_complete(&mut self) -> Result<(), OptionError> {
        if self.ops.is_empty() {
            return Err(OptionError::at("ops", "expected at least one operator"));
        }
        if self.allow_unmatched {
            self.exclude.allow_unmatched();
            self.only.allow_unmatched();
        }
        // With `auto`, the default depends on the model.
        if self.symmetric.is_none() && self.weight_type != WeightType::Auto {
            self.symmetric = Some(self.weight_type == WeightType::Int8);
        }
        self.smooth.normalize()
    }

    pub(super) fn quantizes(&self, operator: DynamicOperator) -> bool {
        self.ops.contains(&operator)
    }

    pub(super) fn takes_weights_of(&self, node: &Node) -> bool {
        if node.standard_op() == "Gemm" {
            return self.ops.contains(&DynamicOperator::Gemm);
        }
        DynamicOperator::of(node).is_some_and(|operator| self.ops.contains(&operator))
    }

    pub(super) fn weight_scheme(&self, graph: &Graph) -> Scheme {
        let signed = match self.weight_type {
            WeightType::Int8 => true,
            WeightType::Uint8 => false,
            WeightType::Auto => !graph.node_ids().any(|node| wants_uint8(&graph[node])),
        };
        Scheme {
            signed,
            symmetric: self.symmetric.unwrap_or(signed),
            reduced: self.reduce_range,
            wide: false,
        }
    }
}

/// This is the definition of `auto`, which its description above repeats.
fn wants_uint8(node: &Node) -> bool {
    matches!(
        node.op_type(),
        "Conv" | "GroupQueryAttention" | "MultiHeadAttention"
    )
}
