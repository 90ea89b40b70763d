//! One recipe's output folder, and what this run has put there.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::adopt::adopt;
use super::claims::expected_outputs;
use super::condition::recorded_file;
use super::findings::{Findings, Staleness};
use super::owner::Owner;
use super::readers::DataReaders;
use super::receipt::{PublishedFile, Receipt, Receipts};
use super::record::{FolderRecord, OutputKind, RecordedOutput};
use crate::digest::{Digest, sha256_of_bytes};
use crate::recipe::{Recipe, StepOutput};
use crate::scratch;
use crate::store::{Store, boot_id};

pub struct OutputFolder<'a> {
    pub(super) receipts: Receipts<'a>,
    pub(super) record: FolderRecord,
    pub(super) owner: Owner,
    pub(super) readers: DataReaders,
    pub(super) is_dry_run: bool,
    recipe: &'a Recipe,
    expected: BTreeMap<String, OutputKind>,
    /// What this run has written or found current, by name.
    published: Mutex<BTreeMap<String, Receipt>>,
    findings: Mutex<Findings>,
}

impl<'a> OutputFolder<'a> {
    /// `edited` is the file that the recipe's consumer edits.
    pub fn new(
        out: &'a Path,
        recipe: &'a Recipe,
        edited: Option<&str>,
        store: &'a Store,
        is_dry_run: bool,
    ) -> Self {
        Self {
            receipts: Receipts { out, store },
            record: FolderRecord::of(out),
            owner: Owner::new(recipe, out),
            readers: DataReaders::default(),
            is_dry_run,
            recipe,
            expected: expected_outputs(recipe, edited),
            published: Mutex::default(),
            findings: Mutex::default(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.receipts.path(name)
    }

    pub fn failure(&self, name: &str) -> String {
        format!("cannot publish {}", self.path(name).display())
    }

    pub fn published(&self) -> BTreeMap<String, Receipt> {
        self.published.lock().clone()
    }

    pub fn findings(&self) -> Findings {
        let mut findings = self.findings.lock().clone();
        // A graph that made way for new data may have come back since.
        let published = self.published.lock();
        findings
            .removed
            .retain(|name| !published.contains_key(name));
        let mut explained = BTreeSet::new();
        findings.stale.retain(|_, names| {
            names.retain(|name| explained.insert(name.clone()));
            !names.is_empty()
        });
        findings
    }

    /// Clears what killed builds left beside the files called `names`, and starts a record if the folder
    /// has outputs and none.
    pub fn prepare<'n>(&self, names: impl Iterator<Item = &'n str>) {
        let _folder_lock = self.lock();
        let mut lines = self.record.read();
        if !self.is_dry_run && self.receipts.out.is_dir() {
            if lines.is_empty() {
                let data_files = self.step_outputs().map(data_file_of);
                lines = adopt(&self.receipts, &self.owner.id, &self.expected, data_files);
                // A folder that cannot be written fails the build only if an output must go there.
                let _ = self.record.replace(&lines);
            }
            let mut folders = BTreeSet::from([self.path(""), self.record.folder().to_owned()]);
            folders.extend(names.map(|name| self.path(name).with_file_name("")));
            for name in lines.iter().flat_map(RecordedOutput::file_names) {
                folders.insert(self.path(name).with_file_name(""));
            }
            for folder in folders {
                scratch::sweep(&folder);
            }
        }
        lines.retain(|line| line.kind == OutputKind::Model);
        self.readers
            .add_models(lines.iter().map(|line| line.name().to_owned()));
        self.readers
            .add_models(self.step_outputs().map(|output| output.name.clone()));
    }

    /// Whether the folder holds `subject` as `name` already. If so, that counts as published.
    pub fn keep_if_current(&self, name: &str, subject: Digest) -> bool {
        let Some(receipt) = self.receipts.intact(name) else {
            return false;
        };
        let has_sums = receipt.files.iter().all(|file| file.sha256.is_some());
        let is_current = receipt.subject == subject
            && receipt.boot == boot_id()
            && (has_sums || !self.wants_sums());
        if is_current {
            self.note_published(receipt);
        }
        is_current
    }

    /// Orders the changes of builds that share an output folder, whatever their caches. Some file systems
    /// cannot lock a folder.
    pub(super) fn lock(&self) -> Option<std::fs::File> {
        let folder = std::fs::File::open(self.receipts.out).ok()?;
        folder.lock().ok()?;
        Some(folder)
    }

    pub(super) fn wants_sums(&self) -> bool {
        self.recipe.publish.needs_sums()
    }

    /// The names that the recipe may write, without those of data files.
    pub fn expected(&self) -> impl Iterator<Item = (&str, OutputKind)> {
        self.expected
            .iter()
            .map(|(name, kind)| (name.as_str(), *kind))
    }

    /// `None` unless the recipe may write an output of this name.
    pub(super) fn expected_kind(&self, name: &str) -> Option<OutputKind> {
        self.expected.get(name).copied()
    }

    /// The record's line for one of the recipe's outputs. `path_of` says where each file lies now.
    pub(super) fn line_for(
        &self,
        receipt: &Receipt,
        path_of: impl Fn(&PublishedFile) -> PathBuf,
    ) -> Result<RecordedOutput> {
        let files = receipt.files.iter();
        let files = files
            .map(|file| recorded_file(file, &path_of(file)))
            .collect::<Result<_>>()?;
        let kind = self
            .expected_kind(receipt.name())
            .context("the recipe has no such output")?;
        Ok(RecordedOutput {
            recipes: BTreeSet::from([self.owner.id.clone()]),
            subject: Some(receipt.subject),
            ..RecordedOutput::new(kind, files)
        })
    }

    /// The subfolders that the recipe's models go into.
    pub(super) fn model_folders(&self) -> BTreeSet<&str> {
        let names = self.step_outputs().map(|output| output.name.as_str());
        names
            .map(|name| name.rsplit_once('/').map_or("", |(folder, _)| folder))
            .collect()
    }

    /// The files in the folder that have the name of a data file of one of the recipe's models.
    pub(super) fn present_data_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for first in self.step_outputs().map(data_file_of) {
            let chunks = (1..).map(|number| format!("{first}_{number}"));
            let all = std::iter::once(first.clone()).chain(chunks);
            names.extend(all.take_while(|name| self.path(name).is_file()));
        }
        names
    }

