//! Finds where a step's error comes from, by converting one node at a time.

use anyhow::{Context, Result};
use serde::Serialize;

use super::action::{self, Action};
use super::content::Content;
use super::dataset::Feed;
use super::gate::{Deployed, compare};
use super::lab::Bench;
use super::report::Activity;
use super::{Inputs, Observer, Options, Plan, Session, Steps};
use crate::digest::Digest;
use crate::ops;
use crate::recipe::{Recipe, RecipeError};
use crate::runtime::Measurement;

#[derive(Serialize)]
pub struct Ranking {
    pub model: String,
    pub step: String,
    /// Worst first.
    pub nodes: Vec<Damage>,
}

#[derive(Serialize)]
pub struct Damage {
    pub node: String,
    pub op: String,
    /// The size of its weights in float.
    pub weight_bytes: u64,
    /// Of the output that suffers most when only this node is converted.
    pub relative_error: f64,
    pub cosine: f64,
}

/// Ranks the nodes of each target, on at most `limit` samples.
pub fn rank(recipe: &Recipe, options: &Options, limit: usize, observer: &dyn Observer) -> Result<Vec<Ranking>> {
    let plan = Plan::new(recipe, &options.targets)?;
    let session = Session::new(recipe, options, observer)?;
    let (inputs, errors) = Inputs::read(&session, &plan);
    errors.into_iter().next().map_or(Ok(()), Err)?;
    let steps = Steps::new(&session, &inputs, None);
    let is_input = |step: &usize| plan.steps.iter().any(|other| recipe.steps[*other].from == Some(*step));
    plan.steps.iter().copied().filter(is_input).try_for_each(|step| steps.run(step))?;
    plan.wanted.iter().map(|step| rank_step(&session, &inputs, &steps, *step, limit)).collect()
}

fn rank_step(session: &Session, inputs: &Inputs, steps: &Steps, index: usize, limit: usize) -> Result<Ranking> {
    let (step, label) = (&session.recipe.steps[index], session.recipe.label(&session.recipe.steps[index]));
    let refuse = |message: &str, help: &str| RecipeError::plain(format!("{label} {message}")).help(help);
    if step.op.options.get("only").is_none() {
        return Err(refuse("converts no weights", "name the step before it that does").into());
    }
    let feed = inputs
        .any_feed(step)
        .ok_or_else(|| refuse("has no sample data", "pass `--data`, or give the step a `verify` with `data`"))?;
    let feed = Feed { labels: None, limit, ..feed };
    let content = Content { session, source: inputs.model(step.model).context("its model could not be read")? };
    let input = step
        .from
        .map_or(Some(content.source.digest()), |from| Some(steps.result(from)?.1))
        .context("its input was not built")?;

    let candidates = ops::candidates(content.model(input)?, &step.op)?;
    let (activity, mut reference) =
        (Activity::start(session.observer, format!("ranking {label}")), Deployed::new(content, input)?);
    let (total, mut nodes) = (candidates.len() as u64, Vec::new());
    for (done, candidate) in candidates.into_iter().enumerate() {
        let op = step.op.only(&candidate.name)?;
        let bench = Bench { content, inputs, step, input };
        let action = Action::new(bench, &op)?;
        let key = Digest::of_json(&("rank", action.key()?, feed.digest()?, session.runtime()?.digest()))?;
        let measurement: Measurement = session.remember_json(key, &format!("each node of {label}"), || {
            let outcome = content.source.while_unchanged(session, || action::execute(bench, &op, &|_, _| ()))?;
            compare(content, &mut reference, &mut Deployed::new(content, outcome.graph)?, feed, None)
        })?;
        if let Some(worst) = measurement.outputs.iter().max_by(|a, b| a.relative_error.total_cmp(&b.relative_error)) {
            let (relative_error, cosine) = (worst.relative_error, worst.cosine);
            nodes.push(Damage {
                node: candidate.name,
                op: candidate.op,
                weight_bytes: candidate.weight_bytes,
                relative_error,
                cosine,
            });
        }
        activity.progress(done as u64 + 1, total);
    }
    nodes.retain(|node| node.relative_error > 0.0);
    nodes.sort_by(|a, b| b.relative_error.total_cmp(&a.relative_error));
    Ok(Ranking { model: session.recipe.models[step.model].name.clone(), step: step.name.clone(), nodes })
}
