//! Publishes the companion that tells onnxruntime-genai which file to load, once it is known which are there.

use std::collections::BTreeSet;

use anyhow::Result;

use super::guarding::guard_of_run;
use crate::consumers::genai::{CONFIG, PresentOutput, config_for};
use crate::engine::context::ActionContext;
use crate::publish::Inventory;
use crate::recipe::Recipe;

/// A file that the recipe lists under that name is copied as it is.
pub fn is_edited(recipe: &Recipe, name: &str) -> bool {
    name == CONFIG && !recipe.files.iter().any(|file| file.name == name)
}

pub fn write(action: ActionContext, inventory: &mut Inventory) -> Result<()> {
    let recipe = action.recipe;
    let mut sources = action.all_published_sources().into_iter();
    let Some(config) = sources.find(|file| is_edited(recipe, &file.source.name)) else {
        return Ok(());
    };
    let present = BTreeSet::from_iter(inventory.models().into_iter().map(|model| model.name));
    let mut outputs = Vec::new();
    for step in &recipe.steps {
        if let Some(output) = step
            .output
            .as_ref()
            .filter(|output| present.contains(&output.name))
        {
            outputs.push(PresentOutput {
                name: &output.name,
                source: &recipe.models[step.model].location,
            });
        }
    }

    let original = config.artifact.read(action.session)?;
    let edited = config_for(&original, &config.source.location, &outputs).unwrap_or_else(|error| {
        action.session.warn(&format!(
            "{CONFIG} is copied as it is, since it is not JSON: {error}"
        ));
        None
    });
    if guard_of_run(action.run).is_source(&action.recipe_run.folder.path(CONFIG)) {
        if edited.is_some() {
            action.session.warn(&format!(
                "{CONFIG} names no published model, and is a source, which qbuild never changes; build into another folder"
            ));
        }
        return Ok(());
    }
    inventory.write_config(CONFIG, Some(original), &|original| {
        Ok(edited.clone().or(original))
    })?;
    Ok(())
}
