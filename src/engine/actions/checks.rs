//! The actions that can refuse a build: the guard of the sources, the lock file, and the consumer's check.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::consumers::{CheckedFiles, CheckedResult, consumer_of};
use crate::digest::Digest;
use crate::engine::context::{ActionContext, Run};
use crate::engine::graph::{ActionKind, Role};
use crate::engine::inputs::{Artifact, PinUpdate, companion_locations, update_pins};
use crate::engine::options::{BuildRequest, Options};
use crate::engine::session::Session;
use crate::engine::state::Progress;
use crate::onnx::{ModelProto, read_encoded_outline};
use crate::publish::{Claims, Guard, data_files_near};
use crate::recipe::{NamedSource, Recipe, RecipeError};
use crate::store::{RecordKind, Store};

/// Guards the files that the recipes name. Data files and companions are known only once they are read.
pub fn guard_declared_files(
    all: &[BuildRequest],
    selected: &[&BuildRequest],
    options: &Options,
) -> Result<(), RecipeError> {
    let sources = declared_files(all);
    for request in selected {
        guard(
            request,
            &claims_of(request, &request.recipe.files),
            &sources,
            options,
        )?;
    }
    Ok(())
}

/// A build that fails has a report too, though its guard may have refused or may never have run.
pub fn guard_reports(run: &Run) -> Result<(), RecipeError> {
    let mut sources = declared_files(run.all_requests);
    for (index, recipe_run) in run.recipes.iter().enumerate() {
        sources.extend(files_read(run, index));
        sources.extend(data_files_of_unread_models(run, index));
        sources.extend(local_companions(&recipe_run.request.recipe));
    }
    for recipe_run in &run.recipes {
        let guard = Guard {
            out: &recipe_run.request.out,
            cache: &Store::root(&run.session.options.cache),
            sources: &sources,
            reports: &run.session.options.reports,
        };
        guard.check_reports()?;
    }
    Ok(())
}

fn local_companions(recipe: &Recipe) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    let Some(model) = recipe.models.first() else {
        return paths;
    };
    for name in &recipe.publish.companions {
        for location in companion_locations(&model.location, name) {
            if let Some(path) = location.local()
                && path.is_file()
            {
                paths.push(path.to_owned());
            }
        }
    }
    paths
}

pub fn inputs(action: ActionContext) -> Result<Progress> {
    let index = action.run.graph.action(action.id).recipe;
    check_recipe(action.run, index, &files_read(action.run, index))?;
    Ok(Progress::passed())
}

pub fn all_inputs(action: ActionContext) -> Result<Progress> {
    let recipes = 0..action.run.recipes.len();
    let read: Vec<PathBuf> = recipes
        .clone()
        .flat_map(|index| files_read(action.run, index))
        .collect();
    for index in recipes {
        check_recipe(action.run, index, &read)?;
    }
    Ok(Progress::passed())
}

fn check_recipe(run: &Run, index: usize, files_read: &[PathBuf]) -> Result<()> {
    let recipe_run = &run.recipes[index];
    let request = recipe_run.request;
    let mut sources = declared_files(run.all_requests);
    sources.extend_from_slice(files_read);
    sources.extend(data_files_of_unread_models(run, index));
    let files = published_files(run, index);
    let claims = claims_of(request, &files);
    guard(request, &claims, &sources, run.session.options)?;
    recipe_run.folder.sweep(claims.names());

    // After a failure, the lock file and the hub's cache stay at commits that worked.
    if run.actions_of(index).any(ActionContext::has_errors) {
        return update_pins(
            run.session,
            &request.recipe,
            &recipe_run.hub,
            PinUpdate::CheckOnly,
        );
    }
    recipe_run.hub.keep_revisions()?;
    update_pins(
        run.session,
        &request.recipe,
        &recipe_run.hub,
        PinUpdate::Write,
    )
}

fn guard(
    request: &BuildRequest,
    claims: &Claims,
    sources: &[PathBuf],
    options: &Options,
) -> Result<(), RecipeError> {
    let guard = Guard {
        out: &request.out,
        cache: &Store::root(&options.cache),
        sources,
        reports: &options.reports,
    };
    guard.check(claims)
}

