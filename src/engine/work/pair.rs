//! Runs a result beside its fp32 model, for its errors or for its time.

use std::time::Duration;

use anyhow::{Context, Result};

use super::feeds::for_each_feed;
use super::staged::{OpenModel, runtime_digest};
use crate::digest::Digest;
use crate::engine::inputs::{ArtifactStorage, SampleSet};
use crate::engine::session::Session;
use crate::runtime::{
    Comparison, Decoder, Latency, LoadedModel, Measurement, Padding, Purpose, Tensor,
    with_rounded_halves,
};

/// Raise this when the same models and data would measure differently.
const METHOD_VERSION: u32 = 2;
/// A decoder runs this many further steps, after each of this many samples.
const DECODER_STEPS: usize = 8;
const DECODED_SAMPLES: usize = 8;
const TIMING_PATIENCE: Duration = Duration::from_secs(4);
pub const FP32_FAILS: &str = "the fp32 model fails";

#[derive(Clone, Copy)]
pub struct ModelPair<'a> {
    /// The fp32 model.
    pub source: ArtifactStorage<'a>,
    pub result: Digest,
    pub label: &'a str,
}

/// One step of a model.
struct Exchange {
    feeds: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

impl<'a> ModelPair<'a> {
    /// The cache key of a question about the result.
    pub fn key(&self, question: &impl serde::Serialize) -> Result<Digest> {
        let runtime = runtime_digest(&self.source.session.runtime()?);
        let parts = (METHOD_VERSION, runtime, self.result, question);
        Ok(Digest::of_json(&parts)?)
    }

    pub fn open_source(&self, threads: usize) -> Result<OpenModel<'a>> {
        OpenModel::deployed(self.source, self.source.artifact.digest, threads)
            .context("cannot measure against the fp32 model")
    }

    pub fn open_result(&self, threads: usize) -> Result<OpenModel<'a>> {
        OpenModel::deployed(self.source, self.result, threads)
    }

    /// Each figure is the worse of the result as a CPU runs it and, if it has such parts, in true half precision.
    pub fn measure(
        &self,
        reference: &mut OpenModel,
        mut candidate: OpenModel,
        samples: &SampleSet,
        labelled_output: Option<&str>,
    ) -> Result<Measurement> {
        let session = self.source.session;
        let mut measure =
            |model: &mut OpenModel| compare(session, reference, model, samples, labelled_output);
        let mut measurement = measure(&mut candidate)?;
        drop(candidate);
        if let Some(rounded) = with_rounded_halves(&session.store.read(self.result)?)? {
            let purpose = Purpose::Unoptimized(session.options.jobs);
            let in_half = OpenModel::new(self.source, &rounded, purpose)
                .and_then(|mut model| measure(&mut model))
                .context("in true half precision")?;
            measurement.worsen(&in_half, "in true half precision");
        }
        Ok(measurement)
    }

    /// On the first sample.
    pub fn time(&self, samples: &SampleSet) -> Result<Latency> {
        let session = self.source.session;
        let mut reference = self.open_source(1)?;
        let mut candidate = self.open_result(1)?;
        run_first_sample(session, &mut reference.model, &mut candidate.model, samples)?;
        Latency::measure(&mut reference.model, &mut candidate.model, TIMING_PATIENCE)
    }
}

/// Readies both models for timing, and returns the feeds.
pub fn run_first_sample(
    session: &Session,
    reference: &mut LoadedModel,
    candidate: &mut LoadedModel,
    samples: &SampleSet,
) -> Result<Vec<Tensor>> {
    let mut feeds = Vec::new();
    for_each_feed(session, &samples.first(1), &reference.inputs, |first| {
        feeds = first.tensors;
        Ok(())
    })?;
    reference.run(&feeds).context(FP32_FAILS)?;
    candidate.keep_pace_with(reference);
    candidate.run(&feeds)?;
    Ok(feeds)
}

pub fn compare(
    session: &Session,
    reference: &mut OpenModel,
    candidate: &mut OpenModel,
    samples: &SampleSet,
    labelled_output: Option<&str>,
) -> Result<Measurement> {
    let ports = &reference.interface;
    let (reference, candidate) = (&mut reference.model, &mut candidate.model);
    let inputs = reference.inputs.clone();
    let mut comparison = Comparison::default();
    let mut decoded_samples = 0;
    for_each_feed(session, samples, &inputs, |sample| {
        let feeds = sample.tensors;
        let before = reference.run(&feeds).context(FP32_FAILS)?;
        candidate.keep_pace_with(reference);
        let after = candidate.run(&feeds)?;
        let padding = Padding::of(&ports.inputs, &ports.outputs, &feeds, &before);
        comparison.add(&before, &after, &padding);
        if let Some(labels) = &sample.labels {
            comparison.add_labels(&before, &after, labels, sample.batch_share, labelled_output)?;
        }
        if decoded_samples < DECODED_SAMPLES
            && let Some(decoder) = Decoder::of(&inputs, &before)
        {
            decoded_samples += 1;
            let old = Exchange {
                feeds: feeds.clone(),
                outputs: before,
            };
            let new = Exchange {
                feeds,
                outputs: after,
            };
            decode(
                &decoder,
                (reference, old),
                (candidate, new),
                &mut comparison,
            )
            .context("in a step with its own past")?;
        }
        Ok(())
    })?;
    Ok(comparison.finish())
}

/// Each model goes on from its first step with its own past, and both read the fp32 model's tokens.
fn decode(
    decoder: &Decoder,
    (reference, mut old): (&mut LoadedModel, Exchange),
    (candidate, mut new): (&mut LoadedModel, Exchange),
    comparison: &mut Comparison,
) -> Result<()> {
    for _ in 0..DECODER_STEPS {
        let old_feeds = decoder.next_feeds(&old.feeds, &old.outputs, &old.outputs)?;
        let new_feeds = decoder.next_feeds(&new.feeds, &new.outputs, &old.outputs)?;
        let (Some(old_feeds), Some(new_feeds)) = (old_feeds, new_feeds) else {
            break;
        };
        // The model's positions may end here, or its inputs mean something else than their names say.
        let Ok(before) = reference.run(&old_feeds) else {
            break;
        };
        let after = candidate.run(&new_feeds)?;
        comparison.add_later_step(&before, &after);
        old = Exchange {
            feeds: old_feeds,
            outputs: before,
        };
        new = Exchange {
            feeds: new_feeds,
            outputs: after,
        };
    }
    Ok(())
}
