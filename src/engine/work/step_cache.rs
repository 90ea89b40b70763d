//! Gives a step its result: from the cache, from the remote, or by building it. It also says why.

use anyhow::Result;
use rayon::prelude::*;
use serde::de::DeserializeOwned;

use super::key::StepKey;
use crate::digest::Digest;
use crate::engine::session::Session;
use crate::recipe::Recipe;
use crate::reports::{Status, StepReport};
use crate::store::RecordKind;

/// The record of a step's result.
pub trait CachedResult: DeserializeOwned {
    fn blobs(&self) -> &[Digest];
}

/// Sets the status and the reason in `report`. `build` takes the key's digest, and must keep its result
/// under that. With `check_blobs`, a cached result counts only if all its blobs are sound.
///
/// Returns `None` in a dry run, for a step that would have to be built.
pub fn get_or_build<T: CachedResult>(
    session: &Session,
    recipe: &Recipe,
    key: &StepKey,
    check_blobs: bool,
    report: &mut StepReport,
    build: impl FnOnce(Digest) -> Result<T>,
) -> Result<Option<T>> {
    let digest = key.digest()?;
    let history_key = history_key(recipe, report)?;
    let earlier: Option<StepKey> = session.store.record(RecordKind::History, history_key);
    let changes = earlier
        .as_ref()
        .map(|earlier| key.changes_since(earlier).join(", "));
    let is_usable = |result: &T| !check_blobs || are_sound(session, result.blobs());

    let found = session.find_shared::<T>(RecordKind::Actions, digest, &report.label);
    let result = if let Some(found) = found.filter(|found| is_usable(&found.record)) {
        report.status = Status::Cached;
        report.reason = reason_for_hit(found.is_from_remote, changes);
        found.record
    } else {
        report.status = Status::Skipped;
        report.reason = reason_for_miss(session.options.force, changes);
        if session.options.dry_run {
            return Ok(None);
        }
        let _lock = session.lock(digest, &report.label)?;
        let result = match session
            .find_local(RecordKind::Actions, digest)
            .filter(is_usable)
        {
            Some(result) => {
                report.status = Status::Cached;
                report.reason = "the same work was just done elsewhere".to_owned();
                result
            }
            None => {
                let result = build(digest)?;
                report.status = Status::Built;
                result
            }
        };
        session.upload_later(RecordKind::Actions, digest, &report.label);
        result
    };
    if earlier.as_ref() != Some(key) {
        session
            .store
            .put_optional_record(RecordKind::History, history_key, key);
    }
    Ok(Some(result))
}

/// Where the step's last key is kept.
fn history_key(recipe: &Recipe, report: &StepReport) -> Result<Digest> {
    let path = recipe
        .paths
        .first()
        .and_then(|path| std::path::absolute(path).ok());
    let path = path.unwrap_or_default();
    Ok(Digest::of_json(&(
        path.to_string_lossy(),
        &report.model,
        &report.step,
    ))?)
}

/// Every blob is checked, not only those up to the first bad one, so that the rebuild replaces all bad
/// ones on the remote too.
fn are_sound(session: &Session, blobs: &[Digest]) -> bool {
    let is_damaged = |blob: &&Digest| !session.store.is_sound(**blob);
    session
        .pool
        .install(|| blobs.par_iter().filter(is_damaged).count())
        == 0
}

/// `changes` is `None` for a step with no history.
fn reason_for_hit(is_from_remote: bool, changes: Option<String>) -> String {
    match changes {
        _ if is_from_remote => "the remote has its result".to_owned(),
        Some(changes) if !changes.is_empty() => format!("{changes}, and the cache has that result"),
        _ => "nothing changed".to_owned(),
    }
}

fn reason_for_miss(is_forced: bool, changes: Option<String>) -> String {
    match changes {
        _ if is_forced => "--force was given".to_owned(),
        Some(changes) if !changes.is_empty() => changes,
        Some(_) => "its result is no longer in the cache".to_owned(),
        None => "it was never built with this cache".to_owned(),
    }
}
