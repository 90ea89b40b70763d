//! Takes records and blobs from the remote when they are needed, and gives it what this build made.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Seek;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use serde_json::Value;

use super::records::{self, BORROWED, Holds};
use super::remote::Remote;
use super::{Layout, RecordKind, Store};
use crate::digest::Digest;
use crate::scratch;

const TRANSFERS: usize = 4;

/// What this run has done with the remote.
#[derive(Default)]
pub(super) struct Traffic {
    /// Each blob is asked for once. The answer says whether it came.
    downloads: HashMap<Digest, Arc<OnceLock<bool>>>,
    /// Blobs that the remote is known to have, and those that it has with the wrong content.
    present: HashSet<Digest>,
    damaged: HashSet<Digest>,
}

impl Store {
    pub fn remote(&self) -> Option<&Remote> {
        self.remote.as_ref()
    }

    /// Copies a record from the remote. Its blobs follow when something reads them.
    pub fn borrow<T: serde::de::DeserializeOwned>(
        &self,
        shelf: RecordKind,
        key: Digest,
    ) -> Option<T> {
        let (remote, name, mut bytes) = (
            self.remote()?,
            Layout::shared().record(shelf, key),
            Vec::new(),
        );
        remote.download(&name_of(&name), &mut bytes).then_some(())?;
        let decoded = records::decode::<serde_json::Map<String, Value>>(key, &bytes)
            .and_then(|json| Some((serde_json::from_value(json.clone().into()).ok()?, json)));
        let Some((record, mut json)) = decoded else {
            remote.warn(&format!("has a damaged {}", name_of(&name)));
            return None;
        };
        json.insert(BORROWED.to_owned(), true.into());
        let _ = self.put_record(shelf, key, &json);
        Some(record)
    }

    /// Downloads several at a time of those blobs that are not here.
    pub fn prefetch(&self, blobs: impl IntoIterator<Item = Digest>) {
        if self.remote.is_some() {
            let missing: Vec<Digest> = blobs
                .into_iter()
                .filter(|blob| !self.layout.blob(*blob).exists())
                .collect();
            at_once(&missing, |blob| self.fetch(*blob));
        }
    }

    /// Whether the remote has supplied a sound copy of a blob.
    pub(super) fn fetch(&self, digest: Digest) -> bool {
        let download = || {
            let mut file = scratch::file_in(&self.scratch().ok()?).ok()?;
            self.remote()?
                .download(&blob_name(digest), &mut file)
                .then_some(())?;
            file.rewind().ok()?;
            self.accept(
                digest,
                blake3::Hasher::new()
                    .update_reader(&mut file)
                    .ok()?
                    .finalize()
                    .into(),
            )?;
            self.place(file, &self.layout.blob(digest)).ok()?;
            Some(self.sound().insert(digest))
        };
        let once = self.traffic().downloads.entry(digest).or_default().clone();
        self.remote.is_some() && !self.is_dry && *once.get_or_init(|| download().is_some())
    }

    /// For a dry run, which stores nothing.
    pub(super) fn fetch_into_memory(&self, digest: Digest) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.remote()?
            .download(&blob_name(digest), &mut bytes)
            .then_some(())?;
        self.accept(digest, Digest::of(&bytes)).map(|()| bytes)
    }

    fn accept(&self, digest: Digest, found: Digest) -> Option<()> {
        if found != digest {
            self.distrust(digest);
            self.remote()?
                .warn(&format!("has a damaged {}", blob_name(digest)));
        }
        (found == digest).then(|| _ = self.traffic().present.insert(digest))
    }

    pub fn can_share(&self) -> bool {
        self.remote()
            .is_some_and(|remote| !remote.options.is_read_only && !remote.is_down())
            && !self.is_dry
    }

    /// Uploads a record after its blobs, so that no one finds a record before them. Unless `is_new`, a record that
    /// the remote has already is taken to be whole. Returns whether the remote now has it.
    pub fn share(
        &self,
        shelf: RecordKind,
        key: Digest,
        is_new: bool,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> bool {
        let name = name_of(&Layout::shared().record(shelf, key));
        let Some(remote) = self.remote().filter(|_| self.can_share()) else {
            return false;
        };
        if !is_new && remote.has(&name) {
            return true;
        }
        let upload = || {
            let mut json: serde_json::Map<String, Value> = self.record(shelf, key).ok()??;
            json.shift_remove(BORROWED);
            let Holds { blobs, .. } = serde_json::from_value(json.clone().into()).ok()?;
            let (blobs, done) = (
                Vec::from_iter(BTreeSet::from_iter(blobs)),
                AtomicUsize::new(0),
            );
            let send = |blob: &Digest| {
                progress(
                    done.fetch_add(1, Ordering::Relaxed) as u64,
                    blobs.len() as u64,
                );
                self.share_blob(*blob, || Some(Box::new(self.open_blob(*blob).ok()?)))
            };
            at_once(&blobs, send).then_some(())?;
            remote
                .upload(&name, &records::encode(key, &json).ok()?[..])
                .then_some(())
        };
        upload().is_some()
    }

    /// `open` is called only if the remote lacks the blob. Returns whether it now has it.
    pub fn share_blob<'a>(
        &self,
        digest: Digest,
        open: impl FnOnce() -> Option<Box<dyn std::io::Read + 'a>>,
    ) -> bool {
        let Some(remote) = self.remote().filter(|_| self.can_share()) else {
            return false;
        };
        let (is_present, is_damaged) = {
            let traffic = self.traffic();
            (
                traffic.present.contains(&digest),
                traffic.damaged.contains(&digest),
            )
        };
        let name = blob_name(digest);
        let is_there = is_present
            || !is_damaged && remote.has(&name)
            || open().is_some_and(|blob| remote.upload(&name, blob));
        self.traffic().present.extend(is_there.then_some(digest));
        is_there
    }

    /// Has a blob uploaded again when it is next shared, whatever the remote holds under its name.
    pub fn distrust(&self, digest: Digest) {
        let mut traffic = self.traffic();
        traffic.present.remove(&digest);
        traffic.damaged.insert(digest);
    }

    fn traffic(&self) -> parking_lot::MutexGuard<'_, Traffic> {
        self.traffic.lock()
    }
}

/// Runs transfers side by side, on threads that may wait. Returns whether all succeeded.
pub fn at_once<T: Sync>(items: &[T], transfer: impl Fn(&T) -> bool + Sync) -> bool {
    let (next, failures) = (AtomicUsize::new(0), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for _ in 0..TRANSFERS.min(items.len()) {
            scope.spawn(|| {
                while let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed)) {
                    failures.fetch_add(usize::from(!transfer(item)), Ordering::Relaxed);
                }
            });
        }
    });
    failures.into_inner() == 0
}

fn blob_name(digest: Digest) -> String {
    name_of(&Layout::shared().blob(digest))
}

fn name_of(path: &std::path::Path) -> String {
    path.to_string_lossy().replace('\\', "/")
}
