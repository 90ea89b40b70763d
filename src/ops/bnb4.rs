//! `bnb4`: 4-bit weights in the code books of bitsandbytes, run by MatMulBnb4.

use std::collections::HashSet;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::op::{Advice, Context, Converted, Op};
use super::options::{OptionError, check_block_size};
use super::shared::folding::FoldFor;
use super::shared::pass::Pass;
use super::shared::products::{self, ProductOperators};
use super::shared::selection::{Globs, Selection};
use super::shared::views::matrix_view;
use crate::kernels::bnb4::CodeBook;
use crate::onnx::{TensorProto, Weight};
use crate::tensors::Function;

const MATMUL_ONLY: ProductOperators = ProductOperators {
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
    fn advice(&self) -> Option<Advice> {
        Some(Advice {
            usual_error: Advice::FOUR_BIT_ERROR,
            cure_for_errors: "a smaller `block_size`, or `qbuild rank` to find the nodes to `exclude`",
            cure_for_slowness: None,
            cure_for_size: "`nbits` with more operators in `ops`, or an int8 op, which takes more kinds of layers",
        })
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let purpose = FoldFor::Quantizing(&|node| node.standard_op() == "MatMul");
        let selection = Selection::new(&self.exclude, &self.only);
        Pass::run(model, context, selection, purpose, |pass| {
            let products = products::find(pass, MATMUL_ONLY, &HashSet::new())?;
            let initializers = pass.convert_weights(
                products.iter().map(|product| product.weight),
                |weight| *weight,
                |pass, weight| self.quantize(pass, *weight),
            )?;
            for product in &products {
                let tensors = &initializers[&product.weight];
                let node = product
                    .packed_node(&pass.graph, "MatMulBnb4", "_Bnb4", tensors)
                    .with_int("block_size", self.block_size as i64)
                    .with_int("quant_type", self.quant_type as i64);
                product.replace(&mut pass.graph, node);
            }
            Ok(())
        })
    }

    fn normalize(&mut self) -> Result<(), OptionError> {
        check_block_size(self.block_size)
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection::new(&self.exclude, &self.only))
    }
}

impl Bnb4 {
    /// The codes and each block's largest magnitude, with the ends of their names.
    fn quantize(&self, pass: &Pass, weight: Weight) -> Result<Vec<(&'static str, TensorProto)>> {
        let tensor = weight.tensor(&pass.graph);
        pass.tensors.require_finite(tensor)?;
        let function = Function::Bnb4 {
            // Blocks run along the flattened transpose, and so across the ends of its rows.
            view: matrix_view(&pass.graph, weight).transposed(),
            book: match self.quant_type {
                QuantType::Fp4 => CodeBook::Fp4,
                QuantType::Nf4 => CodeBook::Nf4,
            },
            block_size: self.block_size,
            peak_type: weight.element,
        };
        let tensors = pass.tensors.derive(&function, &[tensor])?;
        Ok(["_Bnb4", "_absmax"].into_iter().zip(tensors).collect())
    }
}
