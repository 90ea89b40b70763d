//! The actions that fetch and hash what a recipe names.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::decoding::{PartCandidate, PartRole, choose_parts};
use crate::engine::context::ActionContext;
use crate::engine::graph::{ActionKind, Role};
use crate::engine::inputs::{
    ArtifactKind, Decoding, ModelPart, PublishedSource, SourceFinder, StepFiles,
};
use crate::engine::state::{Product, Progress};
use crate::recipe::{NamedSource, RecipeStep, Samples};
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
    if action.inputs(Role::Order).any(ActionContext::has_errors) {
        // Looking beside a model that cannot be read might only repeat that error.
        return Ok(Progress::Unavailable);
    }
    let mut samples = finder(action).samples(samples)?;
    samples.author = action.input(Role::Model).and_then(ActionContext::model);
    Ok(Progress::read(Product::Samples(Box::new(samples))))
}

pub fn parts(action: ActionContext, step: &RecipeStep, form: &Samples) -> Result<Progress> {
    let named = form.parts.as_ref();
    let named = named.context("the samples are not decoded")?;
    let samples = action.input(Role::Samples).and_then(ActionContext::samples);
    let mut samples = samples.context("its input is missing")?;

    // The plan gave the action these models in the same order.
    let mut models = Vec::new();
    let mut candidates = Vec::new();
    for (index, model) in named
        .models()
        .zip(action.inputs(Role::Model).filter_map(ActionContext::model))
    {
        let name = action.recipe.models[index].name.clone();
        let graph = match action.session.store.read(model.digest) {
            // A dry run puts no graph into the cache.
            Err(_) if action.session.options.dry_run => return Ok(Progress::Unavailable),
            graph => graph?,
        };
        candidates.push(PartCandidate::new(&name, &graph)?);
        models.push(ModelPart { name, model });
    }
    let own = named
        .models()
        .position(|model| model == step.model)
        .unwrap_or(0);
    let positions =
        choose_parts(&candidates, own).map_err(|error| named.span.error(error.to_string()))?;

    let mut decoding = Decoding {
        options: named.options.clone(),
        parts: BTreeMap::new(),
        own: PartRole::Encoder,
    };
    for (role, position) in positions {
        decoding.parts.insert(role, models[position].clone());
        if position == own {
            decoding.own = role;
        }
    }
    samples.decoding = Some(decoding);
    Ok(Progress::read(Product::Samples(Box::new(samples))))
}

pub fn command_input(action: ActionContext, source: &NamedSource) -> Result<Progress> {
    Ok(Progress::read(Product::Files(
        finder(action).command_input(source)?.into(),
    )))
}

pub fn finder(action: ActionContext) -> SourceFinder {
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
