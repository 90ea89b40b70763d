//! Finds where a step's error comes from, by converting one node at a time.

use std::slice;

use anyhow::{Context, Result};
use serde::Serialize;

use super::inputs::dataset::Feed;
use super::report::Activity;
use super::steps::action::{self, Action};
use super::steps::gate::{Deployed, compare};
use super::{BuildRequest, Inputs, Observer, Options, Plan, Session, Shared, Steps};
use crate::digest::Digest;
use crate::ops;
use crate::recipe::RecipeError;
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
pub fn rank(
    order: &BuildRequest,
    options: &Options,
    limit: usize,
    observer: &dyn Observer,
) -> Result<Vec<Ranking>> {
    let (recipe, (_, plan)) = (
        &order.recipe,
        Plan::for_each(slice::from_ref(order), &options.targets)?.remove(0),
    );
    let shared = Shared::new(options, observer)?;
    let session = shared.session(order);
    let (inputs, errors) = Inputs::read(&session, &plan);
    errors.into_iter().next().map_or(Ok(()), Err)?;
    let steps = Steps::new(&session, &inputs);
    let is_input = |step: &usize| {
        plan.steps
            .iter()
            .any(|other| recipe.steps[*other].from == Some(*step))
    };
    plan.steps
        .iter()
        .copied()
        .filter(is_input)
        .try_for_each(|step| steps.run(step, None))?;
    plan.wanted
        .iter()
        .map(|step| rank_step(&session, &inputs, &steps, *step, limit))
        .collect()
}

fn rank_step<'a>(
    session: &Session<'a>,
    inputs: &Inputs,
    steps: &Steps<'a>,
    index: usize,
    limit: usize,
) -> Result<Ranking> {
    let (step, label) = (
        &session.recipe.steps[index],
        session.recipe.label(&session.recipe.steps[index]),
    );
    let refuse =
        |message: &str, help: &str| RecipeError::plain(format!("{label} {message}")).help(help);
    if !step.op.converts_weights() {
        return Err(refuse("converts no weights", "name the step before it that does").into());
    }
    let feed = inputs.any_feed(step).ok_or_else(|| {
        refuse(
            "has no sample data",
            "pass `--data`, or give the step a `verify` with `data`",
        )
    })?;
    let feed = Feed {
        labels: None,
        limit,
        ..feed
    };
    let mut bench = steps.bench(step).context("its input could not be read")?;
    let (content, input) = (bench.content, bench.input);
    bench.gate = None;

    let candidates = ops::candidates(&session.store.read(input)?, &step.op)?;
    let (activity, mut reference) = (
        Activity::start(session.observer, format!("ranking {label}")),
        Deployed::new(content, input)?,
    );
    let (total, mut nodes) = (candidates.len() as u64, Vec::new());
    for (done, candidate) in candidates.into_iter().enumerate() {
        let op = step.op.only(&candidate.name)?;
        let action = Action::of_step(&bench, &op)?;
        let key = Digest::of_json(&(
            "rank",
            action.key()?,
            feed.digest()?,
            session.runtime()?.digest(),
        ))?;
        let measurement: Measurement =
            session.remember_json(key, &format!("each node of {label}"), || {
                let outcome = action::execute(&bench, &op, &|_, _| ())?;
                compare(
                    content,
                    &mut reference,
                    &mut Deployed::new(content, outcome.graph)?,
                    feed,
                    None,
                )
            })?;
        if let Some(worst) = measurement
            .outputs
            .iter()
            .max_by(|a, b| a.relative_error.total_cmp(&b.relative_error))
        {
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
    Ok(Ranking {
        model: session.recipe.models[step.model].name.clone(),
        step: step.name.clone(),
        nodes,
    })
}
