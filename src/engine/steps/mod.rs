//! Gives each step a result: from the cache, or by running its action.

pub mod action;
pub mod commands;
pub mod gate;
pub mod job;
pub mod lab;
pub mod memo;
pub mod slurm;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use parking_lot::{Mutex, MutexGuard};
use rayon::prelude::*;

use super::inputs::content::Content;
use super::report::Activity;
use super::{Inputs, Plan, Session, Slot, Status, StepReport};
use crate::digest::Digest;
use crate::onnx::DataFiles;
use crate::ops::Goal;
use crate::recipe::RecipeStep;
use crate::runtime::NotInstalled;
use crate::store::{Damaged, RecordKind};
use action::{Action, Outcome};
use lab::Bench;

type Done = Option<(StepReport, Option<Digest>)>;

pub struct Steps<'a> {
    session: &'a Session<'a>,
    inputs: &'a Inputs,
    /// The report and, if there is one, the result of each step that has run.
    done: Vec<Mutex<Done>>,
}

impl<'a> Steps<'a> {
    pub fn new(session: &'a Session, inputs: &'a Inputs) -> Self {
        Self {
            session,
            inputs,
            done: session
                .recipe
                .steps
                .iter()
                .map(|_| Mutex::default())
                .collect(),
        }
    }

    pub fn result(&self, index: usize) -> Option<(Status, Digest)> {
        self.done(index)
            .as_ref()
            .and_then(|(report, graph)| Some((report.status, (*graph)?)))
    }

    pub fn bytes(&self, index: usize) -> u64 {
        self.done(index)
            .as_ref()
            .and_then(|(report, _)| report.bytes)
            .unwrap_or(0)
    }

    pub fn reports(&self, plan: &Plan) -> Vec<StepReport> {
        let report = |index: &usize| match (&*self.done(*index), &self.session.recipe.steps[*index])
        {
            (Some((report, _)), _) => report.clone(),
            (None, step) => self.report(step),
        };
        plan.steps.iter().map(report).collect()
    }

    /// With a `slot`, the step may go to another machine.
    pub fn run(&self, index: usize, slot: Option<&Slot>) -> Result<()> {
        let (session, step) = (self.session, &self.session.recipe.steps[index]);
        let mut report = self.report(step);
        report.source_bytes = self.inputs.model(step.model).map(|source| source.bytes());
        let result = session.attend(&mut report, |report| {
            let Some(bench) = self.bench(step) else {
                report.reason = match (
                    session.options.dry_run,
                    step.from.filter(|from| self.result(*from).is_none()),
                ) {
                    (true, Some(from)) => {
                        format!(
                            "its input comes from {}, which would run",
                            session.recipe.steps[from].name
                        )
                    }
                    (true, None) => "its model or samples are not here yet".to_owned(),
                    (false, _) => "its model or samples could not be read".to_owned(),
                };
                return Ok(None);
            };
            self.obtain(step, &bench, slot, report)
        });
        *self.done(index) = Some((report, *result.as_ref().unwrap_or(&None)));
        result.map(drop)
    }

