//! What came of a build.

use std::path::PathBuf;

use crate::reports::{LimitCheck, OutputReport, Report, Status, StepReport, Verdict};
use crate::runtime::OutputError;

/// What a build that succeeded did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Built {
    /// Each step, after the one that it starts from.
    pub steps: Vec<Step>,
    /// Every published file, data files too.
    pub outputs: Vec<Output>,
    /// What the command would have printed as warnings.
    pub warnings: Vec<String>,
}

/// One step for one model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// Empty for a command with `outputs`.
    pub model: String,
    /// The step's name in the recipe.
    pub name: String,
    /// Whether its result came from a cache.
    pub is_cached: bool,
    /// Whether it has a result. Only among an error's steps can one have failed, or not have run.
    pub has_result: bool,
    /// What its gate found, if it has one and that has run.
    pub gate: Option<Gate>,
    /// What is wrong with its result, although it did not fail.
    pub warnings: Vec<String>,
}

/// A step's result, held against its fp32 model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gate {
    /// Whether the result met every limit.
    pub passed: bool,
    /// How many samples the outputs were compared on.
    pub samples: usize,
    /// Empty if the gate has no data, or limits only words or sound.
    pub outputs: Vec<OutputFigures>,
    /// Each limit with its figure. Word errors, accuracy, sound and latency are found here.
    pub checks: Vec<Check>,
}

/// How far one output of a model is from the fp32 model's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutputFigures {
    /// The output's name in the model.
    pub name: String,
    /// The cosine between all its values, over all samples.
    pub cosine: f64,
    /// The norm of the difference, over the norm of the fp32 values.
    pub relative_error: f64,
    /// The largest difference.
    pub max_abs_diff: f64,
    /// The mean KL divergence over the last axis. Whole numbers and single scores have none.
    pub kl: Option<f64>,
    /// The share of rows with the same largest entry. A single score has none.
    pub top1_agreement: Option<f64>,
}

/// One limit of a gate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// The recipe's key, such as `min_cosine`.
    pub limit: String,
    /// The model's output that it applies to, if it is one.
    pub output: Option<String>,
    /// The figure.
    pub measured: f64,
    /// The limit's value.
    pub required: f64,
    /// Whether the figure is within it.
    pub passed: bool,
}

/// A file in the output folder.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// The output folder, then the file's name.
    pub path: PathBuf,
    /// The file's size.
    pub bytes: u64,
}

impl Built {
    pub(super) fn of(report: &Report, warnings: Vec<String>) -> Self {
        Self {
            steps: report.steps.iter().map(Step::of).collect(),
            outputs: report.outputs.iter().map(Output::of).collect(),
            warnings,
        }
    }
}

impl Step {
    pub(super) fn of(report: &StepReport) -> Self {
        Self {
            model: report.model.clone(),
            name: report.step.clone(),
            is_cached: report.status == Status::Cached,
            has_result: matches!(report.status, Status::Built | Status::Cached),
            gate: report.verify.as_ref().map(Gate::of),
            warnings: report.warnings.clone(),
        }
    }
}

impl Gate {
    fn of(verdict: &Verdict) -> Self {
        let outputs = verdict.measurement.outputs.iter();
        Self {
            passed: verdict.passed,
            samples: verdict.measurement.samples,
            outputs: outputs.map(OutputFigures::of).collect(),
            checks: verdict.checks.iter().map(Check::of).collect(),
        }
    }
}

impl OutputFigures {
    fn of(error: &OutputError) -> Self {
        Self {
            name: error.name.clone(),
            cosine: error.cosine,
            relative_error: error.relative_error,
            max_abs_diff: error.max_abs_diff,
            kl: error.kl,
            top1_agreement: error.top1_agreement,
        }
    }
}

impl Check {
    fn of(check: &LimitCheck) -> Self {
        Self {
            limit: check.limit.to_owned(),
            output: check.output.clone(),
            measured: check.measured,
            required: check.required,
            passed: check.passed,
        }
    }
}

impl Output {
    fn of(report: &OutputReport) -> Self {
        Self {
            path: report.path.clone(),
            bytes: report.bytes,
        }
    }
}
