//! The actions that run finished models: gates, timings and rankings.

use anyhow::{Context, Result, bail, ensure};

use super::steps::conversion_of;
use crate::digest::Digest;
use crate::engine::context::ActionContext;
use crate::engine::graph::{ActionKind, Role};
use crate::engine::inputs::{ArtifactStorage, SampleSet};
use crate::engine::report::{RankedNode, Ranking};
use crate::engine::state::{Product, Progress};
use crate::engine::work::{self, Conversion, DeployedModel, measure_json, runtime_digest};
use crate::ops::candidates;
use crate::recipe::{RecipeError, RecipeStep};
use crate::runtime::Measurement;
use crate::store::Damaged;

/// If a gate fails, so has its step, though the step's result stays in the cache.
pub fn gate(action: ActionContext, step: &RecipeStep) -> Result<Progress> {
    if action.session.options.dry_run {
        return Ok(Progress::passed());
    }
    let conversion = action.input(Role::Result).context("the gate has no step")?;
    let label = action.recipe.label(step);
    let outcome = judge(action, conversion, step, &label);
    if let Err(error) = &outcome
        && !error.is::<Damaged>()
    {
        conversion.update_report(|report| report.fail(error));
    }
    outcome.with_context(|| format!("{label} failed its gate"))?;
    Ok(Progress::passed())
}

fn judge(
    action: ActionContext,
    conversion: ActionContext,
    step: &RecipeStep,
    label: &str,
) -> Result<()> {
    let session = action.session;
    let gate = step.verify.as_ref().context("the step has no `verify`")?;
    let held_out = action.held_out();
    ensure!(
        held_out.is_some() || gate.data.is_none(),
        "its samples could not be read"
    );
    if let Some(held_out) = &held_out {
        let mut calibrations = conversion.chain().filter_map(ActionContext::calibration);
        if calibrations.any(|calibration| calibration.overlaps(held_out, session)) {
            session.warn(&format!(
                "{label} is measured on the same data that it was calibrated on, so it will look better than it is"
            ));
        }
    }
    let source = conversion.input_model(Role::Model)?;
    let result = action.input_model(Role::Result)?;
    let storage = ArtifactStorage::new(session, &source);
    let verdict = work::judge(storage, result.digest, gate, held_out.as_ref(), label)?;
    let outcome = work::require_passed(&verdict);
    conversion.update_report(|report| report.verify = Some(verdict));
    outcome
}

pub fn latencies(action: ActionContext) -> Result<Progress> {
    if action.siblings().any(ActionContext::has_errors) {
        return Ok(Progress::Stopped);
    }
    let recipe = action.recipe;
    for conversion in action.inputs(Role::Result) {
        let (Some(step), Some(result)) = (conversion.step(), conversion.model()) else {
            continue;
        };
        let Some(samples) = samples_for_timing(conversion, step) else {
            let model = &recipe.models[step.model].name;
            action
                .session
                .warn(&format!("{model} has no sample data to time it on"));
            continue;
        };
        let source = conversion.input_model(Role::Model)?;
        let latency = work::latency(
            ArtifactStorage::new(action.session, &source),
            result.digest,
            &samples,
        )
        .with_context(|| format!("cannot time {}", recipe.label(step)))?;
        conversion.update_report(|report| report.latency = Some(latency));
    }
    Ok(Progress::passed())
}

/// The step's own sample data, or else any that the build has for its model.
fn samples_for_timing(conversion: ActionContext, step: &RecipeStep) -> Option<SampleSet> {
    let same_model = conversion.siblings().filter(|other| {
        matches!(other.kind, ActionKind::Convert(index) if other.recipe.steps[*index].model == step.model)
    });
    [conversion]
        .into_iter()
        .chain(same_model)
        .find_map(|other| {
            other
                .gate()
                .and_then(ActionContext::held_out)
                .or_else(|| other.calibration())
        })
}

/// Finds where a step's error comes from, by converting one node at a time.
pub fn rank(action: ActionContext, step: &RecipeStep, sample_limit: usize) -> Result<Progress> {
    let session = action.session;
    let mut conversion = conversion_of(action, step)?;
    conversion.gate = None;
    let label = &conversion.label;
    let refusal =
        |message: &str, help: &str| RecipeError::plain(format!("{label} {message}")).help(help);
    if !step.op.converts_weights() {
        bail!(refusal(
            "converts no weights",
            "name the step before it that does"
        ));
    }
    let Some(samples) = action.held_out().or_else(|| action.calibration()) else {
        bail!(refusal(
            "has no sample data",
            "pass `--data`, or give the step a `verify` with `data`"
        ));
    };
    let samples = samples.first(sample_limit);

    let candidates = candidates(&session.store.read(conversion.input.digest)?, &step.op)?;
    let total = candidates.len() as u64;
    let activity = session.activity(format!("ranking {label}"));
    let storage = ArtifactStorage::new(session, &conversion.source);
    let mut reference = DeployedModel::new(storage, conversion.input.digest)?;
    let mut nodes = Vec::new();
    for (index, candidate) in candidates.into_iter().enumerate() {
        let alone = Conversion {
            op: step.op.only(&candidate.name)?,
            ..conversion.clone()
        };
        let measurement = measure_conversion(storage, &alone, &mut reference, &samples)?;
        let worst = measurement
            .outputs
            .iter()
            .max_by(|a, b| a.relative_error.total_cmp(&b.relative_error));
        if let Some(worst) = worst.filter(|worst| worst.relative_error > 0.0) {
            nodes.push(RankedNode {
                node: candidate.name,
                op: candidate.op,
                weight_bytes: candidate.weight_bytes,
                relative_error: worst.relative_error,
                cosine: worst.cosine,
            });
        }
        activity.progress(index as u64 + 1, total);
    }
    nodes.sort_by(|a, b| b.relative_error.total_cmp(&a.relative_error));
    let ranking = Ranking {
        model: action.recipe.models[step.model].name.clone(),
        step: step.name.clone(),
        nodes,
    };
    Ok(Progress::done(Product::Ranking(ranking), Vec::new()))
}

/// Only the figures are cached, and not the model that gave them.
fn measure_conversion(
    storage: ArtifactStorage,
    conversion: &Conversion,
    reference: &mut DeployedModel,
    samples: &SampleSet,
) -> Result<Measurement> {
    let session = storage.session;
    let runtime = runtime_digest(&session.runtime()?);
    let key = Digest::of_json(&(
        "rank",
        conversion.key(session)?.digest()?,
        samples.digest()?,
        runtime,
    ))?;
    measure_json(
        session,
        key,
        &format!("each node of {}", conversion.label),
        || {
            let result = conversion.execute(session, &|_, _| ())?;
            let mut candidate = DeployedModel::new(storage, result.graph)?;
            work::compare(session, reference, &mut candidate, samples, None)
        },
    )
}
