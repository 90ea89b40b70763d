//! One recipe's output folder, and what this run has put there.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::receipt::{Receipt, Receipts};
use super::replace::{PlannedOutput, Replacement, lock_folder};
use crate::digest::{Digest, sha256};
use crate::scratch;
use crate::store::{CacheLock, Store, boot_id};
use crate::tensors::{Evaluator, OpenFile, write_files};

pub struct OutputFolder<'a> {
    receipts: Receipts<'a>,
    is_dry_run: bool,
    wants_sums: bool,
    /// What this run has written or found current, by name.
    published: Mutex<BTreeMap<String, Receipt>>,
}

/// What the folder needs from the build to publish some outputs.
pub struct Publication<'a> {
    pub evaluator: Evaluator<'a>,
    /// Fails if the files that the evaluator reads did not stay the same.
    pub require_unchanged: &'a dyn Fn() -> Result<()>,
    /// Whether a data file that an output no longer has must stay. It takes the names of both.
    pub must_stay: &'a dyn Fn(&str, &str) -> bool,
    /// Takes the name of an output that another build is writing.
    pub on_wait: &'a dyn Fn(&str),
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<'a> OutputFolder<'a> {
    pub fn new(out: &'a Path, store: &'a Store, is_dry_run: bool, wants_sums: bool) -> Self {
        Self {
            receipts: Receipts { out, store },
            is_dry_run,
            wants_sums,
            published: Mutex::default(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.receipts.path(name)
    }

    pub fn published(&self) -> BTreeMap<String, Receipt> {
        self.published.lock().clone()
    }

    /// The receipt of an output from any run, if its files are still as it says.
    pub fn intact(&self, name: &str) -> Option<Receipt> {
        self.receipts.intact(name)
    }

    /// Clears what killed builds left beside the files called `names`.
    pub fn sweep<'n>(&self, names: impl Iterator<Item = &'n str>) {
        if self.is_dry_run {
            return;
        }
        let Some(_folder_lock) = lock_folder(self.receipts.out) else {
            return;
        };
        let mut folders = BTreeSet::from([self.receipts.out.to_owned()]);
        folders.extend(names.map(|name| self.path(name).with_file_name("")));
        for folder in folders {
            scratch::sweep(&folder);
        }
    }

    /// Whether the folder holds `subject` as `name` already. If so, that counts as published.
    pub fn keep_if_current(&self, name: &str, subject: Digest) -> bool {
        let Some(receipt) = self.intact(name) else {
            return false;
        };
        let has_sums = receipt.files.iter().all(|file| file.sha256.is_some());
        let is_current = receipt.subject == subject
            && receipt.boot == boot_id()
            && (has_sums || !self.wants_sums);
        if is_current {
            self.note_published(receipt);
        }
        is_current
    }

    /// Writes outputs together, so that what they derive from is read once.
    pub fn publish(&self, outputs: &[PlannedOutput], publication: &Publication) -> Result<()> {
        let _locks = self.lock_outputs(outputs, publication)?;
        let mut pending: Vec<Replacement> = outputs
            .iter()
            .map(|output| Replacement::survey(&self.receipts, output, publication.evaluator))
            .collect();
        if self.is_dry_run {
            for replacement in pending {
                self.note_published(replacement.receipt);
            }
            return Ok(());
        }
        // A second round is for outputs that another build overtook. It keeps none of their files,
        // so there is no third.
        while !pending.is_empty() {
            write_temporaries(&mut pending, publication)?;
            pending = self.commit_all(pending, publication)?;
        }
        Ok(())
    }

    /// Every build locks in the order of the names, so no two wait for each other.
    fn lock_outputs(
        &self,
        outputs: &[PlannedOutput],
        publication: &Publication,
    ) -> Result<Vec<CacheLock>> {
        let mut locks = Vec::new();
        if self.is_dry_run {
            return Ok(locks);
        }
        for name in BTreeSet::from_iter(outputs.iter().map(PlannedOutput::name)) {
            let key = self.receipts.key(name)?;
            // A cache that cannot be written still serves its results, without the lock.
            if let Ok(lock) = self
                .receipts
                .store
                .lock(key, || (publication.on_wait)(name))
            {
                locks.push(lock);
            }
        }
        Ok(locks)
    }

    /// Returns the replacements that must be written again.
    fn commit_all<'r>(
        &self,
        replacements: Vec<Replacement<'r>>,
        publication: &Publication,
    ) -> Result<Vec<Replacement<'r>>> {
        let mut committed = Vec::new();
        let mut overtaken = Vec::new();
        let mut replaced_files = Vec::new();
        let mut outcome = Ok(());
        for mut replacement in replacements {
            match replacement.commit(&mut replaced_files) {
                Ok(true) => committed.push(replacement),
                Ok(false) => {
                    replacement.mark_all_new();
                    overtaken.push(replacement);
                }
                Err(error) => {
                    outcome = Err(error.context(replacement.failure()));
                    break;
                }
            }
        }
        publication.evaluator.pool.install(|| {
            replaced_files.into_par_iter().for_each(drop);
            committed
                .par_iter_mut()
                .try_for_each(|replacement| self.add_sums(replacement))
        })?;
        for replacement in committed {
            self.remove_stale_data(&replacement, publication)
                .with_context(|| replacement.failure())?;
            self.receipts.put(&replacement.receipt)?;
            self.note_published(replacement.receipt);
        }
        outcome.map(|()| overtaken)
    }

    fn add_sums(&self, replacement: &mut Replacement) -> Result<()> {
        if !self.wants_sums {
            return Ok(());
        }
        replacement
            .receipt
            .files
            .par_iter_mut()
            .try_for_each(|file| {
                if file.sha256.is_none() {
                    file.sha256 = Some(sha256(&self.path(&file.name))?);
                }
                Ok(())
            })
    }

    /// Removes data files that the output no longer has, if they are as qbuild left them.
    fn remove_stale_data(
        &self,
        replacement: &Replacement,
        publication: &Publication,
    ) -> Result<()> {
        let Some(earlier) = &replacement.earlier else {
            return Ok(());
        };
        let receipt = &replacement.receipt;
        let current: BTreeSet<&str> = receipt
            .files
            .iter()
            .map(|file| file.name.as_str())
            .collect();
        for old in earlier.data_files() {
            if !current.contains(old.name.as_str())
                && self.receipts.is_untouched(old)
                && !(publication.must_stay)(&old.name, receipt.name())
            {
                fs_err::remove_file(self.path(&old.name))?;
            }
        }
        Ok(())
    }

    /// After a repair an output is published a second time, and what the first time wrote still counts.
    fn note_published(&self, mut receipt: Receipt) {
        let mut published = self.published.lock();
        if let Some(first) = published.get(receipt.name()) {
            for (file, before) in receipt.files.iter_mut().zip(&first.files) {
                file.is_new |= before.is_new;
            }
        }
        published.insert(receipt.name().to_owned(), receipt);
    }
}

fn write_temporaries(replacements: &mut [Replacement], publication: &Publication) -> Result<()> {
    for replacement in replacements.iter_mut() {
        replacement
            .create_temporaries()
            .with_context(|| replacement.failure())?;
    }
    let files: Vec<OpenFile> = replacements
        .iter()
        .flat_map(Replacement::open_files)
        .collect();
    if files.is_empty() {
        return Ok(());
    }
    let written = write_files(publication.evaluator, &files, publication.progress);
    // A source that changed is the better explanation of any failure to read it.
    (publication.require_unchanged)().with_context(|| files[0].failure.clone())?;
    written
}
