//! Finds where a step's error comes from, by converting one node at a time, and which options would lower it.

use anyhow::{Result, bail};

use super::steps::conversion_of;
use crate::digest::Digest;
use crate::engine::context::ActionContext;
use crate::engine::inputs::{ArtifactStorage, SampleSet};
use crate::engine::state::{Product, Progress};
use crate::engine::work::{self, Conversion, ModelPair, OpenModel, Sharing, measure_json};
use crate::ops::{Calibration, ConfiguredOp, Goal, candidates};
use crate::recipe::{RecipeError, RecipeStep};
use crate::reports::{RankedNode, Ranking, SuggestedOptions};
use crate::runtime::{Measurement, OutputError};

/// Options are suggested if they leave at most this share of the error.
const HELPFUL: f64 = 0.9;

/// Measures the step with other options.
struct StepMeter<'a> {
    storage: ArtifactStorage<'a>,
    conversion: &'a Conversion,
    reference: OpenModel<'a>,
    samples: SampleSet,
}

pub fn rank(action: ActionContext, step: &RecipeStep, sample_limit: usize) -> Result<Progress> {
    let session = action.session;
    let mut conversion = conversion_of(action, step)?;
    conversion.gate = None;
    let label = &conversion.label;
    let refusal =
        |message: &str, help: &str| RecipeError::plain(format!("{label} {message}")).help(help);
    if !step.op.converts_weights() {
        bail!(refusal(
            "converts no weights",
            "name the step before it that does"
        ));
    }
    if step.op.op.goal() == Some(Goal::Quality) {
        bail!(refusal(
            "ranks its layers itself",
            "build it to see what it tried, or rank one of the plain steps that it prints"
        ));
    }
    let Some(samples) = action.held_out().or_else(|| action.calibration()) else {
        bail!(refusal(
            "has no sample data",
            "pass `--data`, or give the step a `verify` with `data`"
        ));
    };

    let candidates = candidates(
        &session.store.read(conversion.input.digest)?,
        step.op.op.as_ref(),
    )?;
    let total = candidates.len() as u64;
    let activity = session.activity(format!("ranking {label}"));
    let storage = ArtifactStorage::new(session, &conversion.source);
    let mut meter = StepMeter {
        storage,
        conversion: &conversion,
        reference: OpenModel::deployed(storage, conversion.input.digest, session.options.jobs)?,
        samples: samples.first(sample_limit),
    };
    let mut nodes = Vec::new();
    for (index, candidate) in candidates.into_iter().enumerate() {
        if let Some(worst) = meter.worst_output(step.op.only(&candidate.name)?)? {
            nodes.push(RankedNode {
                node: candidate.name,
                op: candidate.op,
                weight_bytes: candidate.weight_bytes,
                relative_error: worst.relative_error,
                cosine: worst.cosine,
            });
        }
        activity.progress(index as u64 + 1, total);
    }
    nodes.sort_by(|a, b| b.relative_error.total_cmp(&a.relative_error));

    let op = step.op.without_budget()?;
    let relative_error = meter.error_of(&op)?;
    let ranking = Ranking {
        model: action.recipe.models[step.model].name.clone(),
        step: step.name.clone(),
        nodes,
        relative_error,
        options: meter.helpful_options(op, relative_error)?,
    };
    Ok(Progress::done(Product::Ranking(ranking), Vec::new()))
}

impl StepMeter<'_> {
    fn helpful_options(
        &mut self,
        mut op: ConfiguredOp,
        mut error: f64,
    ) -> Result<Vec<SuggestedOptions>> {
        let mut suggestions = Vec::new();
        for alternative in op.op.alternatives() {
            let set = alternative.as_object().cloned().unwrap_or_default();
            // An alternative may not go with the step's other options.
            let Ok(varied) = op.with(set.clone()) else {
                continue;
            };
            if varied.options == op.options {
                continue;
            }
            let relative_error = self.error_of(&varied)?;
            if relative_error < HELPFUL * error {
                suggestions.push(SuggestedOptions {
                    set,
                    relative_error,
                    needs_calibration: self.lacks_calibration(&varied),
                });
                (op, error) = (varied, relative_error);
            }
        }
        Ok(suggestions)
    }

    fn lacks_calibration(&self, op: &ConfiguredOp) -> bool {
        op.op.calibration() == Calibration::Required && self.conversion.calibration.is_none()
    }

    fn error_of(&mut self, op: &ConfiguredOp) -> Result<f64> {
        Ok(self
            .worst_output(op.clone())?
            .map_or(0.0, |worst| worst.relative_error))
    }

    /// `None` if no output changes.
    fn worst_output(&mut self, op: ConfiguredOp) -> Result<Option<OutputError>> {
        let outputs = self.measure(op)?.outputs.into_iter();
        let worst = outputs.max_by(|a, b| a.relative_error.total_cmp(&b.relative_error));
        Ok(worst.filter(|worst| worst.relative_error > 0.0))
    }

    /// Only the figures are cached, and not the model that gave them.
    fn measure(&mut self, op: ConfiguredOp) -> Result<Measurement> {
        let session = self.storage.session;
        let mut conversion = self.conversion.clone();
        if self.lacks_calibration(&op) {
            conversion.calibration = Some(self.samples.clone());
        }
        conversion.op = op;
        let runtime = session.runtime()?.digest();
        let key = Digest::of_json(&(
            "rank 2",
            conversion.key(session)?.digest()?,
            self.samples.digest()?,
            runtime,
        ))?;
        let task = format!("each node of {}", conversion.label);
        measure_json(session, key, &task, Sharing::WithRemote, || {
            let pair = ModelPair {
                source: self.storage,
                result: conversion.execute(session, &|_, _| ())?.graph,
                label: &conversion.label,
                target: conversion.target,
            };
            let mut candidate = pair.open_result(session.options.jobs)?;
            work::compare(
                session,
                &mut self.reference,
                &mut candidate,
                &self.samples,
                None,
            )
        })
    }
}
