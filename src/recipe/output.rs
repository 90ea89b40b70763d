//! Where and how a step's result is published.

use bytesize::ByteSize;
use serde_json::Value as Json;

use super::item::{Item, Table};
use super::{Result, Span};
use crate::onnx::DataFiles;

pub const KEYS: &[&str] = &["output", "external_data", "data_file", "chunk_size"];

pub struct StepOutput {
    /// Relative to the output folder.
    pub name: String,
    pub data: DataFiles,
    pub span: Span,
}

impl StepOutput {
    /// Takes its keys out of a step's table.
    pub(super) fn take(table: &mut Table) -> Result<Option<Self>> {
        let wanted = table
            .remove("external_data")
            .map(|item| external_data(&item))
            .transpose()?
            .flatten();
        let data_file = table
            .remove("data_file")
            .map(|item| relative_name(&item))
            .transpose()?;
        let chunk_bytes = table
            .remove("chunk_size")
            .map(|item| size(&item))
            .transpose()?;
        let Some(item) = table.remove("output") else {
            return Ok(None);
        };
        let name = relative_name(&item)?;
        let data_name = data_file
            .unwrap_or_else(|| format!("{}_data", name.rsplit('/').next().unwrap_or(&name)));
        Ok(Some(Self {
            name,
            data: DataFiles {
                wanted,
                name: data_name,
                chunk_bytes,
            },
            span: item.span,
        }))
    }

    /// The name, in the output folder, of a file whose name is relative to the model.
    pub fn beside(&self, relative: &str) -> String {
        self.name
            .rsplit_once('/')
            .map_or(relative.to_owned(), |(folder, _)| {
                format!("{folder}/{relative}")
            })
    }
}

fn external_data(item: &Item) -> Result<Option<bool>> {
    match item.to_json() {
        Json::Bool(wanted) => Ok(Some(wanted)),
        // `--set` gives text for a variable whose default is "auto".
        Json::String(text) if ["auto", "true", "false"].contains(&text.as_str()) => {
            Ok(text.parse().ok())
        }
        _ => Err(item.expected("\"auto\", true or false")),
    }
}

fn size(item: &Item) -> Result<u64> {
    let json = item.to_json();
    let bytes = json
        .as_u64()
        .or_else(|| Some(json.as_str()?.parse::<ByteSize>().ok()?.as_u64()));
    bytes
        .filter(|bytes| *bytes > 0)
        .ok_or_else(|| item.expected("a size such as \"2 GB\""))
}

pub fn relative_name(item: &Item) -> Result<String> {
    inner_name(
        item,
        "output folder",
        "give a name such as `onnx/model.onnx`; `--out` moves the folder",
    )
}

/// A file name that stays inside its folder, with `/` between its parts.
pub fn inner_name(item: &Item, folder: &str, help: &str) -> Result<String> {
    let text = item.text()?;
    let parts: Vec<&str> = text
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect();
    let fault = match () {
        _ if std::path::Path::new(text).is_absolute()
            || text.starts_with('/')
            || parts.contains(&"..") =>
        {
            &format!("would leave the {folder}")
        }
        _ if text.contains(|character: char| character == '\\' || character.is_control()) => {
            "has a backslash or a control character"
        }
        _ if parts.is_empty() || text.ends_with('/') => "names no file",
        _ => return Ok(parts.join("/")),
    };
    Err(item
        .span
        .error(format!("`{}` {fault}", text.escape_debug()))
        .help(help))
}
