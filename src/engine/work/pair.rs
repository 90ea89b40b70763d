//! Runs a result beside its fp32 model, for its errors or for its time.

use std::time::Duration;

use anyhow::{Context, Result};

use super::comparing::{FP32_FAILS, IN_TRUE_HALF, compare};
use super::feeds::for_each_feed;
use super::staged::OpenModel;
use crate::digest::Digest;
use crate::engine::inputs::{ArtifactStorage, SampleSet};
use crate::engine::session::Session;
use crate::onnx::with_float_ports;
use crate::runtime::{Latency, LoadedModel, Measurement, Purpose, Tensor, with_rounded_halves};
use crate::targets::Target;

/// Raise this when the same models and data would measure differently.
const METHOD_VERSION: u32 = 2;
const TIMING_PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub struct ModelPair<'a> {
    /// The fp32 model.
    pub source: ArtifactStorage<'a>,
    pub result: Digest,
    pub label: &'a str,
    pub target: Option<Target>,
}

impl<'a> ModelPair<'a> {
    /// The cache key of a question about the result.
    pub fn key(&self, question: &impl serde::Serialize) -> Result<Digest> {
        let runtime = self.source.session.runtime()?.digest();
        let parts = (METHOD_VERSION, runtime, self.result, question);
        if self.is_simulated() {
            return Ok(Digest::of_json(&(parts, "simulated"))?);
        }
        Ok(Digest::of_json(&parts)?)
    }

    /// The integer kernels of a CPU may saturate where an accelerator's do not, so its file runs node by node in float.
    fn is_simulated(&self) -> bool {
        self.target
            .is_some_and(|target| target.platform.is_accelerator())
    }

    pub fn purpose_of_result(&self, threads: usize) -> Purpose {
        if self.is_simulated() {
            Purpose::Unoptimized(threads)
        } else {
            Purpose::Deploy(threads)
        }
    }

    /// The encoded result, made to take and give floats wherever the fp32 model does.
    pub fn read_result(&self) -> Result<Vec<u8>> {
        let store = &self.source.session.store;
        with_float_ports(store.read(self.result)?, || {
            store.read(self.source.artifact.digest)
        })
    }

    pub fn open_source(&self, threads: usize) -> Result<OpenModel<'a>> {
        OpenModel::deployed(self.source, self.source.artifact.digest, threads)
            .context("cannot measure against the fp32 model")
    }

    pub fn open_result(&self, threads: usize) -> Result<OpenModel<'a>> {
        OpenModel::new(
            self.source,
            &self.read_result()?,
            self.purpose_of_result(threads),
        )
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
        if let Some(rounded) = with_rounded_halves(&self.read_result()?)? {
            let purpose = Purpose::Unoptimized(session.options.jobs);
            let in_half = OpenModel::new(self.source, &rounded, purpose)
                .and_then(|mut model| measure(&mut model))
                .context(IN_TRUE_HALF)?;
            measurement.worsen(&in_half, IN_TRUE_HALF);
        }
        Ok(measurement)
    }

    /// On the first sample.
    pub fn time(&self, samples: &SampleSet) -> Result<Latency> {
        let session = self.source.session;
        let mut reference = self.open_source(1)?;
        let mut candidate = OpenModel::new(self.source, &self.read_result()?, Purpose::Deploy(1))?;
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
