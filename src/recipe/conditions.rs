//! `[when.VARIABLE]`: tables that join the recipe only if that variable has a value.

use serde_json::Value as Json;

use super::error::Result;
use super::item::{TomlEntry, TomlTable};
use super::variables::Variables;

pub const CONDITIONAL_KEYS: [&str; 4] = ["models", "files", "steps", "publish"];

/// They win over the other tables of their own file.
pub fn apply(file: &mut TomlTable, variables: &Variables) -> Result<()> {
    for TomlEntry { key, value } in file.table("when")?.entries() {
        let tables = value.table()?;
        tables.reject_unknown(&CONDITIONAL_KEYS, &format!("`when.{}`", key.text()?))?;
        let is_set = match variables.value_of(key)?.to_json() {
            Json::Bool(flag) => flag,
            Json::String(text) => !text.is_empty(),
            Json::Array(items) => !items.is_empty(),
            Json::Object(entries) => !entries.is_empty(),
            Json::Number(number) => number.as_f64() != Some(0.0),
            Json::Null => true,
        };
        if is_set {
            file.merge(tables.clone());
        }
    }
    Ok(())
}
