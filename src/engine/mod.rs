//! Runs a recipe: reads the sources, builds the steps whose inputs changed, and publishes the results.

mod action;
mod assemble;
mod content;
mod dataset;
mod gate;
mod guard;
mod inputs;
mod lab;
mod outputs;
mod plan;
mod publish;
mod rank;
mod report;
mod schedule;
mod source;
mod steps;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::de::DeserializeOwned;

pub use rank::{Ranking, rank};
pub use report::{Event, Observer, OutputReport, Report, Status, StepReport};

use crate::digest::Digest;
use crate::recipe::Recipe;
use crate::source::{Hub, HubMode};
use crate::store::{Damaged, Shelf, Store};
use inputs::Inputs;
use outputs::Outputs;
use plan::{Plan, Task};
use steps::Steps;

pub struct Options {
    pub out: PathBuf,
    pub cache: PathBuf,
    /// Each is `STEP` or `MODEL:STEP`. None means everything that is published.
    pub targets: Vec<String>,
    pub jobs: usize,
    pub dry_run: bool,
    pub keep_going: bool,
    pub force: bool,
    /// Looks up hub branches and tags again.
    pub refresh: bool,
    /// Times each result that has sample data.
    pub latency: bool,
    /// Files that the caller will write, and which must not be sources or outputs.
    pub reports: Vec<PathBuf>,
}

/// What every part of one build shares.
struct Session<'a> {
    recipe: &'a Recipe,
    options: &'a Options,
    observer: &'a dyn Observer,
    store: Store,
    hub: Hub<'a>,
    pool: ThreadPool,
    /// Set once the cache proved damaged: from then on, a hit counts only if all its blobs are sound.
    is_wary: AtomicBool,
    /// What this run has measured, which `--force` need not measure again.
    measured: Mutex<HashSet<Digest>>,
}

/// Fails if the build cannot start. Failures after that are in the report.
pub fn build(recipe: &Recipe, options: &Options, observer: &dyn Observer) -> Result<Report> {
    let plan = Plan::new(recipe, &options.targets)?;
    guard::check(recipe, options, None)?;
    let session = Session::new(recipe, options, observer)?;
    let mut report = session.pass(&plan, None)?;
    if let Some(damage) = report.errors.iter().find_map(|error| error.downcast_ref::<Damaged>()) {
        session.warn(format!("{damage}; building it again"));
        session.is_wary.store(true, Ordering::Relaxed);
        report = session.pass(&plan, Some(&report))?;
    }
    Ok(report)
}

impl<'a> Session<'a> {
    fn new(recipe: &'a Recipe, options: &'a Options, observer: &'a dyn Observer) -> Result<Self> {
        let mode = match options {
            Options { dry_run: true, .. } => HubMode::Offline,
            Options { refresh: true, .. } => HubMode::Refresh,
            _ => HubMode::Cached,
        };
        Ok(Self {
            recipe,
            options,
            observer,
            store: Store::open(&options.cache, options.dry_run),
            hub: Hub::new(mode, |file, done, total| observer.notify(Event::Download { file, done, total })),
            pool: ThreadPoolBuilder::new().num_threads(options.jobs).build()?,
            is_wary: AtomicBool::new(false),
            measured: Mutex::default(),
        })
    }

    /// `earlier` is the report of a pass that met a damaged cache.
    fn pass(&self, plan: &Plan, earlier: Option<&Report>) -> Result<Report> {
        let (inputs, mut errors) = Inputs::read(self, plan);
        guard::check(self.recipe, self.options, Some(&inputs))?;
        let steps = Steps::new(self, &inputs, earlier);
        let outputs = Outputs::new(self, &inputs, &steps);
        let unsuitable = errors.is_empty().then(|| outputs.check(&plan.checked).err()).flatten();
        let may_run = unsuitable.is_none() && (errors.is_empty() || self.options.keep_going && plan.checked.is_empty());
        errors.extend(unsuitable);
        if may_run {
            let run = |task: &Task| match *task {
                Task::Step(step) => steps.run(step),
                Task::Verify(step) => steps.verify(step),

                Task::Publish(step) => outputs.publish_model(step),
                Task::Files => outputs.publish_files(),
            };
            // A step can use every core, and a file only one. So steps go first, then files from the largest down.
            let urgency = |task: &Task| match *task {
                Task::Step(_) | Task::Verify(_) => u64::MAX,
                Task::Publish(step) => steps.bytes(step),
                Task::Files => 0,
            };
            let tasks = plan.tasks(self.recipe, &inputs, self.options.keep_going);
            errors.extend(schedule::run(&tasks, self.options.jobs, self.options.keep_going, urgency, run));
            errors.extend(outputs.finish().err());
        }
        // Timing comes last, when nothing else runs.
        if self.options.latency && errors.is_empty() && !self.options.dry_run {
            errors.extend(plan.wanted.iter().try_for_each(|step| steps.time(*step)).err());
        }
        Ok(Report { steps: steps.reports(plan), outputs: outputs.reports(earlier), errors })
    }

    fn is_wary(&self) -> bool {
        self.is_wary.load(Ordering::Relaxed)
    }

    fn warn(&self, message: String) {
        self.observer.notify(Event::Warning(&message));
    }

    /// A damaged record is a warning and a miss.
    fn record<T: DeserializeOwned>(&self, shelf: Shelf, key: Digest) -> Option<T> {
        let record = self.store.record(shelf, key).unwrap_or_else(|error| {
            self.warn(format!("{error}; doing that work again"));
            None
        });
        record.inspect(|_| self.store.touch(shelf, key))
    }
}
