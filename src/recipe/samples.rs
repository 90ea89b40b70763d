//! Sample data, as a step's `calibration` and a gate's `data` name it.

use std::collections::BTreeMap;

use super::error::{Result, Span};
use super::item::{Item, TomlTable, TomlValue};
use crate::samples::TextRows;
use crate::source::Location;

const DEFAULT_TEXT_LENGTH: usize = 256;
const DEFAULT_TEXT_SAMPLES: usize = 32;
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
    pub tokenizer_span: Option<Span>,
}

impl Samples {
    pub(super) fn read(item: &Item) -> Result<Self> {
        let TomlValue::Table(table) = &item.value else {
            return Ok(Self {
                location: item.location()?,
                text: None,
                inputs: BTreeMap::new(),
                span: Some(item.span.clone()),
                tokenizer_span: None,
            });
        };
        let file;
        let mut text = None;
        if table.contains("text") || table.contains("tokenizer") {
            let keys = ["text", "tokenizer", "length", "samples", "inputs"];
            table.reject_unknown(&keys, "sample data")?;
            file = required(item, "text")?;
            let rows = TextRows {
                length: read_count(table, "length", DEFAULT_TEXT_LENGTH)?,
                count: read_count(table, "samples", DEFAULT_TEXT_SAMPLES)?,
            };
            text = Some((required(item, "tokenizer")?.location()?, rows));
        } else {
            // `text` is listed so that the hint for a misspelt key can name it.
            table.reject_unknown(&["file", "inputs", "text"], "sample data")?;
            file = required(item, "file")?;
        }
        let inputs = match table.get("inputs") {
            Some(inputs) => inputs.deserialize()?,
            None => BTreeMap::new(),
        };
        Ok(Self {
            location: file.location()?,
            text,
            inputs,
            span: Some(file.span.clone()),
            tokenizer_span: table.get("tokenizer").map(|item| item.span.clone()),
        })
    }

    /// The data's own location, then that of its tokenizer.
    pub fn files(&self) -> Vec<Location> {
        let mut files = vec![self.location.clone()];
        if let Some((tokenizer, _)) = &self.text {
            files.push(tokenizer.clone());
        }
        files
    }
}

fn required<'a>(samples: &'a Item, key: &str) -> Result<&'a Item> {
    let value = samples.table()?.get(key);
    value.ok_or_else(|| samples.error(format!("sample data needs a `{key}`")))
}

fn read_count(table: &TomlTable, key: &str, default: usize) -> Result<usize> {
    let Some(item) = table.get(key) else {
        return Ok(default);
    };
    match item.to_json().as_u64() {
        Some(count @ 1..=MAX_TEXT_NUMBER) => Ok(count as usize),
        _ => Err(item.expected(&format!("a whole number from 1 to {MAX_TEXT_NUMBER}"))),
    }
}
