//! Looks once at the fp32 model and the samples, before any candidate is judged.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::engine::inputs::SampleSet;
use crate::engine::work::comparing::FP32_FAILS;
use crate::engine::work::feeds::{count_encoded, for_each_feed};
use crate::engine::work::measurements::{Sharing, measure_json};
use crate::engine::work::pair::ModelPair;
use crate::engine::work::staged::OpenModel;
use crate::ops::{MIN_SAMPLES_TO_SPLIT, SampleFacts};
use crate::runtime::Spectrogram;
use crate::samples::{InputSpec, Split};

/// Raise this when the same model and samples would give another profile.
const METHOD_VERSION: u32 = 1;
/// No candidate is judged on more samples.
pub const MOST_JUDGED: usize = 32;
const TIMED_RUNS: usize = 3;

#[derive(Serialize, Deserialize)]
pub struct SourceProfile {
    pub samples: SampleFacts,
    pub inputs: Vec<InputSpec>,
    /// For the first sample, on one thread.
    pub seconds: f64,
    pub has_waveform: bool,
    pub outputs_without_numbers: Vec<String>,
}

impl SourceProfile {
    pub fn of(pair: ModelPair, samples: &SampleSet) -> Result<Self> {
        let key = pair.key(&("profile", METHOD_VERSION, samples.digest()?))?;
        let task = format!("candidates for {}", pair.label);
        measure_json(pair.source.session, key, &task, Sharing::Local, || {
            Self::measure(pair, samples)
        })
    }

    fn measure(pair: ModelPair, samples: &SampleSet) -> Result<Self> {
        let session = pair.source.session;
        let mut source = pair.open_source(1)?;
        let inputs = source.model.inputs.clone();
        let counted = samples.first(2 * MOST_JUDGED);
        let mut shapes: BTreeMap<String, BTreeSet<Vec<usize>>> = BTreeMap::new();
        let mut count = 0;
        let mut has_waveform = false;
        let mut outputs_without_numbers = Vec::new();
        for_each_feed(session, &counted, &inputs, |sample| {
            if count == 0 {
                let outputs = source.model.run(&sample.tensors).context(FP32_FAILS)?;
                let largest = outputs
                    .iter()
                    .filter(|output| output.is_real())
                    .max_by_key(|output| output.element_count());
                has_waveform =
                    largest.is_some_and(|output| Spectrogram::of_reference(output).is_ok());
                let others = outputs.into_iter().filter(|output| !output.has_numbers());
                outputs_without_numbers.extend(others.map(|output| output.name));
            }
            count += 1;
            for feed in sample.tensors {
                shapes.entry(feed.name).or_default().insert(feed.shape);
            }
            Ok(())
        })?;
        shapes.retain(|_, seen| seen.len() == 1);
        Ok(Self {
            samples: SampleFacts {
                count: count_encoded(session, &counted)?.unwrap_or(count),
                shapes: shapes
                    .into_iter()
                    .filter_map(|(name, mut seen)| Some((name, seen.pop_first()?)))
                    .collect(),
            },
            inputs,
            seconds: least_seconds(&mut source)?,
            has_waveform,
            outputs_without_numbers,
        })
    }

    /// All samples, if they are too few to split.
    pub fn half_of(&self, samples: &SampleSet, half: Split) -> SampleSet {
        if self.samples.count < MIN_SAMPLES_TO_SPLIT {
            return samples.clone();
        }
        samples.half(half)
    }
}

/// Of a model that has run once.
pub fn least_seconds(open: &mut OpenModel) -> Result<f64> {
    const SHORTEST: f64 = 1e-6;
    let mut least = f64::INFINITY;
    for _ in 0..TIMED_RUNS {
        least = least.min(open.model.time(1)?);
    }
    Ok(least.max(SHORTEST))
}
