//! Holds a result's figures to the limits of its gate.

use anyhow::{Result, bail, ensure};

use crate::decoding::WordErrors;
use crate::recipe::Gate;
use crate::reports::{LimitCheck, SpectralDistance, Verdict};
use crate::runtime::{Measurement, OutputError, Spectrogram};
use crate::suggest;

/// The limit that every gate with data has.
const MISSING_OUTPUTS: &str = "max_missing_outputs";
const WER: &str = "max_wer";
const SPECTRAL_DISTANCE: &str = "max_spectral_distance";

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

pub fn check_limits(gate: &Gate, verdict: &Verdict) -> Result<Vec<LimitCheck>> {
    let measurement = &verdict.measurement;
    let outputs = gated_outputs(gate, measurement)?;
    let mut checks = Vec::new();
    for name in &measurement.missing_outputs {
        if gate.outputs.is_empty() || gate.outputs.contains(name) {
            checks.push(check(MISSING_OUTPUTS, Some(name.clone()), 1.0, 0.0));
        }
    }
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
    if let (Some(required), Some(latency)) = (gate.max_latency, &verdict.latency) {
        checks.push(check("max_latency", None, latency.ratio, required));
    }
    if let (Some(required), Some(errors)) = (gate.max_wer, &verdict.word_errors) {
        checks.push(check(WER, None, errors.wer, required));
    }
    if let (Some(required), Some(sound)) = (gate.max_spectral_distance, &verdict.spectral_distance)
    {
        checks.push(check(
            SPECTRAL_DISTANCE,
            Some(sound.output.clone()),
            sound.distance,
            required,
        ));
    }
    Ok(checks)
}

/// The outputs that the gate names, or else all.
fn gated_outputs<'a>(gate: &Gate, measurement: &'a Measurement) -> Result<Vec<&'a OutputError>> {
    let all = &measurement.outputs;
    if gate.outputs.is_empty() || !gate.compares_outputs() {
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
        let missing = &verdict.measurement.missing_outputs;
        let lacks_output = check
            .output
            .as_ref()
            .is_some_and(|name| missing.contains(name));
        if !lacks_output || check.limit == MISSING_OUTPUTS {
            failures += &format!("\n  {}", describe_failure(check, verdict));
        }
    }
    if let Some(program) = verdict.run.as_ref().filter(|program| !program.passed) {
        failures += &format!("\n  {}", program.ending);
    }
    ensure!(
        failures.is_empty(),
        "it is not published, because{failures}"
    );
    Ok(())
}

fn describe_failure(check: &LimitCheck, verdict: &Verdict) -> String {
    match (
        check.limit,
        &verdict.word_errors,
        &verdict.spectral_distance,
    ) {
        (WER, Some(errors), _) => return describe_word_errors(errors, check.required),
        (SPECTRAL_DISTANCE, _, Some(sound)) => return describe_sound(sound, check.required),
        _ => {}
    }
    let figure = &check.limit["min_".len()..];
    let measured = check.measured as f32;
    let mut outputs = verdict.measurement.outputs.iter();
    let output = outputs.find(|output| Some(&output.name) == check.output.as_ref());
    let finding = match (output, &verdict.latency) {
        _ if check.limit == MISSING_OUTPUTS => {
            let name = check.output.as_deref().unwrap_or_default();
            return format!(
                "it lacks the output `{name}`; if that is meant, list the others in `outputs`"
            );
        }
        (Some(output), _) => {
            let finding = if output.changed_shape {
                "cannot be measured (its shape changed)".to_owned()
            } else if output.is_broken {
                "cannot be measured (it has NaN or infinite values)".to_owned()
            } else {
                format!("is {measured}")
            };
            format!("{figure} of `{}` {finding}{}", output.name, output.place())
        }
        (None, Some(latency)) if check.limit == "max_latency" => format!("it takes {latency}"),
        (None, _) => format!("{figure} is {measured}"),
    };
    format!(
        "{finding}, and `{}` requires {}",
        check.limit, check.required
    )
}

fn describe_word_errors(errors: &WordErrors, required: f64) -> String {
    let mut text = format!(
        "its word error rate is {:.4} ({} errors in {} words){}, and `{WER}` requires {required}",
        errors.wer,
        errors.errors,
        errors.words,
        precision(errors.in_true_half_precision)
    );
    if let Some(worst) = &errors.worst {
        text += &format!(
            "\n  in {}, fp32 writes {:?}\n  and the result {:?}",
            worst.file.clone().unwrap_or(format!(
                "sample {} of {}",
                worst.sample + 1,
                errors.samples
            )),
            opening(&worst.fp32),
            opening(&worst.result)
        );
    }
    text
}

fn describe_sound(sound: &SpectralDistance, required: f64) -> String {
    let finding = if sound.distance == Spectrogram::WORST_DISTANCE {
        "cannot be measured (a sample is empty, far too long, or has NaN or infinite values)"
            .to_owned()
    } else {
        format!("is {:.2} dB", sound.distance)
    };
    format!(
        "the spectral distance of `{}` {finding}{}, and `{SPECTRAL_DISTANCE}` requires {required}",
        sound.output,
        precision(sound.in_true_half_precision)
    )
}

fn precision(is_true_half: bool) -> &'static str {
    if is_true_half {
        " in true half precision"
    } else {
        ""
    }
}

/// A ruined decoder may repeat one word for ever.
fn opening(transcript: &str) -> String {
    console::truncate_str(transcript, 160, "…").into_owned()
}
