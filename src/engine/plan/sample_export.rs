//! The graph of `qbuild samples`.

use super::planner::RecipePlanner;
use super::targets::wanted_steps;
use crate::engine::graph::{ActionGraph, ActionKind, Input, Role};
use crate::engine::options::SampleExport;
use crate::recipe::{Recipe, RecipeError, SamplePurpose, file_name_fault};

/// Writing samples converts nothing, unless a step makes them.
pub fn plan_sample_export(
    recipe: &Recipe,
    targets: &[String],
    export: &SampleExport,
) -> Result<ActionGraph, RecipeError> {
    let mut graph = ActionGraph::default();
    let mut planner = RecipePlanner::new(&mut graph, 0, recipe);
    let wanted = wanted_steps(recipe, targets);
    for target in &wanted {
        let Some((step, purpose)) = samples_to_export(recipe, *target, export.is_held_out) else {
            continue;
        };
        let model = recipe.steps[step].model;
        let mut inputs = vec![Input::required(Role::Model, planner.model(model))];
        inputs.extend(planner.samples(step, purpose));
        let mut folder = export.folder.clone();
        if wanted.len() > 1 {
            let source = &recipe.models[model];
            if let Some(fault) = file_name_fault(&source.name, "folder of samples") {
                return Err(source
                    .span
                    .error(fault)
                    .help("rename the model, or name one as `MODEL:STEP`"));
            }
            folder.push(&source.name);
        }
        let limit = export.limit.unwrap_or(usize::MAX);
        planner.add(
            ActionKind::WriteSamples {
                step,
                folder,
                limit,
            },
            inputs,
        );
    }
    if graph.ids().len() == 0 {
        let lacking = if export.is_held_out {
            "`verify` with `data`"
        } else {
            "sample data"
        };
        return Err(RecipeError::plain(format!(
            "`{}` has no {lacking}",
            targets.join(", ")
        )));
    }
    Ok(graph)
}

/// The calibration of a step or of one that it starts from, or else its gate's data.
fn samples_to_export(
    recipe: &Recipe,
    target: usize,
    is_held_out: bool,
) -> Option<(usize, SamplePurpose)> {
    let mut choices = Vec::new();
    if !is_held_out {
        let chain = recipe.chain_of(target);
        choices.extend(chain.map(|step| (step, SamplePurpose::Calibration)));
    }
    choices.push((target, SamplePurpose::HeldOut));
    choices
        .into_iter()
        .find(|(step, purpose)| !recipe.steps[*step].samples_for(*purpose).is_empty())
}
