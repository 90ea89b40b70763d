//! What an output folder itself remembers of the files that qbuild wrote there.
//!
//! The record is a journal of JSON lines. A line is added before its files are renamed into place, so a
//! killed build leaves no file unknown, and a build ends by writing one line for each output. It holds no
//! time and no absolute path, so equal builds give equal records.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::scratch;

/// `hf upload` passes over this folder's parent, and refuses any other folder in `.cache`.
pub(super) const RECORD_FOLDER: &str = ".cache/huggingface/qbuild";
const RECORD_FILE: &str = ".outputs-v1.jsonl";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OutputKind {
    /// A step's result, with its data files.
    Model,
    /// An entry of `[files]`, or a file that the caller supplied.
    File,
    Companion,
    /// The file that a consumer edits, or the model card.
    Config,
    Checksums,
    Manifest,
    /// A data file that its model no longer has.
    Data,
}

/// One line of the record.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordedOutput {
    pub kind: OutputKind,
    /// The ids of the recipes that build it. Empty if a folder without a record had it.
    pub(super) recipes: BTreeSet<String>,
    /// As in a receipt.
    pub(super) subject: Option<Digest>,
    /// Identifies the sources and options that it was made from.
    pub origin: Option<Digest>,
    /// Its recipe no longer builds it, so no sums or manifest list it.
    pub(super) is_abandoned: bool,
    /// The output itself, then its data files.
    pub files: Vec<RecordedFile>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RecordedFile {
    pub name: String,
    pub(super) bytes: u64,
    /// Of the content, or of samples of it if the file is large.
    pub(super) digest: Option<Digest>,
    pub(super) sha256: Option<String>,
}

impl RecordedOutput {
    pub(super) fn new(kind: OutputKind, files: Vec<RecordedFile>) -> Self {
        Self {
            kind,
            recipes: BTreeSet::new(),
            subject: None,
            origin: None,
            is_abandoned: false,
            files,
        }
    }

    pub fn name(&self) -> &str {
        &self.files[0].name
    }

    pub fn data_files(&self) -> &[RecordedFile] {
        &self.files[1..]
    }

    pub fn file_names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| file.name.as_str())
    }

    pub(super) fn has_same_content(&self, other: &Self) -> bool {
        let digests = self.files.iter().map(|file| file.digest);
        digests.eq(other.files.iter().map(|file| file.digest))
    }

    /// A folder may come from anywhere, so its record is not trusted to stay inside it.
    pub(super) fn has_plain_names(&self) -> bool {
        !self.files.is_empty() && self.file_names().all(is_inside_folder)
    }
}

pub(super) fn is_inside_folder(name: &str) -> bool {
    let mut parts = Path::new(name).components();
    parts.all(|part| matches!(part, Component::Normal(_)))
}

/// The record of one output folder. Whoever changes it holds the folder's lock.
pub(super) struct FolderRecord {
    folder: PathBuf,
}

impl FolderRecord {
    pub fn of(out: &Path) -> Self {
        Self {
            folder: out.join(RECORD_FOLDER),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// From the oldest line to the newest. A line that a crash tore is left out.
    pub fn read(&self) -> Vec<RecordedOutput> {
        let bytes = std::fs::read(self.path()).unwrap_or_default();
        bytes
            .split(|byte| *byte == b'\n')
            .filter_map(|line| serde_json::from_slice(line).ok())
            .filter(RecordedOutput::has_plain_names)
            .collect()
    }

    pub fn append<'a>(&self, outputs: impl IntoIterator<Item = &'a RecordedOutput>) -> Result<()> {
        self.create_folder()?;
        let mut options = fs_err::OpenOptions::new();
        let mut file = options.append(true).create(true).open(self.path())?;
        // The first line break ends a torn line.
        let text = format!("\n{}", lines(outputs)?);
        Ok(file.write_all(text.as_bytes())?)
    }

    pub fn replace<'a>(&self, outputs: impl IntoIterator<Item = &'a RecordedOutput>) -> Result<()> {
        let text = lines(outputs)?;
        if std::fs::read(self.path()).unwrap_or_default() == text.as_bytes() {
            return Ok(());
        }
        self.create_folder()?;
        Ok(scratch::write_unflushed(&self.path(), text.as_bytes())?)
    }

    fn create_folder(&self) -> Result<()> {
        let ignore_list = self.folder.join(".gitignore");
        if !ignore_list.exists() {
            scratch::write_unflushed(&ignore_list, b"*\n")?;
        }
        Ok(())
    }

    fn path(&self) -> PathBuf {
        self.folder.join(RECORD_FILE)
    }
}

fn lines<'a>(outputs: impl IntoIterator<Item = &'a RecordedOutput>) -> Result<String> {
    let mut text = String::new();
    for output in outputs {
        text += &serde_json::to_string(output)?;
        text.push('\n');
    }
    Ok(text)
}
