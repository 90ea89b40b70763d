//! `qbuild rank`: the nodes that a step damages most, lines that exclude them, and options that help.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;

use super::args::RankArgs;
use super::progress::ProgressDisplay;
use super::table::{self, Align};
use super::terminal::{SUCCESS, print_json, printable, to_stdout};
use crate::engine::{self, BuildRequest, Options};
use crate::ops::pattern_for;
use crate::recipe::{Recipe, RecipeError, Samples};
use crate::reports::{RankedNode, Ranking, figure, size};
use crate::source::Location;
use crate::spelling;

const MIN_ROWS: usize = 10;

pub fn run(args: RankArgs) -> Result<u8> {
    ensure!(
        !args.run.dry_run,
        RecipeError::plain("`rank` has no dry run: it learns only by running the model")
    );
    let options = Options {
        targets: vec![args.target],
        ..args.run.options()?
    };
    let (load_options, options) = args.load.apply(options, false);
    let mut recipe = Recipe::load(&args.recipe, &load_options)?;
    if let Some(path) = args.data {
        let data = Samples {
            inputs: args.input.into_iter().collect(),
            ..Samples::arrays(Location::Local(path))
        };
        for step in &mut recipe.steps {
            step.verify.get_or_insert_default().data = vec![data.clone()];
        }
    }
    let request = BuildRequest {
        recipe,
        out: PathBuf::new(),
    };
    let rankings = engine::rank(
        &request,
        &options,
        args.samples as usize,
        &ProgressDisplay::new(&args.run),
    )?;
    if args.run.json {
        print_json(&json!({ "rankings": rankings }));
        return Ok(SUCCESS);
    }
    for ranking in &rankings {
        if ranking.nodes.is_empty() {
            to_stdout(&format!(
                "{}:{} changes no output of these samples",
                ranking.model, ranking.step
            ));
        } else {
            print_table(&ranking.nodes, args.top.max(MIN_ROWS));
            print_options(ranking);
            print_exclusions(ranking, &request.recipe, args.top);
        }
    }
    Ok(SUCCESS)
}

fn print_table(nodes: &[RankedNode], row_count: usize) {
    // Independent errors add up as squares. A broken output's error is capped, so that its square is finite.
    let squared_error = |node: &RankedNode| node.relative_error.min(1e100).powi(2);
    let total: f64 = nodes.iter().map(squared_error).sum();
    let mut rows = Vec::new();
    for node in nodes.iter().take(row_count) {
        let weights = if node.weight_bytes > 0 {
            size(node.weight_bytes)
        } else {
            String::new()
        };
        rows.push(vec![
            printable(&node.node),
            printable(&node.op),
            weights,
            figure(node.relative_error),
            format!("{:.1}%", 100.0 * squared_error(node) / total),
        ]);
    }
    let columns = [
        ("node", Align::Left),
        ("op", Align::Left),
        ("weights", Align::Right),
        ("relative error", Align::Right),
        ("share", Align::Right),
    ];
    table::print(&columns, rows);
}

/// Better options help every node, so they come before exclusions.
fn print_options(ranking: &Ranking) {
    let Some(last) = ranking.options.last() else {
        return;
    };
    let keys = ranking
        .options
        .iter()
        .flat_map(|suggestion| suggestion.set.clone())
        .collect();
    to_stdout(&format!(
        "\n# These options take the step's relative error from {} to {}. Put them in [steps.{}] and rank again,\n\
         # or let `op = \"auto\"` do both:\n{}",
        figure(ranking.relative_error),
        figure(last.relative_error),
        printable(&ranking.step),
        spelling::lines(&keys).trim_end()
    ));
    if last.needs_calibration {
        to_stdout("# They need `calibration` too.");
    }
}

/// The step's `exclude`, with the worst `count` nodes added.
fn print_exclusions(ranking: &Ranking, recipe: &Recipe, count: usize) {
    let target = format!("{}:{}", ranking.model, ranking.step);
    let step = recipe
        .steps
        .iter()
        .find(|step| recipe.target(step) == target);
    let mut patterns: Vec<String> = Vec::new();
    if let Some(selection) = step.and_then(|step| step.op.op.selection()) {
        patterns.extend(selection.exclude.patterns().map(str::to_owned));
    }
    patterns.extend(
        ranking
            .nodes
            .iter()
            .take(count)
            .map(|node| pattern_for(&node.node)),
    );
    let key = if recipe.models.len() > 1 {
        format!("for.{}.exclude", spelling::key(&ranking.model))
    } else {
        "exclude".to_owned()
    };
    to_stdout(&format!(
        "\n# To keep the worst in float, put this in [steps.{}], in place of any `exclude` there:\n{key} = {}",
        printable(&ranking.step),
        spelling::list(patterns.iter().map(String::as_str), "")
    ));
}
