//! `qbuild lock`: pins what recipes take from git and the hub.

use anyhow::{Result, ensure};

use super::args::LockArgs;
use super::progress::ProgressDisplay;
use super::requests;
use super::terminal::{SUCCESS, printable, to_stdout};
use crate::engine::{self, Options};
use crate::recipe::{Recipe, RecipeError};

pub fn run(args: &LockArgs) -> Result<u8> {
    ensure!(
        !args.recipes.iter().any(|path| path == requests::STDIN),
        RecipeError::plain("`lock` needs a recipe in a file, beside which it can write its own")
    );
    let options = Options {
        allows_commands: args.consent.allow_commands,
        ..Options::new(&args.cache.path)
    };
    let (load_options, options) = args.load.apply(options, args.update);
    for request in requests::load(&args.recipes, None, &load_options)? {
        let changes = engine::lock(&request, &options, &ProgressDisplay::plain(false))?;
        to_stdout(&printable(&describe(&request.recipe, &changes)));
    }
    Ok(SUCCESS)
}

fn describe(recipe: &Recipe, changes: &[String]) -> String {
    let lock_file = recipe.lock.path.clone().unwrap_or_default();
    if !changes.is_empty() {
        let lines: Vec<String> = changes
            .iter()
            .map(|change| format!("{}: {change}", lock_file.display()))
            .collect();
        return lines.join("\n");
    }
    if lock_file.exists() {
        return format!("{} is up to date", lock_file.display());
    }
    format!(
        "{} takes nothing from git or the hub",
        recipe.paths[0].display()
    )
}
