//! What lies in the output folder once a build has published its models: the record, held against the disk.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::condition::{Condition, Sha256Of, output_condition};
use super::folder::OutputFolder;
use super::readers::data_files_of;
use super::receipt::Receipt;
use super::record::{OutputKind, RecordedFile, RecordedOutput};
use crate::digest::{Digest, sha256_of_bytes};
use crate::scratch;

/// It holds the folder's lock, so that builds which share the folder describe it in turn.
pub struct Inventory<'a> {
    pub(super) folder: &'a OutputFolder<'a>,
    pub(super) sha256_of: Sha256Of<'a>,
    /// Whether the run reads the file at a path.
    pub(super) is_source: &'a dyn Fn(&Path) -> bool,
    pub(super) outputs: BTreeMap<String, PresentOutput>,
    /// Data files of outputs that have since been replaced or deleted. A name has each content that it
    /// ever had.
    pub(super) former_data: BTreeMap<String, Vec<RecordedFile>>,
    _lock: Option<File>,
}

pub(super) struct PresentOutput {
    pub record: RecordedOutput,
    pub condition: Condition,
    /// Whether this run wrote it or found it current.
    pub is_published: bool,
}

/// Any model in the folder.
pub struct PresentModel {
    pub name: String,
    pub data_files: Vec<String>,
    pub is_published: bool,
}

impl<'a> Inventory<'a> {
    pub fn take(
        folder: &'a OutputFolder<'a>,
        sha256_of: Sha256Of<'a>,
        is_source: &'a dyn Fn(&Path) -> bool,
    ) -> Result<Self> {
        let mut inventory = Self {
            folder,
            sha256_of,
            is_source,
            outputs: BTreeMap::new(),
            former_data: BTreeMap::new(),
            _lock: folder.lock(),
        };
        let mut history: BTreeMap<String, Vec<RecordedOutput>> = BTreeMap::new();
        for mut line in folder.record.read() {
            inventory.note_data_files(&line);
            if line.kind != OutputKind::Data {
                line.recipes = inventory.with_current_id(line.recipes);
                let lines = history.entry(line.name().to_owned()).or_default();
                lines.push(line);
            }
        }
        for (name, receipt) in folder.published() {
            // Another build may have replaced it since.
            if folder.receipts.is_intact(&receipt) {
                inventory.add_published(&receipt, history.remove(&name).unwrap_or_default())?;
            }
        }
        for lines in history.into_values() {
            inventory.add_earlier(lines);
        }
        Ok(inventory)
    }

    fn with_current_id(&self, mut ids: BTreeSet<String>) -> BTreeSet<String> {
        let owner = &self.folder.owner;
        if owner.is_among(&ids) {
            ids.retain(|id| !owner.is(id));
            ids.insert(owner.id.clone());
        }
        ids
    }

    /// Those that an output still has are sorted out when the folder is tidied.
    fn note_data_files(&mut self, line: &RecordedOutput) {
        let files = match line.kind {
            OutputKind::Data => &line.files,
            _ => line.data_files(),
        };
        for file in files {
            let contents = self.former_data.entry(file.name.clone()).or_default();
            contents.push(file.clone());
        }
    }

    fn add_published(&mut self, receipt: &Receipt, lines: Vec<RecordedOutput>) -> Result<()> {
        let folder = self.folder;
        let name = receipt.name();
        let same = lines
            .iter()
            .rfind(|line| line.subject == Some(receipt.subject));
        let mut record = match same {
            Some(line) => line.clone(),
            None => folder.line_for(receipt, |file| folder.path(&file.name))?,
        };
        for (file, published) in record.files.iter_mut().zip(&receipt.files) {
            if published.sha256.is_some() {
                file.sha256 = published.sha256.clone();
            }
        }
        record.kind = folder.expected_kind(name).unwrap_or(record.kind);
        record.is_abandoned = false;
        record.recipes = BTreeSet::from([folder.owner.id.clone()]);
        for line in &lines {
            let others = folder.owner.others_among(&line.recipes);
            if line.has_same_content(&record) {
                record.recipes.extend(others);
            } else {
                folder.note_taken_over(name, others);
            }
        }
        self.insert(record, Condition::Intact, true);
        Ok(())
    }

