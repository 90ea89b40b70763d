//! Runs a step's `method` on its samples.

use anyhow::Result;

use super::calibrated::{self, CalibratedWeights};
use super::find::WeightUse;
use super::options::BlockMethod;
use super::{layers, layerwise, sequential};
use crate::ops::runner::required_runner;
use crate::ops::shared::pass::Pass;

/// The result for each weight of a product. `rtn` gives none.
pub fn calibrated_weights(
    pass: &mut Pass,
    uses: &[WeightUse],
    method: BlockMethod,
) -> Result<CalibratedWeights> {
    if method == BlockMethod::Rtn {
        return Ok(CalibratedWeights::new());
    }
    let runner = required_runner(pass.runner)?;
    let layers = layers::layers_of(&pass.graph, uses, method != BlockMethod::Imatrix)?;
    let weights = match method {
        BlockMethod::Sequential => sequential::quantize(pass, runner, uses, &layers)?,
        _ => layerwise::quantize(pass, runner, &layers)?,
    };
    calibrated::warn_of_poor_samples(pass, &layers, &weights);
    Ok(weights)
}
