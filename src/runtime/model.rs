//! A model that a worker has loaded.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::feed::Feed;
use super::library::Runtime;
use super::protocol::{Carried, Purpose, Reading, Reply, Request};
use super::tensor::{Tensor, named};
use super::worker::Worker;
use crate::cancel::CancelToken;
use crate::onnx::DataType;
use crate::samples::InputSpec;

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
    /// What the worker has for each input since the last run.
    held_feeds: Vec<Tensor>,
    timeout: Option<Duration>,
    run_limit: Duration,
    slowest_run: Duration,
}

/// What a result is compared with: a loaded model, or a record of one.
pub trait Reference {
    fn outputs_for(&mut self, feeds: &[Tensor]) -> Result<Vec<Tensor>>;

    fn slowest_run(&self) -> Duration;
}

impl Reference for LoadedModel {
    fn outputs_for(&mut self, feeds: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run(feeds)
    }

    fn slowest_run(&self) -> Duration {
        self.slowest_run
    }
}

impl LoadedModel {
    pub fn load(
        runtime: &Runtime,
        path: &Path,
        purpose: Purpose,
        settings: &WorkerSettings,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let mut worker = Worker::start(settings.program.as_deref(), cancel)?;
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
            held_feeds: Vec::new(),
            timeout: settings.timeout,
            run_limit: LONG_WAIT,
            slowest_run: Duration::ZERO,
        })
    }

    /// From now on, a run that takes far longer than those of `reference` so far counts as hung.
    pub fn keep_pace_with(&mut self, reference: &dyn Reference) {
        self.run_limit = SHORT_WAIT.max(reference.slowest_run() * MAX_SLOWDOWN);
    }

    /// Each input takes the feed of its name, in its own type.
    pub fn run(&mut self, feeds: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run_and_read(feeds, &[])
    }

    /// Without `readings`, this gives all outputs whole.
    pub fn run_and_read(&mut self, feeds: &[Tensor], readings: &[Reading]) -> Result<Vec<Tensor>> {
        // The worker keeps its feeds, so a decoder's steps need not send what the encoder made again and again.
        let held = std::mem::take(&mut self.held_feeds);
        let mut used = Vec::new();
        let mut changed = Vec::new();
        for (position, input) in self.inputs.iter().enumerate() {
            let feed = named(feeds, &input.name).with_context(|| {
                format!(
                    "it has the input `{}`, which the fp32 model lacks",
                    input.name
                )
            })?;
            if !held.get(position).is_some_and(|old| old.is_same(feed)) {
                changed.push(in_type_of(input, feed)?);
            }
            used.push(feed.clone());
        }
        drop(held);
        let outputs = self.run_changed(&changed, readings, &[])?;
        self.held_feeds = used;
        Ok(outputs)
    }

    /// The other inputs keep their last feeds, or get what the last run `carried` to them.
    pub fn run_changed(
        &mut self,
        feeds: &[Tensor],
        readings: &[Reading],
        carried: &[Carried],
    ) -> Result<Vec<Tensor>> {
        self.held_feeds.clear();
        let request = Request::Run {
            readings: readings.to_vec(),
            carried: carried.to_vec(),
        };
        let started = Instant::now();
        let reply = self
            .worker
            .ask(&request, &Vec::from_iter(feeds), self.limit(), RUNNING)?;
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

fn in_type_of(input: &InputSpec, tensor: &Tensor) -> Result<Tensor> {
    if input.data_type() == tensor.element {
        return Ok(tensor.clone());
    }
    let feed = Feed::of(input, &tensor.shape);
    if tensor.is_real() && matches!(feed.element, DataType::Float | DataType::Float16) {
        return Ok(feed.with_computed(&tensor.numbers()));
    }
    let converted = feed.with_reals(&tensor.numbers());
    converted.with_context(|| format!("cannot feed the input {input}"))
}
