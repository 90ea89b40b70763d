//! Finds how far each group of weights, quantized alone, moves a model's outputs.
//!
//! Running the rest of a deep model for each group would take too long. So a stretch of blocks is quantized as one,
//! and its groups share that damage by the error that each makes in its own block.

use std::collections::BTreeSet;

use anyhow::Result;

use super::blocks::{ResidualBlock, residual_blocks};
use super::groups::WeightGroup;
use crate::onnx::{Graph, ScopeId, ValueId};
use crate::ops::nbits::calibrated::{CalibratedWeights, calibrated_or_rounded};
use crate::ops::nbits::find::WeightUse;
use crate::ops::nbits::replace;
use crate::ops::runner::{ModelRunner, SampleRuns};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::stages::Stages;
use crate::runtime::{
    Comparison, Padding, SpilledValue, Summary, Tensor, is_present, side_by_side,
};

/// Into about so many stretches a model is cut.
const STRETCHES: usize = 12;
/// Each run to the outputs has most of the model in memory.
const MOST_RUNS_AT_ONCE: usize = 4;

pub struct DamageMeter<'a> {
    pub pass: &'a Pass<'a>,
    pub runner: &'a dyn ModelRunner,
    pub uses: &'a [WeightUse],
    pub groups: &'a [WeightGroup],
    pub calibrated: CalibratedWeights,
    pub samples: usize,
}

/// Some values, and what they are in the fp32 model.
struct Reference {
    values: Vec<ValueId>,
    tensors: Vec<SpilledValue>,
}

