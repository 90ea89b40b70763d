//! One feed of a model, as sample data gives it.

use anyhow::Result;

use super::array::Array;

pub struct Sample {
    /// In the order of the model's inputs.
    pub inputs: Vec<Array>,
    pub labels: Option<Labels>,
    /// The share of its rows that are samples. Those after them only fill up a fixed batch.
    pub batch_share: f64,
    /// Its file, and its row or line there.
    pub origin: String,
}

#[derive(Clone)]
pub struct Labels {
    /// Classes, or one-hot rows.
    pub values: Vec<f64>,
    /// How many classes the model must have, if the labels were numbered by their order.
    pub class_count: Option<usize>,
}

impl Labels {
    pub fn new(values: Vec<f64>) -> Self {
        Self {
            values,
            class_count: None,
        }
    }
}

/// What a visitor of samples fails with when it wants no more.
#[derive(Debug, thiserror::Error)]
#[error("no more samples are wanted")]
pub struct Enough;

impl Enough {
    /// Turns an early end into a success.
    pub fn allow(outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if error.is::<Self>() => Ok(()),
            outcome => outcome,
        }
    }
}

pub type VisitSample<'a> = &'a mut dyn FnMut(Sample) -> Result<()>;
