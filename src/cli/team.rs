//! `qbuild lock`, `qbuild check`, and the `job` that a Slurm node runs.

use anyhow::{Context, Result};
use serde_json::json;

use super::args::{CheckArgs, JobArgs, LockArgs};
use super::progress::Progress;
use super::{FAILED, count, orders, print_error, printable, to_stdout};
use crate::digest::Digest;
use crate::engine::{self, Fault, Options, Unreachable};
use crate::scratch;

pub fn lock(args: &LockArgs) -> Result<u8> {
    let (loading, options) = args.load.apply(Options::new(&args.cache.path), args.update);
    for order in orders::load(&args.recipes, None, &loading)? {
        let (changes, lock) = (engine::lock(&order, &options, &Progress::plain(false))?, &order.recipe.lock);
        let path = lock.path.clone().unwrap_or_default();
        changes.iter().for_each(|change| to_stdout(&printable(&format!("{}: {change}", path.display()))));
        match changes.is_empty() {
            true if path.exists() => to_stdout(&printable(&format!("{} is up to date", path.display()))),
            true => {
                to_stdout(&printable(&format!("{} takes nothing from git or the hub", order.recipe.paths[0].display())))
            }
            false => {}
        }
    }
    Ok(0)
}

pub fn check(args: &CheckArgs) -> Result<u8> {
    let (files, faults) = engine::check_folder(&args.folder)?;
    let bad = faults.iter().filter(|Fault { fault, .. }| args.strict || *fault != "unlisted").count();
    if args.json {
        to_stdout(&format!("{:#}", json!({ "passed": bad == 0, "files": files, "faults": faults })));
    } else {
        faults.iter().for_each(|Fault { file, fault }| to_stdout(&format!("{fault:>8} {}", printable(file))));
        let verdict = if bad == 0 { "all as built".to_owned() } else { count(bad, "fault") };
        to_stdout(&format!("{} in the manifest: {verdict}", count(files, "file")));
    }
    Ok(if bad == 0 { 0 } else { FAILED })
}

pub fn job(args: &JobArgs) -> Result<u8> {
    let ticket =
        hex::decode(&args.ticket).ok().and_then(|bytes| Digest::from_slice(&bytes)).context("that is no ticket")?;
    let cache = scratch::folder_in(&std::env::temp_dir())?;
    let cores = std::env::var("SLURM_CPUS_ON_NODE").ok().and_then(|cores| cores.parse().ok());
    let jobs = cores.unwrap_or_else(Options::all_cores).max(1);
    let options = Options { jobs, remote: args.remote.options()?, ..Options::new(cache.path()) };
    match engine::work(ticket, &options, &Progress::plain(false)) {
        Err(error) if error.is::<Unreachable>() => Ok(print_error(&error).max(Unreachable::EXIT_STATUS)),
        done => done.map(|()| 0),
    }
}
