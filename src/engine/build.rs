//! The engine's entry points. Each plans a graph, runs it, and reads its answer from the finished actions.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::context::{ActionContext, Run};
use super::events::Observer;
use super::graph::{ActionGraph, ActionKind};
use super::inputs::{self, PinUpdate};
use super::options::{BuildRequest, Options, SampleExport};
use super::outline::{RunOutline, outline_nodes};
use super::report::{OutputOrigin, OutputReport, Ranking, Report, StepReport, WrittenSamples};
use super::session::Session;
use super::state::{Produced, Product};
use super::{actions, plan, run};
use crate::publish::Receipt;

/// Builds all recipes as one graph, and reports on each. Fails if the build cannot start.
pub fn build(
    requests: &[BuildRequest],
    options: &Options,
    observer: &dyn Observer,
) -> Result<Vec<Report>> {
    plan_and_run(requests, options, observer, reports)
}

/// The graph of a build, as far as users know its parts. The options should ask for a dry run.
pub fn outline(
    requests: &[BuildRequest],
    options: &Options,
    observer: &dyn Observer,
) -> Result<RunOutline> {
    plan_and_run(requests, options, observer, |run| RunOutline {
        nodes: outline_nodes(run),
        errors: reports(run)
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

fn reports(run: &Run) -> Vec<Report> {
    let mut reports = Vec::new();
    for (index, recipe_run) in run.recipes.iter().enumerate() {
        let mut report = Report {
            out: recipe_run.request.out.clone(),
            findings: recipe_run.folder.findings(),
            ..Report::default()
        };
        let mut steps: Vec<ActionContext> = run.actions_of(index).collect();
        steps.sort_by_cached_key(|action| report_order(*action));
        report.steps = steps.iter().copied().filter_map(final_report).collect();

        // Models come in the order of their steps, and then the other files.
        let mut published = recipe_run.folder.published();
        steps.sort_by_key(|action| action.step().map(|step| step.model));
        for action in steps {
            if let Some((receipt, step)) = take_output(action, &mut published) {
                report
                    .outputs
                    .extend(output_reports(&report, &receipt, Some(&step)));
            }
        }
        for receipt in published.values() {
            report
                .outputs
                .extend(output_reports(&report, receipt, None));
        }
        for id in run.graph.ids_of(index) {
            report.errors.append(&mut run.state(id).errors);
        }
        reports.push(report);
    }
    reports
}

/// An export whose input could not be read has failed for that reason.
fn final_report(action: ActionContext) -> Option<StepReport> {
    let mut report = action.report()?;
    if let ActionKind::Export(_) = action.kind {
        for input in action.run.graph.inputs(action.id) {
            if let Some(error) = action.run.state(input.action).errors.first() {
                report.fail(error);
                break;
            }
        }
    }
    Some(report)
}

/// Steps keep the recipe's order within each of these groups.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum ReportOrder {
    Export(usize),
    Conversion(usize),
    ExportOfResults,
    NoStep,
}

fn report_order(action: ActionContext) -> ReportOrder {
    let graph = action.run.graph;
    let is_conversion = |id| matches!(graph.action(id).kind, ActionKind::Convert(_));
    match action.kind {
        ActionKind::Convert(step) => ReportOrder::Conversion(*step),
        ActionKind::Export(_) if graph.with_ancestors(action.id).any(is_conversion) => {
            ReportOrder::ExportOfResults
        }
        ActionKind::Export(index) => {
            // It moves up before the first export that reads from it.
            let mut first = *index;
            for later in graph.with_descendants(action.id) {
                if let ActionKind::Export(other) = graph.action(later).kind
                    && !graph.with_ancestors(later).any(is_conversion)
                {
                    first = first.min(other);
                }
            }
            ReportOrder::Export(first)
        }
        _ => ReportOrder::NoStep,
    }
}

/// The output that a conversion has published, with the conversion's report.
fn take_output(
    action: ActionContext,
    published: &mut BTreeMap<String, Receipt>,
) -> Option<(Receipt, StepReport)> {
    let report = action.report()?;
    let output = action.step()?.output.as_ref()?;
    Some((published.remove(&output.name)?, report))
}

fn output_reports(
    report: &Report,
    receipt: &Receipt,
    step: Option<&StepReport>,
) -> Vec<OutputReport> {
    let mut outputs = Vec::new();
    for (position, file) in receipt.files.iter().enumerate() {
        outputs.push(OutputReport {
            path: report.out.join(&file.name),
            bytes: file.bytes,
            written: file.is_new,
            sha256: file.sha256.clone(),
            origin: step.map(|step| OutputOrigin {
                model: step.model.clone(),
                step: step.step.clone(),
                status: step.status,
                is_data_file: position > 0,
            }),
        });
    }
    outputs
}
