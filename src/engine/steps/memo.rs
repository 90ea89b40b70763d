//! Gives an action its result: from the cache, from the remote, or by running it. It also says why.

use std::time::Instant;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::action::Action;
use crate::digest::Digest;
use crate::engine::{Event, Session, Status, StepReport};
use crate::recipe::RecipeError;
use crate::store::{Damaged, RecordKind};

impl Session<'_> {
    /// `run` takes the key, and keeps its result under it. `None` in a dry run, for what would have to run.
    pub fn obtain<T: DeserializeOwned>(
        &self,
        action: &Action,
        report: &mut StepReport,
        is_sound: impl Fn(&T) -> bool,
        run: impl FnOnce(Digest) -> Result<T>,
    ) -> Result<Option<T>> {
        let (key, label) = (action.key()?, report.label.clone());
        let recipe_path = self
            .recipe
            .paths
            .first()
            .and_then(|path| std::path::absolute(path).ok());
        let history_key = Digest::of_json(&(
            recipe_path.unwrap_or_default().to_string_lossy(),
            &report.model,
            &report.step,
        ))?;
        let earlier: Option<Action> = self.record(RecordKind::History, history_key);
        let changes = earlier
            .as_ref()
            .map(|earlier| action.changes_since(earlier).join(", "));
        let is_usable = |result: &T| !self.is_wary() || is_sound(result);

        let found = (!self.is_forced(key))
            .then(|| self.shared_record(RecordKind::Actions, key, &label))
            .flatten();
        let found = found.filter(|(result, _)| is_usable(result));
        report.status = Status::Cached;
        report.reason = match (&found, changes) {
            (Some((_, true)), _) => "the remote has its result".to_owned(),
            (Some(_), Some(changes)) if !changes.is_empty() => {
                format!("{changes}, and the cache has that result")
            }
            (Some(_), _) => "nothing changed".to_owned(),
            (None, _) if self.options.force => "--force was given".to_owned(),
            (None, Some(changes)) if !changes.is_empty() => changes,
            (None, Some(_)) => "its result is no longer in the cache".to_owned(),
            (None, None) => "it was never built with this cache".to_owned(),
        };
        let result = match found {
            Some((result, _)) => result,
            None if self.options.dry_run => {
                report.status = Status::Skipped;
                return Ok(None);
            }
            None => {
                let _lock = self.store.lock(key, || {
                    self.observer.notify(Event::Waiting { task: &label })
                })?;
                let done = self
                    .record(RecordKind::Actions, key)
                    .filter(|result| !self.is_forced(key) && is_usable(result));
                match done {
                    Some(_) => report.reason = "the same work was just done elsewhere".to_owned(),
                    None => report.status = Status::Built,
                }
                done.map_or_else(|| run(key), Ok)
                    .inspect(|_| self.offer(RecordKind::Actions, key, &label))?
            }
        };
        if earlier.as_ref() != Some(action) {
            // Only explanations depend on this, so a read-only cache may refuse it.
            let _ = self
                .store
                .put_record(RecordKind::History, history_key, action);
        }
        Ok(Some(result))
    }

    /// Times `work`, and tells the observer how the step ended.
    pub fn attend<T>(
        &self,
        report: &mut StepReport,
        work: impl FnOnce(&mut StepReport) -> Result<T>,
    ) -> Result<T> {
        let started = Instant::now();
        let result = work(report);
        report.seconds = started.elapsed().as_secs_f64();
        if let Err(error) = &result {
            (report.status, report.reason) = (Status::Failed, format!("{error:#}"));
        }
        let is_repeat = self.is_wary() && report.status == Status::Cached;
        if !is_repeat && !result.as_ref().is_err_and(|error| error.is::<Damaged>()) {
            self.observer.notify(Event::Step(report));
        }
        match result {
            Err(error) if error.is::<RecipeError>() => Err(error),
            result => result.with_context(|| format!("{} failed", report.label)),
        }
    }
}
