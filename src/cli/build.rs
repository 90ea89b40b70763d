//! `qbuild RECIPE`: runs the engine, and prints its report.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use super::args::BuildArgs;
use super::flags::RunArgs;
use super::progress::Progress;
use super::report::Variant;
use super::{depfile, orders, print_error, report, summary, to_stdout};
use crate::engine::{self, BuildRequest, Options, Report};

/// Returns the exit status, and a report for each recipe.
pub fn from_recipes(args: &BuildArgs) -> (u8, Vec<Report>) {
    let prepare = || {
        let (paths, targets) =
            orders::recipes_and_targets(&args.recipe.clone().unwrap_or_default(), &args.targets);
        let reports = args.report.iter().chain(&args.depfile).cloned().collect();
        let options = Options {
            targets,
            latency: args.latency,
            reports,
            ..args.run.options()?
        };
        let (loading, options) = args.load.apply(options, args.refresh);
        let mut orders = orders::load(&paths, args.out.as_deref(), &loading)?;
        orders
            .iter_mut()
            .for_each(|order| order.recipe.publish.manifest |= args.manifest);
        Ok((orders, options))
    };
    let (status, reports) = run(prepare(), &args.run, &args.report);
    let depfile = args
        .depfile
        .as_ref()
        .filter(|_| status == 0 && !args.run.dry_run);
    let failure = depfile
        .and_then(|path| depfile::write(path, args.depfile_target.as_deref(), &reports).err());
    (failure.map_or(status, |error| print_error(&error)), reports)
}

/// `files` are the reports to write.
pub fn run(
    prepared: Result<(Vec<BuildRequest>, Options)>,
    args: &RunArgs,
    files: &[PathBuf],
) -> (u8, Vec<Report>) {
    let started = Instant::now();
    let title = Vec::from_iter(
        prepared
            .iter()
            .flat_map(|(orders, _)| orders)
            .map(|order| order.recipe.name()),
    )
    .join(", ");
    let reports = prepared
        .and_then(|(orders, options)| engine::build(&orders, &options, &Progress::new(args)));
    let mut reports = reports.unwrap_or_else(|error| {
        vec![Report {
            errors: vec![error],
            ..Report::default()
        }]
    });
    let document = |reports: &[Report]| {
        let errors = reports
            .iter()
            .flat_map(|report| &report.errors)
            .map(|error| format!("{error:#}"));
        let document = json!({
            "steps": Vec::from_iter(reports.iter().flat_map(|report| &report.steps)),
            "outputs": Vec::from_iter(reports.iter().flat_map(|report| &report.outputs)),
            "errors": Vec::from_iter(errors),
            "dry_run": args.dry_run,
            "seconds": started.elapsed().as_secs_f64(),
        });
        format!("{document:#}")
    };
    if !files.is_empty() && reports.iter().any(|report| !report.steps.is_empty()) && !args.dry_run {
        let (variants, json) = (Variant::all(&reports), document(&reports));
        let failure = files
            .iter()
            .try_for_each(|path| report::write(path, &title, &variants, &json))
            .err();
        reports[0].errors.extend(failure);
    }
    if args.json {
        to_stdout(&document(&reports));
    } else if !args.quiet
        && reports
            .iter()
            .any(|report| report.steps.len() + report.outputs.len() > 0)
    {
        summary::print(&reports, args.dry_run, started.elapsed());
    }
    (
        reports
            .iter()
            .flat_map(|report| &report.errors)
            .map(print_error)
            .max()
            .unwrap_or(0),
        reports,
    )
}
