//! `imatrix` and `gptq`: quantizes each weight with the moments of what it multiplies.
//!
//! Each result is cached by itself. A step that differs from an earlier one in a few weights loads the
//! moments of only those, and quantizes only those.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::block_weight::BlockWeight;
use super::calibrated::{CalibratedWeight, CalibratedWeights, InputSeen, WeightKeys};
use super::layers::{InputLayer, RowProbe, first_group_length, weight_bytes};
use crate::digest::Digest;
use crate::kernels::Simd;
use crate::kernels::gptq::CalibratedQuantizer;
use crate::kernels::moments::Moments;
use crate::ops::runner::{ModelRunner, SampleRuns};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::stages::Stages;
use crate::tensors::tensor_digest;

/// Raise this, and the op's version, whenever the same moments and weight would give other bytes.
const METHOD_VERSION: u32 = 1;

/// The weights and moments of the layers that are in memory together.
const GROUP_BYTES: u64 = 256 << 20;

/// The weights of all `layers`.
pub fn quantize(
    pass: &Pass,
    runner: &dyn ModelRunner,
    layers: &[InputLayer],
) -> Result<CalibratedWeights> {
    let calibrator = WeightCalibrator::new(pass, runner, layers)?;
    let mut weights = calibrator.keys.recall_all(pass);
    let missing = without_weights(layers, &weights);
    if !missing.is_empty() {
        weights.extend(calibrator.quantize_layers(&missing)?);
    }
    Ok(weights)
}

/// The layers that have weights beyond those `done`, each with only those weights.
fn without_weights<'a>(layers: &[InputLayer<'a>], done: &CalibratedWeights) -> Vec<InputLayer<'a>> {
    let mut rest = layers.to_vec();
    for layer in &mut rest {
        layer.weights.retain(|blocks| !done.contains_key(blocks));
    }
    rest.retain(|layer| !layer.weights.is_empty());
    rest
}

struct WeightCalibrator<'a> {
    pass: &'a Pass<'a>,
    runner: &'a dyn ModelRunner,
    keys: WeightKeys,
}

impl<'a> WeightCalibrator<'a> {
    fn new(pass: &'a Pass, runner: &'a dyn ModelRunner, layers: &[InputLayer]) -> Result<Self> {
        let mut keys = BTreeMap::new();
        for layer in layers {
            // The question also tells the two methods apart, since they ask for different moments.
            let moments_key = runner.question_key(&layer.question)?;
            for blocks in &layer.weights {
                let key = Digest::of_json(&(
                    "calibrated blocks",
                    METHOD_VERSION,
                    moments_key,
                    tensor_digest(blocks.weight.tensor(&pass.graph)),
                    blocks.block_format(&pass.graph),
                ))?;
                keys.insert(*blocks, key);
            }
        }
        Ok(Self {
            pass,
            runner,
            keys: WeightKeys(keys),
        })
    }

    /// Works through the layers a group at a time, to bound the memory that their moments take.
    fn quantize_layers(&self, layers: &[InputLayer]) -> Result<CalibratedWeights> {
        let pass = self.pass;
        let probe = RowProbe::new(&pass.graph, layers)?.with_whole_gemms(&pass.graph);
        let mut stages = Stages::new(self.runner, SampleRuns::ALL);
        let total_bytes = weight_bytes(&pass.graph, layers);
        let mut done_bytes = 0;
        let mut weights = BTreeMap::new();
        let mut rest = layers;
        while !rest.is_empty() {
            let (group, later) = rest.split_at(first_group_length(&pass.graph, rest, GROUP_BYTES));
            let questions: Vec<String> = group.iter().map(|layer| layer.question.clone()).collect();
            let moments = self.runner.remember(&questions, &mut |missing| {
                let missing: Vec<&InputLayer> = missing.iter().map(|i| &group[*i]).collect();
                probe.measure(pass, &mut stages, &missing, later)
            })?;
            let results = group
                .par_iter()
                .zip(moments)
                .map(|(layer, moments)| self.quantize_layer(layer, moments));
            let results: Result<Vec<_>> = pass.tensors.pool.install(|| results.collect());
            weights.extend(results?.into_iter().flatten());

            done_bytes += weight_bytes(&pass.graph, group);
            (pass.progress)(done_bytes, total_bytes);
            rest = later;
        }
        Ok(weights)
    }

    fn quantize_layer(&self, layer: &InputLayer, encoded: Vec<u8>) -> Result<CalibratedWeights> {
        let moments = Moments::from_bytes(layer.input_channels, layer.has_full_moments, &encoded)
            .context("bad cached moments")?;
        // The moments of a wide layer are large, so each copy goes as soon as it can.
        drop(encoded);
        let quantizer = CalibratedQuantizer::new(&moments);
        let seen = InputSeen::of(layer, moments.rows);
        drop(moments);

        let results = layer.weights.par_iter().map(|blocks| {
            let weight = self.quantize_weight(*blocks, quantizer.as_ref(), seen);
            let name = self.pass.weight_name(blocks.weight.source);
            Ok((*blocks, weight.with_context(|| format!("weight `{name}`"))?))
        });
        results.collect()
    }

    fn quantize_weight(
        &self,
        blocks: BlockWeight,
        quantizer: Option<&CalibratedQuantizer>,
        seen: InputSeen,
    ) -> Result<CalibratedWeight> {
        let weight = match quantizer {
            Some(quantizer) => {
                let tensors = blocks.quantize_with(self.pass, |_, values| {
                    quantizer.quantize(Simd::best(), blocks.format, values)
                })?;
                CalibratedWeight { seen, tensors }
            }
            None => CalibratedWeight::UNSEEN,
        };
        self.keys.remember(self.pass, blocks, &weight)?;
        Ok(weight)
    }
}
