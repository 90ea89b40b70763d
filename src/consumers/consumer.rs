//! What a build asks of the program that will load its files.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::onnx::{Graph, Interface, ModelProto};
use crate::targets::ShippedRuntime;

/// Gives `None` for a name that the recipe does not publish.
pub type ReadFile<'a> = dyn Fn(&str) -> Result<Option<Vec<u8>>> + 'a;

pub trait Consumer: Sync {
    /// What [`Consumer::check`] looks at, if there is such a check.
    fn requirements(&self) -> Option<Requirements> {
        None
    }

    /// Fails if the program would not load the results, and then none of the recipe's files is
    /// published. Returns warnings.
    fn check(&self, _files: &CheckedFiles) -> Result<Vec<String>> {
        Ok(Vec::new())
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
    ) -> Result<Option<Vec<u8>>> {
        Ok(original)
    }
}

pub struct Requirements {
    /// The program's name, for messages.
    pub program: &'static str,
    /// The models whose published results are checked. The check also sees them as they were exported.
    pub models: &'static [&'static str],
    /// Those of them that a recipe need not have.
    pub optional_models: &'static [&'static str],
    /// Published files that the check reads.
    pub files: &'static [&'static str],
}

#[derive(Default)]
pub struct CheckedFiles {
    pub results: Vec<CheckedResult>,
    pub sources: BTreeMap<String, CheckedModel>,
    /// Those that exist.
    pub files: BTreeMap<&'static str, Vec<u8>>,
}

pub struct CheckedResult {
    pub label: String,
    /// The name of the model that it was made from.
    pub source: String,
    pub model: CheckedModel,
}

pub struct CheckedModel {
    /// It has the metadata, inputs and outputs, and no nodes.
    pub outline: ModelProto,
    pub interface: Interface,
}

/// A model that is in the output folder.
pub struct PublishedModel {
    pub name: String,
    /// By their names in the output folder.
    pub data_files: Vec<String>,
    pub interface: Interface,
}

/// Without the byte order mark that some editors write.
pub(super) fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}
