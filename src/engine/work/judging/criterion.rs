//! What is good enough: the limits of the step's gate, or else limits that keep most models' task.

use anyhow::Result;

use crate::analysis::outputs::OutputRoles;
use crate::engine::work::limits::check_limits;
use crate::ops::LimitedFigure;
use crate::recipe::Gate;
use crate::reports::Verdict;
use crate::runtime::{Measurement, OutputError, is_present};

/// A cosine of 0.99, the usual gate, allows 0.14. This leaves room for inputs that are unlike the samples.
const MAX_RELATIVE_ERROR: f64 = 0.125;
/// Logits can be far from zero, so that their relative error says little.
const MAX_KL: f64 = 0.05;
/// For outputs of whole numbers.
const MIN_AGREEMENT: f64 = 0.95;
const MAX_SPECTRAL_DISTANCE: f64 = 0.4;
/// The gate will see other samples, so a candidate may use only this share of what it allows.
const GATE_MARGIN: f64 = 0.85;
/// Samples tell a rate of faults from zero only if they would show about so many.
const TELLING_FAULTS: f64 = 3.0;
/// Of an output that cannot be compared at all.
const WORST_SHARE: f64 = 1e3;

pub struct Criterion {
    /// The limits of the step's gate that calibration samples can measure.
    gate: Gate,
    pub has_usual_limits: bool,
    /// Such a model's waveforms never match, and only its sound is judged.
    is_voice: bool,
}

impl Criterion {
    pub fn new(
        step_gate: &Gate,
        can_transcribe: bool,
        sample_count: usize,
        is_voice: bool,
    ) -> Self {
        // No sample's class can become wrong without its top class changing.
        let from_accuracy = step_gate.max_accuracy_drop.map(|drop| 1.0 - drop);
        let gate = Gate {
            data: Vec::new(),
            program: None,
            labels: None,
            max_accuracy_drop: None,
            max_latency: None,
            min_top1_agreement: from_accuracy
                .into_iter()
                .chain(step_gate.min_top1_agreement)
                .reduce(f64::max),
            max_wer: step_gate.max_wer.filter(|_| can_transcribe),
            ..step_gate.clone()
        };
        let disagreement = gate.min_top1_agreement.map(|share| 1.0 - share);
        let mut fault_rates = disagreement.into_iter().chain(gate.max_wer);
        let is_too_fine = fault_rates.any(|rate| rate * (sample_count as f64) < TELLING_FAULTS);
        Self {
            has_usual_limits: !gate.limits_errors() || is_too_fine,
            gate,
            is_voice,
        }
    }

    /// The same outputs, held to the usual limits alone. Unlike counts of faults, those figures move with every error.
    pub fn usual(&self) -> Self {
        let outputs = self.gate.outputs.clone();
        Self {
            gate: Gate {
                outputs,
                ..Gate::default()
            },
            has_usual_limits: true,
            is_voice: self.is_voice,
        }
    }

    pub fn follows_gate(&self) -> bool {
        self.gate.limits_errors()
    }

    pub fn compares_outputs(&self) -> bool {
        (self.follows_gate() && self.gate.compares_outputs())
            || (self.has_usual_limits && !self.is_voice)
    }

    /// The gate whose words and sound are to be measured.
    pub fn task_gate(&self) -> Gate {
        let mut gate = self.gate.clone();
        if self.has_usual_limits && self.is_voice {
            gate.max_spectral_distance
                .get_or_insert(MAX_SPECTRAL_DISTANCE);
        }
        gate
    }

