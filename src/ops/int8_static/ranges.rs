//! Chooses the range that each activation's codes will cover.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use rayon::prelude::*;

use super::options::{Int8Static, RangeMethod};
use crate::kernels::extremes::Extremes;
use crate::kernels::histogram;
use crate::onnx::{ScopeId, ValueId};
use crate::ops::shared::observe;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::smoothing::LayerInputs;
use crate::tensors::ValueRange;

pub struct ActivationRanges {
    /// All that the samples reached.
    pub extremes: BTreeMap<ValueId, Extremes>,
    /// The same, less the rare large values that the method clips. A value that was only ever zero has none.
    pub chosen: BTreeMap<ValueId, ValueRange>,
}

impl ActivationRanges {
    /// Runs the model on the calibration data, unless the cache knows the answers.
    pub fn measure(pass: &Pass, options: &Int8Static) -> Result<Self> {
        let extremes = observe::extremes(pass)?;
        let histograms = match options.method {
            RangeMethod::Minmax => BTreeMap::new(),
            RangeMethod::Percentile | RangeMethod::Entropy => observe::histograms(pass, &extremes)?,
        };
        Ok(Self::choose(pass, options, extremes, &histograms))
    }

    /// Takes the ranges of the values that smoothing changed from their channels. None of them is clipped.
    pub fn follow(&mut self, inputs: &LayerInputs) {
        for value in &inputs.changed {
            let channels = inputs.channels[value].iter();
            let ends = Vec::from_iter(channels.flat_map(|channel| [channel.low, channel.high]));
            let seen = self.extremes.entry(*value).or_default();
            (seen.low, seen.high) = (0.0, 0.0);
            seen.add(&ends);
            if seen.reach() > 0.0 {
                self.chosen.insert(*value, clip(*seen, 1.0));
            }
        }
    }

    /// An activation without a histogram keeps its whole range.
    pub fn choose(
        pass: &Pass,
        options: &Int8Static,
        extremes: BTreeMap<ValueId, Extremes>,
        histograms: &BTreeMap<ValueId, Vec<u64>>,
    ) -> Self {
        let outputs: HashSet<&ValueId> = pass.graph[ScopeId::MAIN].outputs.iter().collect();
        let choose_one = |(value, seen): (&ValueId, &Extremes)| {
            let share = match histograms.get(value) {
                Some(counts) => kept_share(options, *seen, counts, outputs.contains(value)),
                None => 1.0,
            };
            (*value, clip(*seen, share))
        };
        let pool = pass.tensors.pool;
        let seen = extremes.par_iter().filter(|(_, seen)| seen.reach() > 0.0);
        let chosen = pool.install(|| seen.map(choose_one).collect());
        Self { extremes, chosen }
    }
}

/// The share of an activation's reach that stays in range.
fn kept_share(options: &Int8Static, seen: Extremes, counts: &[u64], is_output: bool) -> f64 {
    match options.method {
        RangeMethod::Minmax => 1.0,
        RangeMethod::Percentile => histogram::percentile(counts, options.percentile),
        // The rare large values of an output are its answers.
        RangeMethod::Entropy if is_output => 1.0,
        RangeMethod::Entropy => {
            // The histogram is of magnitudes, and negative values take half of the codes.
            let levels = if seen.low < 0.0 { 128 } else { 256 };
            histogram::entropy(counts, levels)
        }
    }
}

fn clip(seen: Extremes, share: f64) -> ValueRange {
    let limit = (f64::from(seen.reach()) * share) as f32;
    ValueRange {
        low: seen.low.max(-limit),
        high: seen.high.min(limit),
    }
}
