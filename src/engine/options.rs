//! What a caller asks of the engine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::cancel::CancelToken;
use crate::lookups::Lookups;
use crate::recipe::{LoadOptions, Recipe};
use crate::runtime::WorkerSettings;
use crate::source::Network;
use crate::store::{RemoteOptions, Store};

/// A recipe, and the folder for its outputs.
pub struct BuildRequest {
    pub recipe: Recipe,
    pub out: PathBuf,
}

#[derive(Clone, Default)]
pub struct Options {
    pub cache: PathBuf,
    /// Each is `STEP` or `MODEL:STEP`. With none, everything that is published is built.
    pub targets: Vec<String>,
    pub jobs: usize,
    pub dry_run: bool,
    pub keep_going: bool,
    pub force: bool,
    /// Removes the models and files that a recipe once wrote and no longer builds.
    pub prune: bool,
    pub network: Network,
    /// Fails rather than change a lock file.
    pub is_locked: bool,
    /// Runs commands that come from a git include.
    pub allows_commands: bool,
    pub remote: Option<RemoteOptions>,
    pub slurm: Option<SlurmOptions>,
    pub workers: WorkerSettings,
    /// Times each result that has sample data.
    pub latency: bool,
    /// Files that the caller will write, and which must not be sources or outputs.
    pub reports: Vec<PathBuf>,
    /// The one among them that is a depfile. It is no part of an input folder that it lies in.
    pub depfile: Option<PathBuf>,
    /// Gets all that the build looks for on disk.
    pub lookups: Arc<Lookups>,
    pub cancel: CancelToken,
}

#[derive(Clone)]
pub struct SlurmOptions {
    /// Steps with a smaller input run here, since scheduling takes seconds.
    pub min_bytes: u64,
    /// Further arguments for `sbatch`.
    pub arguments: Vec<String>,
}

impl Options {
    pub fn new(cache: &Path) -> Self {
        Self {
            cache: cache.to_owned(),
            jobs: Self::all_cores(),
            ..Self::default()
        }
    }

    /// For reading the recipes that are to be built with these options.
    pub fn load_options(&self, overrides: &[(String, String)]) -> LoadOptions {
        LoadOptions {
            overrides: overrides.to_vec(),
            checkouts: Store::checkouts(&self.cache),
            network: self.network,
            is_locked: self.is_locked,
            lookups: self.lookups.clone(),
            allows_commands: self.allows_commands,
            wants_model_card: false,
        }
    }

    pub fn all_cores() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }
}

/// Where `qbuild samples` writes, and what.
pub struct SampleExport {
    pub folder: PathBuf,
    /// Whether a gate's data is wanted, although the step has calibration data.
    pub is_held_out: bool,
    /// The most samples for each model.
    pub limit: Option<usize>,
}
