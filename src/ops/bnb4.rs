//! `bnb4`: 4-bit weights in the code books of bitsandbytes, run by MatMulBnb4.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::shared::products::{self, Wanted};
use super::shared::rewrite::{Rewrite, is_any_float, require_finite};
use super::shared::selection::Globs;
use super::{Context, Coverage, Op, OptionError, Shrink, nbits};
use crate::kernels::Simd;
use crate::kernels::bnb4::{CodeBook, quantize};
use crate::onnx::{DataType, ModelProto, NewTensor, Node, PIECE_BYTES, TensorProto, Weight};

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
    fn settle(&mut self) -> Result<(), OptionError> {
        nbits::check_block_size(self.block_size)
    }

    fn forecast(&self, rewrite: &mut Rewrite) -> Result<Vec<Shrink>> {
        let products = products::find(rewrite, WANTED, &HashSet::new())?.into_iter();
        let shrink = |weight: Weight| {
            let count = weight.tensor(&rewrite.graph).element_count();
            Shrink {
                weight,
                code_bytes: count.div_ceil(2),
                scales: count.div_ceil(self.block_size),
            }
        };
        Ok(products.map(|product| shrink(product.weight)).collect())
    }

    fn apply(
        &self,
        model: ModelProto,
        context: &Context,
    ) -> Result<(ModelProto, Option<Coverage>)> {
        let mut rewrite = Rewrite::new(model, context, &self.exclude, &self.only)?;
        let products = products::find(&mut rewrite, WANTED, &HashSet::new())?;
        let weights = products.iter().map(|product| product.weight);
        let packed = rewrite.convert_each(
            weights,
            |weight| weight.source,
            |weight| self.pack(&rewrite, *weight),
        )?;

        let mut stored = BTreeMap::new();
        for (weight, (codes, peaks)) in packed {
            rewrite.count_converted(weight.source);
            let mut add = |name, tensor| {
                rewrite
                    .graph
                    .derive_initializer(weight.source, &weight.suffix(name), tensor)
            };
            stored.insert(weight, (add("_Bnb4", codes), add("_absmax", peaks)));
        }
        for product in products {
            let (original, (rows, columns)) = (
                rewrite.graph[product.node].clone(),
                product.size(&rewrite.graph),
            );
            let (codes, peaks) = stored[&product.weight];
            product.replace(&mut rewrite.graph, |activation| {
                Node::microsoft("MatMulBnb4", [activation, codes, peaks])
                    .named_after(&original, "_Bnb4")
                    .with_int("K", rows as i64)
                    .with_int("N", columns as i64)
                    .with_int("block_size", self.block_size as i64)
                    .with_int("quant_type", self.quant_type as i64)
            });
        }
        rewrite.finish(is_any_float)
    }
}

impl Bnb4 {
    /// Blocks run along the flattened transpose, and so across the ends of its rows.
    fn pack(&self, rewrite: &Rewrite, weight: Weight) -> Result<(TensorProto, TensorProto)> {
        let matrix = weight.matrix(&rewrite.graph, rewrite.store).transposed();
        let count = matrix.whole().area();
        let codes = NewTensor::new(rewrite.store, DataType::Uint8, &[count.div_ceil(2)]);
        let peaks = NewTensor::new(
            rewrite.store,
            weight.element,
            &[count.div_ceil(self.block_size)],
        );
        let book = match self.quant_type {
            QuantType::Fp4 => CodeBook::Fp4,
            QuantType::Nf4 => CodeBook::Nf4,
        };
        let height = (PIECE_BYTES / 4)
            .div_ceil(matrix.columns)
            .next_multiple_of(self.block_size);
        let bands = matrix
            .whole()
            .split(height, matrix.columns)
            .into_par_iter()
            .map(|band| {
                let (band_codes, band_peaks) =
                    quantize(Simd::best(), book, self.block_size, &matrix.read(&band)?);
                require_finite(band_peaks.iter().all(|peak| peak.is_finite()))?;
                Ok((
                    codes.part(&band_codes)?,
                    peaks.part(&weight.element.encode(&band_peaks))?,
                ))
            });
        let (code_parts, peak_parts): (Vec<_>, Vec<_>) = bands.collect::<Result<_>>()?;
        Ok((codes.finish(code_parts), peaks.finish(peak_parts)))
    }
}
