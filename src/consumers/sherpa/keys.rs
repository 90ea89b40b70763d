//! Entries of a model's metadata, and how sherpa-onnx reads them.

use anyhow::{Context, Result, ensure};

use crate::consumers::check::metadata;
use crate::onnx::ModelProto;

#[derive(Clone, Copy)]
pub enum Kind {
    Whole,
    /// sherpa-onnx divides by it, or would hang on 0.
    Positive,
    WholeList,
    NumberList,
    Text,
    OneOf(&'static [&'static str]),
}

/// Keys that are read alike.
pub struct Keys(pub Kind, pub &'static [&'static str]);

impl Kind {
    fn accepts(self, text: &str) -> bool {
        let mut items = text.split(',').map(str::trim);
        match self {
            Self::Whole => text.parse::<u32>().is_ok(),
            Self::Positive => text.parse::<u32>().is_ok_and(|number| number > 0),
            Self::WholeList => items.all(|item| item.parse::<i64>().is_ok()),
            Self::NumberList => items.all(|item| item.parse::<f64>().is_ok()),
            Self::Text => !text.is_empty(),
            Self::OneOf(texts) => texts.contains(&text),
        }
    }

    fn description(self) -> String {
        match self {
            Self::Whole => "a whole number".to_owned(),
            Self::Positive => "a positive whole number".to_owned(),
            Self::WholeList => "whole numbers with commas between them, in one string".to_owned(),
            Self::NumberList => "numbers with commas between them, in one string".to_owned(),
            Self::Text => "a word".to_owned(),
            Self::OneOf(texts) => {
                let names = texts
                    .iter()
                    .map(|text| if text.is_empty() { "empty" } else { text });
                Vec::from_iter(names).join(" or ")
            }
        }
    }
}

pub fn missing<'k>(
    model: &ModelProto,
    keys: impl IntoIterator<Item = &'k Keys>,
) -> Vec<&'static str> {
    let names = keys
        .into_iter()
        .flat_map(|Keys(_, names)| names.iter().copied());
    names
        .filter(|name| metadata(model, name).is_none())
        .collect()
}

/// `role` is the model's name in messages.
pub fn require(model: &ModelProto, role: &str, keys: &[&Keys]) -> Result<()> {
    let absent = missing(model, keys.iter().copied());
    ensure!(
        absent.is_empty(),
        "the {role}'s metadata lacks `{}`; set it in [vars.metadata]",
        absent.join("`, `")
    );
    check_values(model, keys.iter().copied())
}

/// Of those that the model has.
pub fn check_values<'k>(
    model: &ModelProto,
    keys: impl IntoIterator<Item = &'k Keys>,
) -> Result<()> {
    for Keys(kind, names) in keys {
        for name in *names {
            if let Some(text) = metadata(model, name) {
                ensure!(
                    kind.accepts(text),
                    "the metadata `{name}` is `{text:.60}`, not {}",
                    kind.description()
                );
            }
        }
    }
    Ok(())
}

pub fn number(model: &ModelProto, key: &str) -> Result<i64> {
    let number = metadata(model, key).and_then(|text| text.parse().ok());
    number.with_context(|| format!("the metadata `{key}` is not a whole number"))
}

/// Empty if the key is absent.
pub fn list<'a>(model: &'a ModelProto, key: &str) -> Vec<&'a str> {
    let items = metadata(model, key)
        .into_iter()
        .flat_map(|text| text.split(','));
    items.map(str::trim).collect()
}
