//! The recipes and the steps that targets name.

use std::collections::BTreeSet;

use crate::engine::options::BuildRequest;
use crate::recipe::{Recipe, RecipeError};
use crate::suggest;

/// With targets, only the recipes that have one of them are built.
pub fn select_requests<'a>(
    requests: &'a [BuildRequest],
    targets: &[String],
) -> Result<Vec<&'a BuildRequest>, RecipeError> {
    if targets.is_empty() {
        return Ok(requests.iter().collect());
    }
    let known: BTreeSet<String> = requests
        .iter()
        .flat_map(|request| target_names(&request.recipe))
        .collect();
    if let Some(unknown) = targets.iter().find(|target| !known.contains(*target)) {
        let alike = known
            .iter()
            .filter(|name| name.contains(':') == unknown.contains(':'));
        let hint = suggest::hint(unknown, alike.map(String::as_str));
        return Err(RecipeError::plain(format!("unknown target `{unknown}`")).help(hint));
    }
    let has_target =
        |request: &&BuildRequest| target_names(&request.recipe).any(|name| targets.contains(&name));
    Ok(requests.iter().filter(has_target).collect())
}

fn target_names(recipe: &Recipe) -> impl Iterator<Item = String> {
    let steps = recipe
        .steps
        .iter()
        .flat_map(|step| [step.name.clone(), recipe.target(step)]);
    steps.chain(recipe.exports.iter().map(|export| export.name.clone()))
}

/// The steps that the targets name or, without targets, those that are published or gated.
pub fn wanted_steps(recipe: &Recipe, targets: &[String]) -> Vec<usize> {
    let mut wanted = Vec::new();
    for (index, step) in recipe.steps.iter().enumerate() {
        let is_wanted = if targets.is_empty() {
            step.output.is_some() || step.verify.is_some() || step.target.is_some()
        } else {
            targets.contains(&step.name) || targets.contains(&recipe.target(step))
        };
        if is_wanted {
            wanted.push(index);
        }
    }
    wanted
}
