//! Puts files into the output folder: whole, by rename, and only when they differ from what is there.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use tempfile::NamedTempFile;

use super::{assemble, guard};
use crate::digest::{Digest, sha256};
use crate::engine::inputs::content::Content;
use crate::engine::report::Activity;
use crate::engine::{Event, Inputs, Session};
use crate::onnx::FilePlan;
use crate::scratch;
use crate::store::{RecordKind, Stamp, boot_id};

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

impl Receipt {
    pub fn sums(&self) -> impl Iterator<Item = (String, Option<String>)> {
        self.files
            .iter()
            .map(|file| (file.name.clone(), file.sha256.clone()))
    }
}

/// The output whose graph reads a data file.
#[derive(Serialize, Deserialize)]
struct Reader {
    output: String,
}

pub struct Publisher<'a> {
    session: &'a Session<'a>,
    inputs: &'a Inputs,
}

impl<'a> Publisher<'a> {
    /// Clears what killed builds left beside the outputs called `names`.
    pub fn new(
        session: &'a Session,
        inputs: &'a Inputs,
        names: impl Iterator<Item = String>,
    ) -> Self {
        let out = session.out;
        if !session.options.dry_run
            && let Some(_folder) = lock_folder(out)
        {
            let folders: BTreeSet<PathBuf> = names
                .map(|name| out.join(name).with_file_name(""))
                .chain([out.to_path_buf()])
                .collect();
            folders.iter().for_each(|folder| scratch::sweep(folder));
        }
        Self { session, inputs }
    }

    /// The receipt of an output, if its files are still as it says.
    pub fn intact(&self, name: &str) -> Option<Receipt> {
        self.receipt(name)
            .filter(|receipt| receipt.files.iter().all(|file| self.is_untouched(file)))
    }

    /// `plan` gives the files of the output `name`, itself first. It is not called if `subject` is there already.
    pub fn publish(
        &self,
        name: &str,
        subject: Digest,
        content: Option<Content>,
        plan: impl FnOnce() -> Result<Vec<(String, FilePlan)>>,
    ) -> Result<Receipt> {
        let (session, wants_sums) = (self.session, self.session.recipe.publish.needs_sums());
        let is_current = |receipt: &Receipt| {
            receipt.subject == subject
                && receipt.boot == boot_id()
                && receipt
                    .files
                    .iter()
                    .all(|file| file.sha256.is_some() || !wants_sums)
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
            let _lock = session
                .store
                .lock(key, || {
                    session.observer.notify(Event::Waiting { task: name })
                })
                .ok();
            let earlier = self.receipt(name);
            let mut files = self.survey(&plans, earlier.as_ref());
            if !self.replace(&plans, &mut files, content)? {
                files
                    .iter_mut()
                    .for_each(|file| (file.is_new, file.sha256) = (true, None));
                self.replace(&plans, &mut files, content)?;
            }
            self.remove_stale(earlier.iter().flat_map(|receipt| &receipt.files), &files)?;
            for file in &files[1..] {
                let _ = session.store.put_record(
                    RecordKind::Outputs,
                    self.reader_key(&file.name)?,
                    &Reader {
                        output: name.to_owned(),
                    },
                );
            }
            for file in files
                .iter_mut()
                .filter(|file| wants_sums && file.sha256.is_none())
            {
                file.sha256 = Some(sha256(&self.path(&file.name))?);
            }
            let receipt = Receipt {
                subject,
                boot: boot_id().to_owned(),
                files,
            };
            let _ = session.store.put_record(RecordKind::Outputs, key, &receipt);
            anyhow::Ok(receipt)
        };
        deliver().with_context(|| format!("cannot publish {}", self.path(name).display()))
    }

    /// Marks the files that must be written.
    fn survey(&self, plans: &[(String, FilePlan)], earlier: Option<&Receipt>) -> Vec<Delivered> {
        let survey = |(name, plan): &(String, FilePlan)| {
            let fingerprint = assemble::fingerprint(plan);
            let files = earlier
                .filter(|receipt| receipt.boot == boot_id())
                .into_iter()
                .flat_map(|receipt| &receipt.files);
            let known = { files }.find(|file| file.name == *name && self.is_untouched(file));
            let stamp = Stamp::of(&self.path(name)).ok();
            let is_same = known.map_or_else(
                || assemble::is_same(plan, &self.path(name)),
                |file| file.fingerprint == fingerprint,
            );
            let sha256 = known
                .filter(|_| is_same)
                .and_then(|file| file.sha256.clone());
            Delivered {
                name: name.clone(),
                bytes: plan.length,
                sha256,
                fingerprint,
                stamp,
                is_new: !is_same,
            }
        };
        plans.iter().map(survey).collect()
    }

