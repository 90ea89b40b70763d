//! Keeps the output folder's sums and manifest true of the outputs of every recipe that asks for them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::checksums::{Checksums, checksum_text, read_checksums};
use super::condition::Condition;
use super::findings::Staleness;
use super::inventory::{Inventory, line_for_bytes};
use super::manifest::{FileSum, Manifest, ManifestEntry, Provenance};
use super::record::OutputKind;

/// The sums of an output's files, by name.
type FileSums = BTreeMap<String, FileSum>;

/// Says how an output that this run published came about.
pub type ProvenanceOf<'a> = &'a dyn Fn(&str) -> Result<Provenance>;

/// Sums or a manifest, and the recipes whose outputs it lists.
struct Listing {
    name: String,
    recipes: BTreeSet<String>,
}

impl Inventory<'_> {
    /// Writes the recipe's own list, if it has one. Those of other recipes follow, since this build may
    /// have replaced a file that they list.
    pub fn write_checksums(&mut self, own: Option<&str>) -> Result<()> {
        for listing in self.listings(OutputKind::Checksums, own) {
            let mut sums = Checksums::new();
            for (name, files) in self.sums_for(&listing)? {
                if self.outputs[&name].record.kind != OutputKind::Checksums {
                    sums.extend(files.into_iter().map(|(name, sum)| (name, sum.sha256)));
                }
            }
            self.note_dropped_sums(&listing.name);
            self.write_listing(OutputKind::Checksums, listing, &checksum_text(&sums))?;
        }
        Ok(())
    }

    /// An output that this run did not publish keeps its entry, if that is of the recorded files.
    pub fn write_manifests(
        &mut self,
        own: Option<&str>,
        provenance_of: ProvenanceOf,
    ) -> Result<()> {
        for listing in self.listings(OutputKind::Manifest, own) {
            let mut earlier = Manifest::read(&self.folder.path(&listing.name)).unwrap_or_default();
            let mut manifest = Manifest::default();
            for (name, files) in self.sums_for(&listing)? {
                let provenance = match earlier.outputs.remove(&name) {
                    _ if self.outputs[&name].is_published => provenance_of(&name)?,
                    Some(entry) if entry.files == files => entry.provenance,
                    _ => {
                        let names = files.keys().map(String::as_str);
                        self.folder.note_stale(Staleness::Unlisted, names);
                        continue;
                    }
                };
                let entry = ManifestEntry { files, provenance };
                manifest.outputs.insert(name, entry);
            }
            self.write_listing(OutputKind::Manifest, listing, &manifest.to_text()?)?;
        }
        Ok(())
    }

    fn listings(&self, kind: OutputKind, own: Option<&str>) -> Vec<Listing> {
        let mut recipes_by_name: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for (name, output) in &self.outputs {
            let record = &output.record;
            let is_kept_up = !record.is_abandoned && output.condition == Condition::Intact;
            if record.kind == kind && (is_kept_up || own == Some(name)) {
                recipes_by_name.insert(name.clone(), record.recipes.clone());
            }
        }
        if let Some(name) = own {
            let recipes = recipes_by_name.entry(name.to_owned()).or_default();
            recipes.insert(self.folder.owner.id.clone());
        }
        let listings = recipes_by_name.into_iter();
        listings
            .map(|(name, recipes)| Listing { name, recipes })
            .collect()
    }

    /// The outputs that a listing covers, each with the sums that its files had when qbuild wrote them.
    /// A check of a damaged output must fail, so its sum is never worked out anew.
    fn sums_for(&mut self, listing: &Listing) -> Result<BTreeMap<String, FileSums>> {
        let mut sums = BTreeMap::new();
        for (name, output) in &mut self.outputs {
            let record = &mut output.record;
            let is_shared = record.kind == OutputKind::Config || record.recipes.is_empty();
            let is_covered = is_shared || !record.recipes.is_disjoint(&listing.recipes);
            if !is_covered || record.is_abandoned || record.kind == OutputKind::Manifest {
                continue;
            }
            let mut files = FileSums::new();
            for file in &mut record.files {
                if file.sha256.is_none() && output.condition == Condition::Intact {
                    file.sha256 = Some((self.sha256_of)(&self.folder.path(&file.name))?);
                }
                if let Some(sha256) = file.sha256.clone() {
                    let bytes = file.bytes;
                    files.insert(file.name.clone(), FileSum { bytes, sha256 });
                }
            }
            if files.len() == record.files.len() {
                sums.insert(name.clone(), files);
            } else if *name != listing.name {
                self.folder
                    .note_stale(Staleness::Unlisted, record.file_names());
            }
        }
        Ok(sums)
    }

    fn note_dropped_sums(&self, list: &str) {
        let mut dropped = read_checksums(&self.folder.path(list));
        for output in self.outputs.values() {
            for name in output.record.file_names() {
                dropped.remove(name);
            }
        }
        let names = dropped.keys().map(String::as_str).filter(|name| {
            !self.former_data.contains_key(*name) && self.folder.path(name).is_file()
        });
        self.folder.note_stale(Staleness::Unrecorded, names);
    }

    fn write_listing(&mut self, kind: OutputKind, listing: Listing, text: &str) -> Result<()> {
        let mut line = line_for_bytes(kind, &listing.name, text.as_bytes());
        line.recipes = listing.recipes;
        self.write(line, text.as_bytes())
    }
}

/// Whether each sum that a listing has is that of a file in the folder.
pub(super) fn is_still_true(inventory: &Inventory, name: &str, kind: OutputKind) -> bool {
    let path = inventory.folder.path(name);
    let mut listed = Checksums::new();
    if kind == OutputKind::Checksums {
        listed = read_checksums(&path);
    } else if let Ok(manifest) = Manifest::read(&path) {
        listed.extend(manifest.into_files().map(|(name, sum)| (name, sum.sha256)));
    }
    for output in inventory.outputs.values() {
        for file in &output.record.files {
            if listed.get(&file.name) == file.sha256.as_ref() {
                listed.remove(&file.name);
            }
        }
    }
    listed.is_empty()
}
