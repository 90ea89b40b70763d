//! The actions that users know as steps: exports and conversions.

use std::time::Instant;

use anyhow::{Context, Result};

use super::review::size_warning;
use crate::digest::Digest;
use crate::engine::context::ActionContext;
use crate::engine::events::Event;
use crate::engine::executors::{Executor, JobCancelled, LocalExecutor, RemoteLost, SlurmExecutor};
use crate::engine::graph::{ActionKind, Role};
use crate::engine::inputs::{PinUpdate, update_pins};
use crate::engine::schedule::JobSlot;
use crate::engine::state::{Product, Progress};
use crate::engine::work::{
    CachedResult, Conversion, StepKey, command_input_digests, get_or_build, require_consent,
    run_export,
};
use crate::ops::Goal;
use crate::recipe::{Export, RecipeError, RecipeStep};
use crate::reports::{Status, StepReport};
use crate::runtime::NotInstalled;
use crate::store::{Damaged, RecordKind};

pub fn export(action: ActionContext, export: &Export) -> Result<Progress> {
    let session = action.session;
    run_and_report(action, |report| {
        // No command runs on what the lock file forbids.
        update_pins(
            session,
            action.recipe,
            &action.recipe_run.hub,
            PinUpdate::CheckOnly,
        )?;
        let files = action.command_files();
        let key = StepKey::new(&export.op, command_input_digests(session, &files)?);
        let label = report.label.clone();
        let build = |key| {
            require_consent(session, &label, &export.op, &export.setup)?;
            let _activity = session.activity(label.clone());
            let result = run_export(session, &export.command, &files, &label)?;
            session.keep(RecordKind::Actions, key, &result)?;
            Ok(result)
        };
        let Some(result) = step_result(action, &key, report, build)? else {
            return Ok(Progress::Unavailable);
        };
        let blobs = result.blobs().to_vec();
        Ok(Progress::done(Product::Files(result.files.into()), blobs))
    })
}

pub fn convert(action: ActionContext, step: &RecipeStep, slot: &JobSlot) -> Result<Progress> {
    let session = action.session;
    run_and_report(action, |report| {
        let conversion = conversion_of(action, step)?;
        report.source_bytes = Some(conversion.source.bytes);
        let key = match conversion.key(session) {
            Err(error) if session.options.dry_run && error.is::<NotInstalled>() => {
                report.reason = "ONNX Runtime is not here yet".to_owned();
                return Ok(Progress::Unavailable);
            }
            key => key?,
        };
        let mut run_on = |executor: &dyn Executor| {
            step_result(action, &key, report, |key| {
                require_consent(session, &conversion.label, &step.op, &step.setup)?;
                executor.run(session, &conversion, key, slot)
            })
        };
        let mut outcome = match &session.options.slurm {
            Some(options) => run_on(&SlurmExecutor(options)),
            None => run_on(&LocalExecutor),
        };
        if let Err(error) = &outcome
            && error.is::<RemoteLost>()
        {
            session.warn(&error.to_string());
            // The step's lock is free by now. Another step with its key may hold the only slot.
            slot.acquire();
            outcome = if session.is_stopping() {
                Err(JobCancelled.into())
            } else {
                run_on(&LocalExecutor)
            };
        }
        let result = match outcome {
            Err(error) if error.is::<JobCancelled>() => {
                report.reason = error.to_string();
                return Ok(Progress::Stopped);
            }
            outcome => outcome?,
        };
        let Some(result) = result else {
            return Ok(Progress::Unavailable);
        };
        if let Some(coverage) = &result.coverage {
            report.warnings.clone_from(&coverage.warnings);
        }
        report.weights = result.coverage;
        report.notes = result.remarks.notes;
        report.trials = result.remarks.trials;
        let plain_steps = &result.remarks.plain_steps;
        if let Some(coverage) = &mut report.weights
            && !plain_steps.is_empty()
        {
            coverage.choice = Some(action.recipe.spell_plain_steps(step, plain_steps));
        }
        report.bytes = Some(result.bytes);
        report.interface = Some(result.interface);
        if let Some(warning) = size_warning(action, step, report) {
            report.warnings.push(warning);
        }
        for warning in &report.warnings {
            session.warn(&format!("{}: {warning}", conversion.label));
        }
        let model = conversion.source.result(result.graph, result.bytes);
        Ok(Progress::done(Product::Model(model), result.blobs))
    })
}

