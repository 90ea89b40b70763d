//! TOML values that remember where they were written, also after files are merged.

use std::path::PathBuf;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{Document, Span};
use super::{RecipeError, Result};
use crate::ops::OptionError;
use crate::source::Location;
use crate::suggest;

#[derive(Clone)]
pub struct Item {
    pub value: Value,
    pub span: Span,
}

#[derive(Clone)]
pub enum Value {
    /// With the folder at which it starts if it is a relative path.
    Text(String, PathBuf),
    /// A number, a boolean or a date.
    Scalar(Json),
    Array(Vec<Item>),
    Table(Table),
}

/// Keys with their values, in the order in which they were written.
#[derive(Clone, Default)]
pub struct Table(IndexMap<String, (Item, Item)>);

impl Table {
    pub fn parse(document: &Arc<Document>) -> Result<Self> {
        let table = DeTable::parse(&document.text).map_err(|error| {
            let span = Span {
                document: document.clone(),
                range: error.span().unwrap_or_default(),
            };
            let is_escape = document
                .text
                .get(..span.range.start)
                .is_some_and(|before| before.rsplit('"').next().is_some_and(|s| s.contains('\\')));
            let error = span.error(format!("invalid TOML: {}", error.message()));
            if is_escape {
                error.help("write paths with `/`, or between single quotes")
            } else {
                error
            }
        })?;
        Self::convert(table.into_inner(), document)
    }

    fn convert(table: DeTable, document: &Arc<Document>) -> Result<Self> {
        let mut entries = Self::default();
        for (key, value) in table {
            let key = Item::convert(
                Spanned::new(key.span(), DeValue::String(key.into_inner())),
                document,
            )?;
            entries.insert(key, Item::convert(value, document)?)?;
        }
        Ok(entries)
    }

    pub fn insert(&mut self, key: Item, value: Item) -> Result<()> {
        self.0.insert(key.text()?.to_owned(), (key, value));
        Ok(())
    }

