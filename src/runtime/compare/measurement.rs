//! The figures that a comparison ends with. Their names are those of `--json`.

use serde::{Deserialize, Serialize};

/// A place is named only if the error there is this many times as large.
const MARGIN: f64 = 1.5;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub samples: usize,
    /// How many further steps a decoder ran with its own past, over all samples.
    #[serde(default)]
    pub decoder_steps: usize,
    pub outputs: Vec<OutputError>,
    /// The fp32 model's outputs that the result does not have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_outputs: Vec<String>,
    pub accuracy_before: Option<f64>,
    pub accuracy_after: Option<f64>,
}

/// An output that is missing, whose shape changed, or that became NaN or infinite, has the worst value of
/// every figure.
#[derive(Clone, Serialize, Deserialize)]
pub struct OutputError {
    pub name: String,
    pub cosine: f64,
    pub relative_error: f64,
    pub max_abs_diff: f64,
    /// The mean over rows of the last axis. Whole numbers have none, and nor has a single score.
    pub kl: Option<f64>,
    /// A single score has none, since it would always agree.
    pub top1_agreement: Option<f64>,
    pub is_broken: bool,
    /// Whether it is broken by another shape. Where values decide a shape, a small error is enough for that.
    #[serde(default)]
    pub changed_shape: bool,
    /// Where the error is largest, unless it is that of the whole output: "in entries 4 to 83 of axis 1".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worst: Option<String>,
}

impl OutputError {
    /// Where the error is largest, after a space, or nothing.
    pub fn place(&self) -> String {
        match &self.worst {
            Some(place) => format!(" {place}"),
            None => String::new(),
        }
    }

    /// Takes each figure of `other` that is worse. `place` says where that was measured.
    pub(super) fn worsen(&mut self, other: &Self, place: &str) {
        if other.relative_error > MARGIN * self.relative_error || other.is_broken && !self.is_broken
        {
            self.worst = Some(match &other.worst {
                Some(inner) => format!("{inner}, {place}"),
                None => place.to_owned(),
            });
        }
        self.relative_error = self.relative_error.max(other.relative_error);
        self.cosine = self.cosine.min(other.cosine);
        self.max_abs_diff = self.max_abs_diff.max(other.max_abs_diff);
        self.is_broken |= other.is_broken;
        self.changed_shape |= other.changed_shape;
        if let (Some(own), Some(other)) = (&mut self.kl, other.kl) {
            *own = own.max(other);
        }
        if let (Some(own), Some(other)) = (&mut self.top1_agreement, other.top1_agreement) {
            *own = own.min(other);
        }
    }
}

impl Measurement {
    /// Takes each figure of another run on the same samples that is worse. `place` says how that one ran.
    pub fn worsen(&mut self, other: &Self, place: &str) {
        for (own, other) in self.outputs.iter_mut().zip(&other.outputs) {
            own.worsen(other, place);
        }
        if let (Some(own), Some(other)) = (&mut self.accuracy_after, other.accuracy_after) {
            *own = own.min(other);
        }
    }
}
