//! Replaces the files of one output: only those that differ, each whole and by rename.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use prost::Message;

use super::displace::graphs_to_displace;
use super::folder::OutputFolder;
use super::receipt::{PublishedFile, Receipt};
use super::staging::Staging;
use crate::digest::Digest;
use crate::onnx::{FilePlan, Segment};
use crate::store::{Stamp, boot_id};
use crate::tensors::{Evaluator, TargetFile, has_content};

const MIN_HELD_BYTES: u64 = 16 << 20;
const MAX_HELD_FILES: usize = 8;

pub struct PlannedOutput {
    /// Identifies the result and its layout. An output with the same one is not planned again.
    pub subject: Digest,
    /// The output itself, then its data files.
    pub files: Vec<PlannedFile>,
}

pub struct PlannedFile {
    pub name: String,
    pub plan: FilePlan,
}

impl PlannedOutput {
    pub fn name(&self) -> &str {
        &self.files[0].name
    }
}

/// An output on its way into the folder.
pub(super) struct Replacement<'a> {
    folder: &'a OutputFolder<'a>,
    output: &'a PlannedOutput,
    /// As the files will be. Those that must be written are marked as new.
    pub receipt: Receipt,
    /// By the name that each will get.
    temporaries: HashMap<String, PathBuf>,
}

impl<'a> Replacement<'a> {
    /// Compares the planned files with those in the folder.
    pub fn survey(
        folder: &'a OutputFolder<'a>,
        output: &'a PlannedOutput,
        evaluator: Evaluator,
    ) -> Self {
        let receipts = &folder.receipts;
        let mut trusted = HashMap::new();
        if let Some(earlier) = receipts.get(output.name())
            && earlier.boot == boot_id()
        {
            trusted.extend(
                earlier
                    .files
                    .into_iter()
                    .map(|file| (file.name.clone(), file)),
            );
        }
        let mut files = Vec::new();
        for planned in &output.files {
            let path = receipts.path(&planned.name);
            let mut file = PublishedFile {
                name: planned.name.clone(),
                bytes: planned.plan.length,
                sha256: None,
                fingerprint: fingerprint(&planned.plan),
                stamp: Stamp::of(&path).ok(),
                is_new: true,
            };
            let known = trusted.get(&planned.name);
            match known.filter(|known| receipts.is_untouched(known)) {
                Some(known) if known.fingerprint == file.fingerprint => {
                    file.is_new = false;
                    file.sha256 = known.sha256.clone();
                }
                Some(_) => {}
                None => file.is_new = !has_content(evaluator, &path, &planned.plan),
            }
            files.push(file);
        }
        // A graph goes away while its data changes, so it must be written again too.
        files[0].is_new = files.iter().any(|file| file.is_new);
        let receipt = Receipt {
            subject: output.subject,
            boot: boot_id().to_owned(),
            files,
        };
        Self {
            folder,
            output,
            receipt,
            temporaries: HashMap::new(),
        }
    }

    pub fn failure(&self) -> String {
        self.folder.failure(self.output.name())
    }

    pub fn mark_all_new(&mut self) {
        for file in &mut self.receipt.files {
            file.is_new = true;
            file.sha256 = None;
        }
    }

    /// Finds a temporary path for each file that must be written.
    pub fn name_temporaries(&mut self, staging: &mut Staging) -> Result<()> {
        for file in self.receipt.files.iter().filter(|file| file.is_new) {
            let path = self.folder.path(&file.name);
            release_memory(&path);
            self.temporaries
                .insert(file.name.clone(), staging.path_for(&path)?);
        }
        Ok(())
    }

    pub fn targets(&self) -> impl Iterator<Item = TargetFile<'_>> {
        self.output.files.iter().filter_map(|file| {
            Some(TargetFile {
                path: self.temporaries.get(&file.name)?,
                plan: &file.plan,
                failure: self.failure(),
            })
        })
    }

    /// Renames the temporary files, and adds files that they replace to `replaced`. Returns false,
    /// having changed nothing, if another build has meanwhile replaced a file that was to stay.
    pub fn commit(&mut self, replaced: &mut Vec<File>) -> Result<bool> {
        let folder = self.folder;
        let temporaries = std::mem::take(&mut self.temporaries);
        if temporaries.is_empty() {
            return Ok(true);
        }
        for (name, temporary) in &temporaries {
            set_time_back(temporary)?;
            hold_if_large(&folder.path(name), replaced);
        }
        let _folder_lock = folder.lock();
        let mut files = self.receipt.files.iter();
        if !files.all(|file| file.is_new || folder.receipts.is_untouched(file)) {
            return Ok(false);
        }
        let line = folder.line_for(&self.receipt, |file| match temporaries.get(&file.name) {
            Some(temporary) => temporary.clone(),
            None => folder.path(&file.name),
        })?;
        // The graph goes away before its data changes, and comes back last.
        let graphs = graphs_to_displace(folder, &self.receipt)?;
        folder.record.append([&line])?;
        for graph in graphs {
            fs_err::remove_file(folder.path(&graph))?;
            folder.note_removed(&graph);
        }
        for file in self.receipt.files.iter_mut().rev() {
            if let Some(temporary) = temporaries.get(&file.name) {
                let path = folder.path(&file.name);
                std::fs::rename(temporary, &path)?;
                file.stamp = Some(Stamp::of(&path)?);
            }
        }
        Ok(true)
    }
}

/// Identifies a plan's bytes without reading any tensor.
fn fingerprint(plan: &FilePlan) -> Digest {
    let mut hasher = blake3::Hasher::new();
    for segment in &plan.segments {
        match segment {
            Segment::Bytes(bytes) => hasher.update(Digest::of(bytes).as_bytes()),
            Segment::Piece(piece) => hasher.update(&piece.digest),
            Segment::Derived(expression) => hasher.update(&expression.encode_to_vec()),
        };
    }
    hasher.finalize().into()
}

/// An edit in this same clock tick would leave the stamp as it is. With the time set back a little,
/// it cannot.
fn set_time_back(path: &Path) -> Result<()> {
    let file = File::options().write(true).open(path)?;
    let modified = file.metadata()?.modified()?;
    let _ = file.set_modified(modified - Duration::from_micros(1));
    Ok(())
}

/// Freeing a large file takes time. Held open, it is freed after the folder's lock is.
fn hold_if_large(path: &Path, held: &mut Vec<File>) {
    let is_large = path
        .metadata()
        .is_ok_and(|metadata| metadata.len() >= MIN_HELD_BYTES);
    if cfg!(unix)
        && is_large
        && held.len() < MAX_HELD_FILES
        && let Ok(file) = File::open(path)
    {
        held.push(file);
    }
}

/// Frees the memory that holds a file which is about to be replaced, so that the new one can take it.
fn release_memory(path: &Path) {
    #[cfg(target_os = "linux")]
    if path.is_file()
        && let Ok(file) = File::open(path)
    {
        let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
    }
    #[cfg(not(target_os = "linux"))]
    let _ = path;
}
