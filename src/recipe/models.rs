//! The `[models]` table. A name with `*` in it stands for every file that a glob matches.

use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use super::item::{Item, Table, Value};
use super::template::Variables;
use super::{NamedSource, Result};
use crate::source::Location;

/// Also returns the folders that were searched.
pub fn resolve(table: &Table, variables: &Variables) -> Result<(Vec<NamedSource>, Vec<PathBuf>)> {
    let (mut named, mut matched, mut folders) = (Vec::new(), Vec::new(), Vec::new());
    for (key, value) in table.entries() {
        let (name, value) = (key.text()?, variables.expand(value, &[])?);
        if name.contains('*') {
            let input = |(part, path): (String, _)| NamedSource {
                name: name.replace('*', &part),
                location: Location::Local(path),
                span: value.span.clone(),
            };
            matched.extend(matches(&value, &mut folders)?.into_iter().map(input));
        } else {
            named.push(NamedSource {
                name: name.to_owned(),
                location: value.location()?,
                span: value.span,
            });
        }
    }
    for model in matched {
        if let Some(other) = named.iter().find(|other| other.name == model.name) {
            let message = format!(
                "{} and {} would both be the model `{}`",
                other.location, model.location, model.name
            );
            return Err(model
                .span
                .error(message)
                .help("tell them apart by the key, as in `\"asr-*\"`"));
        }
        named.push(model);
    }
    Ok((named, folders))
}

/// Each file, with the parts of its path that wildcards matched.
fn matches(value: &Item, folders: &mut Vec<PathBuf>) -> Result<Vec<(String, PathBuf)>> {
    let (Value::Text(text, _), Location::Local(path)) = (&value.value, value.location()?) else {
        return Err(value
            .span
            .error("a glob can search only folders on disk")
            .help("name each model"));
    };
    let parts: Vec<&str> = text
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect();
    let is_wild = |part: &&str| part.contains(['*', '?', '[']);
    let Some(first) = parts.iter().position(is_wild) else {
        return Err(value
            .span
            .error("a model whose name has `*` needs a glob, such as `exports/*.onnx`"));
    };
    let literal_end = parts.iter().rev().take_while(|part| !is_wild(part)).count();
    // The recipe's own folder may have brackets in its name.
    let root = path
        .ancestors()
        .nth(parts.len() - first)
        .unwrap_or(Path::new(""));
    let pattern =
        PathBuf::from(Pattern::escape(&root.to_string_lossy())).join(parts[first..].join("/"));
    folders.push(Path::new(".").join(root));
    let options = MatchOptions {
        require_literal_leading_dot: true,
        ..MatchOptions::new()
    };
    let found = glob::glob_with(&pattern.to_string_lossy(), options)
        .map_err(|error| value.span.error(format!("bad glob: {}", error.msg)))?;
    let mut models = Vec::new();
    for path in found {
        let path = path.map_err(|error| value.span.error(error.to_string()))?;
        let depth = root.iter().filter(|part| *part != ".").count();
        let own: Vec<_> = path
            .iter()
            .filter(|part| *part != ".")
            .skip(depth)
            .map(|part| part.to_string_lossy())
            .collect();
        let is_literal = |index: usize| match parts[first..].iter().position(|part| *part == "**") {
            Some(deep) if index >= deep => index + literal_end >= own.len().max(1 + literal_end),
            _ => parts.get(first + index).is_some_and(|part| !is_wild(part)),
        };
        let name = Vec::from_iter(
            (0..own.len())
                .filter(|index| !is_literal(*index))
                .map(|index| &*own[index]),
        )
        .join("-");
        if !path.is_dir() {
            models.push((name.strip_suffix(".onnx").unwrap_or(&name).to_owned(), path));
        }
    }
    if models.is_empty() {
        return Err(value
            .span
            .error(format!("no file matches {}", path.display())));
    }
    Ok(models)
}
