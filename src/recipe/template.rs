//! `{name}` in strings. `{{` and `}}` are literal braces.

use std::cell::{Cell, OnceCell};
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value as Json;

use super::error::{Document, Span};
use super::item::{Item, Table, Value};
use super::{RecipeError, Result};
use crate::{spelling, suggest};

/// Bound variables that refer to each other, which can grow exponentially.
const MAX_NESTING: usize = 32;
const MAX_WORK: usize = 1 << 20;

/// Names that a step defines, with their values.
pub type Builtins<'a> = &'a [(&'a str, &'a str)];
const RESERVED: [&str; 2] = ["model", "step"];

pub struct Variables {
    table: Table,
}

struct Expansion<'a> {
    variables: &'a Table,
    builtins: Builtins<'a>,
    work: Cell<usize>,
    include: OnceCell<String>,
}

impl Variables {
    pub fn new(mut table: Table, overrides: &[(String, String)]) -> Result<Self> {
        if let Some((key, _)) = table
            .entries()
            .find(|(key, _)| key.text().is_ok_and(|name| RESERVED.contains(&name)))
        {
            return Err(key
                .span
                .error(format!(
                    "`{}` is a variable that each step defines itself",
                    key.text()?
                ))
                .help("rename this one"));
        }
        for (name, text) in overrides {
            override_variable(&mut table, name, name, text)?;
        }
        Ok(Self { table })
    }

    pub fn expand(&self, item: &Item, builtins: Builtins) -> Result<Item> {
        Ok(self.trace(item, builtins)?.0)
    }

    /// Also returns a git include that had a say in the result, by a value or by a variable.
    pub fn trace(&self, item: &Item, builtins: Builtins) -> Result<(Item, Option<String>)> {
        let expansion = Expansion {
            variables: &self.table,
            builtins,
            work: Cell::new(0),
            include: OnceCell::new(),
        };
        Ok((expansion.item(item, &[])?, expansion.include.into_inner()))
    }
}

pub fn defines(table: &Table, path: &str) -> bool {
    let inner = || {
        path.split_once('.')
            .and_then(|(head, rest)| Some((table.get(head)?.table().ok()?, rest)))
    };
    table.get(path).is_some() || inner().is_some_and(|(table, rest)| defines(table, rest))
}

/// `path` is a variable's name, or `TABLE.KEY`. The new value takes the type of the old one.
fn override_variable(table: &mut Table, path: &str, whole: &str, text: &str) -> Result<()> {
    if let Some((head, rest)) = path.split_once('.').filter(|_| table.get(path).is_none())
        && let Some(Item {
            value: Value::Table(inner),
            ..
        }) = table.get_mut(head)
    {
        return override_variable(inner, rest, whole, text);
    }
    let hint = suggest::hint(path, table.keys());
    let unknown = || {
        RecipeError::plain(format!("`--set {whole}` names no variable of the recipe")).help(hint)
    };
    let item = table.get_mut(path).ok_or_else(unknown)?;
    // The value gets a document of its own, so that errors point at the command line.
    let document = Arc::new(Document {
        name: format!("--set {whole}"),
        text: format!("value = {text}"),
        folder: PathBuf::new(),
        include: None,
    });
    let is_text = matches!(item.value, Value::Text(..) | Value::Scalar(Json::String(_)));
    // What is not TOML, such as `auto` for a boolean, is text.
    let parsed = Table::parse(&document)
        .ok()
        .filter(|_| !is_text)
        .and_then(|mut table| table.remove("value"));
    *item = parsed.unwrap_or_else(|| Item {
        value: Value::Text(spelling::escaped(text), PathBuf::new()),
        span: Span {
            range: document.text.len() - text.len()..document.text.len(),
            document,
        },
    });
    Ok(())
}