    /// After a kill the newest line may be of files that never arrived, so the disk decides.
    fn add_earlier(&mut self, lines: Vec<RecordedOutput>) {
        let judged = lines
            .into_iter()
            .map(|line| (self.condition_of(&line), line));
        if let Some((condition, line)) = judged.max_by_key(|(condition, _)| *condition)
            && condition != Condition::Missing
        {
            self.insert(line, condition, false);
        }
    }

    fn insert(&mut self, record: RecordedOutput, condition: Condition, is_published: bool) {
        let name = record.name().to_owned();
        let output = PresentOutput {
            record,
            condition,
            is_published,
        };
        self.outputs.insert(name, output);
    }

    fn condition_of(&self, line: &RecordedOutput) -> Condition {
        output_condition(&self.folder.receipts, line, self.sha256_of)
    }

    pub(super) fn is_own(&self, output: &PresentOutput) -> bool {
        output.record.recipes.contains(&self.folder.owner.id)
    }

    /// The models that lie in the folders of the recipe's own, and all others that qbuild wrote.
    pub fn models(&self) -> Vec<PresentModel> {
        let folder = self.folder;
        let mut names = BTreeSet::new();
        for subfolder in folder.model_folders() {
            names.extend(folder.readers.models_in(&folder.receipts, subfolder));
        }
        for (name, output) in &self.outputs {
            if output.record.kind == OutputKind::Model {
                names.insert(name.clone());
            }
        }
        names.into_iter().map(|name| self.model(name)).collect()
    }

    fn model(&self, name: String) -> PresentModel {
        let output = self.outputs.get(&name);
        let data_files = match output {
            Some(output) if output.condition > Condition::Changed => output
                .record
                .file_names()
                .skip(1)
                .map(str::to_owned)
                .collect(),
            _ => data_files_of(&self.folder.receipts, &name),
        };
        PresentModel {
            name,
            data_files,
            is_published: output.is_some_and(|output| output.is_published),
        }
    }

    /// Writes a small file that describes the others, unless it is right already, and records it.
    pub(super) fn write(&mut self, line: RecordedOutput, bytes: &[u8]) -> Result<()> {
        let name = line.name().to_owned();
        let is_new = self.must_write(&name, bytes)?;
        if is_new {
            let path = self.folder.path(&name);
            let written = self.folder.record.append([&line]);
            written
                .and_then(|()| Ok(scratch::write_unflushed(&path, bytes)?))
                .with_context(|| self.folder.failure(&name))?;
        }
        self.folder.note_description(&name, bytes, is_new);
        self.insert(line, Condition::Intact, true);
        Ok(())
    }

    /// Fails if the file differs and is a source. The guard cannot refuse a file that may not be needed.
    pub(super) fn must_write(&self, name: &str, bytes: &[u8]) -> Result<bool> {
        let path = self.folder.path(name);
        if path.is_file() && fs_err::read(&path)? == bytes {
            return Ok(false);
        }
        ensure!(
            !path.exists() || !(self.is_source)(&path),
            "{}: it is a source; pick another folder with `--out`",
            self.folder.failure(name)
        );
        Ok(true)
    }

    /// Leaves the record with one line for each output, and for each data file that is left over.
    pub fn save(self) -> Result<()> {
        let mut lines = Vec::from_iter(self.outputs.into_values().map(|output| output.record));
        for file in self.former_data.into_values().flatten() {
            lines.push(RecordedOutput::new(OutputKind::Data, vec![file]));
        }
        self.folder.record.replace(&lines)
    }
}

/// The line for a file that qbuild makes in memory.
pub(super) fn line_for_bytes(kind: OutputKind, name: &str, bytes: &[u8]) -> RecordedOutput {
    let file = RecordedFile {
        name: name.to_owned(),
        bytes: bytes.len() as u64,
        digest: Some(Digest::of(bytes)),
        sha256: Some(sha256_of_bytes(bytes)),
    };
    RecordedOutput::new(kind, vec![file])
}
