//! Puts files into the output folder: whole, by rename, and only when they differ from what is there.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::content::Content;
use super::report::Activity;
use super::{Event, Inputs, Session, assemble, guard};
use crate::digest::Digest;
use crate::onnx::FilePlan;
use crate::scratch;
use crate::store::{Shelf, Stamp, boot_id};

/// What one output looked like when qbuild last wrote or checked it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Receipt {
    /// Identifies the result and its layout.
    subject: Digest,
    boot: String,
    /// The output itself, then its data files.
    pub files: Vec<Delivered>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Delivered {
    pub name: String,
    pub bytes: u64,
    pub sha256: Option<String>,
    fingerprint: Digest,
    /// `None` in a dry run.
    stamp: Option<Stamp>,
    #[serde(skip)]
    pub is_new: bool,
}

pub struct Publisher<'a> {
    session: &'a Session<'a>,
    inputs: &'a Inputs,
    /// A shared lock on the output folder, which tells other builds that temporary files there are in use.
    presence: OnceLock<Option<File>>,
}

impl<'a> Publisher<'a> {
    /// Clears what killed builds left beside the outputs called `names`.
    pub fn new(session: &'a Session, inputs: &'a Inputs, names: impl Iterator<Item = String>) -> Self {
        let out = &session.options.out;
        if !session.options.dry_run
            && let Ok(folder) = File::open(out)
            && folder.try_lock().is_ok()
        {
            let folders: BTreeSet<PathBuf> =
                names.map(|name| out.join(name).with_file_name("")).chain([out.clone()]).collect();
            folders.iter().for_each(|folder| scratch::sweep(folder));
        }
        Self { session, inputs, presence: OnceLock::new() }
    }

    /// The receipt of an output, if its files are still as it says.
    fn intact(&self, name: &str) -> Option<Receipt> {
        self.receipt(name).filter(|receipt| receipt.files.iter().all(|file| self.is_untouched(file)))
    }

    /// What qbuild last published under a name, if a file is still there.
    pub fn last_receipt(&self, name: &str) -> Option<Receipt> {
        self.receipt(name).filter(|_| self.path(name).exists())
    }

    /// `plan` gives the files of the output `name`, itself first. It is not called if `subject` is there already.
    pub fn publish(
        &self,
        name: &str,
        subject: Digest,
        content: Option<Content>,
        plan: impl FnOnce() -> Result<Vec<(String, FilePlan)>>,
    ) -> Result<Receipt> {
        let (session, wants_sums) = (self.session, self.session.recipe.publish.checksums.is_some());
        let is_current = |receipt: &Receipt| {
            receipt.subject == subject
                && receipt.boot == boot_id()
                && receipt.files.iter().all(|file| file.sha256.is_some() || !wants_sums)
        };
        if let Some(receipt) = self.intact(name).filter(is_current) {
            return Ok(receipt);
        }
        let deliver = || {
            let plans = plan()?;
            if session.options.dry_run {
                return Ok(Receipt {
                    subject,
                    boot: String::new(),
                    files: self.survey(&plans, self.receipt(name).as_ref()),
                });
            }
            // A cache that cannot be written still serves its results, without the lock and the receipt.
            let key = self.key(name)?;
            let lock = session.store.lock(key, || session.observer.notify(Event::Waiting { task: name })).ok();
            let earlier = self.receipt(name);
            let mut files = self.survey(&plans, earlier.as_ref());
            self.replace(&plans, &mut files, content)?;
            self.remove_stale(earlier.iter().flat_map(|receipt| &receipt.files), &files)?;
            for file in files.iter_mut().filter(|file| wants_sums && file.sha256.is_none()) {
                file.sha256 = Some(assemble::sha256(&self.path(&file.name))?);
            }
            let receipt = Receipt { subject, boot: boot_id().to_owned(), files };
            lock.map_or(Ok(()), |_lock| session.store.put_record(Shelf::Outputs, key, &receipt))?;
            anyhow::Ok(receipt)
        };
        deliver().with_context(|| format!("cannot publish {}", self.path(name).display()))
    }

