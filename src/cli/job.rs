//! `qbuild job`: what a Slurm node runs.

use anyhow::{Context, Result};

use super::args::JobArgs;
use super::progress::Progress;
use super::terminal::print_error;
use crate::digest::Digest;
use crate::engine::{self, Options, Unreachable};
use crate::scratch;

pub fn run(args: &JobArgs) -> Result<u8> {
    let ticket = hex::decode(&args.ticket)
        .ok()
        .and_then(|bytes| Digest::from_slice(&bytes))
        .context("that is no ticket")?;
    let cache = scratch::folder_in(&std::env::temp_dir())?;
    let cores = std::env::var("SLURM_CPUS_ON_NODE")
        .ok()
        .and_then(|cores| cores.parse().ok());
    let jobs = cores.unwrap_or_else(Options::all_cores).max(1);
    let options = Options {
        jobs,
        remote: args.remote.options()?,
        ..Options::new(cache.path())
    };
    match engine::work(ticket, &options, &Progress::plain(false)) {
        Err(error) if error.is::<Unreachable>() => {
            Ok(print_error(&error).max(Unreachable::EXIT_STATUS))
        }
        done => done.map(|()| 0),
    }
}
