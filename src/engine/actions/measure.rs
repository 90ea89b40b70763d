//! The actions that run finished models: timings and rankings.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

use super::steps::conversion_of;
use crate::digest::Digest;
use crate::engine::context::ActionContext;
use crate::engine::graph::{ActionKind, Role};
use crate::engine::inputs::{ArtifactStorage, SampleSet};
use crate::engine::report::{RankedNode, Ranking};
use crate::engine::state::{Product, Progress};
use crate::engine::work::{
    self, Conversion, ModelPair, OpenModel, Sharing, measure_json, runtime_digest,
};
use crate::ops::candidates;
use crate::recipe::{RecipeError, RecipeStep};
use crate::runtime::{Latency, Measurement};

pub fn latencies(action: ActionContext) -> Result<Progress> {
    if action.siblings().any(ActionContext::has_errors) {
        return Ok(Progress::Stopped);
    }
    let recipe = action.recipe;
    let mut by_source: HashMap<(usize, Digest), Vec<(ActionContext, Latency)>> = HashMap::new();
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
        let label = recipe.label(step);
        let pair = ModelPair {
            source: ArtifactStorage::new(action.session, &source),
            result: result.digest,
            label: &label,
        };
        let latency = pair
            .time(&samples)
            .with_context(|| format!("cannot time {label}"))?;
        let timed_alike = by_source.entry((step.model, samples.digest()?));
        timed_alike.or_default().push((conversion, latency));
    }
    // Each ratio was measured by itself, but a table should show one time for one fp32 model.
    for mut timed in by_source.into_values() {
        timed.sort_by(|(_, a), (_, b)| a.source_ms.total_cmp(&b.source_ms));
        let source_ms = timed[timed.len() / 2].1.source_ms;
        for (conversion, latency) in timed {
            conversion
                .update_report(|report| report.latency = Some(latency.with_source_ms(source_ms)));
        }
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
    let mut reference =
        OpenModel::deployed(storage, conversion.input.digest, session.options.jobs)?;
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
    reference: &mut OpenModel,
    samples: &SampleSet,
) -> Result<Measurement> {
    let session = storage.session;
    let runtime = runtime_digest(&session.runtime()?);
    let key = Digest::of_json(&(
        "rank 2",
        conversion.key(session)?.digest()?,
        samples.digest()?,
        runtime,
    ))?;
    measure_json(
        session,
        key,
        &format!("each node of {}", conversion.label),
        Sharing::WithRemote,
        || {
            let result = conversion.execute(session, &|_, _| ())?;
            let mut candidate = OpenModel::deployed(storage, result.graph, session.options.jobs)?;
            work::compare(session, reference, &mut candidate, samples, None)
        },
    )
}
