//! The `[vars]` table, `--set`, and `{name}` in strings. `{{` and `}}` are literal braces.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value as Json;

use super::error::{Document, RecipeError, Result, Span};
use super::item::{Item, TomlEntry, TomlTable, TomlValue};
use crate::{spelling, suggest};

/// These two bound variables that refer to each other, which can grow exponentially.
const MAX_NESTING: usize = 32;
const MAX_EXPANDED_BYTES: usize = 1 << 20;
/// What any value counts for, so that a huge list of numbers meets the bound too.
const BYTES_PER_VALUE: usize = 16;

pub struct Variables {
    table: TomlTable,
}

/// The values of `{model}` and `{step}`, where they have one.
#[derive(Clone, Copy, Default)]
pub struct StepVariables<'a> {
    pub model: Option<StepVariable<'a>>,
    pub step: Option<StepVariable<'a>>,
}

#[derive(Clone, Copy)]
pub struct StepVariable<'a> {
    pub text: &'a str,
    /// Where the model or the step is stated.
    pub span: &'a Span,
}

/// An item with its variables filled in.
pub struct Expanded {
    pub item: Item,
    /// A git include that had a say in the item, by a value or by a variable.
    pub include: Option<String>,
}

impl Variables {
    /// `overrides` are the `--set` options, as names and values.
    pub fn new(mut table: TomlTable, overrides: &[(String, String)]) -> Result<Self> {
        for TomlEntry { key, .. } in table.entries() {
            let name = key.text()?;
            if matches!(name, "model" | "step") {
                let message = format!("`{name}` is a variable that each step defines itself");
                return Err(key.error(message).help("rename this one"));
            }
        }
        for (name, text) in overrides {
            override_variable(&mut table, name, name, text)?;
        }
        Ok(Self { table })
    }

    /// The values of those that have one outside the steps.
    pub fn values(&self) -> impl Iterator<Item = Item> {
        self.table
            .entries()
            .filter_map(|entry| self.expand(&entry.value).ok())
    }

    /// The value of the variable that `name` names.
    pub fn value_of(&self, name: &Item) -> Result<Item> {
        let text = name.text()?;
        let Some(definition) = self.table.get(text) else {
            let error = name.error(format!("unknown variable `{text}`"));
            return Err(error.help(format!("define it in [vars], as in `{text} = \"\"`")));
        };
        self.expand(definition)
    }

    /// Fills in the variables of an item outside the steps.
    pub fn expand(&self, item: &Item) -> Result<Item> {
        Ok(self.expand_in_step(item, StepVariables::default())?.item)
    }

    pub fn expand_in_step(&self, item: &Item, step_variables: StepVariables) -> Result<Expanded> {
        let mut expander = Expander {
            variables: &self.table,
            step_variables,
            open_variables: Vec::new(),
            expanded_bytes: 0,
            include: None,
        };
        Ok(Expanded {
            item: expander.expand(item)?,
            include: expander.include,
        })
    }
}

impl<'a> StepVariables<'a> {
    fn get(&self, name: &str) -> Option<StepVariable<'a>> {
        match name {
            "model" => self.model,
            "step" => self.step,
            _ => None,
        }
    }
}

impl StepVariable<'_> {
    fn to_item(self, used_in: &Item) -> Item {
        let mut span = used_in.span.clone();
        // A plain name picks one of the files that the string is meant for. Any other can lead elsewhere.
        if self.text.starts_with(['.', '~']) || self.text.contains(['/', '\\', ':']) {
            span.add_authors_of_entry(self.span);
        }
        Item {
            value: TomlValue::Text {
                text: self.text.to_owned(),
                base: used_in.span.document.folder.clone(),
            },
            span,
        }
    }
}

/// Whether `--set` can name `path`, which is a variable's name or `TABLE.KEY`.
pub fn defines(table: &TomlTable, path: &str) -> bool {
    if table.contains(path) {
        return true;
    }
    let Some((outer, rest)) = path.split_once('.') else {
        return false;
    };
    match table.get(outer).map(Item::table) {
        Some(Ok(inner)) => defines(inner, rest),
        _ => false,
    }
}

/// `path` is the part of the option's `full_name` that is left to look up in `table`.
fn override_variable(table: &mut TomlTable, path: &str, full_name: &str, text: &str) -> Result<()> {
    if let Some(old) = table.get_mut(path) {
        *old = override_value(old, full_name, text);
        return Ok(());
    }
    if let Some((outer, rest)) = path.split_once('.')
        && let Some(item) = table.get_mut(outer)
        && let TomlValue::Table(inner) = &mut item.value
    {
        return override_variable(inner, rest, full_name, text);
    }
    let message = format!("`--set {full_name}` names no variable of the recipe");
    Err(RecipeError::plain(message).help(suggest::hint(path, table.keys())))
}

/// The new value is text if the old one was, and also if it is not TOML, such as `auto` for a boolean.
fn override_value(old: &Item, name: &str, text: &str) -> Item {
    // The value gets a document of its own, so that errors point at the command line.
    let document = Arc::new(Document {
        name: format!("--set {name}"),
        text: format!("value = {text}"),
        folder: PathBuf::new(),
        include: None,
    });
    if !old.to_json().is_string()
        && let Ok(mut table) = TomlTable::parse(&document)
        && let Some(value) = table.remove("value")
    {
        return value;
    }
    let end = document.text.len();
    Item {
        value: TomlValue::Text {
            text: spelling::escaped(text),
            base: PathBuf::new(),
        },
        span: Span::new(&document, end - text.len()..end),
    }
}

