//! The cache as a build sees it: the local folder, filled from the remote on demand.

use std::collections::{BTreeSet, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use fs_err::File;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::layout::{CacheLayout, RecordKind};
use super::local::{CacheLock, LocalCache};
use super::records::{AnyRecord, RecordHeader};
use super::remote::RemoteOptions;
use super::sharing::{SharedCache, transfer_all};
use crate::digest::Digest;

/// The build recovers from this by running again the action that made the blob.
#[derive(Debug, thiserror::Error)]
#[error("the cached file {} is missing or damaged", path.display())]
pub struct Damaged {
    pub digest: Digest,
    path: PathBuf,
}

pub struct Store {
    pub(super) local: LocalCache,
    shared: Option<SharedCache>,
    /// Blobs that this process wrote or checked.
    sound: Mutex<HashSet<Digest>>,
    warnings: Mutex<Vec<String>>,
}

impl Store {
    pub fn open(folder: &Path, is_dry_run: bool) -> Self {
        Self {
            local: LocalCache::open(folder, is_dry_run),
            shared: None,
            sound: Mutex::default(),
            warnings: Mutex::default(),
        }
    }

    pub fn with_remote(self, options: Option<RemoteOptions>) -> Self {
        Self {
            shared: options.map(SharedCache::new),
            ..self
        }
    }

    /// The folder, in `folder`, that holds all of the cache.
    pub fn root(folder: &Path) -> PathBuf {
        CacheLayout::new(folder).root().to_owned()
    }

    /// Where the cache in `folder` keeps recipe repositories.
    pub fn checkouts(folder: &Path) -> PathBuf {
        CacheLayout::new(folder).checkouts()
    }

    /// Where the cache in `folder` keeps the links that depfiles name.
    pub fn links(folder: &Path) -> PathBuf {
        CacheLayout::new(folder).links()
    }

    /// Where qbuild installs uv.
    pub fn uv(&self) -> PathBuf {
        self.local.layout.uv()
    }

    /// Where qbuild installs ONNX Runtime.
    pub fn runtimes(&self) -> PathBuf {
        self.local.layout.runtimes()
    }

    /// A folder for temporary files, which the next build clears if this one dies.
    pub fn scratch(&self) -> Result<PathBuf> {
        self.local.scratch()
    }

    /// Waits until no other build holds the lock of this name, calling `on_wait` if that takes time.
    pub fn lock(&self, name: Digest, on_wait: impl FnOnce()) -> Result<CacheLock> {
        self.local.lock(name, on_wait)
    }

    /// What went wrong since the last call. The remote's troubles come first, as they are often the
    /// cause of the others.
    pub fn take_warnings(&self) -> Vec<String> {
        let mut warnings = match &self.shared {
            Some(shared) => shared.remote.take_warnings(),
            None => Vec::new(),
        };
        warnings.append(&mut self.warnings.lock());
        warnings
    }
}

/// Records.
impl Store {
    /// A damaged record is a warning and a miss.
    pub fn record<T: DeserializeOwned>(&self, kind: RecordKind, key: Digest) -> Option<T> {
        match self.local.record(kind, key) {
            Ok(Some(record)) => {
                self.local.touch(kind, key);
                Some(record)
            }
            Ok(None) => None,
            Err(error) => {
                self.warnings
                    .lock()
                    .push(format!("{error}; doing that work again"));
                None
            }
        }
    }

    pub fn put_record(&self, kind: RecordKind, key: Digest, record: &impl Serialize) -> Result<()> {
        self.local.put_record(kind, key, record)
    }

    /// For a record that only saves time or explains, which a cache that cannot be written may refuse.
    pub fn put_optional_record(&self, kind: RecordKind, key: Digest, record: &impl Serialize) {
        let _ = self.put_record(kind, key, record);
    }
}

/// Blobs.
impl Store {
    pub fn put(&self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        let path = self.local.layout.blob(digest);
        // A file of that name is not enough: a power cut may have left it torn.
        if self.local.is_dry_run || path.exists() && self.is_sound(digest) {
            return Ok(digest);
        }
        self.local.write(&path, bytes)?;
        self.sound.lock().insert(digest);
        Ok(digest)
    }

    /// Stores a file of any size as one blob. Returns its digest and length.
    pub fn put_file(&self, path: &Path) -> Result<(Digest, u64)> {
        let mut copy = self.local.temporary_file()?;
        let length = std::io::copy(File::open(path)?.file_mut(), copy.as_file_mut())
            .with_context(|| self.local.write_advice())?;
        let digest = Digest::of_stream(copy.reopen()?)?;
        self.local.place(copy, &self.local.layout.blob(digest))?;
        self.sound.lock().insert(digest);
        Ok((digest, length))
    }

    /// Whether the cache or the remote has the blob, with the right content.
    pub fn is_sound(&self, digest: Digest) -> bool {
        self.open_blob(digest).is_ok()
    }

    /// Opens a blob, having checked it once.
    pub fn open_blob(&self, digest: Digest) -> Result<File> {
        let path = self.local.layout.blob(digest);
        let is_checked = self.sound.lock().contains(&digest);
        if !is_checked {
            let found = File::open(&path).and_then(Digest::of_stream);
            if found.ok() != Some(digest) && !self.download(digest) {
                return Err(self.damaged(digest));
            }
            self.sound.lock().insert(digest);
        }
        File::open(path).map_err(|_| self.damaged(digest))
    }

    pub fn read(&self, digest: Digest) -> Result<Vec<u8>> {
        let path = self.local.layout.blob(digest);
        if let Ok(bytes) = std::fs::read(&path)
            && Digest::of(&bytes) == digest
        {
            self.sound.lock().insert(digest);
            return Ok(bytes);
        }
        let from_remote = match &self.shared {
            Some(shared) if self.local.is_dry_run => shared.read_blob(digest),
            _ if self.download(digest) => std::fs::read(&path).ok(),
            _ => None,
        };
        from_remote.ok_or_else(|| self.damaged(digest))
    }

    /// A bad blob stays until `put` renames a good one over it. Removing it could hit another build's
    /// repair.
    pub(super) fn damaged(&self, digest: Digest) -> anyhow::Error {
        self.sound.lock().remove(&digest);
        let path = self.local.layout.blob(digest);
        Damaged { digest, path }.into()
    }
}

/// The remote.
impl Store {
    pub fn remote_options(&self) -> Option<&RemoteOptions> {
        Some(&self.shared.as_ref()?.remote.options)
    }

    pub fn has_lost_remote(&self) -> bool {
        self.shared
            .as_ref()
            .is_some_and(|shared| shared.remote.is_down())
    }

    pub fn can_share(&self) -> bool {
        self.writable_remote().is_some()
    }

    /// Copies a record from the remote. Its blobs follow when something reads them.
    pub fn borrow<T: DeserializeOwned>(&self, kind: RecordKind, key: Digest) -> Option<T> {
        self.shared.as_ref()?.borrow_record(&self.local, kind, key)
    }

    /// Downloads several at a time of those blobs that are not here.
    pub fn prefetch(&self, blobs: impl Iterator<Item = Digest>) {
        if self.shared.is_some() {
            let missing: Vec<Digest> = blobs
                .filter(|blob| !self.local.layout.blob(*blob).exists())
                .collect();
            transfer_all(&missing, |blob| self.download(*blob));
        }
    }

    /// Uploads a record after its blobs, so that no one finds a record before them. Unless `is_new`,
    /// a record that the remote has is not uploaded again. Returns whether the remote now has it.
    pub fn share(
        &self,
        kind: RecordKind,
        key: Digest,
        is_new: bool,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> bool {
        let Some(shared) = self.writable_remote() else {
            return false;
        };
        if !is_new && shared.has_record(kind, key) {
            return true;
        }
        let Ok(Some(record)) = self.local.record::<AnyRecord>(kind, key) else {
            return false;
        };
        let Ok(header) = serde_json::from_value::<RecordHeader>(record.clone().into()) else {
            return false;
        };
        let blobs = Vec::from_iter(BTreeSet::from_iter(header.blobs));
        let started = AtomicU64::new(0);
        let has_blobs = transfer_all(&blobs, |blob| {
            progress(started.fetch_add(1, Ordering::Relaxed), blobs.len() as u64);
            self.share_blob(*blob, || self.open_blob(*blob).ok())
        });
        has_blobs && shared.upload_record(kind, key, record)
    }

    /// `open` is called only if the remote lacks the blob. Returns whether it now has it.
    pub fn share_blob<R: Read>(&self, digest: Digest, open: impl FnOnce() -> Option<R>) -> bool {
        self.writable_remote()
            .is_some_and(|shared| shared.upload_blob(digest, open))
    }

    /// Has a blob uploaded again when it is next shared, whatever the remote holds under its name.
    pub fn distrust(&self, digest: Digest) {
        if let Some(shared) = &self.shared {
            shared.distrust(digest);
        }
    }

    fn writable_remote(&self) -> Option<&SharedCache> {
        let shared = self.shared.as_ref()?;
        (shared.is_writable() && !self.local.is_dry_run).then_some(shared)
    }

    fn download(&self, digest: Digest) -> bool {
        let Some(shared) = &self.shared else {
            return false;
        };
        let has_come = !self.local.is_dry_run && shared.download_blob(&self.local, digest);
        if has_come {
            self.sound.lock().insert(digest);
        }
        has_come
    }
}
