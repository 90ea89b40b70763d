//! From the paths on a command line to recipes, each with its output folder.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::CommandFactory;

use super::args::Cli;
use crate::engine::BuildRequest;
use crate::recipe::{LoadOptions, Recipe, RecipeError, RecipePath};
use crate::suggest;

/// TOML files that lie beside recipes, and are none.
const OTHER_TOOLS: [&str; 5] = [
    "Cargo.toml",
    "pyproject.toml",
    "ruff.toml",
    "rustfmt.toml",
    "uv.toml",
];

/// Tells further recipes from targets. A step may have a folder's name, so a bare name counts only after
/// another folder, and if it holds recipes.
pub fn recipes_and_targets(first: &Path, rest: &[PathBuf]) -> (Vec<PathBuf>, Vec<String>) {
    let is_recipe = |path: &&PathBuf| {
        is_toml(path)
            || path.is_dir()
                && (path.to_string_lossy().contains('/')
                    || first.is_dir() && recipes_in(path).is_ok_and(|found| !found.is_empty()))
    };
    let (recipes, targets): (Vec<&PathBuf>, Vec<&PathBuf>) = rest.iter().partition(is_recipe);
    let recipes = [first.to_owned()]
        .into_iter()
        .chain(recipes.into_iter().cloned());
    (
        recipes.collect(),
        targets
            .iter()
            .map(|target| target.to_string_lossy().into_owned())
            .collect(),
    )
}

/// One recipe writes to `out` itself. Of several, or a folder, each has a folder of its own there.
pub fn load(
    paths: &[PathBuf],
    out: Option<&Path>,
    loading: &LoadOptions,
) -> Result<Vec<BuildRequest>> {
    paths.iter().try_for_each(|path| refuse_mistaken(path))?;
    let mut files = Vec::new();
    for path in paths {
        let found = if path.is_dir() {
            recipes_in(path)?
        } else {
            vec![path.clone()]
        };
        files.extend(found.into_iter().map(|file| RecipePath {
            path: file,
            is_optional: path.is_dir(),
        }));
    }
    let mut seen = HashSet::new();
    files.retain(|file| {
        seen.insert(
            file.path
                .canonicalize()
                .unwrap_or_else(|_| file.path.clone()),
        )
    });
    let recipes = Recipe::load_all(&files, loading)?;
    if recipes.is_empty() {
        return Err(RecipeError::plain(format!(
            "{} has no recipe with models",
            paths[0].display()
        ))
        .help("`qbuild init` writes one")
        .into());
    }
    let (is_alone, mut names) = (paths.len() == 1 && !paths[0].is_dir(), HashMap::new());
    let order = |mut recipe: Recipe| {
        let name = recipe.name();
        if let Some(other) = names.insert(name.to_lowercase(), recipe.paths[0].clone()) {
            let message = format!(
                "{} and {} would share an output folder",
                other.display(),
                recipe.paths[0].display()
            );
            return Err(RecipeError::plain(message)
                .help("rename one, or build them apart")
                .into());
        }
        recipe.prefix = if is_alone {
            String::new()
        } else {
            format!("{name}/")
        };
        let own = out.filter(|_| is_alone).map(Path::to_owned);
        Ok(BuildRequest {
            recipe,
            out: own.unwrap_or_else(|| out.unwrap_or(Path::new("out")).join(name)),
        })
    };
    recipes.into_iter().map(order).collect()
}

/// A model or a misspelt command, where a recipe belongs.
fn refuse_mistaken(path: &Path) -> Result<(), RecipeError> {
    let name = path.to_string_lossy();
    if name.ends_with(".onnx") || name.starts_with("hf://") {
        return Err(RecipeError::plain(format!("{name} is not a recipe"))
            .help("a recipe is a TOML file; `qbuild init` writes one for a model"));
    }
    if path.extension().is_some() || path.exists() {
        return Ok(());
    }
    let cli = Cli::command();
    let nearest = suggest::nearest(
        &name,
        cli.get_subcommands().map(|command| command.get_name()),
    );
    nearest.map_or(Ok(()), |command| {
        Err(
            RecipeError::plain(format!("there is no recipe or command `{name}`"))
                .help(format!("did you mean `{command}`?")),
        )
    })
}

fn recipes_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = fs_err::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        is_toml(path)
            && path.is_file()
            && !name.starts_with(['.', '_'])
            && !OTHER_TOOLS.contains(&&*name)
    });
    paths.sort();
    Ok(paths)
}

fn is_toml(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}
