//! `qbuild job`: what a Slurm node runs.

use anyhow::{Context, Result};

use super::args::JobArgs;
use super::progress::ProgressDisplay;
use super::terminal::{SUCCESS, print_error};
use crate::digest::Digest;
use crate::engine::{self, Options, Unreachable};
use crate::scratch;

pub fn run(args: &JobArgs) -> Result<u8> {
    let spec = Digest::from_hex(&args.spec).context("that is not the digest of a job")?;
    let cache = scratch::folder_in(&std::env::temp_dir())?;
    let options = Options {
        jobs: allotted_cores().unwrap_or_else(Options::all_cores).max(1),
        remote: args.remote.options()?,
        workers: args.workers.settings(),
        ..Options::new(cache.path())
    };
    match engine::run_job(spec, &options, &ProgressDisplay::plain(false)) {
        Ok(()) => Ok(SUCCESS),
        Err(error) if error.is::<Unreachable>() => {
            print_error(&error);
            Ok(Unreachable::EXIT_STATUS)
        }
        Err(error) => Err(error),
    }
}

fn allotted_cores() -> Option<usize> {
    std::env::var("SLURM_CPUS_ON_NODE").ok()?.parse().ok()
}
