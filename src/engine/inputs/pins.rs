//! Keeps a recipe's lock file in step with what the build took from git and the hub.

use anyhow::{Context, Result, ensure};

use super::finder::{SourceFinder, StepFiles, recipe_hub};
use super::sha256::file_sha256;
use super::source_files::ArtifactKind;
use crate::engine::events::Event;
use crate::engine::options::BuildRequest;
use crate::engine::session::Session;
use crate::paths::with_slashes;
use crate::recipe::{Recipe, RecipeError, RecipeStep};
use crate::source::{Hub, Location, Pins};

#[derive(Clone, Copy, PartialEq)]
pub enum PinUpdate {
    /// Only fails if the lock file forbids what was read so far.
    CheckOnly,
    Write,
}

/// Adds to the lock file. What this build did not use stays, since other targets or variables may.
pub fn update_pins(session: &Session, recipe: &Recipe, hub: &Hub, update: PinUpdate) -> Result<()> {
    let mut pins = recipe.lock.pins.clone();
    pins.absorb(&used_pins(session, recipe, hub)?)?;
    let changes = allowed_changes(session, recipe, &pins)?;
    let may_write =
        update == PinUpdate::Write && !session.options.dry_run && recipe.lock.path.is_some();
    if changes.is_empty() || !may_write {
        return Ok(());
    }
    if let Err(error) = recipe.lock.write(&pins) {
        session.warn(&format!(
            "cannot write the lock file, so nothing new is pinned: {error:#}"
        ));
        return Ok(());
    }
    if let Some(path) = &recipe.lock.path {
        session.options.lookups.note_own_write(path);
    }
    for change in &changes {
        session.observer.notify(Event::Locked(change));
    }
    Ok(())
}

/// Writes a lock file with all that the recipe can read and nothing else. Returns the changes.
pub fn pin_everything(session: &Session, request: &BuildRequest) -> Result<Vec<String>> {
    let recipe = &request.recipe;
    let hub = recipe_hub(session, recipe);
    let finder = SourceFinder {
        session,
        request,
        hub: &hub,
        step_files: StepFiles::new(),
        check_blobs: false,
    };
    download_all(&finder)?;
    let used = used_pins(session, recipe, &hub)?;
    // This fails if a file differs from its sum in the old lock file.
    recipe.lock.pins.clone().absorb(&used)?;
    let changes = allowed_changes(session, recipe, &used)?;
    if !changes.is_empty() {
        recipe
            .lock
            .write(&used)
            .context("cannot write the lock file")?;
    }
    Ok(changes)
}

/// Fetches every file that the recipe takes from the hub, and reads no other.
fn download_all(finder: &SourceFinder) -> Result<()> {
    let recipe = &finder.request.recipe;
    let is_on_hub = |location: &Location| matches!(location, Location::Hub(_));
    for model in recipe
        .models
        .iter()
        .filter(|model| is_on_hub(&model.location))
    {
        finder.require(model, ArtifactKind::Model)?;
    }
    for (location, _) in recipe.locations() {
        if is_on_hub(&location) {
            ensure!(
                location.fetch(finder.hub)?.is_some(),
                "{location} does not exist"
            );
        }
    }
    if recipe
        .models
        .first()
        .is_some_and(|model| is_on_hub(&model.location))
    {
        finder.companions()?;
    }
    for samples in recipe.steps.iter().flat_map(RecipeStep::samples) {
        for search in &samples.side_searches {
            if search.locations.iter().any(is_on_hub) {
                finder.side_file(search)?;
            }
        }
    }
    finder.hub.keep_revisions()
}

fn allowed_changes(
    session: &Session,
    recipe: &Recipe,
    pins: &Pins,
) -> Result<Vec<String>, RecipeError> {
    let changes = pins.changes_since(&recipe.lock.pins);
    if session.options.is_locked
        && !changes.is_empty()
        && let Some(path) = &recipe.lock.path
    {
        let message = format!("{} is out of date: {}", path.display(), changes.join("; "));
        return Err(RecipeError::plain(message).help("run `qbuild lock`, and commit its file"));
    }
    Ok(changes)
}

/// One pin for each repository and revision that the build has read so far.
pub fn used_pins(session: &Session, recipe: &Recipe, hub: &Hub) -> Result<Pins> {
    let mut git = recipe.git.clone();
    if !git.is_empty() {
        let mut files: Vec<_> = recipe
            .local_paths()
            .iter()
            .flat_map(|path| path.canonicalize())
            .collect();
        files.retain(|path| path.is_file());
        for (pin, checkout) in git.iter_mut().zip(&recipe.checkouts) {
            let checkout = fs_err::canonicalize(checkout)?;
            for path in &files {
                if let Ok(name) = path.strip_prefix(&checkout) {
                    pin.sha256
                        .insert(with_slashes(name), file_sha256(session, path)?);
                }
            }
        }
    }
    let mut merged = Pins::default();
    merged.absorb(&Pins {
        git,
        hub: hub.pins(|path| file_sha256(session, path))?,
    })?;
    Ok(merged)
}
