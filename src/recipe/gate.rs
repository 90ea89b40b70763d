//! A step's `verify`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::error::Result;
use super::item::{Item, TomlEntry, TomlTable};
use super::samples::Samples;

/// Compares a step's result with its fp32 model. With no data, it only loads the result.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Gate {
    #[serde(skip)]
    pub data: Option<Samples>,
    /// The array with each sample's class. Adds the accuracy before and after.
    pub labels: Option<String>,
    /// The outputs that limits apply to. The default is all for distances, and the first for figures about classes.
    pub outputs: Vec<String>,
    pub min_cosine: Option<f64>,
    pub max_relative_error: Option<f64>,
    pub max_abs_diff: Option<f64>,
    pub max_kl: Option<f64>,
    pub min_top1_agreement: Option<f64>,
    pub max_accuracy_drop: Option<f64>,
    /// The result's time on the first sample, as a ratio to the fp32 model's. Both run on one CPU thread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_latency: Option<f64>,
}

/// The values that make sense for a limit.
#[derive(Clone, Copy)]
enum LimitRange {
    ZeroToOne,
    NotNegative,
}

const LIMITS: [(&str, LimitRange); 7] = [
    ("min_cosine", LimitRange::ZeroToOne),
    ("max_relative_error", LimitRange::NotNegative),
    ("max_abs_diff", LimitRange::NotNegative),
    ("max_kl", LimitRange::NotNegative),
    ("min_top1_agreement", LimitRange::ZeroToOne),
    ("max_accuracy_drop", LimitRange::ZeroToOne),
    ("max_latency", LimitRange::NotNegative),
];

impl Gate {
    /// `true` is a gate with no data, and `false` turns off one that was inherited.
    pub(super) fn read(item: &Item) -> Result<Option<Self>> {
        match item.to_json() {
            Json::Bool(true) => return Ok(Some(Self::default())),
            Json::Bool(false) => return Ok(None),
            _ => {}
        }
        let table = item.table()?;
        let mut keys = vec!["data", "labels", "outputs"];
        keys.extend(LIMITS.map(|(key, _)| key));
        table.reject_unknown(&keys, "`verify`")?;

        let data = table.get("data").map(Samples::read).transpose()?;
        let gate = Self {
            data,
            ..item.deserialize()?
        };
        gate.check_keys_agree(table)?;
        for (key, range) in LIMITS {
            if let Some(limit) = table.get(key) {
                range.check(limit)?;
            }
        }
        Ok(Some(gate))
    }

    fn check_keys_agree(&self, table: &TomlTable) -> Result<()> {
        let Some(data) = &self.data else {
            if let Some(TomlEntry { key, .. }) = table.entries().next() {
                return Err(key.error(format!("`{}` needs `data` to measure on", key.text()?)));
            }
            return Ok(());
        };
        if let Some(labels) = table.get("labels")
            && data.text.is_some()
        {
            let error = labels.error("text has no `labels`");
            return Err(error.help("limit `max_kl` or `min_top1_agreement`"));
        }
        if let Some(limit) = table.get("max_accuracy_drop")
            && self.labels.is_none()
        {
            return Err(limit.error("`max_accuracy_drop` needs `labels`"));
        }
        Ok(())
    }

    pub fn limits_errors(&self) -> bool {
        let limits = [
            self.min_cosine,
            self.max_relative_error,
            self.max_abs_diff,
            self.max_kl,
            self.min_top1_agreement,
            self.max_accuracy_drop,
        ];
        limits.iter().any(Option::is_some)
    }
}

impl LimitRange {
    fn check(self, limit: &Item) -> Result<()> {
        let (allowed, description) = match self {
            Self::ZeroToOne => (0.0..=1.0, "a number from 0 to 1"),
            Self::NotNegative => (0.0..=f64::MAX, "a number that is not negative"),
        };
        match limit.to_json().as_f64() {
            Some(value) if allowed.contains(&value) => Ok(()),
            _ => Err(limit.expected(description)),
        }
    }
}
