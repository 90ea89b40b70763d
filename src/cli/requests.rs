//! From the paths on a command line to recipes, each with its output folder.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::CommandFactory;

use super::args::Cli;
use crate::engine::BuildRequest;
use crate::lookups::Lookups;
use crate::paths::{FileSearch, is_model_name, is_recipe_name};
use crate::recipe::{LoadOptions, Recipe, RecipeError, RecipePath};
use crate::suggest;

/// In the place of a recipe.
pub const STDIN: &str = "-";

/// TOML files that lie beside recipes, and are none.
const FILES_OF_OTHER_TOOLS: [&str; 5] = [
    "Cargo.toml",
    "pyproject.toml",
    "ruff.toml",
    "rustfmt.toml",
    "uv.toml",
];

/// Sorts the positional arguments into recipes and targets. The first is always a recipe, or a folder of them.
pub fn recipes_and_targets(first: &Path, rest: &[PathBuf]) -> (Vec<PathBuf>, Vec<String>) {
    let mut recipes = vec![first.to_owned()];
    let mut targets = Vec::new();
    for argument in rest {
        if names_recipes(argument, first) {
            recipes.push(argument.clone());
        } else {
            targets.push(argument.to_string_lossy().into_owned());
        }
    }
    (recipes, targets)
}

fn names_recipes(argument: &Path, first: &Path) -> bool {
    if is_recipe_name(argument) {
        return true;
    }
    if !argument.is_dir() {
        return false;
    }
    if argument.to_string_lossy().contains('/') {
        return true;
    }
    // A step may have a folder's name, so a bare name counts only after another folder, and if it holds recipes.
    first.is_dir()
        && recipes_in(argument, &Lookups::default()).is_ok_and(|recipes| !recipes.is_empty())
}

/// One recipe writes to `out` itself. Of several, or a folder, each has a folder of its own there.
pub fn load(
    paths: &[PathBuf],
    out: Option<&Path>,
    options: &LoadOptions,
) -> Result<Vec<BuildRequest>> {
    if let [only] = paths
        && only == STDIN
    {
        return Ok(vec![from_stdin(out, options)?]);
    }
    for path in paths {
        options.lookups.note(path);
        refuse_mistaken_argument(path)?;
    }
    let recipes = Recipe::load_all(&recipe_files(paths, &options.lookups)?, options)?;
    if recipes.is_empty() {
        let message = format!("{} has no recipe with models", paths[0].display());
        return Err(RecipeError::plain(message)
            .help("`qbuild init` writes one")
            .into());
    }
    refuse_equal_names(&recipes)?;

    let is_alone = paths.len() == 1 && !paths[0].is_dir();
    let mut requests = Vec::new();
    for mut recipe in recipes {
        let name = recipe.name();
        let out = match out {
            Some(out) if is_alone => out.to_owned(),
            Some(out) => out.join(&name),
            None => Path::new("out").join(&name),
        };
        if !is_alone {
            recipe.prefix = format!("{name}/");
        }
        requests.push(BuildRequest { recipe, out });
    }
    Ok(requests)
}

fn from_stdin(out: Option<&Path>, options: &LoadOptions) -> Result<BuildRequest> {
    if options.is_locked {
        let error =
            RecipeError::plain("`--locked` needs a lock file, and a recipe from stdin has none");
        return Err(error
            .help("save the recipe, and run `qbuild lock` on it")
            .into());
    }
    let text = std::io::read_to_string(std::io::stdin()).map_err(|error| {
        RecipeError::plain(format!("cannot read the recipe from stdin: {error}"))
    })?;
    let mut recipe = Recipe::from_text("stdin", text, options)?;
    recipe.is_from_stdin = true;
    Ok(BuildRequest {
        recipe,
        out: out.unwrap_or(Path::new("out")).to_owned(),
    })
}

/// A model or a misspelt command, where a recipe belongs.
fn refuse_mistaken_argument(path: &Path) -> Result<(), RecipeError> {
    let name = path.to_string_lossy();
    if is_model_name(path) || name.starts_with("hf://") {
        let error = RecipeError::plain(format!("{name} is not a recipe"));
        return Err(error.help("a recipe is a TOML file; `qbuild init` writes one for a model"));
    }
    if path.extension().is_some() || path.exists() {
        return Ok(());
    }
    let cli = Cli::command();
    let commands = cli.get_subcommands().map(|command| command.get_name());
    let Some(command) = suggest::nearest(&name, commands) else {
        return Ok(());
    };
    if command == name {
        let error = RecipeError::plain(format!("there is no recipe `{name}`"));
        return Err(error.help(format!("a command comes first, as in `qbuild {name} ...`")));
    }
    let error = RecipeError::plain(format!("there is no recipe or command `{name}`"));
    Err(error.help(format!("did you mean `{command}`?")))
}

/// Each file that the paths name or hold, once.
fn recipe_files(paths: &[PathBuf], lookups: &Lookups) -> Result<Vec<RecipePath>> {
    let mut files = Vec::new();
    let mut seen = HashSet::new();
    for path in paths {
        let is_folder = path.is_dir();
        let found = if is_folder {
            recipes_in(path, lookups)?
        } else {
            vec![path.clone()]
        };
        for file in found {
            let real_path = file.canonicalize().unwrap_or_else(|_| file.clone());
            if seen.insert(real_path) {
                files.push(RecipePath {
                    path: file,
                    is_optional: is_folder,
                });
            }
        }
    }
    Ok(files)
}

/// Names that differ only in case count as equal, as they do on some file systems.
fn refuse_equal_names(recipes: &[Recipe]) -> Result<(), RecipeError> {
    let mut paths_by_name = HashMap::new();
    for recipe in recipes {
        let path = &recipe.paths[0];
        if let Some(other) = paths_by_name.insert(recipe.name().to_lowercase(), path) {
            let message = format!(
                "{} and {} would share an output folder",
                other.display(),
                path.display()
            );
            return Err(RecipeError::plain(message).help("rename one, or build them apart"));
        }
    }
    Ok(())
}

fn recipes_in(folder: &Path, lookups: &Lookups) -> Result<Vec<PathBuf>> {
    let mut recipes = Vec::new();
    for name in lookups
        .search(FileSearch::new(folder, "[!_]*.toml")?)?
        .files
    {
        if !FILES_OF_OTHER_TOOLS
            .iter()
            .any(|other| name == Path::new(other))
        {
            recipes.push(folder.join(name));
        }
    }
    Ok(recipes)
}
