//! TOML values that remember where they were written, also after files are merged.

use std::path::PathBuf;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{Document, RecipeError, Result, Span};
use crate::ops::OptionError;
use crate::source::Location;
use crate::suggest;

/// serde describes types in Rust's words. These are the recipe's words for them.
const RECIPE_WORDS: [(&str, &str); 10] = [
    ("a sequence", "a list"),
    ("a map", "a table"),
    ("variant", "value"),
    ("field", "key"),
    ("expected usize", "expected a whole number"),
    ("expected u8", "expected a whole number"),
    ("expected u32", "expected a whole number"),
    ("expected f32", "expected a number"),
    ("expected u64", "expected a whole number"),
    ("expected f64", "expected a number"),
];

/// A value and its place in a recipe.
#[derive(Clone)]
pub struct Item {
    pub value: TomlValue,
    pub span: Span,
}

#[derive(Clone)]
pub enum TomlValue {
    Text {
        text: String,
        /// Where the text starts if it is a relative path.
        base: PathBuf,
    },
    /// A number, a boolean or a date.
    Scalar(Json),
    Array(Vec<Item>),
    Table(TomlTable),
}

/// Keys with their values, in the order in which they were written.
#[derive(Clone, Default)]
pub struct TomlTable(IndexMap<String, TomlEntry>);

#[derive(Clone)]
pub struct TomlEntry {
    /// Always text. It is an item so that errors can point at it.
    pub key: Item,
    pub value: Item,
}

impl TomlTable {
    pub fn parse(document: &Arc<Document>) -> Result<Self> {
        match DeTable::parse(&document.text) {
            Ok(table) => Self::from_parsed(table.into_inner(), document),
            Err(error) => Err(syntax_error(&error, document)),
        }
    }

    fn from_parsed(parsed: DeTable, document: &Arc<Document>) -> Result<Self> {
        let mut table = Self::default();
        for (key, value) in parsed {
            let key = Spanned::new(key.span(), DeValue::String(key.into_inner()));
            table.insert(
                Item::from_parsed(key, document)?,
                Item::from_parsed(value, document)?,
            )?;
        }
        Ok(table)
    }

