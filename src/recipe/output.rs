//! Where and how a step's result is published.

use bytesize::ByteSize;
use serde_json::Value as Json;

use super::error::{Result, Span};
use super::file_names;
use super::item::{Item, TomlTable};
use crate::onnx::DataFiles;

pub const OUTPUT_KEYS: &[&str] = &["output", "external_data", "data_file", "chunk_size"];

pub struct StepOutput {
    /// Relative to the output folder.
    pub name: String,
    pub data: DataFiles,
    pub span: Span,
}

impl StepOutput {
    /// Takes its keys out of a step's table. They are checked even if the step has no `output`.
    pub(super) fn take(table: &mut TomlTable) -> Result<Option<Self>> {
        let wanted = match table.remove("external_data") {
            Some(item) => read_external_data(&item)?,
            None => None,
        };
        let data_item = table.remove("data_file");
        let data_file = match &data_item {
            Some(item) => Some(file_names::in_output_folder(item)?),
            None => None,
        };
        let chunk_bytes = match table.remove("chunk_size") {
            Some(item) => Some(read_size(&item)?),
            None => None,
        };
        let Some(output) = table.remove("output") else {
            return Ok(None);
        };
        let name = file_names::in_output_folder(&output)?;
        let file_name = name.rsplit('/').next().unwrap_or(&name);
        let data = DataFiles {
            wanted,
            name: data_file.unwrap_or_else(|| format!("{file_name}_data")),
            chunk_bytes,
        };
        let output = Self {
            name,
            data,
            span: output.span,
        };
        if let Some(item) = data_item {
            file_names::refuse_reserved(&output.beside(&output.data.name), &item.span)?;
        }
        Ok(Some(output))
    }

    /// The name, in the output folder, of a file whose name is relative to the model.
    pub fn beside(&self, relative: &str) -> String {
        match self.name.rsplit_once('/') {
            Some((folder, _)) => format!("{folder}/{relative}"),
            None => relative.to_owned(),
        }
    }
}

/// `None` stands for `"auto"`.
fn read_external_data(item: &Item) -> Result<Option<bool>> {
    match item.to_json() {
        Json::Bool(wanted) => Ok(Some(wanted)),
        Json::String(text) if text == "auto" => Ok(None),
        // `--set` gives text for a variable whose default is "auto".
        Json::String(text) if text == "true" => Ok(Some(true)),
        Json::String(text) if text == "false" => Ok(Some(false)),
        _ => Err(item.expected("\"auto\", true or false")),
    }
}

fn read_size(item: &Item) -> Result<u64> {
    let bytes = match item.to_json() {
        Json::String(text) => text.parse::<ByteSize>().ok().map(|size| size.as_u64()),
        other => other.as_u64(),
    };
    match bytes {
        Some(bytes) if bytes > 0 => Ok(bytes),
        _ => Err(item.expected("a size such as \"2 GB\"")),
    }
}
