//! How an op runs a model on its step's calibration data. The engine provides this.

use anyhow::{Context, Result};

use crate::digest::Digest;
use crate::runtime::{Reading, SpilledValue, Tensor};

/// Takes the positions of the questions that have no cached answer, and gives an answer for each.
pub type Measure<'a> = &'a mut dyn FnMut(&[usize]) -> Result<Vec<Vec<u8>>>;

pub type VisitOutputs<'a> = &'a mut dyn FnMut(usize, Vec<Tensor>) -> Result<()>;

#[derive(Clone, Copy)]
pub struct SampleRuns<'a> {
    /// The most samples to run.
    pub limit: usize,
    /// These feed the model's last inputs.
    pub spilled: &'a [&'a SpilledValue],
    /// What is wanted of the outputs. If this is empty, all are wanted whole.
    pub readings: &'a [Reading],
    /// Lets the runtime keep a second copy of each weight, as its faster kernels need.
    pub packs_weights: bool,
}

impl SampleRuns<'_> {
    pub const ALL: Self = Self {
        limit: usize::MAX,
        spilled: &[],
        readings: &[],
        packs_weights: false,
    };

    pub fn first(limit: usize) -> Self {
        Self { limit, ..Self::ALL }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum SampleShare {
    All,
    /// Those that a [`Judge`](super::judge::Judge) does not set aside.
    ForFitting,
}

/// Models are encoded and canonical.
pub trait ModelRunner: Sync {
    /// Identifies a question about the step's input model, its data and the runtime. A question has a
    /// version in it, which rises when the answer would change.
    fn question_key(&self, question: &str) -> Result<Digest>;

    /// The answers to questions, from the cache or else from `measure`.
    fn remember(&self, questions: &[String], measure: Measure) -> Result<Vec<Vec<u8>>>;

    /// Calls `visit` with the index and the outputs of each sample, in order.
    fn run(&self, model: &[u8], runs: SampleRuns, visit: VisitOutputs) -> Result<()>;

    /// The runner that a step would have which starts from `model`, and has only a share of the samples.
    fn starting_from(&self, model: &[u8], share: SampleShare) -> Box<dyn ModelRunner + '_>;

    fn new_spilled_value(&self) -> Result<SpilledValue>;

    /// The size of the files that the step would publish.
    fn published_bytes(&self, model: &[u8]) -> Result<u64>;

    fn passes_gate(&self, model: &[u8]) -> Result<bool>;
}

/// For work that cannot be done without samples.
pub fn required_runner(runner: Option<&dyn ModelRunner>) -> Result<&dyn ModelRunner> {
    runner.context("the step has no `calibration`")
}
