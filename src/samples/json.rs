//! Reads the JSON files that exporters put beside a model.

use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs_err::read_to_string(path)?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .context("it is not the JSON that was expected")
}