    /// Marks the files that must be written.
    fn survey(&self, plans: &[(String, FilePlan)], earlier: Option<&Receipt>) -> Vec<Delivered> {
        let survey = |(name, plan): &(String, FilePlan)| {
            let fingerprint = assemble::fingerprint(plan);
            let files =
                earlier.filter(|receipt| receipt.boot == boot_id()).into_iter().flat_map(|receipt| &receipt.files);
            let known = { files }.find(|file| file.name == *name && self.is_untouched(file));
            let stamp = Stamp::of(&self.path(name)).ok();
            let is_same =
                known.map_or_else(|| assemble::is_same(plan, &self.path(name)), |file| file.fingerprint == fingerprint);
            let sha256 = known.filter(|_| is_same).and_then(|file| file.sha256.clone());
            Delivered { name: name.clone(), bytes: plan.length, sha256, fingerprint, stamp, is_new: !is_same }
        };
        plans.iter().map(survey).collect()
    }

    fn replace(&self, plans: &[(String, FilePlan)], files: &mut [Delivered], content: Option<Content>) -> Result<()> {
        // A graph must never meet another build's data. So it goes away before its data changes, and comes back last.
        let has_new_data = files[1..].iter().any(|file| file.is_new);
        files[0].is_new |= has_new_data;
        if !files[0].is_new {
            return Ok(());
        }
        fs_err::create_dir_all(&self.session.options.out)?;
        self.presence
            .get_or_init(|| File::open(&self.session.options.out).ok().filter(|folder| folder.lock_shared().is_ok()));
        let activity = Activity::start(self.session.observer, format!("writing {}", files[0].name));
        let (total, mut done) = (files.iter().filter(|file| file.is_new).map(|file| file.bytes).sum(), 0);
        let mut write_all = || {
            let new = plans.iter().zip(files.iter()).enumerate().filter(|(_, (_, file))| file.is_new);
            let write = |(index, ((name, plan), _)): (usize, (&(String, FilePlan), _))| {
                let progress = |bytes| {
                    done += bytes;
                    activity.progress(done, total);
                };
                Ok((index, assemble::write(plan, content, &self.path(name).with_file_name(""), progress)?))
            };
            new.map(write).collect::<Result<Vec<_>>>()
        };
        let written = match content {
            Some(content) => content.source.while_unchanged(self.session, write_all)?,
            None => write_all()?,
        };
        let graph = self.path(&files[0].name);
        if has_new_data && graph.symlink_metadata().is_ok() {
            fs_err::remove_file(graph)?;
        }
        for (index, temporary) in written.into_iter().rev() {
            let file = temporary.persist(self.path(&files[index].name)).map_err(|refused| refused.error)?;
            files[index].stamp = Some(Stamp::from(&file.metadata()?));
        }
        Ok(())
    }

    /// Removes data files that the output no longer has, if they are as qbuild left them and nothing now reads them.
    fn remove_stale<'r>(&self, earlier: impl Iterator<Item = &'r Delivered>, files: &[Delivered]) -> Result<()> {
        for old in earlier.filter(|old| files.iter().all(|file| file.name != old.name) && self.is_untouched(old)) {
            let path = self.path(&old.name);
            if !self.inputs.sources().flat_map(|source| &source.paths).any(|source| guard::is_same_place(source, &path))
            {
                fs_err::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn receipt(&self, name: &str) -> Option<Receipt> {
        self.session.record(Shelf::Outputs, self.key(name).ok()?)
    }

    fn is_untouched(&self, file: &Delivered) -> bool {
        let metadata = self.path(&file.name).symlink_metadata();
        metadata.is_ok_and(|metadata| Some(Stamp::from(&metadata)) == file.stamp)
    }

    /// The same for every spelling of the output folder.
    fn key(&self, name: &str) -> Result<Digest> {
        let folder = guard::real_folder(&self.session.options.out);
        Ok(Digest::of_json(&(folder.to_string_lossy(), name))?)
    }

    fn path(&self, name: &str) -> PathBuf {
        Path::join(&self.session.options.out, name)
    }
}
