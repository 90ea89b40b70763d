//! How an op has its candidates measured against the fp32 model. The engine provides this.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::remarks::LimitedFigure;

/// With fewer calibration samples, none is set aside.
pub const MIN_SAMPLES_TO_SPLIT: usize = 4;

/// A larger model is slow to load in float, and is never in memory beside a candidate.
pub const LARGE_MODEL_BYTES: u64 = 1 << 30;

/// A model that does not load or run, with the cause.
pub type Refusal = String;

/// Models are encoded and canonical.
pub trait Judge: Sync {
    fn samples(&self) -> &SampleFacts;

    /// On the samples that are set aside.
    fn error(&self, model: &[u8]) -> Result<Result<LimitedFigure, Refusal>>;

    /// A quick measure of the error, on a few of the other samples. Those of independent faults add up.
    fn damage(&self, model: &[u8]) -> Result<f64>;

    /// How often a search should ask for [`Self::damage`] at most.
    fn affordable_trials(&self) -> usize;

    /// On this CPU, as a ratio to the fp32 model's.
    fn time(&self, model: &[u8]) -> Result<f64>;

    fn max_latency(&self) -> Option<f64>;

    /// An output in which no error would show.
    fn opaque_output(&self) -> Option<&str>;

    /// Whether the step's gate says what is good enough.
    fn follows_gate(&self) -> bool;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SampleFacts {
    /// Those beyond what a judge has use for are not counted.
    pub count: usize,
    /// Of each input that has the same in all of those samples.
    pub shapes: BTreeMap<String, Vec<usize>>,
}
