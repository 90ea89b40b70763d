//! How an op runs a model on its step's calibration data. The engine provides this.

use anyhow::Result;

use crate::digest::Digest;
use crate::runtime::{OutputTensor, SpilledValue};

/// Takes the positions of the questions that have no cached answer, and gives an answer for each.
pub type Measure<'a> = &'a mut dyn FnMut(&[usize]) -> Result<Vec<Vec<u8>>>;

/// Models are encoded and canonical.
pub trait ModelRunner: Sync {
    /// Identifies a question about the step's input model, its data and the runtime. A question has a
    /// version in it, which rises when the answer would change.
    fn question_key(&self, question: &str) -> Result<Digest>;

    /// The answers to questions, from the cache or else from `measure`.
    fn remember(&self, questions: &[String], measure: Measure) -> Result<Vec<Vec<u8>>>;

    /// Calls `visit` with the index and outputs of up to `limit` samples, in order. `spilled` feeds
    /// the model's last inputs.
    fn run(
        &self,
        model: &[u8],
        limit: usize,
        spilled: &[&SpilledValue],
        visit: &mut dyn FnMut(usize, Vec<OutputTensor>) -> Result<()>,
    ) -> Result<()>;

    fn new_spilled_value(&self) -> Result<SpilledValue>;

    /// The size of the files that the step would publish.
    fn published_bytes(&self, model: &[u8]) -> Result<u64>;

    fn passes_gate(&self, model: &[u8]) -> Result<bool>;
}
