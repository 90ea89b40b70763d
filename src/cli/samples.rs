//! `qbuild samples`: the feeds that a step's model gets, as files.

use anyhow::{Result, ensure};
use serde_json::json;

use super::args::SamplesArgs;
use super::progress::ProgressDisplay;
use super::terminal::{SUCCESS, count, print_json, printable, to_stdout};
use crate::engine::{self, BuildRequest, Options, SampleExport};
use crate::recipe::{Recipe, RecipeError};
use crate::reports::WrittenSamples;

pub fn run(args: SamplesArgs) -> Result<u8> {
    ensure!(
        !args.run.dry_run,
        RecipeError::plain("`samples` has no dry run")
    );
    let options = Options {
        targets: vec![args.target],
        ..args.run.options()?
    };
    let (load_options, options) = args.load.apply(options, false);
    let request = BuildRequest {
        recipe: Recipe::load(&args.recipe, &load_options)?,
        out: args.out.clone(),
    };
    let export = SampleExport {
        folder: args.out,
        is_held_out: args.held_out,
        limit: args.samples.map(|limit| limit as usize),
    };
    let sets = engine::write_samples(
        &request,
        &options,
        &export,
        &ProgressDisplay::new(&args.run),
    )?;
    if args.run.json {
        print_json(&json!({ "sets": sets }));
    } else if !args.run.quiet {
        for set in &sets {
            print_set(set);
        }
    }
    Ok(SUCCESS)
}

fn print_set(set: &WrittenSamples) {
    let samples = count(set.samples.len(), "sample");
    to_stdout(&printable(&format!(
        "{}:{}: {samples} in {}",
        set.model,
        set.step,
        set.folder.display()
    )));
    if let Some(first) = set.samples.first() {
        to_stdout(&printable(&format!(
            "  {} is from {}, and holds",
            first.file, first.origin
        )));
    }
    for input in &set.inputs {
        to_stdout(&printable(&format!("    {}: {}", input.name, input.ty)));
    }
}
