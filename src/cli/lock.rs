//! `qbuild lock`: pins what recipes take from git and the hub.

use anyhow::Result;

use super::args::LockArgs;
use super::progress::Progress;
use super::{orders, printable, to_stdout};
use crate::engine::{self, Options};

pub fn run(args: &LockArgs) -> Result<u8> {
    let (loading, options) = args.load.apply(Options::new(&args.cache.path), args.update);
    for order in orders::load(&args.recipes, None, &loading)? {
        let (changes, lock) = (
            engine::lock(&order, &options, &Progress::plain(false))?,
            &order.recipe.lock,
        );
        let path = lock.path.clone().unwrap_or_default();
        changes
            .iter()
            .for_each(|change| to_stdout(&printable(&format!("{}: {change}", path.display()))));
        match changes.is_empty() {
            true if path.exists() => {
                to_stdout(&printable(&format!("{} is up to date", path.display())))
            }
            true => to_stdout(&printable(&format!(
                "{} takes nothing from git or the hub",
                order.recipe.paths[0].display()
            ))),
            false => {}
        }
    }
    Ok(0)
}
