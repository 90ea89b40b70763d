//! Measuring, checking and shrinking the cache.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use fs_err as fs;
use rayon::prelude::*;
use serde::Serialize;

use super::records::Holds;
use super::{Layout, RecordKind, Store, open_lock, records};
use crate::digest::Digest;
use crate::scratch;

#[derive(Default, Serialize)]
pub struct Usage {
    pub results: usize,
    pub blobs: usize,
    pub bytes: u64,
}

struct Entry {
    name: Digest,
    path: PathBuf,
    bytes: u64,
    used: SystemTime,
}

impl Store {
    pub fn usage(&self) -> Result<Usage> {
        usage(&self.layout)
    }

    /// Reads everything. What is damaged is removed, and returned as messages.
    pub fn verify(&self) -> Result<Vec<String>> {
        let check = |blob: Entry| self.open_blob(blob.name).err().map(|fault| (blob, fault));
        let damaged: Vec<(Entry, anyhow::Error)> = blobs(&self.layout)?
            .into_par_iter()
            .filter_map(check)
            .collect();
        let (mut faults, mut reported) = (Vec::new(), HashSet::new());
        for (blob, fault) in damaged {
            fs::remove_file(blob.path)?;
            reported.insert(blob.name);
            faults.push(fault);
        }
        for shelf in RecordKind::ALL {
            for record in entries(&self.layout.shelf(shelf))? {
                let holds = self
                    .record::<Holds>(shelf, record.name)
                    .map_err(|fault| faults.push(fault))
                    .ok()
                    .flatten();
                let missing: Vec<Digest> = holds
                    .filter(|holds| !holds.borrowed)
                    .unwrap_or_default()
                    .blobs
                    .into_iter()
                    .filter(|blob| !self.layout.blob(*blob).exists())
                    .collect();
                if !missing.is_empty() {
                    fs::remove_file(record.path)?;
                }
                faults.extend(
                    missing
                        .into_iter()
                        .filter(|blob| reported.insert(*blob))
                        .map(|blob| self.damaged(blob)),
                );
            }
        }
        Ok(faults.iter().map(ToString::to_string).collect())
    }

    /// Keeps the most recently used records that fit `max_bytes` and `max_age`, with their blobs, and removes
    /// all else. It waits for running builds. Returns the usage before and after.
    pub fn collect_garbage(
        folder: &Path,
        max_bytes: u64,
        max_age: Duration,
        on_wait: impl FnOnce(),
    ) -> Result<[Usage; 2]> {
        let layout = Layout::new(folder);
        if !layout.root().exists() {
            return Ok(Default::default());
        }
        let presence = open_lock(&layout.presence())?;
        if presence.try_lock().is_err() {
            on_wait();
            presence.lock()?;
        }
        let (before, blobs) = (usage(&layout)?, blobs(&layout)?);
        let sizes: HashMap<Digest, u64> =
            blobs.iter().map(|blob| (blob.name, blob.bytes)).collect();
        let mut records = all_records(&layout)?;
        records.sort_by_key(|record| std::cmp::Reverse(record.used));

        let (mut kept, mut total, mut is_full) = (HashSet::new(), 0, false);
        for record in records {
            let holds: Option<Holds> = records::decode(record.name, &fs::read(&record.path)?);
            let is_damaged = holds.is_none();
            let new: HashSet<Digest> = holds
                .unwrap_or_default()
                .blobs
                .into_iter()
                .filter(|blob| !kept.contains(blob))
                .collect();
            let blob_bytes: u64 = new.iter().filter_map(|blob| sizes.get(blob)).sum();
            let fits = total + record.bytes + blob_bytes <= max_bytes;
            // Once one result is too large, older ones go too. Records without blobs cost next to nothing.
            is_full |= !fits;
            if is_damaged
                || !fits
                || is_full && blob_bytes > 0
                || record.used.elapsed().is_ok_and(|age| age > max_age)
            {
                fs::remove_file(&record.path)?;
            } else {
                total += record.bytes + blob_bytes;
                kept.extend(new);
            }
        }
        let unused = blobs.into_iter().filter(|blob| !kept.contains(&blob.name));
        unused
            .chain(entries(&layout.locks())?)
            .try_for_each(|entry| fs::remove_file(entry.path))?;
        scratch::sweep(&layout.scratch());
        Ok([before, usage(&layout)?])
    }
}

fn usage(layout: &Layout) -> Result<Usage> {
    let blobs = blobs(layout)?;
    let bytes = blobs
        .iter()
        .chain(&all_records(layout)?)
        .map(|entry| entry.bytes)
        .sum();
    Ok(Usage {
        results: entries(&layout.shelf(RecordKind::Actions))?.len(),
        blobs: blobs.len(),
        bytes,
    })
}

fn all_records(layout: &Layout) -> Result<Vec<Entry>> {
    let shelves = RecordKind::ALL.map(|shelf| entries(&layout.shelf(shelf)));
    Ok(shelves
        .into_iter()
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .flatten()
        .collect())
}

fn blobs(layout: &Layout) -> Result<Vec<Entry>> {
    let folders = listing(&layout.blobs())?
        .into_iter()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(folders
        .map(|folder| entries(&folder.path()))
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .flatten()
        .collect())
}

/// The files that are named by a digest. Anything else is not qbuild's.
fn entries(folder: &Path) -> Result<Vec<Entry>> {
    let entry = |entry: fs::DirEntry| {
        let name = Digest::from_slice(&hex::decode(entry.file_name().to_str()?).ok()?)?;
        let metadata = entry
            .metadata()
            .ok()
            .filter(|metadata| metadata.is_file())?;
        Some(Entry {
            name,
            path: entry.path(),
            bytes: metadata.len(),
            used: metadata.modified().ok()?,
        })
    };
    Ok(listing(folder)?.into_iter().filter_map(entry).collect())
}

fn listing(folder: &Path) -> Result<Vec<fs::DirEntry>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    Ok(fs::read_dir(folder)?.collect::<Result<_, _>>()?)
}
