//! Where files are written before they are renamed into the output folder.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use super::folder::OutputFolder;
use crate::scratch;

/// A scratch folder beside each file's place. Its lock tells other builds that it is no leftover, and takes
/// one file handle however many files it holds.
pub(super) struct Staging<'a> {
    folder: &'a OutputFolder<'a>,
    by_destination: HashMap<PathBuf, LockedScratch>,
    file_count: usize,
}

struct LockedScratch {
    folder: TempDir,
    _lock: Option<File>,
}

impl<'a> Staging<'a> {
    pub fn new(folder: &'a OutputFolder<'a>) -> Self {
        Self {
            folder,
            by_destination: HashMap::new(),
            file_count: 0,
        }
    }

    /// An unused path, from which a rename leads to `target`.
    pub fn path_for(&mut self, target: &Path) -> Result<PathBuf> {
        let destination = target.with_file_name("");
        if !self.by_destination.contains_key(&destination) {
            let scratch = self.create_in(&destination)?;
            self.by_destination.insert(destination.clone(), scratch);
        }
        self.file_count += 1;
        let scratch = self.by_destination[&destination].folder.path();
        Ok(scratch.join(format!(".{}", self.file_count)))
    }

    fn create_in(&self, destination: &Path) -> Result<LockedScratch> {
        fs_err::create_dir_all(self.folder.path(""))?;
        // No build sweeps, or removes an empty folder, before the new one is locked.
        let _folder_lock = self.folder.lock();
        fs_err::create_dir_all(destination)?;
        let folder = scratch::folder_in(destination)?;
        let lock = File::open(folder.path()).ok();
        if let Some(lock) = &lock {
            let _ = lock.try_lock();
        }
        Ok(LockedScratch {
            folder,
            _lock: lock,
        })
    }
}