    /// Returns false, having changed nothing, if another build has meanwhile replaced a file that was to stay.
    fn replace(
        &self,
        plans: &[(String, FilePlan)],
        files: &mut [Delivered],
        content: Option<Content>,
    ) -> Result<bool> {
        let has_new_data = files[1..].iter().any(|file| file.is_new);
        files[0].is_new |= has_new_data;
        if !files[0].is_new {
            return Ok(true);
        }
        let write = || self.write_new(plans, files, content);
        let written = content.map_or_else(write, |content| {
            content.source.while_unchanged(self.session, write)
        })?;

        // Freeing a large file takes time. Held open, it is freed after the folder's lock is.
        let paths = files
            .iter()
            .filter(|file| file.is_new && cfg!(unix))
            .map(|file| self.path(&file.name));
        let _old: Vec<File> = paths
            .filter(|path| path.is_file())
            .flat_map(File::open)
            .collect();
        let _folder = lock_folder(self.session.out);
        if !files
            .iter()
            .all(|file| file.is_new || self.is_untouched(file))
        {
            return Ok(false);
        }
        // A graph must never meet another build's data. So it goes away before its data changes, and comes back last.
        let readers = files[1..]
            .iter()
            .filter(|file| file.is_new)
            .filter_map(|file| self.other_reader(&file.name));
        for graph in readers
            .chain(has_new_data.then(|| files[0].name.clone()))
            .map(|name| self.path(&name))
        {
            if graph.symlink_metadata().is_ok() {
                fs_err::remove_file(graph)?;
            }
        }
        for (index, temporary) in written.into_iter().rev() {
            let file = temporary
                .persist(self.path(&files[index].name))
                .map_err(|refused| refused.error)?;
            files[index].stamp = Some(Stamp::from(&file.metadata()?));
        }
        Ok(true)
    }

    /// Returns each temporary file with its place in `files`.
    fn write_new(
        &self,
        plans: &[(String, FilePlan)],
        files: &[Delivered],
        content: Option<Content>,
    ) -> Result<Vec<(usize, NamedTempFile)>> {
        let activity = Activity::start(self.session.observer, format!("writing {}", files[0].name));
        let (total, mut done) = (
            files
                .iter()
                .filter(|file| file.is_new)
                .map(|file| file.bytes)
                .sum(),
            0,
        );
        let mut written = Vec::new();
        for (index, (name, plan)) in plans
            .iter()
            .enumerate()
            .filter(|(index, _)| files[*index].is_new)
        {
            let folder = self.path(name).with_file_name("");
            fs_err::create_dir_all(&folder)?;
            assemble::release_memory(&self.path(name));
            // Its lock tells other builds that the file is no leftover. None of them sweeps before it is taken.
            let mut temporary = {
                let _folder = lock_folder(self.session.out);
                scratch::file_in(&folder).inspect(|temporary| _ = temporary.as_file().try_lock())?
            };
            assemble::write(plan, content, temporary.as_file_mut(), |bytes| {
                done += bytes;
                activity.progress(done, total);
            })?;
            written.push((index, temporary));
        }
        Ok(written)
    }

    /// A graph that qbuild published under another name, and that still reads this data file.
    fn other_reader(&self, data_file: &str) -> Option<String> {
        let Reader { output } = self
            .session
            .record(RecordKind::Outputs, self.reader_key(data_file).ok()?)?;
        self.intact(&output)
            .is_some_and(|receipt| receipt.files[1..].iter().any(|file| file.name == data_file))
            .then_some(output)
    }

    fn reader_key(&self, data_file: &str) -> Result<Digest> {
        Ok(Digest::of_json(&("reader", self.key(data_file)?))?)
    }

    /// Removes data files that the output no longer has, if they are as qbuild left them and nothing now reads them.
    fn remove_stale<'r>(
        &self,
        earlier: impl Iterator<Item = &'r Delivered>,
        files: &[Delivered],
    ) -> Result<()> {
        for old in earlier
            .filter(|old| files.iter().all(|file| file.name != old.name) && self.is_untouched(old))
        {
            let path = self.path(&old.name);
            let is_source = self
                .inputs
                .sources()
                .flat_map(|source| &source.paths)
                .any(|source| guard::is_same_place(source, &path));
            if !is_source
                && !guard::is_claimed_elsewhere(
                    self.session.recipe,
                    self.inputs,
                    &old.name,
                    &files[0].name,
                )
            {
                fs_err::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn receipt(&self, name: &str) -> Option<Receipt> {
        self.session
            .record(RecordKind::Outputs, self.key(name).ok()?)
    }

    fn is_untouched(&self, file: &Delivered) -> bool {
        let metadata = self.path(&file.name).symlink_metadata();
        metadata.is_ok_and(|metadata| Some(Stamp::from(&metadata)) == file.stamp)
    }

    /// The same for every spelling of the output folder.
    fn key(&self, name: &str) -> Result<Digest> {
        let folder = guard::real_folder(self.session.out);
        Ok(Digest::of_json(&(folder.to_string_lossy(), name))?)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.session.out.join(name)
    }
}

/// Orders the renames of builds that share an output folder, whatever their caches. Some file systems cannot lock a folder.
fn lock_folder(path: &Path) -> Option<File> {
    File::open(path).ok().filter(|folder| folder.lock().is_ok())
}
