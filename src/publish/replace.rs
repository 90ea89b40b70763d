//! Replaces the files of one output: only those that differ, each whole and by rename.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use prost::Message;
use tempfile::NamedTempFile;

use super::receipt::{PublishedFile, Receipt, Receipts};
use crate::digest::Digest;
use crate::onnx::{FilePlan, Segment};
use crate::scratch;
use crate::store::{Stamp, boot_id};
use crate::tensors::{Evaluator, OpenFile, has_content};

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
    receipts: &'a Receipts<'a>,
    output: &'a PlannedOutput,
    pub earlier: Option<Receipt>,
    /// As the files will be. Those that must be written are marked as new.
    pub receipt: Receipt,
    /// Each with its place among the files.
    temporaries: Vec<(usize, NamedTempFile)>,
}

impl<'a> Replacement<'a> {
    /// Compares the planned files with those in the folder.
    pub fn survey(
        receipts: &'a Receipts<'a>,
        output: &'a PlannedOutput,
        evaluator: Evaluator,
    ) -> Self {
        let earlier = receipts.get(output.name());
        let trusted: &[PublishedFile] = match &earlier {
            Some(receipt) if receipt.boot == boot_id() => &receipt.files,
            _ => &[],
        };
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
            let known = trusted.iter().find(|known| known.name == planned.name);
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
            receipts,
            output,
            earlier,
            receipt,
            temporaries: Vec::new(),
        }
    }

    pub fn failure(&self) -> String {
        format!(
            "cannot publish {}",
            self.receipts.path(self.output.name()).display()
        )
    }

    pub fn mark_all_new(&mut self) {
        for file in &mut self.receipt.files {
            file.is_new = true;
            file.sha256 = None;
        }
    }

    /// Makes an empty temporary file beside each file that must be written.
    pub fn create_temporaries(&mut self) -> Result<()> {
        for (index, file) in self.receipt.files.iter().enumerate() {
            if !file.is_new {
                continue;
            }
            let path = self.receipts.path(&file.name);
            let folder = path.with_file_name("");
            fs_err::create_dir_all(&folder)?;
            release_memory(&path);
            // Its lock tells other builds that it is no leftover. None of them sweeps before that is taken.
            let _folder_lock = lock_folder(self.receipts.out);
            let temporary = scratch::file_in(&folder)?;
            let _ = temporary.as_file().try_lock();
            self.temporaries.push((index, temporary));
        }
        Ok(())
    }

    pub fn open_files(&self) -> impl Iterator<Item = OpenFile<'_>> {
        self.temporaries.iter().map(|(index, temporary)| OpenFile {
            file: temporary.as_file(),
            plan: &self.output.files[*index].plan,
            failure: self.failure(),
        })
    }

    /// Renames the temporary files, and adds the files that they replace to `replaced`. Returns false,
    /// having changed nothing, if another build has meanwhile replaced a file that was to stay.
    pub fn commit(&mut self, replaced: &mut Vec<File>) -> Result<bool> {
        let temporaries = std::mem::take(&mut self.temporaries);
        if temporaries.is_empty() {
            return Ok(true);
        }
        for (index, temporary) in &temporaries {
            set_time_back(temporary.as_file())?;
            // Freeing a large file takes time. Held open, it is freed after the folder's lock is.
            let path = self.receipts.path(&self.receipt.files[*index].name);
            if cfg!(unix)
                && path.is_file()
                && let Ok(old) = File::open(path)
            {
                replaced.push(old);
            }
        }
        let _folder_lock = lock_folder(self.receipts.out);
        let mut files = self.receipt.files.iter();
        if !files.all(|file| file.is_new || self.receipts.is_untouched(file)) {
            return Ok(false);
        }
        // A graph must never meet another build's data. So it goes away before its data changes, and
        // comes back last.
        self.remove_graphs_of_new_data()?;
        for (index, temporary) in temporaries.into_iter().rev() {
            let file = &mut self.receipt.files[index];
            let path = self.receipts.path(&file.name);
            let written = temporary.persist(path).map_err(|refused| refused.error)?;
            file.stamp = Some(Stamp::from(&written.metadata()?));
        }
        Ok(true)
    }

    fn remove_graphs_of_new_data(&self) -> Result<()> {
        for file in self.receipt.data_files().iter().filter(|file| file.is_new) {
            let owner = self.receipts.owner_of(&file.name);
            for graph in owner.as_deref().into_iter().chain([self.output.name()]) {
                let path = self.receipts.path(graph);
                if path.symlink_metadata().is_ok() {
                    fs_err::remove_file(path)?;
                }
            }
        }
        Ok(())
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
fn set_time_back(file: &File) -> Result<()> {
    let modified = file.metadata()?.modified()?;
    let _ = file.set_modified(modified - Duration::from_micros(1));
    Ok(())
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

/// Orders the renames of builds that share an output folder, whatever their caches. Some file systems
/// cannot lock a folder.
pub(super) fn lock_folder(path: &Path) -> Option<File> {
    File::open(path).ok().filter(|folder| folder.lock().is_ok())
}
