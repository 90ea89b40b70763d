//! `--watch`: builds again whenever something that a build looked at changes.
//!
//! It polls, because events do not cross network file systems, and a build reads few files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::args::BuildArgs;
use super::terminal::{count, printable, to_stderr};
use super::{build, requests};
use crate::lookups::Lookups;
use crate::recipe::RecipeError;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Returns only if it cannot start.
pub fn run(args: &BuildArgs) -> Result<u8> {
    ensure!(
        args.recipe.as_deref() != Some(Path::new(requests::STDIN)),
        RecipeError::plain("`--watch` needs a recipe in a file, which it can read again")
    );
    loop {
        let lookups = Arc::default();
        build::run(args, &lookups);
        if !args.run.quiet {
            let consulted = lookups.consulted();
            let paths = count(consulted.files.len() + consulted.listed.len(), "path");
            to_stderr(&format!("watching {paths}; Ctrl-C ends this"));
        }
        let changed = wait_for_change(&lookups);
        if !args.run.quiet {
            to_stderr(&printable(&format!("\n{} changed", changed.display())));
        }
    }
}

/// Returns a path that has changed, once all have been at rest for one interval: a file may be half written before.
fn wait_for_change(lookups: &Lookups) -> PathBuf {
    let mut earlier = BTreeMap::new();
    loop {
        std::thread::sleep(POLL_INTERVAL);
        let changes = lookups.changes();
        if changes == earlier
            && let Some(path) = changes.keys().next()
        {
            return path.clone();
        }
        earlier = changes;
    }
}