    /// The figure that is nearest to its limit, or furthest beyond.
    pub fn worst_figure(&self, mut verdict: Verdict, roles: &OutputRoles) -> Result<LimitedFigure> {
        let mut figures = Vec::new();
        if self.has_usual_limits {
            figures = self.usual_figures(&verdict.measurement, roles);
            if let Some(sound) = &verdict.spectral_distance
                && self.is_voice
            {
                figures.push(figure(
                    "max_spectral_distance",
                    sound.distance,
                    MAX_SPECTRAL_DISTANCE,
                ));
            }
        }
        if self.follows_gate() {
            let measurement = &mut verdict.measurement;
            measurement
                .outputs
                .retain(|output| !roles.stand_ins.contains(&output.name));
            measurement
                .missing_outputs
                .retain(|name| !roles.stand_ins.contains(name));
            for check in check_limits(&self.gate, &verdict)? {
                let mut figure = figure(check.limit, check.measured, check.required);
                figure.share_of_limit /= GATE_MARGIN;
                figures.push(figure);
            }
        }
        let worst = figures
            .into_iter()
            .max_by(|a, b| a.share_of_limit.total_cmp(&b.share_of_limit));
        Ok(worst.unwrap_or(figure("max_relative_error", 0.0, MAX_RELATIVE_ERROR)))
    }

    fn usual_figures(&self, measurement: &Measurement, roles: &OutputRoles) -> Vec<LimitedFigure> {
        if self.is_voice {
            return Vec::new();
        }
        let named = &self.gate.outputs;
        let is_judged = |output: &&OutputError| {
            let name = &output.name;
            let is_wanted =
                named.is_empty() || named.contains(name) || roles.stand_ins.contains(name);
            // A decoder's further steps show what an error in its past does. A step may have fused an inner value away.
            let is_fused =
                roles.stand_ins.contains(name) && measurement.missing_outputs.contains(name);
            let is_past = is_present(name) && measurement.decoder_steps > 0;
            is_wanted && !is_past && !roles.replaced.contains(name) && !is_fused
        };
        let mut figures = Vec::new();
        for output in measurement.outputs.iter().filter(is_judged) {
            match (output.kl, output.top1_agreement) {
                (None, Some(agreement)) => {
                    figures.push(figure("min_top1_agreement", agreement, MIN_AGREEMENT))
                }
                _ => figures.push(figure(
                    "max_relative_error",
                    output.relative_error,
                    MAX_RELATIVE_ERROR,
                )),
            }
            if let Some(kl) = output.kl
                && roles.scores.contains(&output.name)
            {
                figures.push(figure("max_kl", kl, MAX_KL));
            }
        }
        figures
    }
}

/// `key` is the limit's in a gate.
fn figure(key: &str, measured: f64, limit: f64) -> LimitedFigure {
    let (fault, allowed) = if key.starts_with("min_") {
        (1.0 - measured, 1.0 - limit)
    } else {
        (measured, limit)
    };
    let share = if fault <= 0.0 { 0.0 } else { fault / allowed };
    // These grow with the square of an error, and so about do counts of faults.
    let is_squared = matches!(
        key,
        "min_cosine" | "max_kl" | "min_top1_agreement" | "max_wer"
    );
    LimitedFigure {
        figure: key["min_".len()..].to_owned(),
        measured,
        limit,
        share_of_limit: if is_squared { share.sqrt() } else { share }.min(WORST_SHARE),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_share_grows_as_the_error_does() {
        let share = |key, measured, limit| figure(key, measured, limit).share_of_limit;
        assert_eq!(share("max_relative_error", 0.25, 0.125), 2.0);
        assert_eq!(share("max_kl", 0.25, 0.0625), 2.0);
        assert_eq!(share("min_cosine", 0.75, 0.9375), 2.0);
        assert_eq!(share("min_top1_agreement", 1.0, 1.0), 0.0);
        assert_eq!(share("min_top1_agreement", 0.99, 1.0), WORST_SHARE);
    }

    #[test]
    fn a_rate_that_the_samples_cannot_show_brings_the_usual_limits_too() {
        let gate = Gate {
            min_top1_agreement: Some(0.75),
            ..Gate::default()
        };
        assert!(Criterion::new(&gate, false, 8, false).has_usual_limits);
        assert!(!Criterion::new(&gate, false, 16, false).has_usual_limits);
    }
}
