//! Reads a recipe and the files that it includes into one table.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::Document;
use super::item::{Item, Table};
use super::{KEYS, RecipeError, Result};
use crate::suggest;

const VERSION: i64 = 1;
const MAX_BYTES: u64 = 16 << 20;
const MAX_INCLUDES: usize = 256;

const STANDARD: &[(&str, &str)] = &[
    ("std:onnx-community", include_str!("../../recipes/std/onnx-community.toml")),
    ("std:optimix", include_str!("../../recipes/std/optimix.toml")),
    ("std:sherpa", include_str!("../../recipes/std/sherpa.toml")),
    ("std:transformers-files", include_str!("../../recipes/std/transformers-files.toml")),
];

#[derive(Default)]
struct Loader {
    paths: Vec<PathBuf>,
    /// The files that are being read, each as its real path and its name.
    open: Vec<(PathBuf, String)>,
}

pub fn from_file(path: &Path) -> Result<(Table, Vec<PathBuf>)> {
    let mut loader = Loader::default();
    Ok((loader.file(path, &RecipeError::plain)?, loader.paths))
}

pub fn from_text(name: &str, text: String) -> Result<(Table, Vec<PathBuf>)> {
    let mut loader = Loader::default();
    Ok((loader.document(Document { name: name.to_owned(), text, folder: PathBuf::new() })?, loader.paths))
}

impl Loader {
    /// `blame` places errors about the file as a whole.
    fn file(&mut self, path: &Path, blame: &dyn Fn(String) -> RecipeError) -> Result<Table> {
        let name = path.display().to_string();
        let unreadable = |error: std::io::Error| match error.kind() {
            ErrorKind::InvalidData => {
                blame(format!("{name} is not UTF-8 text")).help("a recipe is a TOML file, saved as UTF-8")
            }
            _ => blame(format!("cannot read the recipe {name}: {error}")),
        };
        if std::fs::metadata(path).map_err(unreadable)?.len() > MAX_BYTES {
            return Err(blame(format!("{name} is too large for a recipe"))
                .help("a recipe is a TOML file that names the models"));
        }
        let real_path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if let Some(first) = self.open.iter().position(|(open, _)| *open == real_path) {
            let names: Vec<&str> = self.open[first..].iter().map(|(_, name)| name.as_str()).collect();
            return Err(blame(format!("includes form a cycle: {} -> {name}", names.join(" -> "))));
        }
        if self.paths.len() > MAX_INCLUDES {
            return Err(blame(format!("a recipe can include at most {MAX_INCLUDES} files")));
        }
        // Line ends must not reach multi-line strings, and through them keys and metadata.
        let text = std::fs::read_to_string(path).map_err(unreadable)?.replace("\r\n", "\n");
        self.paths.push(path.to_owned());
        self.open.push((real_path, name.clone()));
        let table = self.document(Document { name, text, folder: path.parent().unwrap_or(path).to_owned() });
        self.open.pop();
        table
    }

    fn document(&mut self, document: Document) -> Result<Table> {
        let document = Arc::new(document);
        let mut own = Table::parse(&document)?;
        if let Some(version) = own.get("version").filter(|version| version.to_json() != VERSION) {
            let is_later = version.to_json().as_i64().is_some_and(|number| number > VERSION);
            let help =
                if is_later { "a recipe of a later version needs a newer qbuild" } else { "write `version = 1`" };
            return Err(version.expected("version 1").help(help));
        }
        own.reject_unknown(KEYS, "a recipe")?;
        let mut merged = Table::default();
        if let Some(includes) = own.remove("include") {
            for include in includes.array()? {
                merged.merge(self.include(include, &document.folder)?);
            }
        }
        merged.merge(own);
        Ok(merged)
    }

    fn include(&mut self, item: &Item, folder: &Path) -> Result<Table> {
        let name = item.text()?;
        if !name.starts_with("std:") {
            // A device or a pipe could hold the build up for ever.
            if folder.join(name).metadata().is_ok_and(|metadata| !metadata.is_file()) {
                return Err(item.span.error(format!("`{name}` is not a regular file")));
            }
            return self.file(&folder.join(name), &|message| item.span.error(message));
        }
        let (_, text) = STANDARD.iter().find(|(known, _)| *known == name).ok_or_else(|| {
            let known = STANDARD.iter().map(|(known, _)| *known).collect::<Vec<_>>().join("`, `");
            let nearest = suggest::nearest(&name[4..], STANDARD.iter().map(|(known, _)| &known[4..]));
            let help =
                nearest.map_or(format!("expected one of `{known}`"), |name| format!("did you mean `std:{name}`?"));
            item.span.error(format!("there is no built-in recipe `{name}`")).help(help)
        })?;
        // A built-in recipe has no folder, so its paths start at the file that includes it.
        self.document(Document { name: name.to_owned(), text: (*text).to_owned(), folder: folder.to_owned() })
    }
}
