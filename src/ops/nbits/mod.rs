//! `nbits`: block-wise 4-bit or 8-bit weights, run by MatMulNBits.

mod pack;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rewrite::{Rewrite, is_any_float};
use super::selection::Globs;
use super::{Context, Coverage, Op, OptionError, products};
use crate::kernels::nbits::Format;
use crate::onnx::{DataType, ModelProto, Node, ValueId, Weight};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NBits {
    /// 4 or 8.
    bits: usize,
    /// How many weights share a scale: 16, 32, 64, 128 or 256.
    block_size: usize,
    /// Stores no zero points.
    symmetric: bool,
    /// The lowest precision to compute in: 1 is fp32, 2 fp16, 3 bf16, 4 int8. 0 leaves it to the runtime.
    accuracy_level: u8,
    /// The operators whose weights are quantized.
    ops: BTreeSet<Target>,
    /// How codes are chosen.
    method: Method,
    exclude: Globs,
    only: Globs,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
enum Target {
    MatMul,
    Gemm,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Method {
    /// Round to nearest.
    Rtn,
}

impl Default for NBits {
    fn default() -> Self {
        Self {
            bits: 4,
            block_size: 32,
            symmetric: true,
            accuracy_level: 0,
            ops: [Target::MatMul].into(),
            method: Method::Rtn,
            exclude: Globs::default(),
            only: Globs::default(),
        }
    }
}

impl Op for NBits {
    fn settle(&mut self) -> Result<(), OptionError> {
        OptionError::unless(matches!(self.bits, 4 | 8), "bits", "expected 4 or 8")?;
        OptionError::unless(self.accuracy_level <= 4, "accuracy_level", "expected 0, 1, 2, 3 or 4")?;
        OptionError::unless(!self.ops.is_empty(), "ops", "expected at least one operator")?;
        check_block_size(self.block_size)
    }

    fn apply(&self, model: ModelProto, context: &Context) -> Result<(ModelProto, Option<Coverage>)> {
        let mut rewrite = Rewrite::new(model, context, &self.exclude, &self.only)?;
        let products =
            products::find(&mut rewrite, self.ops.contains(&Target::MatMul), self.ops.contains(&Target::Gemm))?;
        let packed = rewrite.convert_each(
            products.iter().map(|product| product.weight),
            |weight| weight.source,
            |weight| pack::pack(&rewrite, *weight, self.format(*weight)),
        )?;

        let suffix = format!("_Q{}", self.bits);
        let mut stored: BTreeMap<Weight, Vec<ValueId>> = BTreeMap::new();
        for (weight, tensors) in packed {
            rewrite.count_converted(weight.source);
            let named = [suffix.as_str(), "_scales", "_zero_points"].into_iter().zip(tensors);
            let add = |(name, tensor)| rewrite.graph.derive_initializer(weight.source, &weight.suffix(name), tensor);
            stored.insert(weight, named.map(add).collect());
        }
        for product in products {
            let (original, (rows, columns)) = (rewrite.graph[product.node].clone(), product.size(&rewrite.graph));
            product.replace(&mut rewrite.graph, |activation| {
                let node = Node::microsoft("MatMulNBits", [&[activation][..], &stored[&product.weight]].concat())
                    .named_after(&original, &suffix)
                    .with_int("K", rows as i64)
                    .with_int("N", columns as i64)
                    .with_int("bits", self.bits as i64)
                    .with_int("block_size", self.block_size as i64);
                if self.accuracy_level == 0 {
                    node
                } else {
                    node.with_int("accuracy_level", self.accuracy_level.into())
                }
            });
        }
        rewrite.finish(is_any_float)
    }
}

impl NBits {
    fn format(&self, weight: Weight) -> Format {
        let half_scales = weight.element == DataType::Float16;
        Format { bits: self.bits, block_size: self.block_size, symmetric: self.symmetric, half_scales }
    }
}

pub(super) fn check_block_size(size: usize) -> Result<(), OptionError> {
    OptionError::unless(matches!(size, 16 | 32 | 64 | 128 | 256), "block_size", "expected 16, 32, 64, 128 or 256")
}
