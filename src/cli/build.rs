//! `qbuild RECIPE`: runs the engine, and prints its report.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use super::args::{BuildArgs, RunArgs};
use super::progress::Progress;
use super::report::Variant;
use super::{print_error, report, summary, to_stdout};
use crate::engine::{self, Options, Report};
use crate::recipe::Recipe;

pub fn from_recipe(args: BuildArgs) -> u8 {
    let path = args.recipe.unwrap_or_default();
    let out = args.out.unwrap_or_else(|| Path::new("out").join(path.file_stem().unwrap_or_default()));
    let options = Options {
        targets: args.targets,
        refresh: args.refresh,
        latency: args.latency,
        reports: args.report,
        ..options(&args.run, &out)
    };
    run(Recipe::load(&path, &args.set).map_err(Into::into), &options, &args.run)
}

pub fn options(args: &RunArgs, out: &Path) -> Options {
    Options {
        out: out.to_owned(),
        cache: args.cache.path.clone(),
        targets: Vec::new(),
        jobs: args.jobs.map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), usize::from),
        dry_run: args.dry_run,
        keep_going: args.keep_going,
        force: args.force,
        refresh: false,
        latency: false,
        reports: Vec::new(),
    }
}

/// Returns the exit status.
pub fn run(recipe: Result<Recipe>, options: &Options, args: &RunArgs) -> u8 {
    let started = Instant::now();
    let title = recipe.as_ref().ok().and_then(|recipe| Some(recipe.paths.first()?.file_stem()?.display().to_string()));
    let report = recipe.and_then(|recipe| engine::build(&recipe, options, &Progress::new(args)));
    let mut report = report.unwrap_or_else(|error| Report { errors: vec![error], ..Report::default() });
    let document = |report: &Report| {
        let errors: Vec<String> = report.errors.iter().map(|error| format!("{error:#}")).collect();
        let seconds = started.elapsed().as_secs_f64();
        let document = json!({ "steps": report.steps, "outputs": report.outputs, "errors": errors, "dry_run": args.dry_run, "seconds": seconds });
        format!("{document:#}")
    };
    if !options.reports.is_empty() && !report.steps.is_empty() && !args.dry_run {
        let (variants, title, json) =
            (Variant::all(&report, &options.out), title.unwrap_or_default(), document(&report));
        let failure = options.reports.iter().try_for_each(|path| report::write(path, &title, &variants, &json)).err();
        report.errors.extend(failure);
    }
    if args.json {
        to_stdout(&document(&report));
    } else if !args.quiet && report.steps.len() + report.outputs.len() > 0 {
        summary::print(&report, options, started.elapsed());
    }
    report.errors.iter().map(print_error).max().unwrap_or(0)
}
