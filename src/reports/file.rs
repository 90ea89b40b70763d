//! Writes a `--report` file, in the format that its name asks for.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::variant::Variant;
use super::{html, markdown};
use crate::scratch;

pub fn parse_path(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    match path.extension().and_then(OsStr::to_str) {
        Some("md" | "html" | "json") => Ok(path),
        _ => Err("expected a name that ends in .md, .html or .json"),
    }
}

/// `json` is the document that `--json` prints.
pub fn write(path: &Path, title: &str, variants: &[Variant], json: &Value) -> Result<()> {
    let text = match path.extension().and_then(OsStr::to_str) {
        Some("md") => markdown::render(variants),
        Some("html") => html::render(title, variants),
        _ => format!("{json:#}\n"),
    };
    scratch::write_whole(path, text.as_bytes())
        .with_context(|| format!("cannot write the report {}", path.display()))
}