    pub fn get(&self, key: &str) -> Option<&Item> {
        self.0.get(key).map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Item> {
        self.0.get_mut(key).map(|(_, value)| value)
    }

    pub fn remove(&mut self, key: &str) -> Option<Item> {
        self.0.shift_remove(key).map(|(_, value)| value)
    }

    /// A table inside this one. One that is absent is empty.
    pub fn table(&self, key: &str) -> Result<Self> {
        self.get(key)
            .map_or(Ok(Self::default()), |item| item.table().cloned())
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn entries(&self) -> impl Iterator<Item = &(Item, Item)> {
        self.0.values()
    }

    /// Tables merge key by key. For anything else, `winner` wins.
    pub fn merge(&mut self, winner: Self) {
        for (name, (key, item)) in winner.0 {
            match (self.get_mut(&name), item.value) {
                (
                    Some(Item {
                        value: Value::Table(table),
                        ..
                    }),
                    Value::Table(winner),
                ) => table.merge(winner),
                (_, value) => {
                    _ = self.0.insert(
                        name,
                        (
                            key,
                            Item {
                                value,
                                span: item.span,
                            },
                        ),
                    )
                }
            }
        }
    }

    pub fn reject_unknown(&self, known: &[&str], place: &str) -> Result<()> {
        match self
            .0
            .iter()
            .find(|(name, _)| !known.contains(&name.as_str()))
        {
            Some((name, (key, _))) => Err(key
                .span
                .error(format!("unknown key `{name}` in {place}"))
                .help(suggest::hint(name, known.iter().copied()))),
            None => Ok(()),
        }
    }
}

impl Item {
    fn convert(item: Spanned<DeValue>, document: &Arc<Document>) -> Result<Self> {
        let span = Span {
            document: document.clone(),
            range: item.span(),
        };
        let out_of_range = || span.error("this number is too large");
        let value = match item.into_inner() {
            DeValue::String(text) => Value::Text(text.into_owned(), document.folder.clone()),
            DeValue::Boolean(flag) => Value::Scalar(flag.into()),
            DeValue::Integer(number) => Value::Scalar(
                i64::from_str_radix(number.as_str(), number.radix())
                    .map_err(|_| out_of_range())?
                    .into(),
            ),
            // JSON lacks dates and non-finite numbers, so they become text, spelt as Python does.
            DeValue::Float(number) => {
                match number.as_str().parse::<f64>().map_err(|_| out_of_range())? {
                    number if number.is_finite() => Value::Scalar(number.into()),
                    number => Value::Scalar(number.to_string().to_lowercase().into()),
                }
            }
            DeValue::Datetime(time) => Value::Scalar(
                time.to_string()
                    .replace('T', " ")
                    .replace('Z', "+00:00")
                    .into(),
            ),
            DeValue::Array(items) => Value::Array(
                items
                    .into_iter()
                    .map(|item| Self::convert(item, document))
                    .collect::<Result<_>>()?,
            ),
            DeValue::Table(table) => Value::Table(Table::convert(table, document)?),
        };
        Ok(Self { value, span })
    }

    pub fn text(&self) -> Result<&str> {
        if let Value::Text(text, _) = &self.value {
            Ok(text)
        } else {
            Err(self.expected("a string"))
        }
    }

    pub fn array(&self) -> Result<&[Self]> {
        if let Value::Array(items) = &self.value {
            Ok(items)
        } else {
            Err(self.expected("a list"))
        }
    }

    pub fn table(&self) -> Result<&Table> {
        if let Value::Table(table) = &self.value {
            Ok(table)
        } else {
            Err(self.expected("a table"))
        }
    }

    pub fn location(&self) -> Result<Location> {
        let Value::Text(text, base) = &self.value else {
            return Err(self.expected("a path"));
        };
        Location::parse(text, base).map_err(|expected| {
            self.span
                .error(format!("`{text}` is not a source"))
                .help(expected)
        })
    }

    pub fn expected(&self, what: &str) -> RecipeError {
        let found = match &self.value {
            Value::Text(text, _) => format!("the string {text:?}"),
            Value::Scalar(value) => value.to_string(),
            Value::Array(_) => "a list".to_owned(),
            Value::Table(_) => "a table".to_owned(),
        };
        self.span.error(format!("expected {what}, found {found}"))
    }

    pub fn to_json(&self) -> Json {
        match &self.value {
            Value::Text(text, _) => text.as_str().into(),
            Value::Scalar(value) => value.clone(),
            Value::Array(items) => items.iter().map(Self::to_json).collect(),
            Value::Table(table) => table
                .0
                .iter()
                .map(|(name, (_, value))| (name.clone(), value.to_json()))
                .collect(),
        }
    }

    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        OptionError::deserialize(self.to_json()).map_err(|error| self.locate(error))
    }

    /// Points an error at the value inside this item that it is about.
    pub fn locate(&self, error: OptionError) -> RecipeError {
        let mut item = self;
        for key in &error.path {
            let inner = match &item.value {
                Value::Table(table) => table.get(key),
                Value::Array(items) => key.parse().ok().and_then(|index: usize| items.get(index)),
                _ => None,
            };
            item = inner.unwrap_or(item);
        }
        // serde's words for types are Rust's.
        let renamed = [
            ("a sequence", "a list"),
            ("a map", "a table"),
            ("variant", "value"),
            ("field", "key"),
        ];
        let message = renamed.iter().fold(error.message, |message, (from, to)| {
            message.replace(from, to)
        });
        let message = ["usize", "u8", "u64"]
            .iter()
            .fold(message, |message, name| {
                message.replace(&format!("expected {name}"), "expected a whole number")
            });
        item.span.error(match error.path.first() {
            Some(key) => format!(
                "bad `{key}`: {}",
                message.replace("expected f64", "expected a number")
            ),
            None => message,
        })
    }
}
