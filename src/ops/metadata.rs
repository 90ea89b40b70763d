//! `metadata`: sets the model's `metadata_props`.

use std::collections::BTreeMap;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::op::{Context, Converted, Op};
use super::options::OptionError;
use crate::onnx::proto::StringStringEntryProto;
use crate::onnx::with_metadata;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Metadata {
    /// Entries to add or replace. Values become strings as Python's `str` spells them.
    set: BTreeMap<String, Value>,
    /// Removes all other entries.
    clear: bool,
}

impl Op for Metadata {
    fn apply(&self, model: &[u8], _: &Context) -> Result<Converted> {
        Ok(Converted::plain(with_metadata(model, |entries| {
            self.edit(entries)
        })?))
    }

    fn normalize(&mut self) -> Result<(), OptionError> {
        for value in self.set.values_mut() {
            *value = python_str(value).into();
        }
        Ok(())
    }
}

impl Metadata {
    fn edit(&self, entries: &mut Vec<StringStringEntryProto>) {
        if self.clear {
            entries.clear();
        }
        entries.retain(|entry| !self.set.contains_key(entry.key()));
        for (key, value) in &self.set {
            entries.push(StringStringEntryProto {
                key: Some(key.clone()),
                value: Some(python_str(value)),
            });
        }
    }
}

fn python_str(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => python_repr(other),
    }
}

fn python_repr(value: &Value) -> String {
    match value {
        Value::Null => "None".to_owned(),
        Value::Bool(true) => "True".to_owned(),
        Value::Bool(false) => "False".to_owned(),
        Value::Number(number) => match number.as_f64() {
            Some(float) if number.is_f64() => float_repr(float),
            _ => number.to_string(),
        },
        Value::String(text) => string_repr(text),
        Value::Array(items) => {
            let items: Vec<String> = items.iter().map(python_repr).collect();
            format!("[{}]", items.join(", "))
        }
        Value::Object(entries) => {
            let entries: Vec<String> = entries
                .iter()
                .map(|(key, value)| format!("{}: {}", string_repr(key), python_repr(value)))
                .collect();
            format!("{{{}}}", entries.join(", "))
        }
    }
}

/// Rust picks the same digits and switches to an exponent at the same sizes, but writes it shorter.
fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text
}

fn string_repr(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') {
        '"'
    } else {
        '\''
    };
    let escaped: String = text
        .chars()
        .map(|character| escape(character, quote))
        .collect();
    format!("{quote}{escaped}{quote}")
}

fn escape(character: char, quote: char) -> String {
    if character == quote {
        return format!("\\{quote}");
    }
    if matches!(character, '\n' | '\r' | '\t' | '\\') {
        return character.escape_default().to_string();
    }
    if is_printable(character) {
        return character.to_string();
    }
    match u32::from(character) {
        code @ ..=0xff => format!("\\x{code:02x}"),
        code @ 0x100..=0xffff => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    }
}

/// After a letter, Rust escapes the same unprintable characters as Python.
fn is_printable(character: char) -> bool {
    let escaped = format!("a{character}").escape_debug().to_string();
    character != '\0' && !escaped.contains("\\u{")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_are_spelled_as_python_spells_them() {
        let cases = [
            (json!("it's"), "it's"),
            (json!([true, null, 3, 1.0]), "[True, None, 3, 1.0]"),
            (json!([1e-7, 1e16]), "[1e-07, 1e+16]"),
            (json!({"a": "it's"}), r#"{'a': "it's"}"#),
            (json!(["'\"\n\0é\u{200b}"]), r#"['\'"\n\x00é\u200b']"#),
        ];
        for (value, expected) in cases {
            assert_eq!(python_str(&value), expected);
        }
    }
}
