//! `metadata`: sets the model's `metadata_props`.

use std::collections::BTreeMap;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::op::{Context, Converted, Op};
use super::options::OptionError;
use crate::onnx::ModelProto;
use crate::onnx::proto::StringStringEntryProto;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Metadata {
    /// Entries to add or replace. Values become strings as Python's `str` spells them.
    set: BTreeMap<String, Value>,
    /// Removes all other entries.
    clear: bool,
}

impl Op for Metadata {
    fn normalize(&mut self) -> Result<(), OptionError> {
        self.set
            .values_mut()
            .for_each(|value| *value = python_str(value).into());
        Ok(())
    }

    fn apply(&self, model: &[u8], _: &Context) -> Result<Converted> {
        let mut model: ModelProto = prost::Message::decode(model)?;
        model
            .metadata_props
            .retain(|entry| !self.clear && !self.set.contains_key(entry.key()));
        for (key, value) in &self.set {
            model.metadata_props.push(StringStringEntryProto {
                key: Some(key.clone()),
                value: Some(python_str(value)),
            });
        }
        Ok(Converted {
            model: prost::Message::encode_to_vec(&model),
            coverage: None,
        })
    }
}

fn python_str(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| python_repr(value), str::to_owned)
}

fn python_repr(value: &Value) -> String {
    match value {
        Value::Null => "None".to_owned(),
        Value::Bool(flag) => if *flag { "True" } else { "False" }.to_owned(),
        Value::Number(number) => number
            .as_f64()
            .filter(|_| number.is_f64())
            .map_or_else(|| number.to_string(), float_repr),
        Value::String(text) => string_repr(text),
        Value::Array(items) => format!(
            "[{}]",
            items.iter().map(python_repr).collect::<Vec<_>>().join(", ")
        ),
        Value::Object(entries) => {
            let entries = entries
                .iter()
                .map(|(key, value)| format!("{}: {}", string_repr(key), python_repr(value)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
    }
}

/// Rust picks the same digits and switches to an exponent at the same sizes, but writes it shorter.
fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn string_repr(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') {
        '"'
    } else {
        '\''
    };
    let escaped = text.chars().map(|character| match character {
        '\n' | '\r' | '\t' | '\\' => character.escape_default().to_string(),
        _ if character == quote => format!("\\{quote}"),
        // After a letter, Rust escapes the same unprintable characters as Python.
        _ if !format!("a{character}")
            .escape_debug()
            .to_string()
            .contains("\\u{")
            && character != '\0' =>
        {
            character.to_string()
        }
        '\0'..='\u{ff}' => format!("\\x{:02x}", character as u32),
        '\u{100}'..='\u{ffff}' => format!("\\u{:04x}", character as u32),
        _ => format!("\\U{:08x}", character as u32),
    });
    format!("{quote}{}{quote}", escaped.collect::<String>())
}
