//! Publishes several outputs together, so that what they derive from is read once.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::folder::OutputFolder;
use super::replace::{PlannedOutput, Replacement};
use super::staging::Staging;
use crate::digest::sha256;
use crate::store::CacheLock;
use crate::tensors::{Evaluator, TargetFile, write_files};

/// What the folder needs from the build to publish some outputs.
pub struct Publication<'a> {
    pub folder: &'a OutputFolder<'a>,
    pub evaluator: Evaluator<'a>,
    /// Fails if the files that the evaluator reads did not stay the same.
    pub require_unchanged: &'a dyn Fn() -> Result<()>,
    /// Takes the name of an output that another build is writing.
    pub on_wait: &'a dyn Fn(&str),
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl Publication<'_> {
    pub fn publish(&self, outputs: &[PlannedOutput]) -> Result<()> {
        let _locks = self.lock_outputs(outputs)?;
        let mut pending: Vec<Replacement> = outputs
            .iter()
            .map(|output| Replacement::survey(self.folder, output, self.evaluator))
            .collect();
        if self.folder.is_dry_run {
            for replacement in pending {
                self.folder.note_published(replacement.receipt);
            }
            return Ok(());
        }
        // A second round is for outputs that another build overtook. It keeps none of their files,
        // so there is no third.
        while !pending.is_empty() {
            let mut staging = Staging::new(self.folder);
            self.write_temporaries(&mut pending, &mut staging)?;
            pending = self.commit_all(pending)?;
        }
        Ok(())
    }

    /// Every build locks in the order of the names, so no two wait for each other.
    fn lock_outputs(&self, outputs: &[PlannedOutput]) -> Result<Vec<CacheLock>> {
        let mut locks = Vec::new();
        if self.folder.is_dry_run {
            return Ok(locks);
        }
        let receipts = &self.folder.receipts;
        for name in BTreeSet::from_iter(outputs.iter().map(PlannedOutput::name)) {
            let key = receipts.key(name)?;
            // A cache that cannot be written still serves its results, without the lock.
            if let Ok(lock) = receipts.store.lock(key, || (self.on_wait)(name)) {
                locks.push(lock);
            }
        }
        Ok(locks)
    }

    fn write_temporaries(&self, pending: &mut [Replacement], staging: &mut Staging) -> Result<()> {
        for replacement in pending.iter_mut() {
            replacement
                .name_temporaries(staging)
                .with_context(|| replacement.failure())?;
        }
        let files: Vec<TargetFile> = pending.iter().flat_map(Replacement::targets).collect();
        if files.is_empty() {
            return Ok(());
        }
        let written = write_files(self.evaluator, &files, self.progress);
        // A source that changed is the better explanation of any failure to read it.
        (self.require_unchanged)().with_context(|| files[0].failure.clone())?;
        written
    }

    /// Returns the replacements that must be written again.
    fn commit_all<'r>(&self, replacements: Vec<Replacement<'r>>) -> Result<Vec<Replacement<'r>>> {
        let folder = self.folder;
        let mut committed = Vec::new();
        let mut overtaken = Vec::new();
        let mut replaced_files = Vec::new();
        let mut outcome = Ok(());
        for mut replacement in replacements {
            match replacement.commit(&mut replaced_files) {
                Ok(true) => committed.push(replacement.receipt),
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
        let files = committed.iter_mut().flat_map(|receipt| &mut receipt.files);
        let without_sums: Vec<_> = files
            .filter(|file| folder.wants_sums() && file.sha256.is_none())
            .collect();
        self.evaluator.pool.install(|| {
            replaced_files.into_par_iter().for_each(drop);
            without_sums.into_par_iter().try_for_each(|file| {
                file.sha256 = Some(sha256(&folder.path(&file.name))?);
                anyhow::Ok(())
            })
        })?;
        for receipt in committed {
            folder.receipts.put(&receipt)?;
            folder.note_published(receipt);
        }
        outcome.map(|()| overtaken)
    }
}
