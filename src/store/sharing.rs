//! Moves records and blobs between the local cache and the remote, each blob at most once.

use std::collections::HashMap;
use std::io::{Read, Seek};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::layout::{CacheLayout, RecordKind};
use super::local::LocalCache;
use super::records::{self, AnyRecord, BORROWED};
use super::remote::{Remote, RemoteOptions};
use crate::digest::Digest;

/// How many transfers run side by side.
const TRANSFERS: usize = 4;

pub struct SharedCache {
    pub remote: Remote,
    /// Each blob is asked for once. The answer says whether it came.
    downloads: Mutex<HashMap<Digest, Arc<OnceLock<bool>>>>,
    known_blobs: Mutex<HashMap<Digest, RemoteBlob>>,
}

/// What this run has learnt of a blob on the remote.
#[derive(Clone, Copy)]
enum RemoteBlob {
    Present,
    /// Whatever the remote holds under its name must be replaced.
    Distrusted,
}

impl SharedCache {
    pub fn new(options: RemoteOptions) -> Self {
        Self {
            remote: Remote::new(options),
            downloads: Mutex::default(),
            known_blobs: Mutex::default(),
        }
    }

    pub fn is_writable(&self) -> bool {
        !self.remote.options.is_read_only && !self.remote.is_down()
    }

    /// Copies a record into the local cache. Its blobs follow when something reads them.
    pub fn borrow_record<T: DeserializeOwned>(
        &self,
        local: &LocalCache,
        kind: RecordKind,
        key: Digest,
    ) -> Option<T> {
        let name = record_name(kind, key);
        let mut bytes = Vec::new();
        if !self.remote.download(&name, &mut bytes) {
            return None;
        }
        let typed = records::decode::<T>(key, &bytes);
        let untyped = records::decode::<AnyRecord>(key, &bytes);
        let (Some(record), Some(mut copy)) = (typed, untyped) else {
            self.remote.warn(&format!("has a damaged {name}"));
            return None;
        };
        copy.insert(BORROWED.to_owned(), true.into());
        let _ = local.put_record(kind, key, &copy);
        Some(record)
    }

    pub fn has_record(&self, kind: RecordKind, key: Digest) -> bool {
        self.remote.has(&record_name(kind, key))
    }

    pub fn upload_record(&self, kind: RecordKind, key: Digest, mut record: AnyRecord) -> bool {
        record.shift_remove(BORROWED);
        records::encode(key, &record)
            .is_ok_and(|bytes| self.remote.upload(&record_name(kind, key), &bytes[..]))
    }

    /// Whether the remote has supplied a sound copy of a blob to the local cache.
    pub fn download_blob(&self, local: &LocalCache, digest: Digest) -> bool {
        let download = self.downloads.lock().entry(digest).or_default().clone();
        *download.get_or_init(|| self.try_download(local, digest).unwrap_or(false))
    }

    fn try_download(&self, local: &LocalCache, digest: Digest) -> anyhow::Result<bool> {
        let mut file = local.temporary_file()?;
        if !self.remote.download(&blob_name(digest), &mut file) {
            return Ok(false);
        }
        file.rewind()?;
        if !self.accept(digest, Digest::of_stream(&mut file)?) {
            return Ok(false);
        }
        local.place(file, &local.layout.blob(digest))?;
        Ok(true)
    }

    /// For a dry run, which stores nothing.
    pub fn read_blob(&self, digest: Digest) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        let has_come = self.remote.download(&blob_name(digest), &mut bytes);
        if !has_come {
            return None;
        }
        let is_sound = self.accept(digest, Digest::of(&bytes));
        is_sound.then_some(bytes)
    }

    /// Whether a download has the content that its name promises.
    fn accept(&self, digest: Digest, found: Digest) -> bool {
        if found != digest {
            self.distrust(digest);
            self.remote
                .warn(&format!("has a damaged {}", blob_name(digest)));
            return false;
        }
        self.known_blobs.lock().insert(digest, RemoteBlob::Present);
        true
    }

    /// `open` is called only if the remote lacks the blob. Returns whether it now has it.
    pub fn upload_blob<R: Read>(&self, digest: Digest, open: impl FnOnce() -> Option<R>) -> bool {
        let name = blob_name(digest);
        let known = self.known_blobs.lock().get(&digest).copied();
        let was_there = match known {
            Some(RemoteBlob::Present) => true,
            Some(RemoteBlob::Distrusted) => false,
            None => self.remote.has(&name),
        };
        let is_there = was_there || open().is_some_and(|blob| self.remote.upload(&name, blob));
        if is_there {
            self.known_blobs.lock().insert(digest, RemoteBlob::Present);
        }
        is_there
    }

    pub fn distrust(&self, digest: Digest) {
        self.known_blobs
            .lock()
            .insert(digest, RemoteBlob::Distrusted);
    }
}

/// Runs transfers side by side, on threads that may wait. Returns whether all succeeded.
pub fn transfer_all<T: Sync>(items: &[T], transfer: impl Fn(&T) -> bool + Sync) -> bool {
    let next = AtomicUsize::new(0);
    let has_failed = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..TRANSFERS.min(items.len()) {
            scope.spawn(|| {
                while let Some(item) = items.get(next.fetch_add(1, Ordering::Relaxed)) {
                    if !transfer(item) {
                        has_failed.store(true, Ordering::Relaxed);
                    }
                }
            });
        }
    });
    !has_failed.into_inner()
}

fn blob_name(digest: Digest) -> String {
    object_name(&CacheLayout::shared().blob(digest))
}

fn record_name(kind: RecordKind, key: Digest) -> String {
    object_name(&CacheLayout::shared().record(kind, key))
}

fn object_name(path: &Path) -> String {
    path.to_string_lossy().replace('\\', "/")
}
