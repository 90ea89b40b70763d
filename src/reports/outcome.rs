//! What a build tells its caller when it ends. The serialised names are those of `--json`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::decoding::WordErrors;
use crate::onnx::{Interface, Port};
use crate::ops::{Coverage, TrialReport};
use crate::publish::Findings;
use crate::recipe::Recipe;
use crate::runtime::{Latency, Measurement};

/// Of one recipe.
#[derive(Default)]
pub struct Report {
    pub out: PathBuf,
    pub steps: Vec<StepReport>,
    pub outputs: Vec<OutputReport>,
    /// What the build removed from the output folder, and what is stale there.
    pub findings: Findings,
    pub errors: Vec<anyhow::Error>,
}

impl Report {
    /// Of a build that could not start.
    pub fn of_error(error: anyhow::Error) -> Self {
        Self {
            errors: vec![error],
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Built,
    Cached,
    Failed,
    /// Not run: because of a failure elsewhere, or because this is a dry run.
    Skipped,
}

#[derive(Clone, Serialize)]
pub struct StepReport {
    #[serde(skip)]
    pub label: String,
    pub recipe: String,
    /// Empty for a command with `outputs`.
    pub model: String,
    pub step: String,
    pub op: &'static str,
    pub status: Status,
    /// Why the step ran, would run, or did not.
    pub reason: String,
    pub seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<Coverage>,
    /// About the size of the result as one file.
    pub bytes: Option<u64>,
    /// The size of the fp32 model with its data.
    pub source_bytes: Option<u64>,
    #[serde(flatten)]
    pub interface: Option<Interface>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verify: Option<Verdict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency: Option<Latency>,
    /// What is wrong with the result although it did not fail, and what to do.
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<TrialReport>,
}

impl StepReport {
    /// Of a step that has not run.
    pub fn new(recipe: &Recipe, model: &str, step: &str, op: &'static str) -> Self {
        let separator = if model.is_empty() { "" } else { ":" };
        Self {
            label: format!("{}{model}{separator}{step}", recipe.prefix),
            recipe: recipe.name(),
            model: model.to_owned(),
            step: step.to_owned(),
            op,
            status: Status::Skipped,
            reason: "the build stopped at a failure".to_owned(),
            seconds: 0.0,
            weights: None,
            bytes: None,
            source_bytes: None,
            interface: None,
            verify: None,
            latency: None,
            warnings: Vec::new(),
            notes: Vec::new(),
            trials: Vec::new(),
        }
    }

    pub fn fail(&mut self, error: &anyhow::Error) {
        self.status = Status::Failed;
        self.reason = format!("{error:#}");
    }
}

/// What a gate found.
#[derive(Clone, Serialize)]
pub struct Verdict {
    pub passed: bool,
    /// Whether the figures came from the cache, with no model run.
    pub cached: bool,
    /// Absent if only the user's program judged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runtime: Option<String>,
    #[serde(flatten)]
    pub measurement: Measurement,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub word_errors: Option<WordErrors>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spectral_distance: Option<SpectralDistance>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<ProgramVerdict>,
    pub checks: Vec<LimitCheck>,
    /// Present if the gate limits it. The step's report shows it.
    #[serde(skip)]
    pub latency: Option<Latency>,
}

/// That of a gate which has looked at nothing yet.
impl Default for Verdict {
    fn default() -> Self {
        Self {
            passed: true,
            cached: true,
            runtime: None,
            measurement: Measurement::default(),
            word_errors: None,
            spectral_distance: None,
            run: None,
            checks: Vec::new(),
            latency: None,
        }
    }
}

/// In decibels.
#[derive(Clone, Serialize, Deserialize)]
pub struct SpectralDistance {
    pub output: String,
    /// Beyond `noise`.
    pub distance: f64,
    /// Between two runs of the fp32 model.
    pub noise: f64,
    pub samples: usize,
    pub in_true_half_precision: bool,
}

/// What a gate's `run` said.
#[derive(Clone, Serialize)]
pub struct ProgramVerdict {
    pub passed: bool,
    /// The JSON that it printed.
    pub report: Option<Map<String, Value>>,
    /// Its exit status and its last lines.
    #[serde(skip)]
    pub ending: String,
    #[serde(skip)]
    pub is_cached: bool,
}

#[derive(Clone, Serialize)]
pub struct LimitCheck {
    /// The recipe's key, which starts with `min_` or `max_`.
    pub limit: &'static str,
    pub output: Option<String>,
    pub measured: f64,
    pub required: f64,
    pub passed: bool,
}

/// One file in the output folder.
#[derive(Clone, Serialize)]
pub struct OutputReport {
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    pub bytes: u64,
    /// Whether this run wrote the file or, in a dry run, would.
    pub written: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// Absent for a file that is not part of a model.
    #[serde(flatten)]
    pub origin: Option<OutputOrigin>,
}

#[derive(Clone, Serialize)]
pub struct OutputOrigin {
    pub model: String,
    pub step: String,
    pub status: Status,
    pub is_data_file: bool,
}

fn lossy<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// Where one step's error comes from.
#[derive(Clone, Serialize)]
pub struct Ranking {
    pub model: String,
    pub step: String,
    /// Worst first.
    pub nodes: Vec<RankedNode>,
    /// Of the output that suffers most from the whole step.
    pub relative_error: f64,
    /// Each lowers that error, on top of those before it.
    pub options: Vec<SuggestedOptions>,
}

#[derive(Clone, Serialize)]
pub struct SuggestedOptions {
    pub set: Map<String, Value>,
    pub relative_error: f64,
    /// The step has none, so the ranking's own samples stood in.
    pub needs_calibration: bool,
}

#[derive(Clone, Serialize)]
pub struct RankedNode {
    pub node: String,
    pub op: String,
    /// The size of its weights in float.
    pub weight_bytes: u64,
    /// Of the output that suffers most when only this node is converted.
    pub relative_error: f64,
    pub cosine: f64,
}

/// The feeds of one model, as `qbuild samples` wrote them.
#[derive(Clone, Serialize)]
pub struct WrittenSamples {
    pub model: String,
    pub step: String,
    #[serde(serialize_with = "lossy")]
    pub folder: PathBuf,
    /// Those of the first sample, with their shapes in it.
    pub inputs: Vec<Port>,
    pub samples: Vec<WrittenSample>,
}

#[derive(Clone, Serialize)]
pub struct WrittenSample {
    pub file: String,
    /// What it was made from.
    pub origin: String,
}
