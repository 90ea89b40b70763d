//! `--watch`: builds again whenever something that a build read changes.
//!
//! It polls, because events do not cross network file systems, and a build reads few files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::args::BuildArgs;
use super::{build, count, orders, printable, to_stderr};
use crate::onnx::data_locations;
use crate::recipe::RecipeError;
use crate::store::Stamp;

const PAUSE: Duration = Duration::from_millis(200);

type Stamps = BTreeMap<PathBuf, Option<Stamp>>;

pub fn run(args: &BuildArgs) -> ! {
    // A build that fails early knows little, so the set only grows.
    let mut watched = BTreeSet::from_iter(
        orders::recipes_and_targets(&args.recipe.clone().unwrap_or_default(), &args.targets).0,
    );
    loop {
        let started = SystemTime::now();
        for report in build::from_recipes(args).1 {
            let blamed = report
                .errors
                .iter()
                .filter_map(|error| error.downcast_ref::<RecipeError>());
            watched.extend(blamed.flat_map(RecipeError::files).map(PathBuf::from));
            // A model that could not be read has not told of its data files.
            let models = report.read.iter().filter(|path| {
                !report.errors.is_empty() && path.extension().is_some_and(|end| end == "onnx")
            });
            watched.extend(models.flat_map(|model| {
                data_locations(model)
                    .into_iter()
                    .map(|name| model.with_file_name(name))
            }));
            watched.extend(report.read);
        }
        let look = || -> Stamps {
            watched
                .iter()
                .map(|path| (path.clone(), Stamp::of(path).ok()))
                .collect()
        };
        let built = look();
        if !args.run.quiet {
            to_stderr(&format!(
                "watching {}; Ctrl-C ends this",
                count(built.values().flatten().count(), "path")
            ));
        }
        // The build itself writes lock files, and outputs into folders.
        let is_own_work = |path: &PathBuf| {
            path.is_dir()
                || path
                    .extension()
                    .is_some_and(|extension| extension == "lock")
        };
        let during = built.iter().find(|(path, stamp)| {
            !is_own_work(path) && stamp.is_some_and(|stamp| stamp.changed_since(started))
        });
        let (mut changed, mut last) = (during.map(|(path, _)| path.clone()), built.clone());
        // A file that is being written must come to rest first.
        let path = loop {
            std::thread::sleep(PAUSE);
            let earlier = std::mem::replace(&mut last, look());
            match (
                last.iter().find(|(path, stamp)| earlier[*path] != **stamp),
                &changed,
            ) {
                (Some((path, _)), _) => changed = Some(path.clone()),
                (None, Some(path)) => break path,
                (None, None) => {}
            }
        };
        if !args.run.quiet {
            to_stderr(&printable(&format!("\n{} changed", path.display())));
        }
    }
}
