//! What a build tells its caller, as it runs and when it ends.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use serde::Serialize;

use crate::onnx::Interface;
use crate::ops::Coverage;
use crate::recipe::Recipe;
use crate::runtime::Measurement;

pub trait Observer: Sync {
    fn notify(&self, event: Event);
}

pub enum Event<'a> {
    Download {
        file: &'a str,
        done: u64,
        total: u64,
    },
    /// Reading a source, building a step or writing an output has got this far, in bytes.
    Progress {
        task: &'a str,
        done: u64,
        total: u64,
    },
    Ended {
        task: &'a str,
    },
    /// Another build is doing the same work.
    Waiting {
        task: &'a str,
    },
    /// A model is being run, because the cache does not have the answer.
    Measuring {
        task: &'a str,
    },
    Installing {
        version: &'a str,
        folder: &'a std::path::Path,
    },
    Submitted {
        task: &'a str,
        job: &'a str,
    },
    /// The lock file has changed in this way.
    Locked(&'a str),
    Step(&'a StepReport),
    Warning(&'a str),
}

#[derive(Default)]
pub struct Report {
    pub out: PathBuf,
    /// The files and folders that decide the outputs. Some may not exist.
    pub read: BTreeSet<PathBuf>,
    pub steps: Vec<StepReport>,
    pub outputs: Vec<OutputReport>,
    pub errors: Vec<anyhow::Error>,
}

impl Report {
    /// Counts as this pass's work what an earlier one did before it met a damaged cache.
    pub(super) fn credit(&mut self, earlier: &Self) {
        let built: HashSet<&str> = earlier
            .steps
            .iter()
            .filter(|step| step.status == Status::Built)
            .map(|step| &*step.label)
            .collect();
        for step in self
            .steps
            .iter_mut()
            .filter(|step| step.status == Status::Cached && built.contains(&*step.label))
        {
            step.status = Status::Built;
            let origins = self
                .outputs
                .iter_mut()
                .filter_map(|output| output.origin.as_mut());
            origins
                .filter(|origin| origin.model == step.model && origin.step == step.step)
                .for_each(|origin| origin.status = Status::Built);
        }
        for output in &mut self.outputs {
            output.written |= earlier
                .outputs
                .iter()
                .any(|other| other.written && other.path == output.path);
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
    /// About the size of the result as one file, and that of the fp32 model with its data.
    pub bytes: Option<u64>,
    pub source_bytes: Option<u64>,
    #[serde(flatten)]
    pub interface: Option<Interface>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verify: Option<Verdict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency: Option<Latency>,
}

impl StepReport {
    /// Of a step that has not run.
    pub(super) fn new(recipe: &Recipe, model: &str, step: &str, op: &'static str) -> Self {
        Self {
            label: format!(
                "{}{model}{}{step}",
                recipe.prefix,
                if model.is_empty() { "" } else { ":" }
            ),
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
        }
    }
}

#[derive(Clone, Serialize)]
pub struct Verdict {
    pub passed: bool,
    /// Whether the figures came from the cache, with no model run.
    pub cached: bool,
    pub runtime: String,
    #[serde(flatten)]
    pub measurement: Measurement,
    pub checks: Vec<Check>,
}

#[derive(Clone, Serialize)]
pub struct Check {
    /// The recipe's key, which starts with `min_` or `max_`.
    pub limit: &'static str,
    pub output: Option<String>,
    pub measured: f64,
    pub required: f64,
    pub passed: bool,
}

impl Check {
    pub fn new(limit: &'static str, output: Option<String>, measured: f64, required: f64) -> Self {
        let passed = if limit.starts_with("min_") {
            measured >= required
        } else {
            measured <= required
        };
        Self {
            limit,
            output,
            measured,
            required,
            passed,
        }
    }
}

#[derive(Clone, Serialize)]
pub struct Latency {
    pub source_ms: f64,
    pub ms: f64,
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
    pub origin: Option<Origin>,
}

#[derive(Clone, Serialize)]
pub struct Origin {
    pub model: String,
    pub step: String,
    pub status: Status,
    pub is_data_file: bool,
}

fn lossy<S: serde::Serializer>(path: &std::path::Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// Reports progress under one name, until it is dropped.
pub struct Activity<'a> {
    observer: &'a dyn Observer,
    task: String,
}

impl<'a> Activity<'a> {
    pub fn start(observer: &'a dyn Observer, task: String) -> Self {
        let activity = Self { observer, task };
        activity.progress(0, 0);
        activity
    }

    pub fn progress(&self, done: u64, total: u64) {
        self.observer.notify(Event::Progress {
            task: &self.task,
            done,
            total,
        });
    }
}

impl Drop for Activity<'_> {
    fn drop(&mut self) {
        self.observer.notify(Event::Ended { task: &self.task });
    }
}
