//! Runs recipes: reads the sources, builds the steps whose inputs changed, and publishes the results.

mod inputs;
mod inspect;
mod outputs;
mod plan;
mod rank;
mod report;
mod schedule;
mod session;
mod steps;

use std::path::{Path, PathBuf};

use anyhow::Result;
use petgraph::graph::DiGraph;

pub use inputs::pins::lock;
pub use inspect::{Facts, Inspected, Tally};
pub use outputs::guard::real_folder;
pub use outputs::manifest::{Fault, check_folder};
pub use rank::{Ranking, rank};
pub use report::{Event, Observer, OutputReport, Report, Status, StepReport};
pub use steps::job::{Unreachable, work};
pub use steps::slurm::SlurmOptions;

use crate::recipe::Recipe;
use crate::source::Network;
use crate::store::{Damaged, RemoteOptions};
use inputs::{Inputs, pins};
use outputs::{Outputs, guard};
use plan::{Plan, Task};
use schedule::Slot;
use session::{Session, Shared};
use steps::Steps;

#[derive(Clone, Default)]
pub struct Options {
    pub cache: PathBuf,
    /// Each is `STEP` or `MODEL:STEP`. None means everything that is published.
    pub targets: Vec<String>,
    pub jobs: usize,
    pub dry_run: bool,
    pub keep_going: bool,
    pub force: bool,
    pub network: Network,
    /// Fails rather than change a lock file.
    pub is_locked: bool,
    /// Runs commands that come from a git include.
    pub allows_commands: bool,
    pub remote: Option<RemoteOptions>,
    pub slurm: Option<SlurmOptions>,
    /// Times each result that has sample data.
    pub latency: bool,
    /// Files that the caller will write, and which must not be sources or outputs.
    pub reports: Vec<PathBuf>,
}

impl Options {
    pub fn new(cache: &Path) -> Self {
        Self {
            cache: cache.to_owned(),
            jobs: Self::all_cores(),
            ..Self::default()
        }
    }

    pub fn all_cores() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }
}

/// A recipe, and the folder for its outputs.
pub struct BuildRequest {
    pub recipe: Recipe,
    pub out: PathBuf,
}

/// Builds all orders as one graph, and reports on each. Fails if the build cannot start.
pub fn build(
    orders: &[BuildRequest],
    options: &Options,
    observer: &dyn Observer,
) -> Result<Vec<Report>> {
    let planned = Plan::for_each(orders, &options.targets)?;
    planned
        .iter()
        .try_for_each(|(order, _)| guard::check(order, orders, options, None))?;
    let shared = Shared::new(options, observer)?;
    let jobs: Vec<(Session, Plan)> = planned
        .into_iter()
        .map(|(order, plan)| (shared.session(order), plan))
        .collect();
    // What came from git is checked before any of its commands runs.
    jobs.iter()
        .try_for_each(|(session, _)| pins::keep(session, false))?;
    let mut reports = pass(&shared, &jobs, orders)?;
    let errors = reports.iter().flat_map(|report| &report.errors);
    if let Some(damage) = { errors }.find_map(|error| error.downcast_ref::<Damaged>()) {
        shared.become_wary(damage);
        let earlier = std::mem::replace(&mut reports, pass(&shared, &jobs, orders)?);
        reports
            .iter_mut()
            .zip(&earlier)
            .for_each(|(report, earlier)| report.credit(earlier));
    }
    shared.share();
    Ok(reports)
}

fn pass(shared: &Shared, jobs: &[(Session, Plan)], orders: &[BuildRequest]) -> Result<Vec<Report>> {
    let options = shared.options;
    let (inputs, mut errors): (Vec<Inputs>, Vec<Vec<anyhow::Error>>) = jobs
        .iter()
        .map(|(session, plan)| Inputs::read(session, plan))
        .unzip();
    let mut parts = Vec::new();
    for (((session, plan), inputs), errors) in jobs.iter().zip(&inputs).zip(&errors) {
        guard::check(session.order, orders, options, Some(inputs))?;
        pins::keep(session, errors.is_empty())?;
        parts.push((session, plan, inputs, Steps::new(session, inputs)));
    }
    let outputs: Vec<Outputs> = parts
        .iter()
        .map(|(session, _, inputs, steps)| Outputs::new(session, inputs, steps))
        .collect();
    let mut runnable = Vec::new();
    for (index, ((_, plan), errors)) in jobs.iter().zip(&mut errors).enumerate() {
        let unsuitable = errors
            .is_empty()
            .then(|| outputs[index].check(&plan.checked).err())
            .flatten();
        runnable.extend(
            (unsuitable.is_none() && (errors.is_empty() || plan.checked.is_empty()))
                .then_some(index),
        );
        errors.extend(unsuitable);
    }
    runnable.retain(|_| options.keep_going || errors.iter().all(Vec::is_empty));

    let mut tasks = DiGraph::new();
    for index in runnable.iter().copied() {
        let (session, plan, inputs, _) = &parts[index];
        plan.add_tasks(
            &mut tasks,
            index,
            session.recipe,
            inputs,
            options.keep_going,
        );
    }
    let run = |&(index, task): &(usize, Task), slot: &Slot| match task {
        Task::Step(step) => parts[index].3.run(step, Some(slot)),
        Task::Verify(step) => parts[index].3.verify(step),
        Task::Publish(step) => outputs[index].publish_model(step),
        Task::Files => outputs[index].publish_files(),
    };
    // A step can use every core, and a file only one. So steps go first, then files from the largest down.
    let urgency = |&(index, task): &(usize, Task)| match task {
        Task::Step(_) | Task::Verify(_) => u64::MAX,
        Task::Publish(step) => parts[index].3.bytes(step),
        Task::Files => 0,
    };
    for ((index, _), error) in schedule::run(&tasks, options.jobs, options.keep_going, urgency, run)
    {
        errors[*index].push(error);
    }
    runnable
        .iter()
        .for_each(|index| errors[*index].extend(outputs[*index].finish().err()));

    let mut reports = Vec::new();
    for (((session, plan, inputs, steps), outputs), mut errors) in
        parts.iter().zip(&outputs).zip(errors)
    {
        // Timing comes last, when nothing else runs.
        if options.latency && errors.is_empty() && !options.dry_run {
            errors.extend(
                plan.wanted
                    .iter()
                    .try_for_each(|step| steps.time(*step))
                    .err(),
            );
        }
        let sources = inputs.sources().flat_map(|source| source.paths.clone());
        reports.push(Report {
            out: session.out.to_owned(),
            read: session
                .recipe
                .local_paths()
                .into_iter()
                .chain(sources)
                .collect(),
            steps: inputs
                .export_reports()
                .into_iter()
                .chain(steps.reports(plan))
                .collect(),
            outputs: outputs.reports(),
            errors,
        });
    }
    Ok(reports)
}
