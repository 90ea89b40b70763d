//! Measures a result against its fp32 model, and holds it to the recipe's limits.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::measurements::measure_json;
use super::staged::{DeployedModel, runtime_digest};
use crate::digest::Digest;
use crate::engine::inputs::{ArtifactStorage, SampleSet};
use crate::engine::report::{Latency, LimitCheck, Verdict};
use crate::engine::session::Session;
use crate::recipe::Gate;
use crate::runtime::{Comparison, Measurement, OutputError};
use crate::suggest;

/// Raise this when the same models and data would measure differently.
const METHOD_VERSION: u32 = 1;

/// `source` is the fp32 model. Limits are no part of the measurement's key, so changing one runs no model.
pub fn judge(
    source: ArtifactStorage,
    result: Digest,
    gate: &Gate,
    samples: Option<&SampleSet>,
    label: &str,
) -> Result<Verdict> {
    let session = source.session;
    let runtime = session.runtime()?;
    let labelled_output = match gate.labels {
        Some(_) => gate.outputs.first().map(String::as_str),
        None => None,
    };
    let compared_with = match samples {
        Some(samples) => Some((source.artifact.digest, samples.digest()?, labelled_output)),
        None => None,
    };
    let key = Digest::of_json(&(
        "gate",
        METHOD_VERSION,
        runtime_digest(&runtime),
        result,
        compared_with,
    ))?;
    let mut is_cached = true;
    let measurement: Measurement = measure_json(session, key, label, || {
        is_cached = false;
        let _activity = session.activity(format!("measuring {label}"));
        let mut candidate = DeployedModel::new(source, result)?;
        let Some(samples) = samples else {
            return Ok(Measurement::default());
        };
        let mut reference = DeployedModel::new(source, source.artifact.digest)
            .context("cannot measure against the fp32 model")?;
        compare(
            session,
            &mut reference,
            &mut candidate,
            samples,
            labelled_output,
        )
    })?;
    let checks = check_limits(gate, &measurement)?;
    Ok(Verdict {
        passed: checks.iter().all(|check| check.passed),
        cached: is_cached,
        runtime: runtime.version,
        measurement,
        checks,
    })
}

pub fn compare(
    session: &Session,
    reference: &mut DeployedModel,
    candidate: &mut DeployedModel,
    samples: &SampleSet,
    labelled_output: Option<&str>,
) -> Result<Measurement> {
    let mut comparison = Comparison::default();
    let inputs = reference.model.inputs.clone();
    samples.read(session, |files| {
        files.for_each(&inputs, |sample| {
            let before = reference
                .model
                .run(&sample)
                .context("the fp32 model fails")?;
            let after = candidate.model.run(&sample)?;
            comparison.add(&before, &after, sample.labels.as_ref(), labelled_output)
        })
    })?;
    Ok(comparison.finish())
}

/// A limit on a figure that outputs have.
struct OutputLimit {
    key: &'static str,
    required: Option<f64>,
    figure: fn(&OutputError) -> Option<f64>,
    /// Unless the gate names outputs, such a limit applies only to the first that has classes.
    is_about_classes: bool,
}

fn output_limits(gate: &Gate) -> [OutputLimit; 5] {
    let distance = |key, required, figure| OutputLimit {
        key,
        required,
        figure,
        is_about_classes: false,
    };
    let classes = |key, required, figure| OutputLimit {
        key,
        required,
        figure,
        is_about_classes: true,
    };
    [
        distance("min_cosine", gate.min_cosine, |output| Some(output.cosine)),
        distance("max_relative_error", gate.max_relative_error, |output| {
            Some(output.relative_error)
        }),
        distance("max_abs_diff", gate.max_abs_diff, |output| {
            Some(output.max_abs_diff)
        }),
        classes("max_kl", gate.max_kl, |output| output.kl),
        classes("min_top1_agreement", gate.min_top1_agreement, |output| {
            output.top1_agreement
        }),
    ]
}

