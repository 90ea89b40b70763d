//! What a build tells its caller, as it runs and when it ends.

use std::path::PathBuf;

use serde::Serialize;

use crate::onnx::Interface;
use crate::ops::Coverage;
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
    Step(&'a StepReport),
    Warning(&'a str),
}

#[derive(Default)]
pub struct Report {
    pub steps: Vec<StepReport>,
    pub outputs: Vec<OutputReport>,
    pub errors: Vec<anyhow::Error>,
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
        let passed = if limit.starts_with("min_") { measured >= required } else { measured <= required };
        Self { limit, output, measured, required, passed }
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
        self.observer.notify(Event::Progress { task: &self.task, done, total });
    }
}

impl Drop for Activity<'_> {
    fn drop(&mut self) {
        self.observer.notify(Event::Ended { task: &self.task });
    }
}
