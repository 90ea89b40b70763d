//! `--watch`: builds again whenever something that a build read changes.
//!
//! It polls, because events do not cross network file systems, and a build reads few files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::args::BuildArgs;
use super::build;
use super::terminal::{count, printable, to_stderr};
use crate::engine::Report;
use crate::onnx::data_locations;
use crate::recipe::RecipeError;
use crate::store::Stamp;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The state of each watched path at one moment. A path that does not exist has `None`.
type PathStamps = BTreeMap<PathBuf, Option<Stamp>>;

pub fn run(args: &BuildArgs) -> ! {
    let (recipes, _) = build::recipes_and_targets(args);
    // A build that fails early knows little, so the set only grows.
    let mut watched = BTreeSet::from_iter(recipes);
    loop {
        let started = SystemTime::now();
        for report in build::run(args).reports {
            watch_what_was_read(&mut watched, report);
        }
        let stamps = take_stamps(&watched);
        if !args.run.quiet {
            let existing = stamps.values().filter(|stamp| stamp.is_some()).count();
            to_stderr(&format!(
                "watching {}; Ctrl-C ends this",
                count(existing, "path")
            ));
        }
        let changed = wait_for_change(&watched, stamps, started);
        if !args.run.quiet {
            to_stderr(&printable(&format!("\n{} changed", changed.display())));
        }
    }
}

fn watch_what_was_read(watched: &mut BTreeSet<PathBuf>, report: Report) {
    for error in &report.errors {
        if let Some(error) = error.downcast_ref::<RecipeError>() {
            watched.extend(error.files().map(PathBuf::from));
        }
    }
    for path in report.read {
        // A model that could not be read has not told of its data files.
        if !report.errors.is_empty() && has_extension(&path, "onnx") {
            for name in data_locations(&path) {
                watched.insert(path.with_file_name(name));
            }
        }
        watched.insert(path);
    }
}

fn take_stamps(paths: &BTreeSet<PathBuf>) -> PathStamps {
    paths
        .iter()
        .map(|path| (path.clone(), Stamp::of(path).ok()))
        .collect()
}

/// Returns a path that has changed, once all have been at rest for one interval: a file may be half written before.
fn wait_for_change(
    watched: &BTreeSet<PathBuf>,
    mut stamps: PathStamps,
    build_started: SystemTime,
) -> PathBuf {
    let mut changed = changed_during_build(&stamps, build_started);
    loop {
        std::thread::sleep(POLL_INTERVAL);
        let new_stamps = take_stamps(watched);
        let differing = watched
            .iter()
            .find(|path| stamps[*path] != new_stamps[*path]);
        if let Some(path) = differing {
            changed = Some(path.clone());
        } else if let Some(path) = changed {
            return path;
        }
        stamps = new_stamps;
    }
}

fn changed_during_build(stamps: &PathStamps, build_started: SystemTime) -> Option<PathBuf> {
    for (path, stamp) in stamps {
        // The build itself writes lock files, and outputs into folders.
        if path.is_dir() || has_extension(path, "lock") {
            continue;
        }
        if stamp.is_some_and(|stamp| stamp.changed_since(build_started)) {
            return Some(path.clone());
        }
    }
    None
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own == extension)
}
