//! Keeps a recipe's lock file in step with what the build took from git and the hub.

use std::path::{MAIN_SEPARATOR, Path};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::digest::{Digest, sha256};
use crate::engine::{BuildRequest, Event, Inputs, Observer, Options, Session, Shared};
use crate::recipe::RecipeError;
use crate::source::Pins;
use crate::store::{RecordKind, Stamp, Store};

#[derive(Serialize, Deserialize)]
struct Summed {
    stamp: Stamp,
    sha256: String,
}

/// Pins all that a recipe can read, and drops what it no longer does. It runs no step. Returns the changes.
pub fn lock(
    order: &BuildRequest,
    options: &Options,
    observer: &dyn Observer,
) -> Result<Vec<String>> {
    let (recipe, shared) = (&order.recipe, Shared::new(options, observer)?);
    let session = shared.session(order);
    Inputs::download_all(&session)?;
    let (used, mut pins) = (session.used_pins()?, Pins::default());
    recipe.lock.pins.clone().absorb(&used)?;
    pins.absorb(&used)?;
    let changes = changes(&session, &pins)?;
    if !changes.is_empty() {
        recipe
            .lock
            .write(&pins)
            .context("cannot write the lock file")?;
    }
    Ok(changes)
}

/// Adds to the lock file. What this build did not use stays, since other targets or variables may.
pub fn keep(session: &Session, is_complete: bool) -> Result<()> {
    let lock = &session.recipe.lock;
    let mut pins = lock.pins.clone();
    pins.absorb(&session.used_pins()?)?;
    let changes = changes(session, &pins)?;
    if is_complete && !changes.is_empty() && !session.options.dry_run && lock.path.is_some() {
        match lock.write(&pins) {
            Ok(()) => changes
                .iter()
                .for_each(|change| session.observer.notify(Event::Locked(change))),
            Err(error) => session.warn(format!(
                "cannot write the lock file, so nothing new is pinned: {error:#}"
            )),
        }
    }
    Ok(())
}

fn changes(session: &Session, pins: &Pins) -> Result<Vec<String>, RecipeError> {
    let lock = &session.recipe.lock;
    let changes = pins.changes_since(&lock.pins);
    if let Some(path) = lock
        .path
        .as_ref()
        .filter(|_| session.options.is_locked && !changes.is_empty())
    {
        let error = RecipeError::plain(format!(
            "{} is out of date: {}",
            path.display(),
            changes.join("; ")
        ));
        return Err(error.help("run `qbuild lock`, and commit its file"));
    }
    Ok(changes)
}

impl Session<'_> {
    /// Remembered as the digests of sources are.
    pub fn sha256(&self, path: &Path) -> Result<String> {
        let stamp = Stamp::of(path)?;
        let (key, is_settled) = (
            Digest::of_json(&("sha256", stamp.device, stamp.inode))?,
            stamp.is_settled(),
        );
        if let Some(known) = self
            .record(RecordKind::Sources, key)
            .filter(|known: &Summed| known.stamp == stamp)
        {
            return Ok(known.sha256);
        }
        let summed = Summed {
            stamp,
            sha256: sha256(path)?,
        };
        if is_settled && Stamp::of(path)? == stamp {
            let _ = self.store.put_record(RecordKind::Sources, key, &summed);
        }
        Ok(summed.sha256)
    }

    pub fn used_pins(&self) -> Result<Pins> {
        let (mut git, paths) = (self.recipe.git.clone(), self.recipe.local_paths());
        for pin in &mut git {
            let checkout =
                fs_err::canonicalize(Store::checkouts(&self.options.cache).join(&pin.commit))?;
            for path in paths
                .iter()
                .flat_map(|path| path.canonicalize())
                .filter(|path| path.is_file())
            {
                if let Ok(name) = path.strip_prefix(&checkout) {
                    pin.sha256.insert(
                        name.to_string_lossy().replace(MAIN_SEPARATOR, "/"),
                        self.sha256(&path)?,
                    );
                }
            }
        }
        Ok(Pins {
            git,
            hub: self.hub.pins(|path| self.sha256(path))?,
        })
    }
}
