//! Judges a step's result before anything reads or publishes it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::publish::redeclared_model;
use crate::consumers::consumer_of;
use crate::digest::Digest;
use crate::engine::context::ActionContext;
use crate::engine::graph::Role;
use crate::engine::inputs::{Artifact, ArtifactStorage, SampleSet};
use crate::engine::state::Progress;
use crate::engine::work::{self, ModelPair, PartGraphs, SpotCheck};
use crate::onnx::Interface;
use crate::ops::{Advice, share_if_hardly_smaller};
use crate::recipe::{GATE_RESULT, GATE_SOURCE, Gate, GateProgram, RecipeStep};
use crate::reports::{StepReport, Verdict};
use crate::store::{Damaged, RecordKind};
use crate::targets::{self, Platform, UsedForms};

struct Review<'a> {
    gate: ActionContext<'a>,
    conversion: ActionContext<'a>,
    step: &'a RecipeStep,
    pair: ModelPair<'a>,
}

/// If a gate fails, so has its step, though the step's result stays in the cache.
pub fn gate(action: ActionContext, step: &RecipeStep) -> Result<Progress> {
    if action.session.options.dry_run {
        return Ok(Progress::passed());
    }
    let conversion = action.input(Role::Result).context("the gate has no step")?;
    let label = action.recipe.label(step);
    let source = conversion.input_model(Role::Model)?;
    let review = Review {
        gate: action,
        conversion,
        step,
        pair: ModelPair {
            source: ArtifactStorage::new(action.session, &source),
            result: action.input_model(Role::Result)?.digest,
            label: &label,
            target: step.target,
        },
    };
    review.fail_step_on("does not suit its target", review.check_runtimes())?;
    if let Some(gate) = &step.verify {
        review.fail_step_on("failed its gate", review.verify(gate))?;
    }
    review.fail_step_on("failed on its own samples", review.spot_check())?;
    Ok(Progress::passed())
}

/// For a published result that converts next to nothing. A recipe that picks nodes means to convert few.
pub fn size_warning(
    conversion: ActionContext,
    step: &RecipeStep,
    report: &StepReport,
) -> Option<String> {
    step.output.as_ref()?;
    let share = share_if_hardly_smaller(report.bytes?, report.source_bytes?)?;
    let mut steps = conversion.chain().filter_map(ActionContext::step);
    if steps.any(|step| step.op.picks_nodes()) {
        return None;
    }
    let cure = advice_for(conversion)?.cure_for_size;
    let mut warning = format!("it has {:.0}% of its source's size", 100.0 * share);
    // A step that only sets metadata has no account of weights, so that of the step before it speaks.
    let mut earlier = conversion
        .chain()
        .skip(1)
        .filter_map(|step| step.report()?.weights);
    let weights = report.weights.clone().or_else(|| earlier.next());
    if let Some(largest) = weights.as_ref().and_then(|weights| weights.kept.first()) {
        warning += &format!(
            ", since weights such as `{}` stay in float ({})",
            largest.name, largest.reason
        );
    }
    Some(format!("{warning}; try {cure}"))
}

/// That of the step which loses most, among those that led to a result.
fn advice_for(conversion: ActionContext) -> Option<Advice> {
    let steps = conversion.chain().filter_map(ActionContext::step);
    let advice = steps.filter_map(|step| step.op.op.advice());
    advice.max_by(|a, b| a.usual_error.total_cmp(&b.usual_error))
}

