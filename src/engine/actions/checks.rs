//! The actions that can refuse a build: the guard of the sources, the lock file, and the consumer's check.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::guarding::{claims_of, guard_of_recipe, guard_of_run};
use crate::consumers::{CheckedFiles, CheckedModel, CheckedResult, consumer_of};
use crate::digest::Digest;
use crate::engine::context::{ActionContext, Run};
use crate::engine::graph::Role;
use crate::engine::inputs::{Artifact, PinUpdate, update_pins};
use crate::engine::session::Session;
use crate::engine::state::Progress;
use crate::onnx::{Interface, read_encoded_outline};
use crate::publish::Guard;
use crate::recipe::NamedSource;
use crate::store::RecordKind;

/// Refuses, before its conversions cost time, a recipe that would overwrite its own sources.
pub fn inputs(action: ActionContext) -> Result<Progress> {
    let index = action.run.graph.action(action.id).recipe;
    check_recipe(action.run, index, &guard_of_recipe(action.run, index))?;
    Ok(Progress::passed())
}

pub fn all_inputs(action: ActionContext) -> Result<Progress> {
    for index in 0..action.run.recipes.len() {
        check_recipe(action.run, index, guard_of_run(action.run))?;
    }
    Ok(Progress::passed())
}

fn check_recipe(run: &Run, index: usize, guard: &Guard) -> Result<()> {
    let recipe_run = &run.recipes[index];
    let request = recipe_run.request;
    let found = run
        .actions_of(index)
        .flat_map(ActionContext::published_sources);
    let files: Vec<NamedSource> = found.map(|file| file.source).collect();
    let claims = claims_of(request, &files);
    guard.check(&request.out, &claims)?;
    recipe_run.folder.prepare(claims.names());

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

/// Spares the next build from reading the same models for their check.
#[derive(Serialize, Deserialize)]
struct PassedCheck {
    warnings: Vec<String>,
}

/// What a consumer's check looks at.
#[derive(Default, Serialize)]
struct ConsumerInputs {
    results: Vec<StepResult>,
    sources: BTreeMap<String, Artifact>,
    files: BTreeMap<String, Artifact>,
}

#[derive(Serialize)]
struct StepResult {
    label: String,
    source: String,
    output: String,
    artifact: Artifact,
}

pub fn consumer(action: ActionContext) -> Result<Progress> {
    let session = action.session;
    if session.options.dry_run {
        return Ok(Progress::passed());
    }
    let check = consumer_of(action.recipe).check();
    let check = check.context("the consumer has no check")?;
    let mut inputs = ConsumerInputs::default();
    for conversion in action.successful_inputs(Role::Result) {
        if let (Some(step), Some(artifact)) = (conversion.step(), conversion.model())
            && let Some(output) = &step.output
        {
            inputs.results.push(StepResult {
                label: action.recipe.label(step),
                source: action.recipe.models[step.model].name.clone(),
                output: output.name.clone(),
                artifact,
            });
        }
    }
    // The plan gave the action these models in the same order.
    let names = action.recipe.model_names();
    let checked_names = check
        .models(&names)?
        .into_iter()
        .map(|model| names[model].to_owned());
    inputs.sources = checked_names
        .zip(action.inputs(Role::Model).filter_map(ActionContext::model))
        .collect();
    for file in action
        .inputs(Role::Files)
        .flat_map(ActionContext::published_sources)
    {
        if check.reads(&file.source.name) {
            inputs.files.insert(file.source.name, file.artifact);
        }
    }

    let key = Digest::of_json(&(check.identity(), env!("CARGO_PKG_VERSION"), &inputs))?;
    let passed = match session.store.record(RecordKind::History, key) {
        Some(passed) => passed,
        None => {
            let passed = PassedCheck {
                warnings: check.run(&inputs.load(session)?)?,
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
        let describe = |model: &Artifact| -> Result<CheckedModel> {
            let encoded = session.store.read(model.digest)?;
            Ok(CheckedModel {
                outline: read_encoded_outline(&encoded)?,
                interface: Interface::of(&encoded)?,
            })
        };
        let mut loaded = CheckedFiles::default();
        for result in self.results {
            loaded.results.push(CheckedResult {
                label: result.label,
                source: result.source,
                output: result.output,
                model: describe(&result.artifact)?,
            });
        }
        for (name, source) in self.sources {
            loaded.sources.insert(name, describe(&source)?);
        }
        for (name, file) in self.files {
            loaded.files.insert(name, file.read(session)?);
        }
        Ok(loaded)
    }
}
