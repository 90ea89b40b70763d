//! Tries a result on a few of its step's samples, although nobody asked, and warns if it is ruined or slow.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::measurements::{Sharing, measure_json_quietly};
use super::pair::{ModelPair, run_first_sample};
use crate::engine::inputs::SampleSet;
use crate::ops::Advice;
use crate::runtime::{
    Latency, LoadedModel, Measurement, ModelRefused, OutputError, Tensor, is_present,
};

const SAMPLES: usize = 4;
/// Up to twice the usual error, an output that keeps this share of its top classes is not ruined.
const GOOD_AGREEMENT: f64 = 0.9;
/// For a model that returns only whole numbers.
const POOR_AGREEMENT: f64 = 0.5;
/// Below this ratio to fp32, other CPUs may well disagree.
const SLOW: f64 = 1.5;
/// A quicker run times the runtime's overhead.
const MIN_TIMED_SECONDS: f64 = 0.0005;
const TIMING_PATIENCE: Duration = Duration::from_millis(500);

pub struct SpotCheck<'a> {
    pub pair: ModelPair<'a>,
    pub samples: &'a SampleSet,
    pub advice: Advice,
    /// Whether the step is meant to make its model faster on a CPU.
    pub is_timed: bool,
    /// False if a gate has limits of its own for that.
    pub checks_errors: bool,
    pub checks_time: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct SpotFigures {
    /// What ONNX Runtime said, if it did not load or run one of the two models.
    refusal: Option<String>,
    /// Absent if the fp32 model gives nothing to compare with.
    measurement: Option<Measurement>,
    /// Absent if one run showed that the result is not slow.
    latency: Option<Latency>,
}

impl SpotCheck<'_> {
    /// Fails if the result crashes the runtime or hangs.
    pub fn warnings(&self) -> Result<Vec<String>> {
        if !self.checks_errors && !self.checks_time {
            return Ok(Vec::new());
        }
        let figures = self.figures()?;
        let mut warnings = Vec::new();
        if let Some(refusal) = figures.refusal {
            warnings.push(format!("it could not be tried on its samples: {refusal}"));
        }
        if let Some(measurement) = &figures.measurement
            && self.checks_errors
            && let Some(damage) = describe_damage(measurement, self.advice.usual_error)
        {
            let cure = self.advice.cure_for_errors;
            warnings.push(format!("it looks ruined: {damage}; try {cure}"));
        }
        if let (Some(latency), Some(cure)) = (figures.latency, self.advice.cure_for_slowness)
            && self.checks_time
            && latency.ratio_low > SLOW
        {
            warnings.push(format!(
                "it is slower on a CPU: it takes {latency}; try {cure}"
            ));
        }
        Ok(warnings)
    }

    fn figures(&self) -> Result<SpotFigures> {
        let pair = self.pair;
        let session = pair.source.session;
        let samples = self.samples.first(SAMPLES);
        let compared_with = (pair.source.artifact.digest, samples.digest()?);
        // A changed limit must run no model, so the figures do not depend on the gate.
        let key = pair.key(&("spot check", compared_with, self.is_timed))?;
        let task = format!("a few samples of {}", pair.label);
        measure_json_quietly(session, key, &task, Sharing::WithRemote, || {
            let _activity = session.activity(format!("trying {}", pair.label));
            match self.measure(&samples) {
                Err(error) if error.is::<ModelRefused>() => Ok(SpotFigures {
                    refusal: Some(error.root_cause().to_string()),
                    ..SpotFigures::default()
                }),
                outcome => outcome,
            }
        })
    }

    fn measure(&self, samples: &SampleSet) -> Result<SpotFigures> {
        let pair = self.pair;
        let session = pair.source.session;
        let mut candidate = pair.open_result(1)?;
        let mut reference = pair.open_source(1)?;
        let feeds = run_first_sample(session, &mut reference.model, &mut candidate.model, samples)?;

        let mut figures = SpotFigures::default();
        if self.is_timed {
            figures.latency = time_if_slow(&mut reference.model, &mut candidate.model)?;
        }
        if has_sure_answer(&mut reference.model, &feeds)? {
            figures.measurement = Some(pair.measure(&mut reference, candidate, samples, None)?);
        }
        Ok(figures)
    }
}

fn time_if_slow(
    reference: &mut LoadedModel,
    candidate: &mut LoadedModel,
) -> Result<Option<Latency>> {
    let source_seconds = reference.time(1)?;
    // The margin is for the noise of a single run.
    if source_seconds < MIN_TIMED_SECONDS || candidate.time(1)? < 0.75 * SLOW * source_seconds {
        return Ok(None);
    }
    Latency::measure(reference, candidate, TIMING_PATIENCE).map(Some)
}

/// A voice adds noise, so that not even the fp32 model agrees with itself. Nor does a NaN equal itself.
fn has_sure_answer(model: &mut LoadedModel, feeds: &[Tensor]) -> Result<bool> {
    let first = model.run(feeds)?;
    let second = model.run(feeds)?;
    let mut pairs = first.iter().zip(&second);
    Ok(pairs.all(|(one, other)| one.numbers() == other.numbers()))
}

/// What is wrong with the worst output, if any is ruined.
fn describe_damage(measurement: &Measurement, usual_error: f64) -> Option<String> {
    if let Some(name) = measurement.missing_outputs.first() {
        return Some(format!("it lacks the output `{name}`"));
    }
    let mut outputs: Vec<&OutputError> = measurement.outputs.iter().collect();
    outputs.retain(|output| !is_present(&output.name) && !output.changed_shape);
    // Indices can swap places on the smallest error, so they count only if the model has nothing else.
    if !outputs.iter().all(|output| holds_whole_numbers(output)) {
        outputs.retain(|output| !holds_whole_numbers(output));
    }
    outputs.retain(|output| is_ruined(output, usual_error));
    let worst = outputs
        .into_iter()
        .max_by(|a, b| a.relative_error.total_cmp(&b.relative_error))?;
    let finding = match worst.top1_agreement {
        _ if worst.is_broken => "has NaN or infinite values".to_owned(),
        Some(share) if holds_whole_numbers(worst) => {
            format!("keeps {:.0}% of its values", 100.0 * share)
        }
        _ if worst.relative_error >= 1000.0 => "is off by orders of magnitude".to_owned(),
        _ => format!("has a relative error of {:.2}", worst.relative_error),
    };
    Some(format!(
        "on its own samples, `{}` {finding}{}",
        worst.name,
        worst.place()
    ))
}

fn holds_whole_numbers(output: &OutputError) -> bool {
    output.kl.is_none() && output.top1_agreement.is_some()
}

fn is_ruined(output: &OutputError, usual_error: f64) -> bool {
    let agreement = output.top1_agreement.unwrap_or(0.0);
    if holds_whole_numbers(output) {
        return agreement < POOR_AGREEMENT;
    }
    let keeps_classes = agreement >= GOOD_AGREEMENT && output.worst.is_none();
    let limit = if keeps_classes {
        2.0 * usual_error
    } else {
        usual_error
    };
    output.relative_error > limit
}
