//! Gathers every file that the run's recipes read, whatever the targets, and has the guard refuse writes to them.

use std::collections::HashSet;
use std::path::PathBuf;

use crate::consumers::consumer_of;
use crate::engine::context::{ActionContext, Run};
use crate::engine::inputs::{Artifact, ArtifactKind, DeclaredInput, first_on_disk};
use crate::engine::options::{BuildRequest, Options};
use crate::onnx::data_locations;
use crate::publish::{Claims, Guard};
use crate::recipe::{NamedSource, Recipe, RecipeError, companion_locations};
use crate::source::Location;
use crate::store::Store;

/// Guards the files that the recipes name, which needs nothing to be listed or read.
pub fn guard_named_files(
    all: &[BuildRequest],
    selected: &[&BuildRequest],
    options: &Options,
) -> Result<(), RecipeError> {
    let recipes = all.iter().map(|request| &request.recipe);
    let guard = new_guard(&Vec::from_iter(recipes.flat_map(named_files)), options);
    for request in selected {
        guard.check(&request.out, &claims_of(request, &request.recipe.files))?;
    }
    Ok(())
}

/// Knows the sources of one recipe, which has read all that it can before its conversions.
pub fn guard_of_recipe(run: &Run, recipe: usize) -> Guard {
    let requests = std::slice::from_ref(run.recipes[recipe].request);
    let sources = sources(run, requests, run.actions_of(recipe));
    new_guard(&sources, run.session.options)
}

/// Knows the sources of all recipes. It is made once, so the run must have done all its reading.
pub fn guard_of_run<'a>(run: &'a Run) -> &'a Guard {
    run.guard.get_or_init(|| {
        let actions = run.graph.ids().map(|id| run.at(id));
        let sources = sources(run, run.all_requests, actions);
        new_guard(&sources, run.session.options)
    })
}

pub fn claims_of<'a>(request: &'a BuildRequest, files: &'a [NamedSource]) -> Claims<'a> {
    let recipe = &request.recipe;
    Claims::of(recipe, files, consumer_of(recipe).edited_file())
}

/// The artifacts outside the cache that these actions have read so far.
pub fn artifacts_read<'a>(actions: impl Iterator<Item = ActionContext<'a>>) -> Vec<Artifact> {
    let mut artifacts = Vec::new();
    for produced in actions.filter_map(ActionContext::last_produced) {
        artifacts.extend(produced.product.artifacts().into_iter().cloned());
    }
    artifacts.retain(|artifact| artifact.own_files().is_some());
    artifacts
}

fn new_guard(sources: &[PathBuf], options: &Options) -> Guard {
    Guard::new(sources, &Store::root(&options.cache), &options.reports)
}

fn sources<'a>(
    run: &Run,
    requests: &[BuildRequest],
    actions: impl Iterator<Item = ActionContext<'a>>,
) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    let mut known_models = HashSet::new();
    for artifact in artifacts_read(actions) {
        paths.extend_from_slice(artifact.paths());
        if artifact.kind == ArtifactKind::Model {
            known_models.insert(artifact.paths()[0].clone());
        }
    }
    for request in requests {
        paths.extend(named_files(&request.recipe));
        paths.extend(local_companions(&request.recipe));
        let inputs: HashSet<DeclaredInput> =
            HashSet::from_iter(DeclaredInput::all(&request.recipe));
        // A folder that cannot be listed fails the step that needs it.
        let listed = inputs
            .into_iter()
            .flat_map(|input| input.local_files(request, run.session.options));
        for file in listed.flatten() {
            if file.kind == ArtifactKind::Model && known_models.insert(file.path.clone()) {
                let names = data_locations(&file.path);
                paths.extend(names.iter().map(|name| file.path.with_file_name(name)));
            }
            paths.push(file.path);
        }
    }
    paths
}

fn named_files(recipe: &Recipe) -> Vec<PathBuf> {
    let mut paths = recipe.local_paths();
    paths.retain(|path| !path.is_dir());
    paths
}

fn local_companions(recipe: &Recipe) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    let Some(model) = recipe.models.first() else {
        return paths;
    };
    for name in &recipe.publish.companions {
        let locations = companion_locations(&model.location, name);
        if let Some(path) = first_on_disk(&locations).and_then(Location::local) {
            paths.push(path.to_owned());
        }
    }
    paths
}
