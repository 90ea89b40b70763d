//! `int8-dynamic`: 8-bit weights, with activations quantized as the model runs.

mod emit;
mod plan;
mod request;

use std::collections::BTreeSet;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::op::{Context, Converted, Op};
use super::options::OptionError;
use super::shared::pass::{Pass, is_any_float};
use super::shared::selection::{Globs, Selection};
use crate::kernels::int8::Scheme;
use crate::onnx::{Graph, NodeId, Opset};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Int8Dynamic {
    /// `auto` is uint8 if the model has a Conv, GroupQueryAttention or MultiHeadAttention, and otherwise int8.
    weight_type: WeightType,
    /// One scale for each output channel of MatMul, Gemm, LSTM and Attention weights.
    per_channel: bool,
    /// Seven-bit weights, which cannot saturate on x86 CPUs without VNNI.
    reduce_range: bool,
    /// Centres the range of weights on zero. The default is true for int8 and false for uint8.
    symmetric: Option<bool>,
    /// Also quantizes products of two activations.
    activation_matmuls: bool,
    /// The operators to quantize.
    ops: BTreeSet<Target>,
    exclude: Globs,
    only: Globs,
    /// Lets a pattern match nothing, for lists that several models share.
    allow_unmatched: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum WeightType {
    Int8,
    Uint8,
    Auto,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
enum Target {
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

impl Default for Int8Dynamic {
    fn default() -> Self {
        use Target::*;
        Self {
            weight_type: WeightType::Int8,
            per_channel: false,
            reduce_range: false,
            symmetric: None,
            activation_matmuls: false,
            ops: [
                MatMul,
                Gemm,
                Conv,
                Gather,
                Transpose,
                Lstm,
                Attention,
                EmbedLayerNormalization,
            ]
            .into(),
            exclude: Globs::default(),
            only: Globs::default(),
            allow_unmatched: false,
        }
    }
}

impl Op for Int8Dynamic {
    fn normalize(&mut self) -> Result<(), OptionError> {
        if self.allow_unmatched {
            self.exclude.allow_unmatched();
            self.only.allow_unmatched();
        }
        if self.weight_type != WeightType::Auto {
            self.symmetric
                .get_or_insert(self.weight_type == WeightType::Int8);
        }
        OptionError::unless(
            !self.ops.is_empty(),
            "ops",
            "expected at least one operator",
        )
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection {
            exclude: &self.exclude,
            only: &self.only,
        })
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let mut pass = Pass::new(model, context, &self.exclude, &self.only)?;
        let sites = plan::plan(&mut pass, self)?;
        if !sites.is_empty() {
            pass.graph.require_opset(Opset::V11)?;
        }
        let requests = sites
            .iter()
            .flat_map(|site| site.weights.iter().map(|(_, request)| *request));
        let encoded = pass.convert_each(
            requests,
            |request| request.weight.source,
            |request| request.encode(&pass),
        )?;
        encoded
            .keys()
            .for_each(|request| pass.count_converted(request.weight.source));
        emit::emit(&mut pass.graph, &sites, encoded);
        pass.finish(is_any_float)
    }
}

impl Int8Dynamic {
    fn is_signed(&self, graph: &Graph) -> bool {
        let wants_unsigned = |node: NodeId| {
            matches!(
                graph[node].op_type(),
                "Conv" | "GroupQueryAttention" | "MultiHeadAttention"
            )
        };
        match self.weight_type {
            WeightType::Auto => !graph.node_ids().any(wants_unsigned),
            chosen => chosen == WeightType::Int8,
        }
    }

    fn scheme(&self, signed: bool) -> Scheme {
        Scheme {
            signed,
            symmetric: self.symmetric.unwrap_or(signed),
            reduced: self.reduce_range,
        }
    }
}