    /// `None` if something that the step reads is missing.
    pub fn bench(&self, step: &'a RecipeStep) -> Option<Bench<'a>> {
        let (session, source) = (self.session, self.inputs.model(step.model)?);
        let unless_missing =
            |is_wanted: bool, feed: Option<_>| (!is_wanted || feed.is_some()).then_some(feed);
        let gate = step
            .verify
            .as_ref()
            .filter(|_| step.op.op.goal() == Some(Goal::Gate));
        let own_layout = step.output.as_ref().map(|output| output.data.clone());
        Some(Bench {
            content: Content { session, source },
            input: step
                .from
                .map_or(Some(source.digest()), |from| Some(self.result(from)?.1))?,
            label: session.recipe.label(step),
            calibration: unless_missing(step.calibration.is_some(), self.inputs.calibration(step))?,
            gate: gate.zip(unless_missing(gate.is_some(), self.inputs.held_out(step))?),
            layout: own_layout.unwrap_or_else(|| DataFiles {
                wanted: None,
                name: "data".to_owned(),
                chunk_bytes: None,
            }),
            files: self.inputs.command_files(&step.setup)?,
        })
    }

    /// Runs a step's gate. If that fails, so has the step, though its result stays in the cache.
    pub fn verify(&self, index: usize) -> Result<()> {
        let (session, step) = (self.session, &self.session.recipe.steps[index]);
        let (Some(gate), Some((content, result)), false) = (
            &step.verify,
            self.content_and_result(index),
            session.options.dry_run,
        ) else {
            return Ok(());
        };
        let (label, feed) = (session.recipe.label(step), self.inputs.held_out(step));
        let chain = session.recipe.chain(index);
        let seen: Vec<_> = chain
            .filter_map(|step| self.inputs.calibration(step))
            .flat_map(|feed| feed.fingerprints(session))
            .collect();
        // Either file may have more arrays, such as labels.
        let is_seen = |held_out: &BTreeSet<_>| {
            seen.iter()
                .any(|seen| seen.is_subset(held_out) || held_out.is_subset(seen))
        };
        if !seen.is_empty()
            && feed.is_some_and(|feed| feed.fingerprints(session).iter().any(is_seen))
        {
            session.warn(format!(
                "{label} is measured on the same data that it was calibrated on, so it will look better than it is"
            ));
        }
        let verdict = match (&gate.data, feed) {
            (Some(_), None) => Err(anyhow::anyhow!("its samples could not be read")),
            _ => gate::judge(content, result, gate, feed, &label),
        };
        let mut done = self.done(index);
        let Some((report, _)) = done.as_mut() else {
            return Ok(());
        };
        let passed =
            verdict.and_then(|verdict| gate::require_passed(report.verify.insert(verdict)));
        if let Some(error) = passed.as_ref().err().filter(|error| !error.is::<Damaged>()) {
            (report.status, report.reason) = (Status::Failed, format!("{error:#}"));
        }
        passed.with_context(|| format!("{label} failed its gate"))
    }

    /// Times a result on its own sample data, or else on any that its model has.
    pub fn time(&self, index: usize) -> Result<()> {
        let (recipe, step) = (self.session.recipe, &self.session.recipe.steps[index]);
        let mut relatives = [step].into_iter().chain(
            recipe
                .steps
                .iter()
                .filter(|other| other.model == step.model),
        );
        let Some((feed, (content, result))) = relatives
            .find_map(|step| self.inputs.any_feed(step))
            .zip(self.content_and_result(index))
        else {
            self.session.warn(format!(
                "{} has no sample data to time it on",
                recipe.models[step.model].name
            ));
            return Ok(());
        };
        let latency = gate::latency(content, result, feed)
            .with_context(|| format!("cannot time {}", recipe.label(step)))?;
        self.done(index)
            .iter_mut()
            .for_each(|(report, _)| report.latency = Some(latency.clone()));
        Ok(())
    }

    fn content_and_result(&self, index: usize) -> Option<(Content<'a>, Digest)> {
        let source = self.inputs.model(self.session.recipe.steps[index].model)?;
        Some((
            Content {
                session: self.session,
                source,
            },
            self.result(index)?.1,
        ))
    }

    fn done(&self, index: usize) -> MutexGuard<'_, Done> {
        self.done[index].lock()
    }

    fn obtain(
        &self,
        step: &RecipeStep,
        bench: &Bench,
        slot: Option<&Slot>,
        report: &mut StepReport,
    ) -> Result<Option<Digest>> {
        let (session, content) = (self.session, bench.content);
        let action = match Action::of_step(bench, &step.op) {
            Err(error) if session.options.dry_run && error.is::<NotInstalled>() => {
                report.reason = "ONNX Runtime is not here yet".to_owned();
                return Ok(None);
            }
            action => action?,
        };
        // Every blob is checked, not only up to the first bad one, so that the rebuild replaces them all.
        let is_sound = |outcome: &Outcome| {
            session.pool.install(|| {
                outcome
                    .blobs
                    .par_iter()
                    .filter(|blob| content.verify(**blob).is_err())
                    .count()
            }) == 0
        };
        let outcome = session.obtain(&action, report, is_sound, |key| {
            commands::require_consent(session, &bench.label, &step.op, &step.setup)?;
            let input_bytes = step
                .from
                .map_or(content.source.bytes(), |from| self.bytes(from));
            if let Some(outcome) = slot.map_or(Ok(None), |slot| {
                slurm::run(bench, &step.op, key, input_bytes, slot)
            })? {
                return Ok(outcome);
            }
            let activity = Activity::start(session.observer, bench.label.clone());
            let outcome = action::execute(bench, &step.op, &|done, total| {
                activity.progress(done, total)
            })?;
            session
                .keep(RecordKind::Actions, key, &outcome)
                .map(|()| outcome)
        })?;
        let warnings = outcome
            .iter()
            .flat_map(|outcome| &outcome.coverage)
            .flat_map(|coverage| &coverage.warnings);
        warnings.for_each(|warning| session.warn(format!("{}: {warning}", bench.label)));
        Ok(outcome.map(|outcome| {
            (report.weights, report.bytes, report.interface) = (
                outcome.coverage,
                Some(outcome.bytes),
                Some(outcome.interface),
            );
            outcome.graph
        }))
    }

    fn report(&self, step: &RecipeStep) -> StepReport {
        let recipe = self.session.recipe;
        StepReport::new(
            recipe,
            &recipe.models[step.model].name,
            &step.name,
            step.op.kind.name,
        )
    }
}
