//! Gives each step a result: from the cache, or by running its action.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::action::{self, Action, Outcome};
use super::content::Content;
use super::lab::Bench;
use super::report::Activity;
use super::{Event, Inputs, Plan, Report, Session, Status, StepReport, gate};
use crate::digest::Digest;
use crate::ops::Goal;
use crate::recipe::Step;
use crate::runtime::NotInstalled;
use crate::store::{Damaged, Shelf};

type Done = Option<(StepReport, Option<Digest>)>;

pub struct Steps<'a> {
    session: &'a Session<'a>,
    inputs: &'a Inputs,
    /// The report and, if there is one, the result of each step that has run.
    done: Vec<Mutex<Done>>,
    /// The steps that an earlier pass of this run built.
    built_earlier: HashSet<(String, String)>,
    is_retry: bool,
}

impl<'a> Steps<'a> {
    pub fn new(session: &'a Session, inputs: &'a Inputs, earlier: Option<&Report>) -> Self {
        let built = earlier.iter().flat_map(|report| &report.steps).filter(|step| step.status == Status::Built);
        let built_earlier = built.map(|step| (step.model.clone(), step.step.clone())).collect();
        let done = session.recipe.steps.iter().map(|_| Mutex::default()).collect();
        Self { session, inputs, done, built_earlier, is_retry: earlier.is_some() }
    }

    pub fn result(&self, index: usize) -> Option<(Status, Digest)> {
        self.done(index).as_ref().and_then(|(report, graph)| Some((report.status, (*graph)?)))
    }

    pub fn bytes(&self, index: usize) -> u64 {
        self.done(index).as_ref().and_then(|(report, _)| report.bytes).unwrap_or(0)
    }

    pub fn reports(&self, plan: &Plan) -> Vec<StepReport> {
        let report = |index: &usize| match (&*self.done(*index), &self.session.recipe.steps[*index]) {
            (Some((report, _)), _) => report.clone(),
            (None, step) => self.report(step, Status::Skipped, "the build stopped at a failure"),
        };
        plan.steps.iter().map(report).collect()
    }

    pub fn run(&self, index: usize) -> Result<()> {
        let (session, step, started) = (self.session, &self.session.recipe.steps[index], Instant::now());
        let source = self.inputs.model(step.model);
        let input = step.from.map_or(source.map(|source| source.digest()), |from| Some(self.result(from)?.1));
        let mut report = self.report(step, Status::Skipped, "");
        report.source_bytes = source.map(|source| source.bytes());
        let has_samples = (step.calibration.is_none() || self.inputs.calibration(step).is_some())
            && (step.op.op.goal() != Some(Goal::Gate) || self.inputs.held_out(step).is_some());
        let result = match source.zip(input).filter(|_| has_samples) {
            Some((source, input)) => self.obtain(step, Content { session, source }, input, &mut report),
            None => {
                report.reason = match (session.options.dry_run, step.from) {
                    (true, Some(from)) => {
                        format!("its input comes from {}, which would run", session.recipe.steps[from].name)
                    }
                    (true, None) => "its model or samples are not here yet".to_owned(),
                    (false, _) => "its model or samples could not be read".to_owned(),
                };
                Ok(None)
            }
        };
        if let Err(error) = &result {
            (report.status, report.reason) = (Status::Failed, format!("{error:#}"));
        }
        report.seconds = started.elapsed().as_secs_f64();
        let is_news = !(self.is_retry && report.status == Status::Cached
            || result.as_ref().is_err_and(|error| error.is::<Damaged>()));
        if is_news {
            session.observer.notify(Event::Step(&report));
        }
        if report.status == Status::Cached && self.was_built_earlier(&report) {
            report.status = Status::Built;
        }
        *self.done(index) = Some((report, *result.as_ref().unwrap_or(&None)));
        result.map(drop).with_context(|| format!("{} failed", session.recipe.label(step)))
    }

    /// Runs a step's gate. If that fails, so has the step, though its result stays in the cache.
    pub fn verify(&self, index: usize) -> Result<()> {
        let (session, step) = (self.session, &self.session.recipe.steps[index]);
        let (Some(gate), Some((content, result)), false) =
            (&step.verify, self.content_and_result(index), session.options.dry_run)
        else {
            return Ok(());
        };
        let (label, feed) = (session.recipe.label(step), self.inputs.held_out(step));
        let chain = session.recipe.chain(index);
        let seen: Vec<_> =
            chain.filter_map(|step| self.inputs.calibration(step)).flat_map(|feed| feed.fingerprints()).collect();
        // Either file may have more arrays, such as labels.
        let is_seen =
            |held_out: &BTreeSet<_>| seen.iter().any(|seen| seen.is_subset(held_out) || held_out.is_subset(seen));
        if !seen.is_empty() && feed.is_some_and(|feed| feed.fingerprints().iter().any(is_seen)) {
            session.warn(format!(
                "{label} is measured on the same data that it was calibrated on, so it will look better than it is"
            ));
        }
        let verdict = match (&gate.data, feed) {
            (Some(_), None) => Err(anyhow::anyhow!("its samples could not be read")),
            _ => gate::judge(content, result, gate, feed, &label),
        };
        let mut done = self.done(index);
        let Some((report, _)) = done.as_mut() else { return Ok(()) };
        let passed = verdict.and_then(|verdict| gate::require_passed(report.verify.insert(verdict)));
        if let Some(error) = passed.as_ref().err().filter(|error| !error.is::<Damaged>()) {
            (report.status, report.reason) = (Status::Failed, format!("{error:#}"));
        }
        passed.with_context(|| format!("{label} failed its gate"))
    }