impl Expansion<'_> {
    /// `within` names the variables that are being expanded.
    fn item(&self, item: &Item, within: &[&str]) -> Result<Item> {
        self.charge(item, within, 16)?;
        item.span
            .document
            .include
            .iter()
            .for_each(|include| _ = self.include.set(include.clone()));
        let value = match &item.value {
            Value::Text(text, base) => return self.text(item, text, base.clone(), within),
            Value::Scalar(_) => item.value.clone(),
            Value::Array(items) => Value::Array(
                items
                    .iter()
                    .map(|item| self.item(item, within))
                    .collect::<Result<_>>()?,
            ),
            Value::Table(table) => {
                let mut expanded = Table::default();
                table.entries().try_for_each(|(key, value)| {
                    expanded.insert(key.clone(), self.item(value, within)?)
                })?;
                Value::Table(expanded)
            }
        };
        Ok(Item {
            value,
            span: item.span.clone(),
        })
    }

    fn text(
        &self,
        item: &Item,
        template: &str,
        mut base: PathBuf,
        within: &[&str],
    ) -> Result<Item> {
        let (mut text, mut rest) = (String::new(), template);
        while let Some(brace) = rest.find(['{', '}']) {
            text += &rest[..brace];
            rest = &rest[brace..];
            if rest.starts_with("{{") || rest.starts_with("}}") {
                text += &rest[..1];
                rest = &rest[2..];
                continue;
            }
            let unmatched = || {
                item.span
                    .error("this string has an unmatched brace")
                    .help("write `{{` or `}}` for a literal one")
            };
            let (name, after) = rest
                .strip_prefix('{')
                .and_then(|rest| rest.split_once('}'))
                .ok_or_else(unmatched)?;
            let found = self.variable(item, name, within)?;
            match found.value {
                Value::Text(inner, inner_base) => {
                    // A path starts where its first characters were stated.
                    if text.is_empty() && !inner.is_empty() {
                        base = inner_base;
                    }
                    text += &inner;
                }
                // A string that is nothing but one variable takes that variable's type.
                _ if template.len() == name.len() + 2 => return Ok(found),
                Value::Scalar(Json::String(inner)) => text += &inner,
                Value::Scalar(inner) => text += &inner.to_string(),
                _ => {
                    return Err(item.span.error(format!(
                        "the variable `{name}` is a list or table, so it cannot be part of a string"
                    )));
                }
            }
            rest = after;
        }
        text += rest;
        self.charge(item, within, text.len())?;
        Ok(Item {
            value: Value::Text(text, base),
            span: item.span.clone(),
        })
    }

    /// Counts what comes from variables. The recipe's own text is bounded by its size.
    fn charge(&self, item: &Item, within: &[&str], bytes: usize) -> Result<()> {
        self.work
            .set(self.work.get() + if within.is_empty() { 0 } else { bytes });
        if self.work.get() > MAX_WORK {
            Err(item
                .span
                .error("the variables in this value expand to more than 1 MiB"))
        } else {
            Ok(())
        }
    }

    fn variable(&self, user: &Item, name: &str, within: &[&str]) -> Result<Item> {
        if let Some((_, value)) = self.builtins.iter().find(|(builtin, _)| *builtin == name) {
            return Ok(Item {
                value: Value::Text((*value).to_owned(), user.span.document.folder.clone()),
                span: user.span.clone(),
            });
        }
        let nested = [within, &[name]].concat();
        if within.contains(&name) || nested.len() > MAX_NESTING {
            return Err(user.span.error(format!(
                "variables form a cycle, or nest too deep: {}",
                nested.join(" -> ")
            )));
        }
        let Some(item) = self.variables.get(name) else {
            let known = self
                .variables
                .keys()
                .chain(self.builtins.iter().map(|(name, _)| *name));
            let help = match suggest::nearest(name, known) {
                Some(nearest) => format!("did you mean `{{{nearest}}}`?"),
                None => "define it in [vars], or write `{{` and `}}` for literal braces".to_owned(),
            };
            return Err(user
                .span
                .error(format!("unknown variable `{name}`"))
                .help(help));
        };

        self.item(item, &nested)
    }
}
