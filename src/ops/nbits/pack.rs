//! Streams one weight through the block kernel.

use anyhow::{Context, Result};
use rayon::prelude::*;

use crate::kernels::Simd;
use crate::kernels::nbits::{Format, Strip};
use crate::onnx::{DataType, NewTensor, PIECE_BYTES, TensorProto, Weight};
use crate::ops::rewrite::{NOT_FINITE, Rewrite};

/// Narrower strips of a tall matrix would take a read for every few bytes.
const MIN_STRIP_COLUMNS: usize = 256;

/// The codes, the scales and, unless the format is symmetric, the zero points.
pub fn pack(rewrite: &Rewrite, weight: Weight, format: Format) -> Result<Vec<TensorProto>> {
    let matrix = weight.matrix(&rewrite.graph, rewrite.store);
    let blocks = matrix.rows.div_ceil(format.block_size);
    let codes = NewTensor::new(rewrite.store, DataType::Uint8, &[matrix.columns, blocks, format.block_bytes()]);
    let scales = NewTensor::new(rewrite.store, weight.element, &[matrix.columns, blocks]);
    let zero_points =
        NewTensor::new(rewrite.store, DataType::Uint8, &[matrix.columns, (blocks * format.bits).div_ceil(8)]);

    // The result is column-major, so each strip of columns becomes one piece of each tensor.
    let width = (PIECE_BYTES / (blocks * format.block_bytes())).max(MIN_STRIP_COLUMNS);
    let strips = matrix.whole().split(matrix.rows, width).into_par_iter().map(|region| {
        let mut strip = Strip::new(format, matrix.rows, region.columns.clone());
        matrix.for_each_tile(&region, format.block_size, |tile| strip.add(Simd::best(), tile))?;
        let packed = strip.finish().context(NOT_FINITE)?;
        let zeros = (!format.symmetric).then(|| zero_points.part(&packed.zero_points)).transpose()?;
        Ok((codes.part(&packed.codes)?, (scales.part(&weight.element.encode(&packed.scales))?, zeros)))
    });
    let (code_parts, (scale_parts, zero_parts)): (Vec<_>, (Vec<_>, Vec<_>)) = strips.collect::<Result<_>>()?;
    let mut tensors = vec![codes.finish(code_parts), scales.finish(scale_parts)];
    tensors.extend((!format.symmetric).then(|| zero_points.finish(zero_parts.into_iter().flatten())));
    Ok(tensors)
}