/// The state of one call of `Variables::expand_in_step`.
struct Expander<'a> {
    variables: &'a TomlTable,
    step_variables: StepVariables<'a>,
    /// The variables that are being expanded, the outermost first.
    open_variables: Vec<String>,
    expanded_bytes: usize,
    include: Option<String>,
}

impl Expander<'_> {
    fn expand(&mut self, item: &Item) -> Result<Item> {
        self.count_bytes(item, BYTES_PER_VALUE)?;
        if self.include.is_none() {
            self.include = item.span.document.include.clone();
        }
        let value = match &item.value {
            TomlValue::Text { text, base } => return self.expand_text(item, text, base),
            TomlValue::Scalar(_) => item.value.clone(),
            TomlValue::Array(elements) => {
                let mut expanded = Vec::new();
                for element in elements {
                    expanded.push(self.expand(element)?);
                }
                TomlValue::Array(expanded)
            }
            TomlValue::Table(table) => {
                let mut expanded = TomlTable::default();
                for TomlEntry { key, value } in table.entries() {
                    expanded.insert(key.clone(), self.expand(value)?)?;
                }
                TomlValue::Table(expanded)
            }
        };
        Ok(Item {
            value,
            span: item.span.clone(),
        })
    }

    fn expand_text(&mut self, item: &Item, template: &str, base: &Path) -> Result<Item> {
        let mut text = String::new();
        let mut base = base.to_owned();
        let mut span = item.span.clone();
        let mut rest = template;
        while let Some(brace) = rest.find(['{', '}']) {
            text += &rest[..brace];
            rest = &rest[brace..];
            if rest.starts_with("{{") || rest.starts_with("}}") {
                text += &rest[..1];
                rest = &rest[2..];
                continue;
            }
            let Some((name, after)) = split_variable(rest) else {
                let error = item.error("this string has an unmatched brace");
                return Err(error.help("write `{{` or `}}` for a literal one"));
            };
            let is_whole_template = template.len() == name.len() + "{}".len();
            let variable = self.look_up(name, item)?;
            if is_whole_template {
                // A string that only hands a variable on has written none of its text.
                span.authors.clear();
            }
            if !matches!(&variable.value, TomlValue::Text { text, .. } if text.is_empty()) {
                span.add_authors(&variable.span.authors);
            }
            match variable.value {
                TomlValue::Text {
                    text: part,
                    base: part_base,
                } => {
                    // A path starts where its first characters were stated.
                    if text.is_empty() && !part.is_empty() {
                        base = part_base;
                        span.is_begun_by_user = variable.span.is_begun_by_user;
                    }
                    text += &part;
                }
                // A string that is nothing but one variable takes that variable's type.
                _ if is_whole_template => return Ok(variable),
                TomlValue::Scalar(Json::String(part)) => text += &part,
                TomlValue::Scalar(part) => text += &part.to_string(),
                TomlValue::Array(_) | TomlValue::Table(_) => {
                    return Err(item.error(format!(
                        "the variable `{name}` is a list or table, so it cannot be part of a string"
                    )));
                }
            }
            rest = after;
        }
        text += rest;
        self.count_bytes(item, text.len())?;
        Ok(Item {
            value: TomlValue::Text { text, base },
            span,
        })
    }

    /// Counts only what comes from variables. The recipe's own text is bounded by its size.
    fn count_bytes(&mut self, item: &Item, bytes: usize) -> Result<()> {
        if !self.open_variables.is_empty() {
            self.expanded_bytes += bytes;
        }
        if self.expanded_bytes > MAX_EXPANDED_BYTES {
            return Err(item.error("the variables in this value expand to more than 1 MiB"));
        }
        Ok(())
    }

    /// The expanded value of a variable that the string `used_in` names.
    fn look_up(&mut self, name: &str, used_in: &Item) -> Result<Item> {
        if let Some(variable) = self.step_variables.get(name) {
            return Ok(variable.to_item(used_in));
        }
        let is_open = self.open_variables.iter().any(|open| open == name);
        if is_open || self.open_variables.len() >= MAX_NESTING {
            return Err(used_in.error(format!(
                "variables form a cycle, or nest too deep: {} -> {name}",
                self.open_variables.join(" -> ")
            )));
        }
        let Some(definition) = self.variables.get(name) else {
            return Err(self.unknown_variable(name, used_in));
        };
        self.open_variables.push(name.to_owned());
        let expanded = self.expand(definition);
        self.open_variables.pop();
        expanded
    }

    fn unknown_variable(&self, name: &str, used_in: &Item) -> RecipeError {
        let of_step = ["model", "step"]
            .into_iter()
            .filter(|name| self.step_variables.get(name).is_some());
        let help = match suggest::nearest(name, self.variables.keys().chain(of_step)) {
            Some(nearest) => format!("did you mean `{{{nearest}}}`?"),
            None => "define it in [vars], or write `{{` and `}}` for literal braces".to_owned(),
        };
        used_in
            .error(format!("unknown variable `{name}`"))
            .help(help)
    }
}

/// Splits `{name}rest` into the name and the rest.
fn split_variable(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix('{')?.split_once('}')
}
