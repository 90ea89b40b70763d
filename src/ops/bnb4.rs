//! `bnb4`: 4-bit weights in the code books of bitsandbytes, run by MatMulBnb4.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::nbits;
use super::op::{Context, Converted, Op};
use super::options::OptionError;
use super::shared::pass::{Pass, is_any_float, matrix_view};
use super::shared::products::{self, Wanted};
use super::shared::selection::{Globs, Selection};
use crate::kernels::bnb4::CodeBook;
use crate::onnx::{Node, TensorProto, Weight};
use crate::tensors::Function;

const WANTED: Wanted = Wanted {
    matmul: true,
    gemm: false,
    conv: false,
};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Bnb4 {
    /// How many weights share a scale: 16, 32, 64, 128 or 256.
    #[schemars(extend("enum" = [16, 32, 64, 128, 256]))]
    block_size: usize,
    /// The code book.
    quant_type: QuantType,
    exclude: Globs,
    only: Globs,
}

/// Numbered as the operator's attribute is.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum QuantType {
    Fp4 = 0,
    Nf4 = 1,
}

impl Default for Bnb4 {
    fn default() -> Self {
        Self {
            block_size: 64,
            quant_type: QuantType::Nf4,
            exclude: Globs::default(),
            only: Globs::default(),
        }
    }
}

impl Op for Bnb4 {
    fn normalize(&mut self) -> Result<(), OptionError> {
        nbits::check_block_size(self.block_size)
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection {
            exclude: &self.exclude,
            only: &self.only,
        })
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let mut pass = Pass::new(model, context, &self.exclude, &self.only)?;
        let products = products::find(&mut pass, WANTED, &HashSet::new())?;
        let weights = products.iter().map(|product| product.weight);
        let packed = pass.convert_each(
            weights,
            |weight| weight.source,
            |weight| self.pack(&pass, *weight),
        )?;

        let mut stored = BTreeMap::new();
        for (weight, (codes, peaks)) in packed {
            pass.count_converted(weight.source);
            let mut add = |name, tensor| {
                pass.graph
                    .derive_initializer(weight.source, &weight.suffix(name), tensor)
            };
            stored.insert(weight, (add("_Bnb4", codes), add("_absmax", peaks)));
        }
        for product in products {
            let (original, (rows, columns)) =
                (pass.graph[product.node].clone(), product.size(&pass.graph));
            let (codes, peaks) = stored[&product.weight];
            product.replace(&mut pass.graph, |activation| {
                Node::microsoft("MatMulBnb4", [activation, codes, peaks])
                    .named_after(&original, "_Bnb4")
                    .with_int("K", rows as i64)
                    .with_int("N", columns as i64)
                    .with_int("block_size", self.block_size as i64)
                    .with_int("quant_type", self.quant_type as i64)
            });
        }
        pass.finish(is_any_float)
    }
}

impl Bnb4 {
    /// Blocks run along the flattened transpose, and so across the ends of its rows.
    fn pack(&self, pass: &Pass, weight: Weight) -> Result<(TensorProto, TensorProto)> {
        let tensor = weight.tensor(&pass.graph);
        pass.tensors.require_finite(tensor)?;
        let function = Function::Bnb4 {
            view: matrix_view(&pass.graph, weight).transposed(),
            book: match self.quant_type {
                QuantType::Fp4 => CodeBook::Fp4,
                QuantType::Nf4 => CodeBook::Nf4,
            },
            block_size: self.block_size,
            peak_type: weight.element,
        };
        let mut results = pass.tensors.derive(&function, &[tensor])?;
        Ok((results.remove(0), results.remove(0)))
    }
}
