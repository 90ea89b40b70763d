//! Streams weights through the block kernels.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::sites::{Job, Site};
use super::{Method, calibrate};
use crate::kernels::gptq::CalibratedQuantizer;
use crate::kernels::nbits::{Packed, Strip};
use crate::kernels::{Region, Simd, table};
use crate::onnx::{DataType, NewTensor, PIECE_BYTES, TensorProto};
use crate::ops::shared::rewrite::{NOT_FINITE, Rewrite};

/// Narrower strips of a tall matrix would take a read for every few bytes.
const MIN_STRIP_COLUMNS: usize = 256;

/// Remembers its results, because a budget converts one model in many ways.
#[derive(Default)]
pub struct Packer {
    /// The codes, the scales and, unless the format is symmetric, the zero points.
    packed: BTreeMap<Job, Vec<TensorProto>>,
    warnings: Vec<String>,
}

impl Packer {
    pub fn pack(&mut self, rewrite: &mut Rewrite, sites: &[Site], method: Method) -> Result<()> {
        let new: Vec<&Site> = sites
            .iter()
            .filter(|site| !self.packed.contains_key(&site.job))
            .collect();
        if method != Method::Rtn {
            let warnings =
                calibrate::pack(rewrite, &new, method == Method::Gptq, &mut self.packed)?;
            if self.warnings.is_empty() {
                self.warnings = warnings;
            }
            self.warnings
                .iter()
                .for_each(|warning| rewrite.warn(warning.clone()));
        }
        let rest = new
            .iter()
            .map(|site| site.job)
            .filter(|job| !self.packed.contains_key(job));
        let rounded = rewrite.convert_each(
            rest,
            |job| job.weight.source,
            |job| pack(rewrite, *job, None),
        )?;
        self.packed.extend(rounded);
        Ok(())
    }

    pub fn tensors(&self, job: &Job) -> &[TensorProto] {
        &self.packed[job]
    }
}

/// Without a guide, values are rounded to nearest.
pub fn pack(
    rewrite: &Rewrite,
    job: Job,
    guide: Option<&CalibratedQuantizer>,
) -> Result<Vec<TensorProto>> {
    let (format, matrix) = (job.format, job.weight.matrix(&rewrite.graph, rewrite.store));
    let new = |element, dims: &[usize]| NewTensor::new(rewrite.store, element, dims);
    if job.is_table {
        let dims = [matrix.rows, matrix.columns.div_ceil(format.block_size)];
        let codes = new(
            if format.symmetric {
                DataType::Int4
            } else {
                DataType::Uint4
            },
            &[matrix.rows, matrix.columns],
        );
        // With an even number of rows, each band ends on a whole byte.
        let bands = matrix.whole().split(
            (PIECE_BYTES / 4)
                .div_ceil(matrix.columns)
                .next_multiple_of(2),
            matrix.columns,
        );
        let tensors = [
            codes,
            new(job.weight.element, &dims),
            new(DataType::Uint4, &dims),
        ];
        return fill(job, tensors, bands, |band| {
            Ok(table::quantize(format, &matrix.read(band)?, matrix.columns))
        });
    }
    let blocks = matrix.rows.div_ceil(format.block_size);
    let tensors = [
        new(
            DataType::Uint8,
            &[matrix.columns, blocks, format.block_bytes()],
        ),
        new(job.weight.element, &[matrix.columns, blocks]),
        new(
            DataType::Uint8,
            &[matrix.columns, (blocks * format.bits).div_ceil(8)],
        ),
    ];
    // The result is column-major, so each strip of columns becomes one piece of each tensor.
    let width = if guide.is_some() {
        0
    } else {
        PIECE_BYTES / (blocks * format.block_bytes())
    };
    fill(
        job,
        tensors,
        matrix
            .whole()
            .split(matrix.rows, width.max(MIN_STRIP_COLUMNS)),
        |region| {
            if let Some(guide) = guide {
                return Ok(guide.quantize(Simd::best(), format, &matrix.read(region)?));
            }
            let mut strip = Strip::new(format, matrix.rows, region.columns.clone());
            matrix.for_each_tile(region, format.block_size, |tile| {
                strip.add(Simd::best(), tile)
            })?;
            Ok(strip.finish())
        },
    )
}

fn fill(
    job: Job,
    [codes, scales, zero_points]: [NewTensor; 3],
    regions: Vec<Region>,
    quantize: impl Fn(&Region) -> Result<Option<Packed>> + Sync,
) -> Result<Vec<TensorProto>> {
    let parts = regions.par_iter().map(|region| {
        let packed = quantize(region)?.context(NOT_FINITE)?;
        let zeros = (!job.format.symmetric)
            .then(|| zero_points.part(&packed.zero_points))
            .transpose()?;
        Ok((
            codes.part(&packed.codes)?,
            (
                scales.part(&job.weight.element.encode(&packed.scales))?,
                zeros,
            ),
        ))
    });
    let (code_parts, (scale_parts, zero_parts)): (Vec<_>, (Vec<_>, Vec<_>)) =
        parts.collect::<Result<_>>()?;
    let mut tensors = vec![codes.finish(code_parts), scales.finish(scale_parts)];
    tensors.extend(
        (!job.format.symmetric).then(|| zero_points.finish(zero_parts.into_iter().flatten())),
    );
    Ok(tensors)
}
