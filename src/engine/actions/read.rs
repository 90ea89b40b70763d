//! The actions that fetch and hash what a recipe names.

use std::sync::Arc;

use anyhow::Result;

use crate::engine::context::ActionContext;
use crate::engine::graph::{ActionKind, Role};
use crate::engine::inputs::{ArtifactKind, PublishedSource, SourceFinder, StepFiles};
use crate::engine::state::{Product, Progress};
use crate::recipe::{NamedSource, Samples};
use crate::source::Location;

pub fn model(action: ActionContext, model: &NamedSource) -> Result<Progress> {
    let artifact = finder(action).require(model, ArtifactKind::Model)?;
    Ok(Progress::read(Product::Model(artifact)))
}

pub fn file(action: ActionContext, file: &NamedSource) -> Result<Progress> {
    let artifact = finder(action).require(file, ArtifactKind::Plain)?;
    let published = PublishedSource {
        source: file.clone(),
        artifact,
    };
    Ok(Progress::read(Product::PublishedSources(vec![published])))
}

pub fn companions(action: ActionContext) -> Result<Progress> {
    let model_has_failed = action.inputs(Role::Order).any(ActionContext::has_errors);
    let is_on_hub = matches!(action.recipe.models[0].location, Location::Hub(_));
    if model_has_failed && is_on_hub {
        // Looking beside a model that cannot be reached would only repeat that error.
        return Ok(Progress::Unavailable);
    }
    Ok(Progress::read(Product::PublishedSources(
        finder(action).companions()?,
    )))
}

pub fn samples(action: ActionContext, samples: &Samples) -> Result<Progress> {
    Ok(Progress::read(Product::Samples(
        finder(action).samples(samples)?,
    )))
}

pub fn command_input(action: ActionContext, source: &NamedSource) -> Result<Progress> {
    Ok(Progress::read(Product::Files(
        finder(action).command_input(source)?.into(),
    )))
}

fn finder(action: ActionContext) -> SourceFinder {
    SourceFinder {
        session: action.session,
        request: action.recipe_run.request,
        hub: &action.recipe_run.hub,
        step_files: step_files(action),
        check_blobs: action.is_suspect(),
    }
}

/// What `step://` locations can name: an export's outputs, and another step's result as `MODEL.onnx`.
fn step_files(action: ActionContext) -> StepFiles {
    let recipe = action.recipe;
    let mut files = StepFiles::new();
    for producer in action.inputs(Role::Producer) {
        if let ActionKind::Export(index) = producer.kind {
            files.insert(
                recipe.exports[*index].name.clone(),
                producer.files().unwrap_or_default(),
            );
        } else if let (Some(step), Some(result)) = (producer.step(), producer.model()) {
            let name = format!("{}.onnx", recipe.models[step.model].name);
            let results = files.entry(step.name.clone()).or_default();
            Arc::make_mut(results).insert(name, result);
        }
    }
    files
}
