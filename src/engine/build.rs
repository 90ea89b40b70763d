//! The engine's entry points. Each plans a graph, runs it, and reads its answer from the finished actions.

use std::sync::Arc;

use anyhow::Result;

use super::context::Run;
use super::events::Observer;
use super::graph::ActionGraph;
use super::inputs::{self, PinUpdate};
use super::options::{BuildRequest, Options, SampleExport};
use super::outline::{RunOutline, outline_nodes};
use super::reporting::final_reports;
use super::session::Session;
use super::state::{Produced, Product};
use super::{actions, plan, run};
use crate::reports::{Ranking, Report, WrittenSamples};

/// Builds all recipes as one graph, and reports on each. Fails if the build cannot start.
pub fn build(
    requests: &[BuildRequest],
    options: &Options,
    observer: &dyn Observer,
) -> Result<Vec<Report>> {
    plan_and_run(requests, options, observer, final_reports)
}

/// The graph of a build, as far as users know its parts. The options should ask for a dry run.
pub fn outline(
    requests: &[BuildRequest],
    options: &Options,
    observer: &dyn Observer,
) -> Result<RunOutline> {
    plan_and_run(requests, options, observer, |run| RunOutline {
        nodes: outline_nodes(run),
        errors: final_reports(run)
            .into_iter()
            .flat_map(|report| report.errors)
            .collect(),
    })
}

fn plan_and_run<T>(
    requests: &[BuildRequest],
    options: &Options,
    observer: &dyn Observer,
    answer: impl FnOnce(&Run) -> T,
) -> Result<T> {
    let selected = plan::select_requests(requests, &options.targets)?;
    let graph = plan::plan_build(requests, &selected, options)?;
    // What the recipes alone show to be wrong is refused before anything is downloaded or run.
    actions::guard_named_files(requests, &selected, options)?;
    let session = Session::new(options, observer)?;
    let run = Run::new(&session, &graph, requests, &selected);
    for recipe in &run.recipes {
        inputs::update_pins(
            &session,
            &recipe.request.recipe,
            &recipe.hub,
            PinUpdate::CheckOnly,
        )?;
    }
    run::run_all(&run);
    session.finish();
    for recipe in &run.recipes {
        for warning in recipe.folder.findings().warnings(&recipe.request.out) {
            session.warn(&warning);
        }
    }
    // A build that fails has a report too, though its guard may have refused or may never have run.
    if graph.ids().any(|id| run.at(id).has_errors()) {
        actions::guard_of_run(&run).check_reports()?;
    }
    Ok(answer(&run))
}

/// Ranks the nodes of each target by the error that they cause, on at most `samples` samples.
pub fn rank(
    request: &BuildRequest,
    options: &Options,
    samples: usize,
    observer: &dyn Observer,
) -> Result<Vec<Ranking>> {
    plan::select_requests(std::slice::from_ref(request), &options.targets)?;
    let graph = plan::plan_ranking(&request.recipe, &options.targets, samples);
    let mut rankings = Vec::new();
    for produced in run_for_products(request, options, &graph, observer)? {
        if let Product::Ranking(ranking) = &produced.product {
            rankings.push(ranking.clone());
        }
    }
    Ok(rankings)
}

/// Writes the feeds that each target's model gets.
pub fn write_samples(
    request: &BuildRequest,
    options: &Options,
    export: &SampleExport,
    observer: &dyn Observer,
) -> Result<Vec<WrittenSamples>> {
    plan::select_requests(std::slice::from_ref(request), &options.targets)?;
    let graph = plan::plan_sample_export(&request.recipe, &options.targets, export)?;
    let mut sets = Vec::new();
    for produced in run_for_products(request, options, &graph, observer)? {
        if let Product::WrittenSamples(written) = &produced.product {
            sets.push(written.clone());
        }
    }
    Ok(sets)
}

/// Runs a graph that publishes nothing, and fails with its first error.
fn run_for_products(
    request: &BuildRequest,
    options: &Options,
    graph: &ActionGraph,
    observer: &dyn Observer,
) -> Result<Vec<Arc<Produced>>> {
    let session = Session::new(options, observer)?;
    let run = Run::new(&session, graph, std::slice::from_ref(request), &[request]);
    run::run_all(&run);
    let mut products = Vec::new();
    for id in graph.ids() {
        if let Some(error) = run.state(id).errors.pop() {
            return Err(error);
        }
        products.extend(run.at(id).produced());
    }
    Ok(products)
}

/// Pins all that a recipe can read, and drops what it no longer does. It runs no step. Returns the changes.
pub fn lock(
    request: &BuildRequest,
    options: &Options,
    observer: &dyn Observer,
) -> Result<Vec<String>> {
    let session = Session::new(options, observer)?;
    let changes = inputs::pin_everything(&session, request);
    session.pass_on_warnings();
    changes
}
