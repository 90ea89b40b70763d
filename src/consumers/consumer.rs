//! What a build asks of the program that will load its files.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::check::Check;
use crate::onnx::{Graph, Interface};
use crate::targets::ShippedRuntime;

/// Gives `None` for a name that the recipe does not publish.
pub type ReadFile<'a> = dyn Fn(&str) -> Result<Option<Vec<u8>>> + 'a;

pub trait Consumer: Sync {
    /// The hub's `library_name` for it.
    fn hub_library(&self) -> &'static str {
        "onnx"
    }

    /// What must hold before anything is published.
    fn check(&self) -> Option<&dyn Check> {
        None
    }

    /// The runtimes that come with the program. A published model that one of them cannot run gets a warning.
    fn shipped_runtimes(&self) -> Option<&'static [ShippedRuntime]> {
        None
    }

    /// Whether a model with this interface must be [declared anew](Consumer::declare) as it is published.
    fn needs_declarations(&self, _interface: &Interface) -> bool {
        false
    }

    /// States in a model's inputs and outputs what its nodes or those of its fp32 `source` imply, and the program
    /// must be told. Returns whether there was any such thing.
    fn declare(&self, _graph: &mut Graph, _source: &Graph) -> bool {
        false
    }

    /// What would keep the program from feeding a published model.
    fn interface_warnings(&self, _interface: &Interface) -> Vec<String> {
        Vec::new()
    }

    /// The content that a published file needs in place of its own, if any. `read` gives that of any published file.
    fn complete(&self, _name: &str, _read: &ReadFile) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Fails if the program would not find an output's data files under these names.
    fn check_data_files(&self, _output: &str, _data_files: &[&str]) -> Result<()> {
        Ok(())
    }

    /// A file that must describe the published models, and so is not simply copied.
    fn edited_file(&self) -> Option<&'static str> {
        None
    }

    /// The content of that file, or `None` if it is not needed.
    fn edit(
        &self,
        original: Option<Vec<u8>>,
        _models: &[PublishedModel],
        _read: &ReadFile,
    ) -> Result<Option<Vec<u8>>> {
        Ok(original)
    }
}

/// A model that is in the output folder.
pub struct PublishedModel {
    pub name: String,
    pub path: PathBuf,
    /// By their names in the output folder.
    pub data_files: Vec<String>,
    pub interface: Interface,
}

/// Without the byte order mark that some editors write.
pub(super) fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

pub(super) fn parse_json<T: DeserializeOwned>(text: &[u8], file: &str) -> Result<T> {
    serde_json::from_slice(without_mark(text))
        .with_context(|| format!("the source's {file} is not a JSON object"))
}

pub(super) fn json_text(value: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    Ok((serde_json::to_string_pretty(value)? + "\n").into_bytes())
}
