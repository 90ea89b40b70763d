//! A model that a worker has loaded.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::feed::Feed;
use super::library::Runtime;
use super::protocol::{Purpose, Reading, Reply, Request};
use super::tensor::{Tensor, named};
use super::worker::Worker;
use crate::onnx::DataType;
use crate::samples::{InputSpec, Sample};

/// For loading any model, and for a run that there is nothing to compare with.
const LONG_WAIT: Duration = Duration::from_secs(600);
/// A result may take this many times as long as its fp32 model, and always `SHORT_WAIT`.
const MAX_SLOWDOWN: u32 = 200;
const SHORT_WAIT: Duration = Duration::from_secs(30);

const RUNNING: &str = "running the model";
const OUT_OF_TURN: &str = "the model's worker answered another request";

/// Where models run, and for how long.
#[derive(Clone, Default)]
pub struct WorkerSettings {
    /// The `qbuild` program. Without it, models run in this process.
    pub program: Option<PathBuf>,
    /// Replaces every limit on one load or one run.
    pub timeout: Option<Duration>,
}

pub struct LoadedModel {
    worker: Worker,
    pub inputs: Vec<InputSpec>,
    timeout: Option<Duration>,
    run_limit: Duration,
    slowest_run: Duration,
}

impl LoadedModel {
    pub fn load(
        runtime: &Runtime,
        path: &Path,
        purpose: Purpose,
        settings: &WorkerSettings,
    ) -> Result<Self> {
        let mut worker = Worker::start(settings.program.as_deref())?;
        let request = Request::Load {
            library: runtime.opened_as.clone().into(),
            model: path.into(),
            purpose,
        };
        let limit = settings.timeout.unwrap_or(LONG_WAIT);
        let reply = worker.ask(&request, &[], limit, "loading the model")?;
        let Reply::Loaded(inputs) = reply.content else {
            bail!(OUT_OF_TURN);
        };
        Ok(Self {
            worker,
            inputs,
            timeout: settings.timeout,
            run_limit: LONG_WAIT,
            slowest_run: Duration::ZERO,
        })
    }

    /// A sample's arrays as the feeds of this model's first inputs.
    pub fn feeds_from(&self, sample: &Sample) -> Result<Vec<Tensor>> {
        let mut feeds = Vec::new();
        for (array, input) in sample.inputs.iter().zip(&self.inputs) {
            let tensor = feed_for(input, &array.shape).with_numbers(array.numbers());
            feeds.push(tensor.with_context(|| format!("cannot feed the input {input}"))?);
        }
        Ok(feeds)
    }

    /// From now on, a run that takes far longer than those of `reference` so far counts as hung.
    pub fn keep_pace_with(&mut self, reference: &Self) {
        self.run_limit = SHORT_WAIT.max(reference.slowest_run * MAX_SLOWDOWN);
    }

    /// Each input takes the feed of its name, in its own type.
    pub fn run(&mut self, feeds: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run_and_read(feeds, &[])
    }

    /// Without `readings`, this gives all outputs whole.
    pub fn run_and_read(&mut self, feeds: &[Tensor], readings: &[Reading]) -> Result<Vec<Tensor>> {
        let mut fitted = Vec::new();
        for input in &self.inputs {
            let feed = named(feeds, &input.name).with_context(|| {
                format!(
                    "it has the input `{}`, which the fp32 model lacks",
                    input.name
                )
            })?;
            fitted.push(in_type_of(input, feed)?);
        }
        let fitted: Vec<&Tensor> = fitted.iter().map(Cow::as_ref).collect();
        let request = Request::Run {
            readings: readings.to_vec(),
        };
        let started = Instant::now();
        let reply = self.worker.ask(&request, &fitted, self.limit(), RUNNING)?;
        self.slowest_run = self.slowest_run.max(started.elapsed());
        Ok(reply.tensors)
    }

    /// Runs the last feeds again, and gives the mean CPU time of the worker's own thread in seconds.
    pub fn time(&mut self, runs: usize) -> Result<f64> {
        let request = Request::Time { runs };
        match self
            .worker
            .ask(&request, &[], self.limit(), RUNNING)?
            .content
        {
            Reply::Seconds(seconds) => Ok(seconds),
            _ => bail!(OUT_OF_TURN),
        }
    }

    fn limit(&self) -> Duration {
        self.timeout.unwrap_or(self.run_limit)
    }
}

fn feed_for<'a>(input: &'a InputSpec, shape: &'a [usize]) -> Feed<'a> {
    Feed {
        name: &input.name,
        element: DataType::try_from(input.element).unwrap_or(DataType::Undefined),
        shape,
    }
}

fn in_type_of<'a>(input: &InputSpec, tensor: &'a Tensor) -> Result<Cow<'a, Tensor>> {
    let feed = feed_for(input, &tensor.shape);
    if feed.element == tensor.element {
        return Ok(Cow::Borrowed(tensor));
    }
    let converted = feed.with_reals(&tensor.numbers());
    let converted = converted.with_context(|| format!("cannot feed the input {input}"))?;
    Ok(Cow::Owned(converted))
}
