//! `qbuild RECIPE`: runs the engine, and prints its report.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::args::BuildArgs;
use super::depfile::Depfile;
use super::flags::RunArgs;
use super::progress::ProgressDisplay;
use super::terminal::{SUCCESS, print_error, print_json};
use super::{event_lines, requests, summary};
use crate::engine::{self, BuildRequest, Options};
use crate::lookups::Lookups;
use crate::reports::{self, Report, Variant};

/// What the engine is to be called with.
pub struct PreparedBuild {
    pub requests: Vec<BuildRequest>,
    pub options: Options,
}

/// How a build tells of itself.
#[derive(Clone, Copy)]
pub struct Printing<'a> {
    pub args: &'a RunArgs,
    pub report_files: &'a [PathBuf],
    pub as_events: bool,
}

impl Printing<'_> {
    fn progress(self) -> ProgressDisplay {
        if self.as_events {
            ProgressDisplay::as_events(self.args)
        } else {
            ProgressDisplay::new(self.args)
        }
    }
}

pub struct FinishedBuild {
    /// The exit status. The errors behind it have been printed.
    pub status: u8,
    /// One for each recipe, or a single one with the error that kept the build from starting.
    pub reports: Vec<Report>,
}

/// Returns the exit status. `lookups` gets all that the build looks for, even if it fails.
pub fn run(args: &BuildArgs, lookups: &Arc<Lookups>) -> u8 {
    let printing = Printing {
        args: &args.run,
        report_files: &args.report,
        as_events: args.events,
    };
    let FinishedBuild { status, reports } = build_and_print(prepare(args, lookups), printing);
    note_own_writes(args, &reports, lookups);
    if let Some(depfile) = depfile_of(args)
        && status == SUCCESS
        && !args.run.dry_run
        && let Err(error) = depfile.write(&reports, lookups, &printing.progress())
    {
        return print_error(&error);
    }
    status
}

/// Outputs and reports may lie where the build has looked for something.
fn note_own_writes(args: &BuildArgs, reports: &[Report], lookups: &Lookups) {
    for report in reports {
        for output in &report.outputs {
            lookups.note_own_write(&output.path);
        }
        for name in &report.findings.removed {
            lookups.note_own_write(&report.out.join(name));
        }
    }
    for path in &args.report {
        lookups.note_own_write(path);
    }
}

fn depfile_of(args: &BuildArgs) -> Option<Depfile<'_>> {
    Some(Depfile {
        path: args.depfile.as_deref()?,
        target: args.depfile_target.as_deref(),
        cache: &args.run.cache.path,
    })
}

fn prepare(args: &BuildArgs, lookups: &Arc<Lookups>) -> Result<PreparedBuild> {
    // clap leaves the recipe out only when a subcommand is given.
    let first = args.recipe.as_deref().unwrap_or(Path::new(""));
    let (recipes, targets) = requests::recipes_and_targets(first, &args.targets);
    let mut options = args.run.options()?;
    options.targets = targets;
    options.latency = args.latency;
    options.reports = args.report.clone();
    options.lookups = lookups.clone();
    if let Some(depfile) = depfile_of(args) {
        options.reports.push(depfile.path.to_owned());
        if depfile.is_replaceable() {
            options.depfile = Some(depfile.path.to_owned());
        }
    }
    let (mut load_options, options) = args.load.apply(options, args.refresh);
    load_options.wants_model_card = args.model_card;
    let mut requests = requests::load(&recipes, args.out.as_deref(), &load_options)?;
    if args.manifest {
        for request in &mut requests {
            request.recipe.publish.manifest = true;
        }
    }
    Ok(PreparedBuild { requests, options })
}

/// An error in `prepared` is reported as the build's own, so that `--json` has a document for it too.
pub fn build_and_print(prepared: Result<PreparedBuild>, printing: Printing) -> FinishedBuild {
    let args = printing.args;
    let started = Instant::now();
    let built = prepared.and_then(|prepared| build(&prepared, printing, started));
    let reports = built.unwrap_or_else(|error| vec![Report::of_error(error)]);

    let has_rows = reports
        .iter()
        .any(|report| !report.steps.is_empty() || !report.outputs.is_empty());
    if printing.as_events {
        event_lines::print_result(to_json(&reports, args.dry_run, started.elapsed()));
    } else if args.json {
        print_json(&to_json(&reports, args.dry_run, started.elapsed()));
    } else if has_rows && !args.quiet {
        summary::print(&reports, args.dry_run, started.elapsed());
    }

    let mut status = SUCCESS;
    for error in reports.iter().flat_map(|report| &report.errors) {
        status = status.max(print_error(error));
    }
    FinishedBuild { status, reports }
}

/// Runs the engine, then writes the `--report` files.
fn build(prepared: &PreparedBuild, printing: Printing, started: Instant) -> Result<Vec<Report>> {
    let Printing {
        args, report_files, ..
    } = printing;
    let PreparedBuild { requests, options } = prepared;
    let mut reports = engine::build(requests, options, &printing.progress())?;

    let has_steps = reports.iter().any(|report| !report.steps.is_empty());
    if !report_files.is_empty() && has_steps && !args.dry_run {
        let json = to_json(&reports, args.dry_run, started.elapsed());
        if let Err(error) = write_report_files(report_files, requests, &reports, &json) {
            reports[0].errors.push(error);
        }
    }
    Ok(reports)
}

fn write_report_files(
    paths: &[PathBuf],
    requests: &[BuildRequest],
    reports: &[Report],
    json: &Value,
) -> Result<()> {
    let names: Vec<String> = requests
        .iter()
        .map(|request| request.recipe.name())
        .collect();
    let variants = Variant::all(reports);
    for path in paths {
        reports::write(path, &names.join(", "), &variants, json)?;
    }
    Ok(())
}

fn to_json(reports: &[Report], is_dry_run: bool, elapsed: Duration) -> Value {
    let steps: Vec<_> = reports.iter().flat_map(|report| &report.steps).collect();
    let outputs: Vec<_> = reports.iter().flat_map(|report| &report.outputs).collect();
    let errors: Vec<String> = reports
        .iter()
        .flat_map(|report| &report.errors)
        .map(|error| format!("{error:#}"))
        .collect();
    let mut removed = Vec::new();
    let mut stale = Vec::new();
    for report in reports {
        let path_of = |name: &String| report.out.join(name).display().to_string();
        removed.extend(report.findings.removed.iter().map(path_of));
        for (reason, names) in &report.findings.stale {
            stale.extend(
                names
                    .iter()
                    .map(|name| json!({ "path": path_of(name), "reason": reason })),
            );
        }
    }
    json!({
        "steps": steps,
        "outputs": outputs,
        "removed": removed,
        "stale": stale,
        "errors": errors,
        "dry_run": is_dry_run,
        "seconds": elapsed.as_secs_f64(),
    })
}
