//! Sample data and gates.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::item::{Item, Value};
use super::{Result, Span};
use crate::source::Location;

#[derive(Clone)]
pub struct Samples {
    /// A `.npz` file, or a folder of them.
    pub location: Location,
    /// The array for each input that has another name.
    pub inputs: BTreeMap<String, String>,
    /// `None` for data from the command line.
    pub span: Option<Span>,
}

/// Compares a step's result with its fp32 model. With no data, it only loads the result.
#[derive(Clone, Default, Deserialize, JsonSchema)]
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
}

/// Each limit, with its largest sensible value.
const LIMITS: [(&str, f64); 6] = [
    ("min_cosine", 1.0),
    ("max_relative_error", f64::MAX),
    ("max_abs_diff", f64::MAX),
    ("max_kl", f64::MAX),
    ("min_top1_agreement", 1.0),
    ("max_accuracy_drop", 1.0),
];

impl Samples {
    pub(super) fn resolve(item: &Item) -> Result<Self> {
        let Value::Table(table) = &item.value else {
            return Ok(Self { location: item.location()?, inputs: BTreeMap::new(), span: Some(item.span.clone()) });
        };
        table.reject_unknown(&["file", "inputs"], "sample data")?;
        let file = table.get("file").ok_or_else(|| item.span.error("sample data needs a `file`"))?;
        let inputs = table.get("inputs").map(Item::deserialize).transpose()?.unwrap_or_default();
        Ok(Self { location: file.location()?, inputs, span: Some(file.span.clone()) })
    }
}

impl Gate {
    /// `true` is a gate with no data, and `false` turns off one that was inherited.
    pub(super) fn resolve(item: &Item) -> Result<Option<Self>> {
        if let Some(is_on) = item.to_json().as_bool() {
            return Ok(is_on.then(Self::default));
        }
        let table = item.table()?;
        let known: Vec<&str> = ["data", "labels", "outputs"].into_iter().chain(LIMITS.map(|(key, _)| key)).collect();
        table.reject_unknown(&known, "`verify`")?;
        let gate = Self { data: table.get("data").map(Samples::resolve).transpose()?, ..item.deserialize()? };
        if let (None, Some((key, _))) = (&gate.data, table.entries().next()) {
            return Err(key.span.error(format!("`{}` needs `data` to measure on", key.text()?)));
        }
        if let Some(limit) = table.get("max_accuracy_drop").filter(|_| gate.labels.is_none()) {
            return Err(limit.span.error("`max_accuracy_drop` needs `labels`"));
        }
        for (limit, largest) in LIMITS.iter().filter_map(|(key, largest)| Some((table.get(key)?, *largest))) {
            if !limit.to_json().as_f64().is_some_and(|value| (0.0..=largest).contains(&value)) {
                return Err(limit.expected(if largest == 1.0 {
                    "a number from 0 to 1"
                } else {
                    "a number that is not negative"
                }));
            }
        }
        Ok(Some(gate))
    }
}
