//! A recipe as others may see it: without comments, secrets, logins and the folders of this machine.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value as Json;
use url::{Position, Url};

use super::error::{RecipeError, Result};
use crate::paths::is_model_name;

const MASK: &str = "***";
/// A variable whose name has one of these words is masked, wherever it is used.
const SECRET_WORDS: [&str; 8] = [
    "token",
    "secret",
    "password",
    "passwd",
    "key",
    "apikey",
    "auth",
    "credentials",
];

/// One of the user's own recipe files, as it was written.
pub struct StatedFile {
    pub name: String,
    pub tables: Json,
}

#[derive(Default)]
pub struct PublicCopy {
    /// The recipe's own file, then those that it includes from disk.
    pub files: Vec<PublicFile>,
    /// `NAME=VALUE` for each `--set`.
    pub overrides: Vec<String>,
}

pub struct PublicFile {
    pub name: String,
    pub toml: String,
}

impl PublicCopy {
    /// `merged` has all of the recipe's tables, those of other people's includes too.
    pub fn of(files: &[StatedFile], merged: &Json, overrides: &[(String, String)]) -> Result<Self> {
        let in_environment = variables_in_environment(merged);
        let is_secret = |name: &str| {
            let variable = name.split('.').next().unwrap_or(name);
            in_environment.contains(variable) || has_secret_word(name)
        };
        let mut copy = Self::default();
        for file in files {
            let mut tables = file.tables.clone();
            if let Some(Json::Object(variables)) = tables.get_mut("vars") {
                for (name, value) in variables {
                    mask_secrets(value, is_secret(name));
                }
            }
            make_public(&mut tables);
            let toml = toml::to_string(&tables).map_err(|error| {
                RecipeError::plain(format!(
                    "cannot copy {} for the model card: {error}",
                    file.name
                ))
            })?;
            let name = public_text(&file.name);
            copy.files.push(PublicFile { name, toml });
        }
        for (name, value) in overrides {
            let value = if is_secret(name) { MASK } else { value };
            copy.overrides
                .push(format!("{name}={}", public_text(value)));
        }
        Ok(copy)
    }
}

fn mask_secrets(value: &mut Json, is_secret: bool) {
    if is_secret {
        *value = MASK.into();
    } else if let Json::Object(table) = value {
        for (key, inner) in table {
            // A number, such as the id of an end token, is no secret.
            mask_secrets(inner, has_secret_word(key) && !inner.is_number());
        }
    }
}

/// In `HF_TOKEN` and `hfToken`, but not in `tokenizer`.
fn has_secret_word(name: &str) -> bool {
    let mut spaced = String::new();
    for character in name.chars() {
        if character.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push(' ');
        }
        spaced.push(character);
    }
    let spaced = spaced.to_lowercase();
    let mut words = spaced.split(|character: char| !character.is_alphabetic());
    words.any(|word| SECRET_WORDS.contains(&word))
}

/// Those that a command's `env` names, directly or through other variables.
fn variables_in_environment(recipe: &Json) -> BTreeSet<&str> {
    let mut found = BTreeSet::new();
    let Some(variables) = recipe["vars"].as_object() else {
        return found;
    };
    let mut pending = Vec::new();
    collect_environments(recipe, &mut pending);
    while let Some(value) = pending.pop() {
        let text = value.to_string();
        for (name, definition) in variables {
            if text.contains(&format!("{{{name}}}")) && found.insert(name.as_str()) {
                pending.push(definition);
            }
        }
    }
    found
}

fn collect_environments<'a>(value: &'a Json, environments: &mut Vec<&'a Json>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        if key == "env" {
            environments.push(inner);
        }
        collect_environments(inner, environments);
    }
}

fn make_public(value: &mut Json) {
    match value {
        Json::String(text) => *text = public_text(text),
        Json::Array(items) => items.iter_mut().for_each(make_public),
        Json::Object(table) => {
            if let Some(Json::Object(environment)) = table.get_mut("env") {
                for value in environment.values_mut() {
                    *value = MASK.into();
                }
            }
            table.values_mut().for_each(make_public);
        }
        _ => {}
    }
}

fn public_text(text: &str) -> String {
    // A node's name may start with a slash too, so the disk decides.
    let path = Path::new(text.strip_prefix("file://").unwrap_or(text));
    let is_on_disk = |folder: &Path| folder.parent().is_some() && folder.exists();
    let is_file_path = is_model_name(path) || path.ancestors().any(is_on_disk);
    if text.starts_with("~/") || (path.is_absolute() && is_file_path) {
        return format!(".../{}", path.file_name().unwrap_or_default().display());
    }
    match Url::parse(text) {
        Ok(url) if has_login(&url) => {
            url[..Position::BeforeUsername].to_owned()
                + &url[Position::BeforeHost..Position::AfterPath]
        }
        _ => text.to_owned(),
    }
}

/// A token may stand as the user's name, except for ssh, or be in the query.
fn has_login(url: &Url) -> bool {
    let has_user = !url.username().is_empty() && url.scheme() != "ssh";
    url.has_host() && (has_user || url.password().is_some() || url.query().is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_and_folders_are_left_out() {
        let folder = tempfile::tempdir().unwrap();
        let tables = json!({
            "include": [{ "git": "https://me:hunter2@example.com/recipes" }],
            "vars": {
                "login": "{pass}", "pass": "hunter2",
                "HF_TOKEN": "hunter2", "hub": { "accessToken": "hunter2" }, "tokenizer": "t.json",
            },
            "files": { "a": "https://example.com/a?signature=hunter2", "b": "~/hunter2/b", "c": "/hunter2/c.onnx" },
            "models": { "model": folder.path().join("model.onnx") },
            "steps": { "a": { "env": { "A": "hunter2", "B": "{login}" }, "exclude": ["/layer.0/*"] } },
        });
        let file = StatedFile {
            name: "recipe.toml".to_owned(),
            tables: tables.clone(),
        };
        let overrides = [("pass", "hunter2"), ("tokenizer", "u.json")];
        let overrides = overrides.map(|(name, value)| (name.to_owned(), value.to_owned()));

        let copy = PublicCopy::of(&[file], &tables, &overrides).unwrap();
        let shown = &copy.files[0].toml;
        assert!(!shown.contains("hunter2"), "{shown}");
        for kept in [
            "\".../model.onnx\"",
            "/layer.0/*",
            "t.json",
            "https://example.com/recipes",
        ] {
            assert!(shown.contains(kept), "{shown}");
        }
        assert_eq!(copy.overrides, ["pass=***", "tokenizer=u.json"]);
    }
}
