//! The action that times finished models.

use std::collections::HashMap;

use anyhow::{Context, Result};

use crate::digest::Digest;
use crate::engine::context::ActionContext;
use crate::engine::graph::{ActionKind, Role};
use crate::engine::inputs::{ArtifactStorage, SampleSet};
use crate::engine::state::Progress;
use crate::engine::work::ModelPair;
use crate::recipe::RecipeStep;
use crate::runtime::Latency;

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
            target: step.target,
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
