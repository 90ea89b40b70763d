//! The files of some sample data, and what a recipe says of them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::constants::ConstantValue;
use super::form::{Picking, SampleForm};
use super::input::InputSpec;

pub struct SampleFiles {
    pub files: Vec<SampleFile>,
    pub form: SampleForm,
    pub side_files: BTreeMap<SideFile, SampleFile>,
    /// The array or the role for each input that has another name.
    pub renames: BTreeMap<String, String>,
    /// What some inputs get in every sample.
    pub values: BTreeMap<String, ConstantValue>,
    /// The array or the column that holds the right answers.
    pub labels: Option<String>,
    /// The subfolders that hold samples, also those of which none was picked.
    pub subfolders: Vec<String>,
    /// Which lines of a file are read. A folder's files are picked already.
    pub picking: Picking,
    /// The most samples to use.
    pub limit: usize,
    /// The tokens of text that the model has written.
    pub generated_rows: Vec<Vec<i64>>,
}

pub struct SampleFile {
    pub path: PathBuf,
    /// From its folder, with `/`.
    pub name: String,
    /// As messages name it.
    pub shown: String,
}

/// A file that says how to prepare samples, or how to read a model's answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum SideFile {
    Tokenizer,
    Preprocessor,
    /// A model's `config.json`, for the names of its classes.
    ModelConfig,
    /// How a decoder starts and ends.
    Generation,
    /// The text of each token that a model puts out.
    Vocabulary,
    /// A Jinja file, or a `tokenizer_config.json` that may hold one.
    ChatTemplate,
    /// It names the special tokens.
    TokenizerConfig,
}

impl SampleFiles {
    /// The array that feeds an input or, for other forms, the role that the input plays.
    pub fn role_of<'a>(&'a self, input: &'a InputSpec) -> &'a str {
        self.renames.get(&input.name).unwrap_or(&input.name)
    }
}

impl SampleFile {
    /// The context of its errors.
    pub(super) fn naming(&self) -> String {
        format!("with the samples in {}", self.shown)
    }
}
