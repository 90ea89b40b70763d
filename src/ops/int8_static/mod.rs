//! `int8-static`: QuantizeLinear and DequantizeLinear pairs with ranges measured on sample data.

mod constants;
mod emit;
mod marks;
mod protect;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::op::{Calibration, Context, Converted, Op};
use super::options::OptionError;
use super::shared::observe::{self, Extremes};
use super::shared::pass::{Pass, is_any_float};
use super::shared::selection::{Globs, Selection};
use crate::kernels::histogram;
use crate::kernels::int8::Scheme;
use crate::onnx::{Node, Opset, ScopeId, ValueId};
use crate::suggest;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Int8Static {
    activation_type: Integer,
    weight_type: Integer,
    /// One scale for each output channel of Conv, ConvTranspose, Gemm and MatMul weights.
    per_channel: bool,
    /// Seven-bit weights, which cannot saturate on x86 CPUs without VNNI.
    reduce_range: bool,
    /// How the range of an activation is chosen.
    method: Method,
    /// The share of values, in percent, that the `percentile` method keeps in range.
    percentile: f64,
    /// The operators to quantize.
    ops: BTreeSet<String>,
    exclude: Globs,
    only: Globs,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Integer {
    Int8,
    Uint8,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Method {
    Minmax,
    Percentile,
    Entropy,
}

impl Default for Int8Static {
    fn default() -> Self {
        Self {
            activation_type: Integer::Uint8,
            weight_type: Integer::Int8,
            per_channel: false,
            reduce_range: false,
            method: Method::Minmax,
            percentile: 99.999,
            ops: marks::operators().map(str::to_owned).collect(),
            exclude: Globs::default(),
            only: Globs::default(),
        }
    }
}

impl Op for Int8Static {
    fn normalize(&mut self) -> Result<(), OptionError> {
        if let Some(op) = self
            .ops
            .iter()
            .find(|op| !marks::operators().any(|known| known == *op))
        {
            return OptionError::unless(
                false,
                "ops",
                &format!(
                    "`{op}` cannot be quantized; {}",
                    suggest::hint(op, marks::operators())
                ),
            );
        }
        let has_kernels =
            self.activation_type == Integer::Uint8 || self.weight_type == Integer::Int8;
        OptionError::unless(
            has_kernels,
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

    fn calibration(&self) -> Calibration {
        Calibration::Required
    }

    fn changes_without_weights(&self, node: &Node) -> bool {
        self.ops.contains(node.standard_op()) && marks::has_own_range(node.standard_op())
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection {
            exclude: &self.exclude,
            only: &self.only,
        })
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let mut pass = Pass::new(model, context, &self.exclude, &self.only)?;
        let extremes = observe::extremes(&pass)?;
        let ranges = self.ranges(&pass, &extremes)?;
        pass.graph.require_opset(if self.per_channel {
            Opset::V13
        } else {
            Opset::V11
        })?;
        let protection = protect::Protection::find(&pass, &extremes)?;
        if let [first, ..] = protection.unbounded[..] {
            let (name, count) = (&pass.graph[first].name, protection.unbounded.len());
            pass.warn(format!("`{name}` is infinite or NaN on the calibration data, so it stays in float (in all, {count} activations do)"));
        }
        let marks = marks::mark(&mut pass, self, &ranges, &protection);
        let stored = constants::store(&mut pass, &marks)?;
        emit::emit(&mut pass.graph, &marks, &stored, self.activation_scheme());
        pass.finish(is_any_float)
    }
}

impl Int8Static {
    fn activation_scheme(&self) -> Scheme {
        Scheme {
            signed: self.activation_type == Integer::Int8,
            symmetric: false,
            reduced: false,
        }
    }

    fn weight_scheme(&self) -> Scheme {
        let signed = self.weight_type == Integer::Int8;
        Scheme {
            signed,
            symmetric: signed,
            reduced: self.reduce_range,
        }
    }

    fn ranges(
        &self,
        pass: &Pass,
        extremes: &BTreeMap<ValueId, Extremes>,
    ) -> Result<BTreeMap<ValueId, (f32, f32)>> {
        let histograms = if self.method == Method::Minmax {
            BTreeMap::new()
        } else {
            observe::histograms(pass, extremes)?
        };
        let outputs = &pass.graph[ScopeId::MAIN].outputs;
        let range = |(value, extremes): (&ValueId, &Extremes)| {
            let share = match histograms.get(value) {
                Some(counts) if self.method == Method::Percentile => {
                    histogram::percentile(counts, self.percentile)
                }
                // The rare large values of an output are its answers.
                Some(counts) if !outputs.contains(value) => {
                    histogram::entropy(counts, if extremes.low < 0.0 { 128 } else { 256 })
                }
                _ => 1.0,
            };
            let limit = (f64::from(extremes.reach()) * share) as f32;
            (*value, (extremes.low.max(-limit), extremes.high.min(limit)))
        };
        Ok(pass
            .tensors
            .pool
            .install(|| extremes.par_iter().map(range).collect()))
    }
}
