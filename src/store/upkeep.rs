//! Measuring, checking and shrinking the cache.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use fs_err as fs;
use rayon::prelude::*;
use serde::Serialize;

use super::cache::Store;
use super::layout::{CacheLayout, RecordKind};
use super::local::lock_exclusively;
use super::records::{self, RecordHeader};
use crate::digest::Digest;
use crate::scratch;

#[derive(Default, Serialize)]
pub struct Usage {
    pub results: usize,
    pub blobs: usize,
    pub bytes: u64,
}

/// A blob, a record or a lock.
struct CacheFile {
    name: Digest,
    path: PathBuf,
    bytes: u64,
    used: SystemTime,
}

impl Store {
    pub fn usage(&self) -> Result<Usage> {
        usage(&self.local.layout)
    }

    /// Reads everything. What is damaged is removed, and returned as messages.
    pub fn verify(&self) -> Result<Vec<String>> {
        let layout = &self.local.layout;
        let damaged: Vec<CacheFile> = all_blobs(layout)?
            .into_par_iter()
            .filter(|blob| !self.is_sound(blob.name))
            .collect();
        let mut faults = Vec::new();
        let mut reported = HashSet::new();
        for blob in damaged {
            fs::remove_file(blob.path)?;
            reported.insert(blob.name);
            faults.push(self.damaged(blob.name).to_string());
        }
        for kind in RecordKind::ALL {
            for record in files_in(&layout.records(kind))? {
                let missing = self
                    .missing_blobs(kind, record.name)
                    .unwrap_or_else(|fault| {
                        faults.push(fault.to_string());
                        Vec::new()
                    });
                if !missing.is_empty() {
                    fs::remove_file(record.path)?;
                }
                for blob in missing {
                    if reported.insert(blob) {
                        faults.push(self.damaged(blob).to_string());
                    }
                }
            }
        }
        Ok(faults)
    }

    /// The blobs that a record should have here and does not. Fails if the record is damaged.
    fn missing_blobs(&self, kind: RecordKind, key: Digest) -> Result<Vec<Digest>> {
        let mut header: RecordHeader = self.local.record(kind, key)?.unwrap_or_default();
        if header.borrowed {
            return Ok(Vec::new());
        }
        header
            .blobs
            .retain(|blob| !self.local.layout.blob(*blob).exists());
        Ok(header.blobs)
    }

    /// Keeps the most recently used records that fit `max_bytes` and `max_age`, with their blobs, and
    /// removes all else. It waits for running builds. Returns the usage before, with what killed builds
    /// left, and after.
    pub fn collect_garbage(
        folder: &Path,
        max_bytes: u64,
        max_age: Duration,
        on_wait: impl FnOnce(),
    ) -> Result<[Usage; 2]> {
        let layout = CacheLayout::new(folder);
        if !layout.root().exists() {
            return Ok(Default::default());
        }
        let _alone = lock_exclusively(&layout.presence(), on_wait)?;
        let mut before = usage(&layout)?;
        before.bytes += scratch::sweep(&layout.scratch());
        let blobs = all_blobs(&layout)?;
        let kept = evict_records(&layout, &blobs, max_bytes, max_age)?;
        for blob in blobs.iter().filter(|blob| !kept.contains(&blob.name)) {
            fs::remove_file(&blob.path)?;
        }
        for lock in files_in(&layout.locks())? {
            fs::remove_file(lock.path)?;
        }
        Ok([before, usage(&layout)?])
    }
}

/// Removes the records that are damaged or beyond the limits. Returns the blobs of the others.
fn evict_records(
    layout: &CacheLayout,
    blobs: &[CacheFile],
    max_bytes: u64,
    max_age: Duration,
) -> Result<HashSet<Digest>> {
    let sizes: HashMap<Digest, u64> = blobs.iter().map(|blob| (blob.name, blob.bytes)).collect();
    let mut newest_first = all_records(layout)?;
    newest_first.sort_by_key(|record| Reverse(record.used));

    let mut kept = HashSet::new();
    let mut kept_bytes = 0;
    let mut is_full = false;
    for record in newest_first {
        let Some(header) = records::decode::<RecordHeader>(record.name, &fs::read(&record.path)?)
        else {
            fs::remove_file(&record.path)?;
            continue;
        };
        let new_blobs: HashSet<Digest> = header
            .blobs
            .into_iter()
            .filter(|blob| !kept.contains(blob))
            .collect();
        let blob_bytes: u64 = new_blobs.iter().filter_map(|blob| sizes.get(blob)).sum();
        let fits = kept_bytes + record.bytes + blob_bytes <= max_bytes;
        let is_too_old = record.used.elapsed().is_ok_and(|age| age > max_age);
        // Once one result is too large, older ones go too. Records without blobs cost next to nothing.
        is_full |= !fits;
        if !fits || is_too_old || is_full && blob_bytes > 0 {
            fs::remove_file(&record.path)?;
        } else {
            kept_bytes += record.bytes + blob_bytes;
            kept.extend(new_blobs);
        }
    }
    Ok(kept)
}

fn usage(layout: &CacheLayout) -> Result<Usage> {
    let blobs = all_blobs(layout)?;
    let records = all_records(layout)?;
    Ok(Usage {
        results: files_in(&layout.records(RecordKind::Actions))?.len(),
        blobs: blobs.len(),
        bytes: blobs.iter().chain(&records).map(|file| file.bytes).sum(),
    })
}

fn all_records(layout: &CacheLayout) -> Result<Vec<CacheFile>> {
    let mut records = Vec::new();
    for kind in RecordKind::ALL {
        records.extend(files_in(&layout.records(kind))?);
    }
    Ok(records)
}

fn all_blobs(layout: &CacheLayout) -> Result<Vec<CacheFile>> {
    let mut blobs = Vec::new();
    for entry in listing(&layout.blobs())? {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            blobs.extend(files_in(&entry.path())?);
        }
    }
    Ok(blobs)
}

/// The files that are named by a digest. Anything else is not qbuild's.
fn files_in(folder: &Path) -> Result<Vec<CacheFile>> {
    Ok(listing(folder)?.iter().filter_map(cache_file).collect())
}

fn cache_file(entry: &fs::DirEntry) -> Option<CacheFile> {
    let name = Digest::from_hex(entry.file_name().to_str()?)?;
    let metadata = entry.metadata().ok().filter(std::fs::Metadata::is_file)?;
    Some(CacheFile {
        name,
        path: entry.path(),
        bytes: metadata.len(),
        used: metadata.modified().ok()?,
    })
}

fn listing(folder: &Path) -> Result<Vec<fs::DirEntry>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    Ok(fs::read_dir(folder)?.collect::<Result<_, _>>()?)
}