    fn step_outputs(&self) -> impl Iterator<Item = &StepOutput> {
        let steps = self.recipe.steps.iter();
        steps.filter_map(|step| step.output.as_ref())
    }
}

/// What the run has done and found.
impl OutputFolder<'_> {
    /// After a repair an output is published a second time, and what the first time wrote still counts.
    pub(super) fn note_published(&self, mut receipt: Receipt) {
        let mut published = self.published.lock();
        if let Some(first) = published.get(receipt.name()) {
            for (file, before) in receipt.files.iter_mut().zip(&first.files) {
                file.is_new |= before.is_new;
            }
        }
        published.insert(receipt.name().to_owned(), receipt);
    }

    /// Such a file is small, and is compared by its content. Its receipt serves only the report.
    pub(super) fn note_description(&self, name: &str, bytes: &[u8], is_new: bool) {
        let digest = Digest::of(bytes);
        let file = PublishedFile {
            name: name.to_owned(),
            bytes: bytes.len() as u64,
            sha256: self.wants_sums().then(|| sha256_of_bytes(bytes)),
            fingerprint: digest,
            stamp: None,
            is_new,
        };
        self.note_published(Receipt {
            subject: digest,
            boot: boot_id().to_owned(),
            files: vec![file],
        });
    }

    pub(super) fn note_stale<'n>(&self, why: Staleness, names: impl IntoIterator<Item = &'n str>) {
        let mut findings = self.findings.lock();
        for name in names {
            let names = findings.stale.entry(why).or_default();
            names.insert(name.to_owned());
        }
    }

    pub(super) fn note_taken_over(&self, name: &str, recipes: BTreeSet<String>) {
        let mut findings = self.findings.lock();
        for recipe in recipes {
            let names = findings.taken_over.entry(recipe).or_default();
            names.insert(name.to_owned());
        }
    }

    pub(super) fn note_removed(&self, name: &str) {
        self.findings.lock().removed.insert(name.to_owned());
    }

    pub(super) fn has_removed(&self, name: &str) -> bool {
        self.findings.lock().removed.contains(name)
    }
}

fn data_file_of(output: &StepOutput) -> String {
    output.beside(&output.data.name)
}
