//! What an op is: options, and a pass from one encoded model to another.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::coverage::Coverage;
use super::judge::Judge;
use super::options::OptionError;
use super::program::Command;
use super::remarks::Remarks;
use super::runner::ModelRunner;
use super::shared::selection::Selection;
use crate::onnx::Node;
use crate::targets::Target;
use crate::tensors::Evaluator;

/// An op with its options.
pub trait Op: Send + Sync {
    /// Rejects what the types cannot, and gives options that mean the same one spelling, and so one
    /// cache key.
    fn normalize(&mut self) -> Result<(), OptionError> {
        Ok(())
    }

    fn calibration(&self) -> Calibration {
        Calibration::Unused
    }

    /// What the op tunes its result to meet.
    fn goal(&self) -> Option<Goal> {
        None
    }

    /// The nodes that the op may change. Only the ops that convert weights have one.
    fn selection(&self) -> Option<Selection<'_>> {
        None
    }

    /// The outside program that does the op's work, if there is one.
    fn command(&self) -> Option<&Command> {
        None
    }

    /// Whether the op adds error at a node that has no weight.
    fn changes_without_weights(&self, _node: &Node) -> bool {
        false
    }

    /// Whether this `target` can change the op's result.
    fn adapts_to(&self, _target: Target) -> bool {
        false
    }

    /// What to expect of a result, and what to try if it measures badly. `None` for an op that loses nothing.
    fn advice(&self) -> Option<Advice> {
        None
    }

    /// Where the result must run if the step has no `target`.
    fn default_target(&self) -> Option<Target> {
        None
    }

    /// Other values for some options, which often make a result more accurate.
    fn alternatives(&self) -> Vec<Value> {
        Vec::new()
    }

    /// Takes an encoded canonical model.
    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted>;
}

/// An op with these options, checked and normalized.
pub fn from_options<T: Op + DeserializeOwned>(options: Value) -> Result<T, OptionError> {
    let mut op: T = OptionError::deserialize(options)?;
    op.normalize()?;
    Ok(op)
}

pub struct Converted {
    /// An encoded canonical model.
    pub model: Vec<u8>,
    /// Present for the ops that convert weights.
    pub coverage: Option<Coverage>,
    pub remarks: Remarks,
}

impl Converted {
    /// Of an op that has nothing to report.
    pub fn plain(model: Vec<u8>) -> Self {
        Self {
            model,
            coverage: None,
            remarks: Remarks::default(),
        }
    }
}

/// Each cure can follow the word "try".
pub struct Advice {
    /// The relative error up to which an output is usual for the op.
    pub usual_error: f64,
    pub cure_for_errors: &'static str,
    /// `None` if the op is not meant for speed on a CPU.
    pub cure_for_slowness: Option<&'static str>,
    /// For a result that has nearly the size of its source.
    pub cure_for_size: &'static str,
}

impl Advice {
    pub const HALF_ERROR: f64 = 0.05;
    pub const EIGHT_BIT_ERROR: f64 = 0.14;
    pub const FOUR_BIT_ERROR: f64 = 0.3;
}

/// A result's share of its source's size, if that is so large that it was not worth making.
pub fn share_if_hardly_smaller(bytes: u64, source_bytes: u64) -> Option<f64> {
    /// In a smaller model the graph itself can outweigh the weights.
    const MIN_JUDGED_BYTES: u64 = 32 << 10;
    const HARDLY_SMALLER: f64 = 0.9;
    let share = bytes as f64 / source_bytes as f64;
    (source_bytes >= MIN_JUDGED_BYTES && share >= HARDLY_SMALLER).then_some(share)
}

/// What an op does with a step's `calibration`.
#[derive(PartialEq)]
pub enum Calibration {
    Unused,
    Optional,
    Required,
}

/// A part of the step, beyond the op's options, that decides the result.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// The size of the published files, and so their layout.
    Size,
    /// The gate, on its own data.
    Gate,
    /// The gate's limits or else the usual ones, on calibration samples.
    Quality,
}

/// Writes an encoded model out for a command, runs that, and reads the model that it wrote.
pub type RunCommand<'a> = &'a (dyn Fn(&Command, &[u8]) -> Result<Vec<u8>> + Sync);

/// All that an op can use besides its model. An op runs on a thread of its own, which may wait.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub tensors: Evaluator<'a>,
    /// Present if the step has `calibration`.
    pub runner: Option<&'a dyn ModelRunner>,
    /// Present if the step has `calibration`, and the op's goal is [`Goal::Quality`].
    pub judge: Option<&'a dyn Judge>,
    /// Present if the step has one, and the op adapts to it.
    pub target: Option<Target>,
    pub run_command: RunCommand<'a>,
    /// Takes the work done so far, and its total.
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<'a> Context<'a> {
    /// For an op that runs neither a model nor a command.
    pub fn plain(tensors: Evaluator<'a>) -> Self {
        Self {
            tensors,
            runner: None,
            judge: None,
            target: None,
            run_command: &|_, _| anyhow::bail!("no command can run here"),
            progress: &|_, _| (),
        }
    }
}
