//! What an op says of its result, besides the account of weights. The serialised names are those of `--json`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Remarks {
    /// What it did or left undone. Unlike a warning, a note asks for nothing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// What a search tried, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<TrialReport>,
    /// What a search chose.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub plain_steps: Vec<PlainStep>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TrialReport {
    pub candidate: String,
    pub bytes: Option<u64>,
    /// As a ratio to the fp32 model's.
    pub time: Option<f64>,
    /// The figure that is nearest to its limit, or furthest beyond.
    pub error: Option<LimitedFigure>,
    /// Such as "chosen" or "too far from fp32".
    pub verdict: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LimitedFigure {
    /// Such as `relative_error`.
    pub figure: String,
    pub measured: f64,
    pub limit: f64,
    /// It grows in proportion to the error, and is 1 where a result stops being good enough.
    pub share_of_limit: f64,
}

/// Each starts from the result of the one before.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PlainStep {
    pub op: String,
    pub options: Map<String, Value>,
    pub needs_calibration: bool,
    pub needs_target: bool,
}

/// Such as "12 Softmax, 1 Div", with the most frequent first.
pub fn tally<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut counts = indexmap::IndexMap::new();
    for name in names {
        *counts.entry(name).or_insert(0) += 1;
    }
    counts.sort_by_key(|_, count| std::cmp::Reverse(*count));
    let entries = counts.iter().map(|(name, count)| format!("{count} {name}"));
    Vec::from_iter(entries).join(", ")
}
