//! From an action's kind to the function that does it.

use anyhow::Result;

use super::{checks, describe, measure, publish, rank, read, review, sample_export, steps};
use crate::engine::context::ActionContext;
use crate::engine::graph::ActionKind;
use crate::engine::schedule::JobSlot;
use crate::engine::state::Progress;
use crate::source::NotDownloaded;

/// Runs an action whose required inputs have all succeeded.
pub fn perform(action: ActionContext, slot: &JobSlot) -> Result<Progress> {
    // What was published before must still be described truly.
    if !matches!(action.kind, ActionKind::Describe) {
        action.session.options.cancel.check()?;
    }
    let recipe = action.recipe;
    let outcome = match action.kind {
        ActionKind::ReadModel(model) => read::model(action, &recipe.models[*model]),
        ActionKind::ReadFile(file) => read::file(action, &recipe.files[*file]),
        ActionKind::ReadCompanions => read::companions(action),
        ActionKind::ReadSamples(samples) => read::samples(action, samples),
        ActionKind::FindParts {
            step,
            purpose,
            form,
        } => {
            let step = &recipe.steps[*step];
            read::parts(action, step, &step.samples_for(*purpose)[*form])
        }
        ActionKind::ReadCommandInput(source) => read::command_input(action, source),
        ActionKind::Export(export) => steps::export(action, &recipe.exports[*export]),
        ActionKind::CheckInputs => checks::inputs(action),
        ActionKind::CheckAllInputs => checks::all_inputs(action),
        ActionKind::Convert(step) => steps::convert(action, &recipe.steps[*step], slot),
        ActionKind::Gate(step) => review::gate(action, &recipe.steps[*step]),
        ActionKind::CheckConsumer => checks::consumer(action),
        ActionKind::PublishModels => publish::models(action),
        ActionKind::PublishFiles => publish::files(action),
        ActionKind::Describe => describe::folder(action),
        ActionKind::Time => measure::latencies(action),
        ActionKind::Rank { step, samples } => rank::rank(action, &recipe.steps[*step], *samples),
        ActionKind::WriteSamples {
            step,
            folder,
            limit,
        } => sample_export::write(action, &recipe.steps[*step], folder, *limit),
    };
    match outcome {
        // A dry run downloads nothing, and shows what it can without.
        Err(error) if action.session.options.dry_run && error.is::<NotDownloaded>() => {
            Ok(Progress::Unavailable)
        }
        outcome => outcome,
    }
}
