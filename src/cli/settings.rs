//! From arguments to the recipes and the options that the engine takes.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::args::{Executor, LoadArgs, RemoteArgs, RunArgs};
use crate::engine::{Options, Order, SlurmOptions};
use crate::recipe::{Loading, Recipe, RecipeError};
use crate::source::Network;
use crate::store::{RemoteOptions, Store};

/// TOML files that lie beside recipes, and are none.
const OTHER_TOOLS: [&str; 5] = ["Cargo.toml", "pyproject.toml", "ruff.toml", "rustfmt.toml", "uv.toml"];

impl RunArgs {
    pub fn options(&self) -> Result<Options, RecipeError> {
        let (remote, executor) = (self.remote.options()?, &self.executor);
        let slurm = SlurmOptions { min_bytes: executor.slurm_min_size.as_u64(), arguments: executor.slurm_arg.clone() };
        if executor.executor == Executor::Slurm && remote.as_ref().is_none_or(|remote| remote.is_read_only) {
            let error = RecipeError::plain("`--executor slurm` needs a remote that it can write to");
            return Err(error.help("pass `--remote` with an S3 address, or with a folder that all nodes see"));
        }
        Ok(Options {
            jobs: self.jobs.map_or_else(Options::all_cores, usize::from),
            dry_run: self.dry_run,
            keep_going: self.keep_going,
            force: self.force,
            allows_commands: self.allow_commands,
            remote,
            slurm: (executor.executor == Executor::Slurm).then_some(slurm),
            ..Options::new(&self.cache.path)
        })
    }
}

impl RemoteArgs {
    /// An empty address is none, as an unset secret of a CI system gives.
    pub fn options(&self) -> Result<Option<RemoteOptions>, RecipeError> {
        let Some(address) = self.remote.clone().filter(|address| !address.is_empty()) else { return Ok(None) };
        let options = RemoteOptions { address, is_read_only: self.remote_read_only, timeout: *self.remote_timeout };
        options.check().map(|()| Some(options)).map_err(|error| RecipeError::plain(error.to_string()))
    }
}

impl LoadArgs {
    pub fn apply(&self, options: Options, refreshes: bool) -> (Loading, Options) {
        let network = match () {
            _ if self.offline => Network::Offline,
            _ if refreshes => Network::Refresh,
            _ => Network::AsNeeded,
        };
        let checkouts = Store::checkouts(&options.cache);
        let loading = Loading { overrides: self.set.clone(), checkouts, network, is_locked: self.locked };
        (loading, Options { network, is_locked: self.locked, ..options })
    }
}

/// Tells further recipes from targets. A step may have a folder's name, so a folder counts only if it looks like a path.
pub fn recipes_and_targets(first: &Path, rest: &[PathBuf]) -> (Vec<PathBuf>, Vec<String>) {
    let is_recipe =
        |path: &&PathBuf| is_toml(path) || path.is_dir() && (first.is_dir() || path.to_string_lossy().contains('/'));
    let (recipes, targets): (Vec<&PathBuf>, Vec<&PathBuf>) = rest.iter().partition(is_recipe);
    let recipes = [first.to_owned()].into_iter().chain(recipes.into_iter().cloned());
    (recipes.collect(), targets.iter().map(|target| target.to_string_lossy().into_owned()).collect())
}

/// One recipe writes to `out` itself. Of several, or a folder, each has a folder of its own there.
pub fn orders(paths: &[PathBuf], out: Option<&Path>, loading: &Loading) -> Result<Vec<Order>> {
    let mut files = Vec::new();
    for path in paths {
        let found = if path.is_dir() { recipes_in(path)? } else { vec![path.clone()] };
        files.extend(found.into_iter().map(|file| (file, path.is_dir())));
    }
    let mut seen = HashSet::new();
    files.retain(|(file, _)| seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())));
    let recipes = Recipe::load_all(&files, loading)?;
    if recipes.is_empty() {
        return Err(RecipeError::plain(format!("{} has no recipe with models", paths[0].display()))
            .help("`qbuild init` writes one")
            .into());
    }
    let (is_alone, mut names) = (paths.len() == 1 && !paths[0].is_dir(), HashMap::new());
    let order = |mut recipe: Recipe| {
        let name = recipe.name();
        if let Some(other) = names.insert(name.to_lowercase(), recipe.paths[0].clone()) {
            let message = format!("{} and {} would share an output folder", other.display(), recipe.paths[0].display());
            return Err(RecipeError::plain(message).help("rename one, or build them apart").into());
        }
        recipe.prefix = if is_alone { String::new() } else { format!("{name}/") };
        let own = out.filter(|_| is_alone).map(Path::to_owned);
        Ok(Order { recipe, out: own.unwrap_or_else(|| out.unwrap_or(Path::new("out")).join(name)) })
    };
    recipes.into_iter().map(order).collect()
}

fn recipes_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = fs_err::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        is_toml(path) && path.is_file() && !name.starts_with(['.', '_']) && !OTHER_TOOLS.contains(&&*name)
    });
    paths.sort();
    Ok(paths)
}

fn is_toml(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
}
