//! What a build asks of the program that will load its files.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::onnx::{Interface, ModelProto};
use crate::targets::ShippedRuntime;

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
    /// The model whose published results are checked.
    pub results_of: &'static str,
    /// Models that the check sees as they were exported.
    pub sources: &'static [&'static str],
    /// Published files that the check reads.
    pub files: &'static [&'static str],
}

/// Models are outlines: they have their metadata, inputs and outputs, and no nodes.
#[derive(Default)]
pub struct CheckedFiles {
    pub results: Vec<CheckedResult>,
    pub sources: BTreeMap<&'static str, ModelProto>,
    /// Those that exist.
    pub files: BTreeMap<&'static str, Vec<u8>>,
}

pub struct CheckedResult {
    pub label: String,
    pub model: ModelProto,
}

/// A model that is in the output folder.
pub struct PublishedModel {
    pub name: String,
    /// By their names in the output folder.
    pub data_files: Vec<String>,
    pub interface: Interface,
}
