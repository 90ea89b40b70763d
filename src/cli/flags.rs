//! The flags that several commands share, and the engine's options that they stand for.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

use crate::engine::{Options, SlurmOptions};
use crate::recipe::{LoadOptions, RecipeError};
use crate::runtime::WorkerSettings;
use crate::source::Network;
use crate::store::RemoteOptions;

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub cache: CacheFolder,
    /// How many threads to use [default: one for each core]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub jobs: Option<u16>,
    /// Say what would run, and write nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    /// After a failure, go on with the steps that do not depend on it
    #[arg(short, long)]
    pub keep_going: bool,
    /// Run steps even if the cache has their results
    #[arg(short = 'B', long)]
    pub force: bool,
    /// Remove the outputs that the recipe once wrote and no longer builds
    #[arg(long)]
    pub prune: bool,
    /// Say why each step runs or does not
    #[arg(long)]
    pub explain: bool,
    /// Print only warnings and errors
    #[arg(short, long)]
    pub quiet: bool,
    /// Print the result as one JSON document
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub workers: WorkerArgs,
    #[command(flatten)]
    pub consent: ConsentArgs,
    #[command(flatten)]
    pub remote: RemoteArgs,
    #[command(flatten)]
    pub executor: ExecutorArgs,
}

#[derive(Args)]
pub struct WorkerArgs {
    /// Give up on a model that takes longer than this to load, or to run one sample
    #[arg(long, value_name = "TIME", env = "QBUILD_MODEL_TIMEOUT")]
    pub model_timeout: Option<humantime::Duration>,
}

#[derive(Args)]
pub struct ConsentArgs {
    /// Let git includes run commands, and read files outside their repositories
    #[arg(long, env = "QBUILD_ALLOW_COMMANDS", value_parser = BoolishValueParser::new())]
    pub allow_commands: bool,
}

/// What decides how a recipe and its sources are read.
#[derive(Args)]
pub struct LoadArgs {
    /// Override a variable of the recipe
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    pub set: Vec<(String, String)>,
    /// Fail if the lock file would have to change
    #[arg(long)]
    pub locked: bool,
    /// Use no network
    #[arg(long)]
    pub offline: bool,
}

#[derive(Args)]
pub struct CacheFolder {
    /// The cache folder
    #[arg(
        long = "cache",
        value_name = "DIR",
        env = "QBUILD_CACHE",
        default_value = "cache",
        global = true
    )]
    pub path: PathBuf,
}

#[derive(Args)]
#[command(next_help_heading = "Sharing")]
pub struct RemoteArgs {
    /// A shared cache: s3://BUCKET/PREFIX, or a folder
    #[arg(
        long,
        value_name = "URL",
        env = "QBUILD_REMOTE",
        hide_env_values = true
    )]
    pub remote: Option<String>,
    /// Take results from the remote, and give it none
    #[arg(long, env = "QBUILD_REMOTE_READ_ONLY", value_parser = BoolishValueParser::new())]
    pub remote_read_only: bool,
    /// Give up on a remote that takes longer than this to answer, or to move 8 MiB [default: 30s]
    #[arg(long, value_name = "TIME", env = "QBUILD_REMOTE_TIMEOUT")]
    pub remote_timeout: Option<humantime::Duration>,
}

#[derive(Args)]
#[command(next_help_heading = "Slurm")]
pub struct ExecutorArgs {
    /// Where large steps run. Slurm needs a --remote
    #[arg(long, value_enum, default_value_t = ExecutorKind::Local)]
    pub executor: ExecutorKind,
    /// Steps with a smaller input run on this machine
    #[arg(long, value_name = "SIZE", default_value = "64MB")]
    pub slurm_min_size: ByteSize,
    /// One more argument for sbatch, such as --slurm-arg=--partition=cpu. May be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub slurm_arg: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ExecutorKind {
    Local,
    Slurm,
}

impl RunArgs {
    pub fn options(&self) -> Result<Options, RecipeError> {
        let remote = self.remote.options()?;
        let slurm = self.executor.slurm_options(remote.as_ref())?;
        Ok(Options {
            jobs: self.jobs.map_or_else(Options::all_cores, usize::from),
            dry_run: self.dry_run,
            prune: self.prune,
            keep_going: self.keep_going,
            force: self.force,
            allows_commands: self.consent.allow_commands,
            remote,
            slurm,
            workers: self.workers.settings(),
            ..Options::new(&self.cache.path)
        })
    }
}

impl WorkerArgs {
    pub fn settings(&self) -> WorkerSettings {
        WorkerSettings {
            program: std::env::current_exe().ok(),
            timeout: self.model_timeout.map(Into::into),
        }
    }
}

impl ExecutorArgs {
    /// `None` if all steps run on this machine.
    fn slurm_options(
        &self,
        remote: Option<&RemoteOptions>,
    ) -> Result<Option<SlurmOptions>, RecipeError> {
        if self.executor == ExecutorKind::Local {
            return Ok(None);
        }
        // Inputs and results travel between the nodes through the remote.
        if remote.is_none_or(|remote| remote.is_read_only) {
            let message = "`--executor slurm` needs a remote that it can write to";
            let help = "pass `--remote` with an S3 address, or with a folder that all nodes see";
            return Err(RecipeError::plain(message).help(help));
        }
        Ok(Some(SlurmOptions {
            min_bytes: self.slurm_min_size.as_u64(),
            arguments: self.slurm_arg.clone(),
        }))
    }
}

impl RemoteArgs {
    /// An empty address is none, as an unset secret of a CI system gives.
    pub fn options(&self) -> Result<Option<RemoteOptions>, RecipeError> {
        let address = self.remote.as_deref().unwrap_or_default();
        if address.is_empty() {
            return Ok(None);
        }
        let mut options =
            RemoteOptions::new(address).map_err(|error| RecipeError::plain(error.to_string()))?;
        options.is_read_only = self.remote_read_only;
        if let Some(timeout) = self.remote_timeout {
            options.timeout = timeout.into();
        }
        Ok(Some(options))
    }
}

impl LoadArgs {
    /// These flags bear both on reading the recipes and on the build, so this returns the options of each.
    pub fn apply(&self, mut options: Options, refreshes: bool) -> (LoadOptions, Options) {
        options.is_locked = self.locked;
        options.network = if self.offline {
            Network::Offline
        } else if refreshes {
            Network::Refresh
        } else {
            Network::AsNeeded
        };
        (options.load_options(&self.set), options)
    }
}

/// Parses `NAME=VALUE`.
pub fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}