/// `None` in a dry run, for a step that would have to be built.
fn step_result<T: CachedResult>(
    action: ActionContext,
    key: &StepKey,
    report: &mut StepReport,
    build: impl FnOnce(Digest) -> Result<T>,
) -> Result<Option<T>> {
    let check_blobs = action.is_suspect();
    get_or_build(
        action.session,
        action.recipe,
        key,
        check_blobs,
        report,
        build,
    )
}

/// Gathers a step's inputs from the actions before it.
pub fn conversion_of(action: ActionContext, step: &RecipeStep) -> Result<Conversion> {
    let source = action.input_model(Role::Model)?;
    let input = match step.from {
        Some(_) => action.input_model(Role::From)?,
        None => source.clone(),
    };
    let gate = match step.op.op.goal() {
        Some(Goal::Gate) => step.verify.clone().zip(action.held_out()),
        Some(Goal::Quality) => action.calibration().map(|samples| {
            let samples = match action.held_out() {
                Some(held_out) => samples.decoded_like(&held_out),
                None => samples,
            };
            (step.verify.clone().unwrap_or_default(), samples)
        }),
        Some(Goal::Size) | None => None,
    };
    let layout = match &step.output {
        Some(output) => output.data.clone(),
        None => Conversion::default_layout(),
    };
    Ok(Conversion {
        label: action.recipe.label(step),
        op: step.op.clone(),
        source,
        input,
        calibration: action.calibration(),
        gate,
        target: step.target_of_op(),
        layout,
        command_files: action.command_files(),
    })
}

/// Times `work`, keeps the report that it fills in, and tells the observer how the step ended.
fn run_and_report(
    action: ActionContext,
    work: impl FnOnce(&mut StepReport) -> Result<Progress>,
) -> Result<Progress> {
    let earlier = action.report().context("the action is no step")?;
    let mut report = action.blank_report().context("the action is no step")?;
    let started = Instant::now();
    let outcome = work(&mut report);
    report.seconds = started.elapsed().as_secs_f64();

    // After a repair a step may run a second time. If it is a hit then, its first report stands.
    let has_run_before = matches!(earlier.status, Status::Built | Status::Cached);
    match &outcome {
        Err(error) if error.is::<Damaged>() => {}
        Err(error) => {
            report.fail(error);
            publish_report(action, report);
        }
        Ok(_) if has_run_before && report.status == Status::Cached => {}
        Ok(_) => publish_report(action, report),
    }
    match outcome {
        Err(error) if error.is::<RecipeError>() => Err(error),
        outcome => outcome.with_context(|| format!("{} failed", earlier.label)),
    }
}

fn publish_report(action: ActionContext, report: StepReport) {
    action.session.pass_on_warnings();
    action.session.observer.notify(Event::Step(&report));
    action.update_report(|kept| *kept = report);
}

/// Says why a step does not run for lack of an input. Other actions have nothing to say.
pub fn report_missing_input(action: ActionContext) {
    let Some(mut report) = action.blank_report() else {
        return;
    };
    let is_dry_run = action.session.options.dry_run;
    let unbuilt_from = action
        .input(Role::From)
        .filter(|from| from.model().is_none());
    report.reason = match (action.kind, unbuilt_from.and_then(ActionContext::step)) {
        (ActionKind::Export(_), _) if is_dry_run => "its inputs are not here yet".to_owned(),
        (ActionKind::Export(_), _) => "its inputs could not be read".to_owned(),
        (_, Some(from)) if is_dry_run => {
            format!("its input comes from {}, which would run", from.name)
        }
        _ if is_dry_run => "its model or samples are not here yet".to_owned(),
        _ => "its model or samples could not be read".to_owned(),
    };
    report.source_bytes = action
        .input_model(Role::Model)
        .ok()
        .map(|model| model.bytes);
    publish_report(action, report);
}
