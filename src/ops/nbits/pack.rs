//! Streams weights through the block kernels.

use std::collections::BTreeMap;

use anyhow::Result;

use super::sites::{Job, Site};
use super::{Method, calibrate};
use crate::kernels::Simd;
use crate::kernels::gptq::CalibratedQuantizer;
use crate::onnx::TensorProto;
use crate::ops::shared::pass::{Pass, matrix_view};
use crate::tensors::{BlockFormat, Function};

/// Remembers its results, because a budget converts one model in many ways.
#[derive(Default)]
pub struct Packer {
    /// The codes, the scales and, unless the format is symmetric, the zero points.
    packed: BTreeMap<Job, Vec<TensorProto>>,
    warnings: Vec<String>,
}

impl Packer {
    pub fn pack(&mut self, pass: &mut Pass, sites: &[Site], method: Method) -> Result<()> {
        let new: Vec<&Site> = sites
            .iter()
            .filter(|site| !self.packed.contains_key(&site.job))
            .collect();
        if method != Method::Rtn {
            let warnings = calibrate::pack(pass, &new, method == Method::Gptq, &mut self.packed)?;
            if self.warnings.is_empty() {
                self.warnings = warnings;
            }
            self.warnings
                .iter()
                .for_each(|warning| pass.warn(warning.clone()));
        }
        let rest = new
            .iter()
            .map(|site| site.job)
            .filter(|job| !self.packed.contains_key(job));
        let rounded =
            pass.convert_each(rest, |job| job.weight.source, |job| pack(pass, *job, None))?;
        self.packed.extend(rounded);
        Ok(())
    }

    pub fn tensors(&self, job: &Job) -> &[TensorProto] {
        &self.packed[job]
    }
}

/// Without a calibrated quantizer, values are rounded to nearest.
pub fn pack(
    pass: &Pass,
    job: Job,
    guide: Option<&CalibratedQuantizer>,
) -> Result<Vec<TensorProto>> {
    let tensor = job.weight.tensor(&pass.graph);
    pass.tensors.require_finite(tensor)?;
    let blocks = BlockFormat {
        view: matrix_view(&pass.graph, job.weight),
        format: job.format,
        scale_type: job.weight.element,
    };
    match guide {
        _ if job.is_table => pass.tensors.derive(&Function::Table(blocks), &[tensor]),
        None => pass.tensors.derive(&Function::Blocks(blocks), &[tensor]),
        Some(guide) => pass.tensors.store_blocks(blocks, tensor, |values| {
            guide.quantize(Simd::best(), job.format, values)
        }),
    }
}