pub fn claims_of<'a>(request: &'a BuildRequest, files: &'a [NamedSource]) -> Claims<'a> {
    Claims::of(
        &request.recipe,
        files,
        consumer_of(&request.recipe).edited_file(),
    )
}

/// The `[files]` and the companions that one recipe has read so far.
pub fn published_files(run: &Run, recipe: usize) -> Vec<NamedSource> {
    let files = run
        .actions_of(recipe)
        .flat_map(ActionContext::published_sources);
    files.map(|file| file.source).collect()
}

fn declared_files(requests: &[BuildRequest]) -> Vec<PathBuf> {
    let paths = requests
        .iter()
        .flat_map(|request| request.recipe.local_paths());
    paths.filter(|path| !path.is_dir()).collect()
}

/// The files outside the cache that one recipe has read so far.
pub fn files_read(run: &Run, recipe: usize) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for produced in run
        .actions_of(recipe)
        .filter_map(ActionContext::last_produced)
    {
        for artifact in produced.product.artifacts() {
            paths.extend_from_slice(artifact.paths());
        }
    }
    paths
}

/// The targets may leave out a model whose data files lie among the outputs.
fn data_files_of_unread_models(run: &Run, recipe: usize) -> Vec<PathBuf> {
    let request = run.recipes[recipe].request;
    let mut is_read = vec![false; request.recipe.models.len()];
    for action in run.actions_of(recipe) {
        if let ActionKind::ReadModel(model) = action.kind {
            is_read[*model] = action.model().is_some();
        }
    }
    let mut paths = Vec::new();
    for (model, is_read) in request.recipe.models.iter().zip(is_read) {
        if !is_read && let Some(path) = model.location.local() {
            paths.extend(data_files_near(path, &request.out));
        }
    }
    paths
}

/// Spares the next build from reading the same models for their check.
#[derive(Serialize, Deserialize)]
struct PassedCheck {
    warnings: Vec<String>,
}

/// What a consumer's check looks at.
#[derive(Default, Serialize)]
struct ConsumerInputs {
    /// By the label of their step.
    results: Vec<(String, Artifact)>,
    sources: BTreeMap<&'static str, Artifact>,
    files: BTreeMap<&'static str, Artifact>,
}

pub fn consumer(action: ActionContext) -> Result<Progress> {
    let session = action.session;
    if session.options.dry_run {
        return Ok(Progress::passed());
    }
    let consumer = consumer_of(action.recipe);
    let needs = consumer
        .requirements()
        .context("the consumer has no check")?;
    let mut inputs = ConsumerInputs::default();
    for conversion in action.successful_inputs(Role::Result) {
        if let (Some(step), Some(result)) = (conversion.step(), conversion.model()) {
            inputs.results.push((action.recipe.label(step), result));
        }
    }
    // The plan gave the action these models in the same order.
    inputs.sources = needs
        .sources
        .iter()
        .copied()
        .zip(action.inputs(Role::Model).filter_map(ActionContext::model))
        .collect();
    for file in action
        .inputs(Role::Files)
        .flat_map(ActionContext::published_sources)
    {
        if let Some(name) = needs.files.iter().find(|name| **name == file.source.name) {
            inputs.files.insert(name, file.artifact);
        }
    }

    let key = Digest::of_json(&(needs.program, env!("CARGO_PKG_VERSION"), &inputs))?;
    let passed = match session.store.record(RecordKind::History, key) {
        Some(passed) => passed,
        None => {
            let passed = PassedCheck {
                warnings: consumer.check(&inputs.load(session)?)?,
            };
            session
                .store
                .put_optional_record(RecordKind::History, key, &passed);
            passed
        }
    };
    for warning in &passed.warnings {
        session.warn(warning);
    }
    Ok(Progress::passed())
}

impl ConsumerInputs {
    fn load(self, session: &Session) -> Result<CheckedFiles> {
        let outline = |model: &Artifact| -> Result<ModelProto> {
            read_encoded_outline(&session.store.read(model.digest)?)
        };
        let mut loaded = CheckedFiles::default();
        for (label, result) in self.results {
            loaded.results.push(CheckedResult {
                label,
                model: outline(&result)?,
            });
        }
        for (name, source) in self.sources {
            loaded.sources.insert(name, outline(&source)?);
        }
        for (name, file) in self.files {
            loaded.files.insert(name, file.read(session)?);
        }
        Ok(loaded)
    }
}