impl DamageMeter<'_> {
    /// One for each group: the sum over all outputs of the KL divergence for logits, and of the squared relative
    /// error for others.
    pub fn damages(&self) -> Result<Vec<f64>> {
        let graph = &self.pass.graph;
        let blocks = residual_blocks(graph, self.uses, self.groups);
        let mut stages = Stages::new(self.runner, SampleRuns::first(self.samples));
        let outputs = self.reference(&stages, judged_outputs(graph))?;
        let mut later = Vec::from_iter(blocks.iter().filter_map(|block| block.sum));
        later.extend(&outputs.values);

        let mut damages = vec![0.0; self.groups.len()];
        let mut done = 0;
        for stretch in blocks.chunks(blocks.len().div_ceil(STRETCHES)) {
            let inner = stretch.iter().flat_map(|block| &block.inner_groups);
            let inner = Vec::from_iter(inner.copied());
            let together = self.damage_at_outputs(&stages, &inner, &outputs)?;
            for block in stretch {
                self.measure_block(&stages, block, &outputs, &mut damages)?;
                if block.sum.is_some() {
                    let sum = later.remove(0);
                    stages.run(graph, &[sum], &later, |_| Summary::Whole, |_, _| Ok(()))?;
                }
                done += block.inner_groups.len() + block.open_groups.len();
                (self.pass.progress)(done as u64, self.groups.len() as u64);
            }
            let total: f64 = inner.iter().map(|group| damages[*group]).sum();
            for group in inner {
                damages[group] *= together / total.max(f64::MIN_POSITIVE);
            }
        }
        // JSON has neither NaN nor infinity.
        Ok(damages
            .into_iter()
            .map(|damage| damage.min(f64::MAX))
            .collect())
    }

    /// Gives an open group its damage, and an inner one its error in the block.
    fn measure_block(
        &self,
        stages: &Stages,
        block: &ResidualBlock,
        outputs: &Reference,
        damages: &mut [f64],
    ) -> Result<()> {
        for group in &block.open_groups {
            damages[*group] = self.damage_at_outputs(stages, &[*group], outputs)?;
        }
        let Some(sum) = block.sum else {
            return Ok(());
        };
        let reference = self.reference(stages, vec![sum])?;
        let threads = self.pass.tensors.pool.current_num_threads();
        for batch in block.inner_groups.chunks(threads.min(MOST_RUNS_AT_ONCE)) {
            let errors = side_by_side(batch, |group| {
                let mut error = 0.0;
                self.compare(stages, &[*group], &reference, |exact, quantized| {
                    error += error_by_rows(&exact[0], &quantized[0]);
                })?;
                Ok(error)
            });
            for (group, error) in batch.iter().zip(errors) {
                damages[*group] = error?;
            }
        }
        Ok(())
    }

    fn damage_at_outputs(
        &self,
        stages: &Stages,
        groups: &[usize],
        outputs: &Reference,
    ) -> Result<f64> {
        if groups.is_empty() {
            return Ok(0.0);
        }
        let mut comparison = Comparison::default();
        self.compare(stages, groups, outputs, |exact, quantized| {
            let real = Vec::from_iter(exact.iter().filter(|output| output.is_real()).cloned());
            comparison.add(&real, quantized, &Padding::default());
        })?;
        let mut damage = 0.0;
        for output in comparison.finish().outputs {
            damage += match output.kl {
                Some(divergence) if output.name.ends_with("logits") => divergence,
                _ => output.relative_error.powi(2),
            };
        }
        Ok(damage)
    }

    /// For each sample, `visit` gets the reference, and the same values with these groups quantized.
    fn compare(
        &self,
        stages: &Stages,
        groups: &[usize],
        reference: &Reference,
        mut visit: impl FnMut(&[Tensor], &[Tensor]),
    ) -> Result<()> {
        let probe = self.with_quantized(groups)?;
        stages.look_ahead(&probe, &reference.values, &mut |sample, quantized| {
            let exact = reference.tensors.iter().map(|tensor| tensor.get(sample));
            visit(&exact.collect::<Result<Vec<_>>>()?, &quantized);
            Ok(())
        })
    }

    fn with_quantized(&self, groups: &[usize]) -> Result<Graph> {
        let positions = groups.iter().flat_map(|group| &self.groups[*group].uses);
        let forms = BTreeSet::from_iter(positions.map(|position| self.uses[*position].blocks));
        let mut probe = self.pass.graph.clone();
        for blocks in forms {
            let tensors = calibrated_or_rounded(self.pass, &self.calibrated, blocks)?;
            replace::in_probe(&mut probe, self.pass.tensors, self.uses, blocks, tensors)?;
        }
        Ok(probe)
    }

    fn reference(&self, stages: &Stages, values: Vec<ValueId>) -> Result<Reference> {
        let tensors = values.iter().map(|_| self.runner.new_spilled_value());
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        stages.look_ahead(&self.pass.graph, &values, &mut |sample, results| {
            for (spilled, result) in tensors.iter().zip(&results) {
                spilled.put(sample, result)?;
            }
            Ok(())
        })?;
        Ok(Reference { values, tensors })
    }
}

/// A decoder's keys and values matter only through its logits, which they would outweigh.
fn judged_outputs(graph: &Graph) -> Vec<ValueId> {
    let all = &graph[ScopeId::MAIN].outputs;
    let mut judged = all.clone();
    judged.retain(|output| !is_present(&graph[*output].name));
    if judged.is_empty() {
        all.clone()
    } else {
        judged
    }
}

/// The sum of each row's squared relative error. A norm follows, so that a loud row counts no more than another.
fn error_by_rows(exact: &Tensor, quantized: &Tensor) -> f64 {
    let width = exact.shape.last().copied().unwrap_or(1).max(1);
    let (exact, quantized) = (exact.numbers(), quantized.numbers());
    let mut total = 0.0;
    for (exact, quantized) in exact.chunks(width).zip(quantized.chunks(width)) {
        let size: f64 = exact.iter().map(|value| value * value).sum();
        let error: f64 = exact
            .iter()
            .zip(quantized)
            .map(|(a, b)| (a - b) * (a - b))
            .sum();
        if size > 0.0 && size.is_finite() {
            // This also turns NaN into a whole row's error.
            total += (error / size).min(1.0);
        }
    }
    total
}