fn check_limits(gate: &Gate, measurement: &Measurement) -> Result<Vec<LimitCheck>> {
    let outputs = gated_outputs(gate, measurement)?;
    let mut checks = Vec::new();
    for limit in output_limits(gate) {
        let Some(required) = limit.required else {
            continue;
        };
        let mut own_checks = Vec::new();
        for output in &outputs {
            if let Some(measured) = (limit.figure)(output) {
                own_checks.push(check(
                    limit.key,
                    Some(output.name.clone()),
                    measured,
                    required,
                ));
            }
        }
        ensure!(
            !own_checks.is_empty(),
            "`{}` applies to no output of the model; it needs a score for each of several classes",
            limit.key
        );
        if limit.is_about_classes && gate.outputs.is_empty() {
            own_checks.truncate(1);
        }
        checks.extend(own_checks);
    }
    if let Some(required) = gate.max_accuracy_drop {
        let (Some(before), Some(after)) = (measurement.accuracy_before, measurement.accuracy_after)
        else {
            bail!("the samples have no labels");
        };
        // A drop of exactly one in a hundred must not fail a limit of 0.01 by a rounding error.
        let drop = ((before - after) * 1e12).round() / 1e12;
        checks.push(check("max_accuracy_drop", None, drop, required));
    }
    Ok(checks)
}

/// The outputs that the gate names, or else all.
fn gated_outputs<'a>(gate: &Gate, measurement: &'a Measurement) -> Result<Vec<&'a OutputError>> {
    let all = &measurement.outputs;
    if gate.outputs.is_empty() {
        return Ok(all.iter().collect());
    }
    let mut outputs = Vec::new();
    for name in &gate.outputs {
        let Some(output) = all.iter().find(|output| output.name == *name) else {
            let hint = suggest::hint(name, all.iter().map(|output| output.name.as_str()));
            bail!("`outputs` names `{name}`, which is no numeric output; {hint}");
        };
        outputs.push(output);
    }
    Ok(outputs)
}

fn check(limit: &'static str, output: Option<String>, measured: f64, required: f64) -> LimitCheck {
    let passed = if limit.starts_with("min_") {
        measured >= required
    } else {
        measured <= required
    };
    LimitCheck {
        limit,
        output,
        measured,
        required,
        passed,
    }
}

pub fn require_passed(verdict: &Verdict) -> Result<()> {
    let mut failures = String::new();
    for check in verdict.checks.iter().filter(|check| !check.passed) {
        failures += &format!("\n  {}", describe_failure(check, &verdict.measurement));
    }
    ensure!(
        failures.is_empty(),
        "it is not published, because{failures}"
    );
    Ok(())
}

fn describe_failure(check: &LimitCheck, measurement: &Measurement) -> String {
    let mut figure = check.limit["min_".len()..].to_owned();
    let mut is_broken = false;
    if let Some(name) = &check.output {
        figure += &format!(" of `{name}`");
        is_broken = measurement
            .outputs
            .iter()
            .any(|output| output.is_broken && output.name == *name);
    }
    let finding = if is_broken {
        "cannot be measured (its shape changed, or it has NaN or infinite values)".to_owned()
    } else {
        format!("is {}", check.measured as f32)
    };
    format!(
        "{figure} {finding}, and `{}` requires {}",
        check.limit, check.required
    )
}

/// Times the fp32 model and a result in turn, on the first sample.
pub fn latency(source: ArtifactStorage, result: Digest, samples: &SampleSet) -> Result<Latency> {
    Ok(Latency {
        source_ms: median_milliseconds(source, source.artifact.digest, samples)?,
        ms: median_milliseconds(source, result, samples)?,
    })
}

fn median_milliseconds(
    storage: ArtifactStorage,
    graph: Digest,
    samples: &SampleSet,
) -> Result<f64> {
    const MIN_RUNS: usize = 3;
    const MAX_RUNS: usize = 21;
    const PATIENCE: Duration = Duration::from_secs(3);
    let mut deployed = DeployedModel::new(storage, graph)?;
    let inputs = deployed.model.inputs.clone();
    let mut times = Vec::new();
    samples.first(1).read(storage.session, |files| {
        files.for_each(&inputs, |sample| {
            // The first run allocates, and does not count.
            deployed.model.run(&sample)?;
            let started = Instant::now();
            while times.len() < MIN_RUNS || times.len() < MAX_RUNS && started.elapsed() < PATIENCE {
                let start = Instant::now();
                deployed.model.run(&sample)?;
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
            Ok(())
        })
    })?;
    times.sort_by(f64::total_cmp);
    times
        .get(times.len() / 2)
        .copied()
        .context("there is no sample")
}
