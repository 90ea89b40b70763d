//! Removes from the output folder what a recipe no longer builds, or notes it as stale.
//!
//! Models and `[files]` may be the last copy of something, so they go only on request. What merely
//! accompanies them goes unasked.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::Result;

use super::condition::{Condition, file_condition};
use super::findings::Staleness;
use super::guard::place_fault;
use super::inventory::Inventory;
use super::listings::is_still_true;
use super::record::OutputKind;
use crate::digest::Digest;
use crate::paths::{PathResolver, real_folder};
use crate::store::Stamp;

/// What a build may remove.
#[derive(Clone, Copy, PartialEq)]
pub enum Removal {
    /// Only unused data files, because the build has failed.
    DataOnly,
    Usual,
    /// Models and `[files]` too.
    Prune,
}

impl Inventory<'_> {
    /// Deals with the recipe's former models and `[files]`, and with data files that nothing reads.
    pub fn tidy_models(&mut self, built: &BTreeSet<String>, removal: Removal) -> Result<()> {
        self.forget_sources();
        let live_files = self.identities(built);
        for name in self.abandon(built, &[OutputKind::Model, OutputKind::File]) {
            self.retire(&name, removal == Removal::Prune, removal, &live_files)?;
        }
        self.tidy_data_files(removal, &live_files)
    }

    /// Deals with the recipe's former companions and config. They stay while a former model may need them.
    pub fn tidy_companions(&mut self, built: &BTreeSet<String>, removal: Removal) -> Result<()> {
        let live_files = self.identities(built);
        let has_former_model = self.outputs.values().any(|output| {
            let record = &output.record;
            record.is_abandoned && record.kind == OutputKind::Model && self.is_own(output)
        });
        let should_go = removal != Removal::DataOnly && !has_former_model;
        for name in self.abandon(built, &[OutputKind::Companion, OutputKind::Config]) {
            self.retire(&name, should_go, removal, &live_files)?;
        }
        Ok(())
    }

    /// Deals with the sums, or the manifests, that the recipe no longer asks for. They go once they are wrong.
    pub fn tidy_listings(
        &mut self,
        kind: OutputKind,
        built: &BTreeSet<String>,
        removal: Removal,
    ) -> Result<()> {
        let live_files = self.identities(built);
        for name in self.abandon(built, &[kind]) {
            let should_go = removal == Removal::Prune || !is_still_true(self, &name, kind);
            self.retire(&name, should_go, removal, &live_files)?;
        }
        Ok(())
    }

    /// Notes how the outputs that this run did not publish differ from what a build would write.
    /// `origin_of` is `None` for a name that is no step's output, and where it cannot tell.
    pub fn compare_origins(&mut self, origin_of: &mut dyn FnMut(&str) -> Option<Digest>) {
        let owner = &self.folder.owner;
        for (name, output) in &mut self.outputs {
            let record = &mut output.record;
            if output.is_published {
                if record.kind == OutputKind::Model {
                    record.origin = origin_of(name);
                }
                continue;
            }
            let is_own = record.recipes.contains(&owner.id);
            let why = if !is_own && owner.others_among(&record.recipes).is_empty() {
                Staleness::UnknownRecipe
            } else if record.is_abandoned {
                continue;
            } else if output.condition == Condition::Changed {
                Staleness::Changed
            } else if is_own
                && let Some(then) = record.origin
                && origin_of(name).is_some_and(|now| now != then)
            {
                Staleness::Outdated
            } else {
                continue;
            };
            self.folder.note_stale(why, record.file_names());
        }
    }

    pub(super) fn remove_output(&mut self, name: &str) -> Result<()> {
        self.outputs.remove(name);
        self.remove_file(name, &HashSet::new())
    }

    /// A former output that the recipe now reads has become the user's.
    fn forget_sources(&mut self) {
        let only_own = BTreeSet::from([self.folder.owner.id.clone()]);
        self.outputs.retain(|name, output| {
            output.is_published
                || output.record.recipes != only_own
                || !(self.is_source)(&self.folder.path(name))
        });
    }

    /// Marks the recipe's outputs of these kinds that it no longer builds, and returns their names.
    /// One that another recipe builds too is left to that.
    fn abandon(&mut self, built: &BTreeSet<String>, kinds: &[OutputKind]) -> Vec<String> {
        let owner = &self.folder.owner;
        let mut abandoned = Vec::new();
        for (name, output) in &mut self.outputs {
            let record = &mut output.record;
            if !kinds.contains(&record.kind) {
                continue;
            }
            let others = owner.others_among(&record.recipes);
            if built.contains(name) {
                // It is this recipe's, also if the targets left it out or it was written under another id.
                if others.is_empty() {
                    record.recipes = BTreeSet::from([owner.id.clone()]);
                    record.is_abandoned = false;
                }
            } else if !record.recipes.contains(&owner.id) {
                continue;
            } else if others.is_empty() {
                record.is_abandoned = true;
                abandoned.push(name.clone());
            } else {
                record.recipes = others;
            }
        }
        abandoned
    }

    /// Removes an abandoned output if it should go and is as qbuild left it, and else says why it stays.
    fn retire(
        &mut self,
        name: &str,
        should_go: bool,
        removal: Removal,
        live_files: &HashSet<FileIdentity>,
    ) -> Result<()> {
        let output = &self.outputs[name];
        let is_pruning = removal == Removal::Prune;
        let is_proven = match output.condition {
            Condition::Intact => true,
            Condition::SeemsIntact => is_pruning,
            Condition::Changed | Condition::Missing => false,
        };
        if should_go && is_proven {
            self.remove_file(name, live_files)?;
        } else if is_pruning {
            let names = output.record.file_names();
            self.folder.note_stale(Staleness::Forgotten, names);
        } else {
            let why = match output.condition {
                Condition::Changed => Staleness::Kept,
                _ => Staleness::NoLongerBuilt,
            };
            self.folder.note_stale(why, output.record.file_names());
            return Ok(());
        }
        self.outputs.remove(name);
        Ok(())
    }

    fn tidy_data_files(
        &mut self,
        removal: Removal,
        live_files: &HashSet<FileIdentity>,
    ) -> Result<()> {
        let outputs = self.outputs.values();
        let mut explained: HashSet<String> = outputs
            .flat_map(|output| output.record.file_names())
            .map(str::to_owned)
            .collect();
        for (name, mut contents) in std::mem::take(&mut self.former_data) {
            if !explained.insert(name.clone()) || !self.is_spare(&name) {
                continue;
            }
            let path = self.folder.path(&name);
            let is_unchanged = contents
                .iter()
                .any(|file| file_condition(&path, file, self.sha256_of) > Condition::Changed);
            if is_unchanged && !self.has_reader(&name) {
                self.remove_file(&name, live_files)?;
            } else if removal == Removal::Prune {
                self.folder
                    .note_stale(Staleness::Forgotten, [name.as_str()]);
            } else {
                self.folder.note_stale(Staleness::Kept, [name.as_str()]);
                contents.dedup_by_key(|file| file.digest);
                self.former_data.insert(name, contents);
            }
        }
        for name in self.folder.present_data_names() {
            if !explained.contains(&name) && self.is_spare(&name) && !self.has_reader(&name) {
                self.folder
                    .note_stale(Staleness::UnusedData, [name.as_str()]);
            }
        }
        Ok(())
    }

    /// Whether there is such a file, and the run does not read it.
    fn is_spare(&self, name: &str) -> bool {
        let path = self.folder.path(name);
        path.is_file() && !(self.is_source)(&path)
    }

    /// In a dry run, a graph that would be removed is still there.
    fn has_reader(&self, data_file: &str) -> bool {
        let folder = self.folder;
        let readers = folder.readers.of(&folder.receipts, data_file);
        readers.iter().any(|graph| !folder.has_removed(graph))
    }

    /// The files of all that the recipe builds.
    fn identities(&self, built: &BTreeSet<String>) -> HashSet<FileIdentity> {
        let outputs = built.iter().filter_map(|name| self.outputs.get(name));
        outputs
            .flat_map(|output| output.record.file_names())
            .filter_map(|name| FileIdentity::of(&self.folder.path(name)))
            .collect()
    }

    /// Where letter case does not count, or a folder is a link, a former name may lead to a live file.
    fn remove_file(&self, name: &str, live_files: &HashSet<FileIdentity>) -> Result<()> {
        let out = self.folder.receipts.out;
        let path = self.folder.path(name);
        let real_path = PathResolver::default().file(&path);
        let is_live = FileIdentity::of(&path).is_some_and(|file| live_files.contains(&file));
        if is_live || place_fault(&real_folder(out), &real_path).is_some() {
            return Ok(());
        }
        self.folder.note_removed(name);
        if self.folder.is_dry_run {
            return Ok(());
        }
        fs_err::remove_file(&path)?;
        // Folders go with their last file.
        for folder in Path::new(name).ancestors().skip(1) {
            if folder == Path::new("") || std::fs::remove_dir(out.join(folder)).is_err() {
                break;
            }
        }
        Ok(())
    }
}

#[derive(PartialEq, Eq, Hash)]
struct FileIdentity {
    device: u64,
    inode: u64,
}

impl FileIdentity {
    fn of(path: &Path) -> Option<Self> {
        let Stamp { device, inode, .. } = Stamp::of(path).ok()?;
        Some(Self { device, inode })
    }
}