    /// Times a result on its own sample data, or else on any that its model has.
    pub fn time(&self, index: usize) -> Result<()> {
        let (recipe, step) = (self.session.recipe, &self.session.recipe.steps[index]);
        let mut relatives = [step].into_iter().chain(recipe.steps.iter().filter(|other| other.model == step.model));
        let Some((feed, (content, result))) =
            relatives.find_map(|step| self.inputs.any_feed(step)).zip(self.content_and_result(index))
        else {
            self.session.warn(format!("{} has no sample data to time it on", recipe.models[step.model].name));
            return Ok(());
        };
        let latency =
            gate::latency(content, result, feed).with_context(|| format!("cannot time {}", recipe.label(step)))?;
        self.done(index).iter_mut().for_each(|(report, _)| report.latency = Some(latency.clone()));
        Ok(())
    }

    fn content_and_result(&self, index: usize) -> Option<(Content<'a>, Digest)> {
        let source = self.inputs.model(self.session.recipe.steps[index].model)?;
        Some((Content { session: self.session, source }, self.result(index)?.1))
    }

    fn done(&self, index: usize) -> MutexGuard<'_, Done> {
        self.done[index].lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn obtain(&self, step: &Step, content: Content, input: Digest, report: &mut StepReport) -> Result<Option<Digest>> {
        let (session, label) = (self.session, self.session.recipe.label(step));
        let bench = Bench { content, inputs: self.inputs, step, input };
        let action = match Action::new(bench, &step.op) {
            Err(error) if session.options.dry_run && error.is::<NotInstalled>() => {
                report.reason = "ONNX Runtime is not here yet".to_owned();
                return Ok(None);
            }
            action => action?,
        };
        let key = action.key()?;
        let recipe_path = session.recipe.paths.first().and_then(|path| std::path::absolute(path).ok());
        let history_key = Digest::of_json(&(recipe_path.unwrap_or_default().to_string_lossy(), &label))?;
        let earlier: Option<Action> = session.record(Shelf::History, history_key);
        let changes = earlier.as_ref().map(|earlier| action.changes_since(earlier).join(", "));
        let is_forced = session.options.force && !self.was_built_earlier(report);
        let look_up = || (!is_forced).then(|| self.cached(key, content)).flatten();

        let mut outcome = look_up();
        report.status = Status::Cached;
        report.reason = match (&outcome, changes) {
            _ if is_forced => "--force was given".to_owned(),
            (Some(_), Some(changes)) if !changes.is_empty() => format!("{changes}, and the cache has that result"),
            (Some(_), _) => "nothing changed".to_owned(),
            (None, Some(changes)) if !changes.is_empty() => changes,
            (None, Some(_)) => "its result is no longer in the cache".to_owned(),
            (None, None) => "it was never built with this cache".to_owned(),
        };
        if outcome.is_none() && session.options.dry_run {
            report.status = Status::Skipped;
            return Ok(None);
        }
        if outcome.is_none() {
            let _lock = session.store.lock(key, || session.observer.notify(Event::Waiting { task: &label }))?;
            outcome = look_up().inspect(|_| report.reason = "the same work was just done elsewhere".to_owned());
            if outcome.is_none() {
                let activity = Activity::start(session.observer, label.clone());
                let progress = |done, total| activity.progress(done, total);
                let built = content.source.while_unchanged(session, || action::execute(bench, &step.op, &progress))?;
                session.store.put_record(Shelf::Actions, key, &built)?;
                (outcome, report.status) = (Some(built), Status::Built);
            }
        }
        let warnings = outcome.iter().flat_map(|outcome| &outcome.coverage).flat_map(|coverage| &coverage.warnings);
        warnings.for_each(|warning| session.warn(format!("{label}: {warning}")));
        if earlier.as_ref() != Some(&action) {
            // Only explanations depend on this, so a read-only cache may refuse it.
            let _ = session.store.put_record(Shelf::History, history_key, &action);
        }
        Ok(outcome.map(|outcome| {
            (report.weights, report.bytes, report.interface) =
                (outcome.coverage, Some(outcome.bytes), Some(outcome.interface));
            outcome.graph
        }))
    }

    fn cached(&self, key: Digest, content: Content) -> Option<Outcome> {
        let outcome: Outcome = self.session.record(Shelf::Actions, key)?;
        // Every blob is checked, not only up to the first bad one, so that the rebuild replaces them all.
        let faults = || {
            self.session
                .pool
                .install(|| outcome.blobs.par_iter().filter(|blob| content.verify(**blob).is_err()).count())
        };
        (!self.session.is_wary() || faults() == 0).then_some(outcome)
    }

    fn was_built_earlier(&self, report: &StepReport) -> bool {
        self.is_retry && self.built_earlier.contains(&(report.model.clone(), report.step.clone()))
    }

    fn report(&self, step: &Step, status: Status, reason: &str) -> StepReport {
        let (model, op) = (self.session.recipe.models[step.model].name.clone(), step.op.kind.name);
        StepReport {
            model,
            step: step.name.clone(),
            op,
            status,
            reason: reason.to_owned(),
            seconds: 0.0,
            weights: None,
            bytes: None,
            source_bytes: None,
            interface: None,
            verify: None,
            latency: None,
        }
    }
}