impl Review<'_> {
    fn fail_step_on(&self, failure: &str, outcome: Result<()>) -> Result<()> {
        if let Err(error) = &outcome
            && !error.is::<Damaged>()
        {
            self.conversion.update_report(|report| report.fail(error));
        }
        outcome.with_context(|| format!("{} {failure}", self.pair.label))
    }

    fn warn(&self, warnings: Vec<String>) {
        for warning in warnings {
            let label = self.pair.label;
            self.gate.session.warn(&format!("{label}: {warning}"));
            // After a repair, a gate runs a second time.
            self.conversion.update_report(|report| {
                if !report.warnings.contains(&warning) {
                    report.warnings.push(warning);
                }
            });
        }
    }

    /// A step's own `target` says more exactly than the recipe's consumer where the file will run.
    fn check_runtimes(&self) -> Result<()> {
        if let Some(target) = self.step.target {
            self.warn(target.check(&self.used_forms()?)?);
        } else if let Some(runtimes) = consumer_of(self.gate.recipe).shipped_runtimes()
            && self.step.output.is_some()
        {
            self.warn(targets::warnings_for(runtimes, &self.used_forms()?));
        }
        if self.step.output.is_none() {
            return Ok(());
        }
        let interface = match redeclared_model(self.conversion)? {
            Some(model) => Some(Interface::of(&model)?),
            None => self.conversion.report().and_then(|report| report.interface),
        };
        if let Some(interface) = interface {
            self.warn(consumer_of(self.gate.recipe).interface_warnings(&interface));
        }
        Ok(())
    }

    fn used_forms(&self) -> Result<UsedForms> {
        let store = &self.gate.session.store;
        let key = Digest::of_json(&("forms", UsedForms::VERSION, self.pair.result))?;
        if let Some(forms) = store.record(RecordKind::History, key) {
            return Ok(forms);
        }
        let forms = UsedForms::of(&store.read(self.pair.result)?)?;
        store.put_optional_record(RecordKind::History, key, &forms);
        Ok(forms)
    }

    fn verify(&self, gate: &Gate) -> Result<()> {
        let session = self.gate.session;
        let held_out = self.gate.held_out();
        ensure!(
            held_out.is_some() || gate.data.is_empty(),
            "its samples could not be read"
        );
        if let Some(held_out) = &held_out {
            let mut calibrations = self
                .conversion
                .chain()
                .filter_map(ActionContext::calibration);
            if calibrations.any(|calibration| calibration.overlaps(held_out, session)) {
                session.warn(&format!(
                    "{} is measured on the same data that it was calibrated on, so it will look better than it is",
                    self.pair.label
                ));
            }
        }
        // A program may be meant for another runtime, so by itself it needs no ONNX Runtime.
        let mut verdict = match (&gate.program, &held_out) {
            (Some(_), None) => Verdict::default(),
            _ => work::judge(
                self.pair,
                gate,
                held_out.as_ref(),
                &self.other_parts(held_out.as_ref())?,
            )?,
        };
        if let Some(program) = &gate.program
            && verdict.passed
        {
            let answer = work::ask_program(
                session,
                program,
                &self.program_files(program)?,
                self.pair.label,
            )?;
            verdict.passed = answer.passed;
            verdict.cached &= answer.is_cached;
            verdict.run = Some(answer);
        }
        let outcome = work::require_passed(&verdict);
        self.conversion.update_report(|report| {
            report.latency.clone_from(&verdict.latency);
            report.verify = Some(verdict);
        });
        outcome
    }

    /// The same step's results for the other parts that decode the samples.
    fn other_parts(&self, samples: Option<&SampleSet>) -> Result<PartGraphs> {
        let recipe = self.gate.recipe;
        let mut graphs = PartGraphs::new();
        let decoding = samples.and_then(SampleSet::decoding);
        for (role, part) in decoding.iter().flat_map(|decoding| &decoding.parts) {
            for other in self.gate.inputs(Role::OtherPart) {
                if let Some(step) = other
                    .step()
                    .filter(|step| recipe.models[step.model].name == part.name)
                {
                    let result = other.model();
                    let result = result.with_context(|| {
                        format!(
                            "`max_wer` needs {} too, which was not built",
                            recipe.label(step)
                        )
                    })?;
                    graphs.insert(*role, result.digest);
                }
            }
        }
        Ok(graphs)
    }

    fn program_files(&self, program: &GateProgram) -> Result<BTreeMap<String, Artifact>> {
        for source in &program.setup.inputs {
            let input = self.gate.input(Role::CommandInput(source.name.clone()));
            ensure!(
                input.and_then(ActionContext::files).is_some(),
                "its input `{}` could not be read",
                source.name
            );
        }
        let mut files = self.gate.command_files();
        files.insert(GATE_SOURCE.to_owned(), self.pair.source.artifact.clone());
        files.insert(GATE_RESULT.to_owned(), self.gate.input_model(Role::Result)?);
        Ok(files)
    }

    fn spot_check(&self) -> Result<()> {
        let samples = self
            .gate
            .held_out()
            .or_else(|| self.conversion.calibration());
        let (Some(samples), Some(advice)) = (samples, advice_for(self.conversion)) else {
            return Ok(());
        };
        let gate = self.step.verify.clone().unwrap_or_default();
        let is_for_cpu = self
            .step
            .target
            .is_none_or(|target| target.platform == Platform::Cpu);
        let steps = self.conversion.chain().filter_map(ActionContext::step);
        let mut all_advice = steps.filter_map(|step| step.op.op.advice());
        let is_for_speed = all_advice.all(|advice| advice.cure_for_slowness.is_some());
        let is_timed = is_for_cpu && is_for_speed;
        let check = SpotCheck {
            pair: self.pair,
            samples: &samples,
            advice,
            checks_errors: !gate.judges_quality(),
            is_timed,
            checks_time: is_timed && gate.max_latency.is_none(),
        };
        self.warn(check.warnings()?);
        Ok(())
    }
}
