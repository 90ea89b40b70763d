//! The cache's folder on this machine: whole-file writes, locks and records.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail};
use fs_err::{self as fs, File, OpenOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use super::layout::{CacheLayout, RecordKind};
use super::records;
use crate::digest::Digest;
use crate::scratch;

pub struct LocalCache {
    pub layout: CacheLayout,
    /// A dry run computes digests and stores nothing.
    pub is_dry_run: bool,
    /// A shared lock, held from the first write on. It keeps clean-ups away.
    presence: OnceLock<Result<File, String>>,
}

/// Released on drop, and by the system when the process dies.
pub struct CacheLock {
    _file: File,
}

impl LocalCache {
    /// Creates nothing until something is stored, so a read-only cache serves hits.
    pub fn open(folder: &Path, is_dry_run: bool) -> Self {
        let cache = Self {
            layout: CacheLayout::new(folder),
            is_dry_run,
            presence: OnceLock::new(),
        };
        if !is_dry_run && cache.layout.root().exists() {
            // A failure is remembered, and reported by the first write.
            let _ = cache.enter();
        }
        cache
    }

    pub fn scratch(&self) -> Result<PathBuf> {
        self.enter()?;
        Ok(self.layout.scratch())
    }

    pub fn lock(&self, name: Digest, on_wait: impl FnOnce()) -> Result<CacheLock> {
        self.enter()?;
        lock_exclusively(&self.layout.lock(name), on_wait)
    }

    /// Fails if the record is there but unreadable or damaged. A damaged one is removed.
    pub fn record<T: DeserializeOwned>(&self, kind: RecordKind, key: Digest) -> Result<Option<T>> {
        let path = self.layout.record(kind, key);
        let bytes = match std::fs::read(&path) {
            Ok(bytes) => bytes,
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            Err(error) => bail!("cannot read the cache record {}: {error}", path.display()),
        };
        if let Some(record) = records::decode(key, &bytes) {
            return Ok(Some(record));
        }
        if !self.is_dry_run {
            let _ = std::fs::remove_file(&path);
        }
        bail!("the cache record {} is damaged", path.display())
    }

    pub fn put_record(&self, kind: RecordKind, key: Digest, record: &impl Serialize) -> Result<()> {
        if self.is_dry_run {
            return Ok(());
        }
        self.write(
            &self.layout.record(kind, key),
            &records::encode(key, record)?,
        )
    }

    /// Notes a use, for eviction. A cache that cannot be written still serves.
    pub fn touch(&self, kind: RecordKind, key: Digest) {
        if self.is_dry_run {
            return;
        }
        let path = self.layout.record(kind, key);
        if let Ok(file) = std::fs::File::options().write(true).open(path) {
            let _ = file.set_modified(SystemTime::now());
        }
    }

    /// Writes a file whole or not at all.
    pub fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let mut file = self.temporary_file()?;
        file.as_file_mut()
            .write_all(bytes)
            .with_context(|| self.write_advice())?;
        self.place(file, path)
    }

    pub fn temporary_file(&self) -> Result<NamedTempFile> {
        scratch::file_in(&self.scratch()?).with_context(|| self.write_advice())
    }

    /// Gives a temporary file its name, making the folder only if the first try shows the need.
    pub fn place(&self, file: NamedTempFile, path: &Path) -> Result<()> {
        let Err(refused) = file.persist(path) else {
            return Ok(());
        };
        fs::create_dir_all(path.with_file_name(""))
            .and_then(|()| refused.file.persist(path).map_err(|again| again.error))
            .with_context(|| self.write_advice())?;
        Ok(())
    }

    pub fn write_advice(&self) -> String {
        format!(
            "cannot write to the cache {} (`qbuild cache gc` frees space, `--cache` picks another folder)",
            self.layout.root().display()
        )
    }

    fn enter(&self) -> Result<()> {
        let presence = self.presence.get_or_init(|| {
            self.announce_presence()
                .map_err(|error| format!("{error:#}"))
        });
        match presence {
            Ok(_) => Ok(()),
            Err(cause) => Err(anyhow!("{cause}").context(self.write_advice())),
        }
    }

    fn announce_presence(&self) -> Result<File> {
        fs::create_dir_all(self.layout.scratch())?;
        fs::create_dir_all(self.layout.locks())?;
        let file = open_lock_file(&self.layout.presence())?;
        // With no other build running, all temporary files are leftovers.
        if file.try_lock().is_ok() {
            scratch::sweep(&self.layout.scratch());
            self.layout.write_markers()?;
            // Windows would keep this lock beside the shared one, and other builds would wait.
            if cfg!(windows) {
                file.unlock()?;
            }
        }
        file.lock_shared()?;
        Ok(file)
    }
}

/// Waits until no other process holds the lock, calling `on_wait` if that takes time.
pub fn lock_exclusively(path: &Path, on_wait: impl FnOnce()) -> Result<CacheLock> {
    let file = open_lock_file(path)?;
    if file.try_lock().is_err() {
        on_wait();
        file.lock()?;
    }
    Ok(CacheLock { _file: file })
}

fn open_lock_file(path: &Path) -> Result<File> {
    let mut options = OpenOptions::new();
    options.create(true).truncate(false).read(true).write(true);
    Ok(options.open(path)?)
}
