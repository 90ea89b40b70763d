//! Reads a recipe's report from its finished actions.

use std::collections::BTreeMap;

use super::context::{ActionContext, Run};
use super::graph::ActionKind;
use crate::publish::Receipt;
use crate::reports::{OutputOrigin, OutputReport, Report, StepReport};

/// One for each recipe. They take the run's errors with them.
pub fn final_reports(run: &Run) -> Vec<Report> {
    let mut reports = Vec::new();
    for recipe in 0..run.recipes.len() {
        let mut report = report_so_far(run, recipe);
        for id in run.graph.ids_of(recipe) {
            report.errors.append(&mut run.state(id).errors);
        }
        reports.push(report);
    }
    reports
}

/// Without errors.
pub fn report_so_far(run: &Run, recipe: usize) -> Report {
    let recipe_run = &run.recipes[recipe];
    let mut report = Report {
        out: recipe_run.request.out.clone(),
        findings: recipe_run.folder.findings(),
        ..Report::default()
    };
    let mut steps: Vec<ActionContext> = run.actions_of(recipe).collect();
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
    report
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