    pub fn insert(&mut self, key: Item, value: Item) -> Result<()> {
        let name = key.text()?.to_owned();
        self.0.insert(name, TomlEntry { key, value });
        Ok(())
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn get(&self, key: &str) -> Option<&Item> {
        self.0.get(key).map(|entry| &entry.value)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Item> {
        self.0.get_mut(key).map(|entry| &mut entry.value)
    }

    pub fn remove(&mut self, key: &str) -> Option<Item> {
        self.0.shift_remove(key).map(|entry| entry.value)
    }

    /// A table inside this one. One that is absent is empty.
    pub fn table(&self, key: &str) -> Result<Self> {
        match self.get(key) {
            Some(item) => item.table().cloned(),
            None => Ok(Self::default()),
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn entries(&self) -> impl Iterator<Item = &TomlEntry> {
        self.0.values()
    }

    pub fn to_json(&self) -> Json {
        let entries = self.0.iter();
        entries
            .map(|(name, entry)| (name.clone(), entry.value.to_json()))
            .collect()
    }

    /// Tables merge key by key. For anything else, `winner` wins.
    pub fn merge(&mut self, winner: Self) {
        for (name, entry) in winner.0 {
            if let Some(old) = self.get_mut(&name)
                && let TomlValue::Table(old_table) = &mut old.value
                && let TomlValue::Table(new_table) = entry.value.value
            {
                old_table.merge(new_table);
            } else {
                self.0.insert(name, entry);
            }
        }
    }

    /// `place` completes "unknown key in ...".
    pub fn reject_unknown(&self, known: &[&str], place: &str) -> Result<()> {
        for (name, entry) in &self.0 {
            if !known.contains(&name.as_str()) {
                let error = entry.key.error(format!("unknown key `{name}` in {place}"));
                return Err(error.help(suggest::hint(name, known.iter().copied())));
            }
        }
        Ok(())
    }
}

fn syntax_error(cause: &toml::de::Error, document: &Arc<Document>) -> RecipeError {
    let span = Span::new(document, cause.span().unwrap_or_default());
    let error = span.error(format!("invalid TOML: {}", cause.message()));

    // A backslash in the string that breaks off is most often part of a Windows path.
    let before = document.text.get(..span.range.start).unwrap_or_default();
    let open_string = before.rsplit('"').next().unwrap_or_default();
    if open_string.contains('\\') {
        return error.help("write paths with `/`, or between single quotes");
    }
    error
}

impl Item {
    pub fn from_table(table: TomlTable, span: &Span) -> Self {
        Self {
            value: TomlValue::Table(table),
            span: span.clone(),
        }
    }

    fn from_parsed(parsed: Spanned<DeValue>, document: &Arc<Document>) -> Result<Self> {
        let span = Span::new(document, parsed.span());
        let too_large = || span.error("this number is too large");
        // JSON lacks dates and non-finite numbers, so they become text, spelt as Python does.
        let value = match parsed.into_inner() {
            DeValue::String(text) => TomlValue::Text {
                text: text.into_owned(),
                base: document.folder.clone(),
            },
            DeValue::Boolean(flag) => TomlValue::Scalar(flag.into()),
            DeValue::Integer(digits) => {
                let number = i64::from_str_radix(digits.as_str(), digits.radix());
                TomlValue::Scalar(number.map_err(|_| too_large())?.into())
            }
            DeValue::Float(digits) => {
                let number: f64 = digits.as_str().parse().map_err(|_| too_large())?;
                if number.is_finite() {
                    TomlValue::Scalar(number.into())
                } else {
                    TomlValue::Scalar(number.to_string().to_lowercase().into())
                }
            }
            DeValue::Datetime(time) => {
                let text = time.to_string().replace('T', " ").replace('Z', "+00:00");
                TomlValue::Scalar(text.into())
            }
            DeValue::Array(elements) => {
                let mut items = Vec::new();
                for element in elements {
                    items.push(Self::from_parsed(element, document)?);
                }
                TomlValue::Array(items)
            }
            DeValue::Table(table) => TomlValue::Table(TomlTable::from_parsed(table, document)?),
        };
        Ok(Self { value, span })
    }

    pub fn text(&self) -> Result<&str> {
        match &self.value {
            TomlValue::Text { text, .. } => Ok(text),
            _ => Err(self.expected("a string")),
        }
    }

    pub fn array(&self) -> Result<&[Self]> {
        match &self.value {
            TomlValue::Array(items) => Ok(items),
            _ => Err(self.expected("a list")),
        }
    }

    pub fn table(&self) -> Result<&TomlTable> {
        match &self.value {
            TomlValue::Table(table) => Ok(table),
            _ => Err(self.expected("a table")),
        }
    }

    pub fn location(&self) -> Result<Location> {
        let TomlValue::Text { text, base } = &self.value else {
            return Err(self.expected("a path"));
        };
        // A recipe may leave the last slash off `step://STEP/`.
        let parsed = match text.strip_prefix("step://") {
            Some(step) if !step.is_empty() && !step.contains('/') => {
                Location::parse(&format!("{text}/"), base)
            }
            _ => Location::parse(text, base),
        };
        parsed.map_err(|expected| {
            self.error(format!("`{text}` is not a source"))
                .help(expected)
        })
    }

    /// An error that points at this item.
    pub fn error(&self, message: impl Into<String>) -> RecipeError {
        self.span.error(message)
    }

    pub fn expected(&self, what: &str) -> RecipeError {
        let found = match &self.value {
            TomlValue::Text { text, .. } => format!("the string {text:?}"),
            TomlValue::Scalar(value) => value.to_string(),
            TomlValue::Array(_) => "a list".to_owned(),
            TomlValue::Table(_) => "a table".to_owned(),
        };
        self.error(format!("expected {what}, found {found}"))
    }

    pub fn to_json(&self) -> Json {
        match &self.value {
            TomlValue::Text { text, .. } => text.as_str().into(),
            TomlValue::Scalar(value) => value.clone(),
            TomlValue::Array(items) => items.iter().map(Self::to_json).collect(),
            TomlValue::Table(table) => table.to_json(),
        }
    }

    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        OptionError::deserialize(self.to_json()).map_err(|error| self.locate(error))
    }

    /// Points an error at the value inside this item that it is about.
    pub fn locate(&self, error: OptionError) -> RecipeError {
        let mut culprit = self;
        for key in &error.path {
            if let Some(child) = culprit.child(key) {
                culprit = child;
            }
        }
        let mut message = error.message;
        for (rust_words, recipe_words) in RECIPE_WORDS {
            message = message.replace(rust_words, recipe_words);
        }
        match error.path.first() {
            Some(key) => culprit.error(format!("bad `{key}`: {message}")),
            None => culprit.error(message),
        }
    }

    /// `key` is a key of a table, or an index into a list.
    fn child(&self, key: &str) -> Option<&Self> {
        match &self.value {
            TomlValue::Table(table) => table.get(key),
            TomlValue::Array(items) => items.get(key.parse::<usize>().ok()?),
            _ => None,
        }
    }
}
