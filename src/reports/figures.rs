//! The figures of a variant, as the closing table and the reports show them.

use super::numbers::{figure, percent_of, size};
use super::outcome::LimitCheck;
use super::variant::Variant;

pub const FIGURE_TITLES: [&str; 11] = [
    "size",
    "of fp32",
    "cosine",
    "rel. error",
    "max diff",
    "KL",
    "top-1",
    "accuracy",
    "WER",
    "spectral",
    "latency",
];

/// Follows a figure that is beyond its gate's limit.
pub const FAILED_MARK: &str = "✗";

impl Variant<'_> {
    /// One for each of `FIGURE_TITLES`, empty where nothing was measured. The rarer errors show where a gate limits them.
    pub fn figures(&self) -> [String; 11] {
        let agreement = self
            .limited("min_top1_agreement")
            .map(|share| format!("{:.1}%", 100.0 * share));
        [
            size(self.bytes),
            self.share_of_source().unwrap_or_default(),
            self.marked(
                "min_cosine",
                self.cosine().map(|cosine| format!("{cosine:.6}")),
            ),
            self.marked(
                "max_relative_error",
                self.limited("max_relative_error").map(figure),
            ),
            self.marked("max_abs_diff", self.largest_difference().map(figure)),
            self.marked("max_kl", self.limited("max_kl").map(figure)),
            self.marked("min_top1_agreement", agreement),
            self.marked("max_accuracy_drop", self.accuracy()),
            self.marked(
                "max_wer",
                self.limited("max_wer")
                    .map(|rate| format!("{:.1}%", 100.0 * rate)),
            ),
            self.marked(
                "max_spectral_distance",
                self.limited("max_spectral_distance")
                    .map(|distance| format!("{distance:.2} dB")),
            ),
            self.marked("max_latency", self.time_ratio()),
        ]
    }

    fn checks(&self, limit: &str) -> impl Iterator<Item = &LimitCheck> {
        let checks = self.step.verify.iter().flat_map(|verdict| &verdict.checks);
        checks.filter(move |check| check.limit == limit)
    }

    /// The worst figure among the outputs to which a limit applies.
    fn limited(&self, limit: &str) -> Option<f64> {
        let worse = if limit.starts_with("min_") {
            f64::min
        } else {
            f64::max
        };
        self.checks(limit).map(|check| check.measured).reduce(worse)
    }

    fn marked(&self, limit: &str, text: Option<String>) -> String {
        match text {
            Some(text) if self.checks(limit).any(|check| !check.passed) => {
                format!("{text} {FAILED_MARK}")
            }
            text => text.unwrap_or_default(),
        }
    }

    fn share_of_source(&self) -> Option<String> {
        Some(percent_of(self.bytes, self.step.source_bytes?))
    }

    fn cosine(&self) -> Option<f64> {
        let cosines = self
            .measurement()?
            .outputs
            .iter()
            .map(|output| output.cosine);
        self.limited("min_cosine").or(cosines.reduce(f64::min))
    }

    fn largest_difference(&self) -> Option<f64> {
        self.limited("max_abs_diff")
            .or(self.highest(|output| output.max_abs_diff))
    }

    fn accuracy(&self) -> Option<String> {
        let measurement = self.measurement()?;
        let before = 100.0 * measurement.accuracy_before?;
        let after = 100.0 * measurement.accuracy_after?;
        Some(format!("{before:.1}% → {after:.1}%"))
    }

    /// Milliseconds drift from one row to the next with the machine's load. A ratio of interleaved runs does not.
    fn time_ratio(&self) -> Option<String> {
        let latency = self.step.latency.as_ref()?;
        Some(format!(
            "{:.2}× ({:.2}–{:.2})",
            latency.ratio, latency.ratio_low, latency.ratio_high
        ))
    }
}
