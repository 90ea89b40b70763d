//! Sample data and gates.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::item::{Item, Value};
use super::{Result, Span};
use crate::runtime::TextRows;
use crate::source::Location;

const MAX_TEXT_NUMBER: u64 = 1 << 20;

#[derive(Clone)]
pub struct Samples {
    /// A `.npz` file, a folder of them, or a text file.
    pub location: Location,
    /// For text: the tokenizer, and how to cut the text.
    pub text: Option<(Location, TextRows)>,
    /// The array for each input that has another name.
    pub inputs: BTreeMap<String, String>,
    /// `None` for data from the command line.
    pub span: Option<Span>,
}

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
            let (location, span) = (item.location()?, Some(item.span.clone()));
            return Ok(Self {
                location,
                text: None,
                inputs: BTreeMap::new(),
                span,
            });
        };
        let is_text = table.get("text").or(table.get("tokenizer")).is_some();
        let known: &[&str] = if is_text {
            &["text", "tokenizer", "length", "samples", "inputs"]
        } else {
            &["file", "inputs", "text"]
        };
        table.reject_unknown(known, "sample data")?;
        let required = |key| {
            table
                .get(key)
                .ok_or_else(|| item.span.error(format!("sample data needs a `{key}`")))
        };
        let number = |key, default| {
            table.get(key).map_or(Ok(default), |item| {
                let number = item
                    .to_json()
                    .as_u64()
                    .filter(|number| (1..=MAX_TEXT_NUMBER).contains(number));
                number
                    .map(|number| number as usize)
                    .ok_or_else(|| item.expected("a whole number from 1 to 1048576"))
            })
        };
        let file = required(known[0])?;
        let rows = TextRows {
            length: number("length", 256)?,
            count: number("samples", 32)?,
        };
        let text = if is_text {
            Some((required("tokenizer")?.location()?, rows))
        } else {
            None
        };
        let inputs = table
            .get("inputs")
            .map(Item::deserialize)
            .transpose()?
            .unwrap_or_default();
        Ok(Self {
            location: file.location()?,
            text,
            inputs,
            span: Some(file.span.clone()),
        })
    }

    /// Equal for all that read the same files.
    pub fn files(&self) -> Vec<Location> {
        [&self.location]
            .into_iter()
            .chain(self.text.iter().map(|(tokenizer, _)| tokenizer))
            .cloned()
            .collect()
    }
}

impl Gate {
    pub(super) fn has_limit(&self) -> bool {
        let distances = [self.min_cosine, self.max_relative_error, self.max_abs_diff];
        distances
            .iter()
            .chain(&[self.max_kl, self.min_top1_agreement, self.max_accuracy_drop])
            .any(Option::is_some)
    }

    /// `true` is a gate with no data, and `false` turns off one that was inherited.
    pub(super) fn resolve(item: &Item) -> Result<Option<Self>> {
        if let Some(is_on) = item.to_json().as_bool() {
            return Ok(is_on.then(Self::default));
        }
        let table = item.table()?;
        let known: Vec<&str> = ["data", "labels", "outputs"]
            .into_iter()
            .chain(LIMITS.map(|(key, _)| key))
            .collect();
        table.reject_unknown(&known, "`verify`")?;
        let gate = Self {
            data: table.get("data").map(Samples::resolve).transpose()?,
            ..item.deserialize()?
        };
        if let (None, Some((key, _))) = (&gate.data, table.entries().next()) {
            return Err(key
                .span
                .error(format!("`{}` needs `data` to measure on", key.text()?)));
        }
        if let Some(labels) = table
            .get("labels")
            .filter(|_| gate.data.iter().any(|data| data.text.is_some()))
        {
            return Err(labels
                .span
                .error("text has no `labels`")
                .help("limit `max_kl` or `min_top1_agreement`"));
        }
        if let Some(limit) = table
            .get("max_accuracy_drop")
            .filter(|_| gate.labels.is_none())
        {
            return Err(limit.span.error("`max_accuracy_drop` needs `labels`"));
        }
        for (limit, largest) in LIMITS
            .iter()
            .filter_map(|(key, largest)| Some((table.get(key)?, *largest)))
        {
            if !limit
                .to_json()
                .as_f64()
                .is_some_and(|value| (0.0..=largest).contains(&value))
            {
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
