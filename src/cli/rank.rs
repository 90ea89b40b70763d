//! `qbuild rank`: the nodes that a step damages most, and lines that exclude them.

use anyhow::Result;
use serde_json::json;

use super::args::RankArgs;
use super::progress::Progress;
use super::table::{
    self,
    Align::{Left, Right},
};
use super::terminal::{printable, size, to_stdout};
use crate::engine::{self, BuildRequest, Options, Ranking};
use crate::ops::pattern_for;
use crate::recipe::{Recipe, RecipeError, Samples};
use crate::source::Location;
use crate::spelling;

pub fn run(args: RankArgs) -> Result<u8> {
    if args.run.dry_run {
        return Err(RecipeError::plain(
            "`rank` has no dry run: it learns only by running the model",
        )
        .into());
    }
    let (loading, options) = args.load.apply(
        Options {
            targets: vec![args.target],
            ..args.run.options()?
        },
        false,
    );
    let mut recipe = Recipe::load(&args.recipe, &loading)?;
    if let Some(path) = args.data {
        let data = Samples {
            location: Location::Local(path),
            text: None,
            inputs: args.input.into_iter().collect(),
            span: None,
        };
        recipe
            .steps
            .iter_mut()
            .for_each(|step| step.verify.get_or_insert_default().data = Some(data.clone()));
    }
    let order = BuildRequest {
        recipe,
        out: Default::default(),
    };
    let rankings = engine::rank(
        &order,
        &options,
        args.samples as usize,
        &Progress::new(&args.run),
    )?;
    if args.run.json {
        to_stdout(&format!("{:#}", json!({ "rankings": rankings })));
    } else {
        rankings
            .iter()
            .for_each(|ranking| print(ranking, &order.recipe, args.top));
    }
    Ok(0)
}

fn print(ranking: &Ranking, recipe: &Recipe, top: usize) {
    if ranking.nodes.is_empty() {
        return to_stdout(&format!(
            "{}:{} changes no output of these samples",
            ranking.model, ranking.step
        ));
    }
    // Independent errors add up as squares.
    let total: f64 = ranking
        .nodes
        .iter()
        .map(|node| node.relative_error.min(1e100).powi(2))
        .sum();
    let rows = ranking.nodes.iter().take(top.max(10)).map(|node| {
        let share = format!(
            "{:.1}%",
            100.0 * node.relative_error.min(1e100).powi(2) / total
        );
        let weights = if node.weight_bytes > 0 {
            size(node.weight_bytes)
        } else {
            String::new()
        };
        vec![
            printable(&node.node),
            printable(&node.op),
            weights,
            table::figure(node.relative_error),
            share,
        ]
    });
    table::print(
        &[
            ("node", Left),
            ("op", Left),
            ("weights", Right),
            ("relative error", Right),
            ("share", Right),
        ],
        rows.collect(),
    );

    let step = recipe
        .steps
        .iter()
        .find(|step| step.name == ranking.step && recipe.models[step.model].name == ranking.model);
    let already = step
        .and_then(|step| step.op.options["exclude"].as_array())
        .into_iter()
        .flatten()
        .filter_map(|pattern| pattern.as_str());
    let patterns = already.map(str::to_owned).chain(
        ranking
            .nodes
            .iter()
            .take(top)
            .map(|node| pattern_for(&node.node)),
    );
    let model = spelling::key(&ranking.model);
    let key = if recipe.models.len() > 1 {
        format!("for.{model}.exclude")
    } else {
        "exclude".to_owned()
    };
    to_stdout(&format!(
        "\n# To keep the worst in float, put this in [steps.{}], in place of any `exclude` there:\n{key} = {}",
        printable(&ranking.step),
        spelling::list(Vec::from_iter(patterns).iter().map(String::as_str), "")
    ));
}
