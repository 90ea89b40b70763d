//! Runs a step's `method` on its samples.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::block_weight::BlockWeight;
use super::calibrated::{self, InputSeen};
use super::find::WeightUse;
use super::options::BlockMethod;
use super::{layers, layerwise, sequential};
use crate::onnx::TensorProto;
use crate::ops::shared::pass::Pass;

/// The tensors of the weights that the samples reach. The others are left to be rounded to nearest.
pub fn calibrated_weights(
    pass: &mut Pass,
    uses: &[WeightUse],
    method: BlockMethod,
) -> Result<BTreeMap<BlockWeight, Vec<TensorProto>>> {
    if method == BlockMethod::Rtn {
        return Ok(BTreeMap::new());
    }
    let runner = pass.runner.context("the step has no `calibration`")?;
    let layers = layers::layers_of(&pass.graph, uses, method != BlockMethod::Imatrix)?;
    let mut weights = match method {
        BlockMethod::Sequential => sequential::quantize(pass, runner, uses, &layers)?,
        _ => layerwise::quantize(pass, runner, &layers)?,
    };
    calibrated::warn_of_poor_samples(pass, &layers, &weights);

    weights.retain(|_, weight| weight.seen != InputSeen::Nothing);
    let weights = weights.into_iter();
    Ok(weights
        .map(|(blocks, weight)| (blocks, weight.tensors))
        .collect())
}
