//! The cache: blobs named by their digest, and small records that point at them.
//!
//! Nothing is flushed to disk. Instead each blob and record is checked when it is read, so a power cut
//! costs a rebuild and never a wrong result.

mod blobs;
mod layout;
mod records;
mod remote;
mod sharing;
mod stamp;
mod upkeep;

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use fs_err::{self as fs, File, OpenOptions};
use parking_lot::Mutex;

pub use blobs::Damaged;
pub use layout::RecordKind;
pub use remote::RemoteOptions;
pub use sharing::at_once;
pub use stamp::{Stamp, boot_id};

use crate::digest::Digest;
use crate::scratch;
use layout::Layout;
use remote::Remote;

pub struct Store {
    layout: Layout,
    /// A dry run computes digests and stores nothing.
    is_dry: bool,
    /// A shared lock, held from the first write on. It keeps clean-ups away.
    presence: OnceLock<Result<File, String>>,
    /// Blobs that this process wrote or checked.
    sound: Mutex<HashSet<Digest>>,
    remote: Option<Remote>,
    traffic: Mutex<sharing::Traffic>,
}

/// Released on drop, and by the system when the process dies.
pub struct Lock(#[allow(dead_code)] File);

impl Store {
    /// Creates nothing until something is stored, so a read-only cache serves hits.
    pub fn open(folder: &Path, is_dry: bool) -> Self {
        let store = Self {
            layout: Layout::new(folder),
            is_dry,
            presence: OnceLock::new(),
            sound: Mutex::default(),
            remote: None,
            traffic: Mutex::default(),
        };
        if !is_dry && store.layout.root().exists() {
            let _ = store.enter();
        }
        store
    }

    pub fn with_remote(self, options: Option<RemoteOptions>) -> Self {
        Self {
            remote: options.map(Remote::new),
            ..self
        }
    }

    /// Where the cache in `folder` keeps recipe repositories.
    pub fn checkouts(folder: &Path) -> PathBuf {
        Layout::new(folder).checkouts()
    }

    /// Where qbuild installs ONNX Runtime.
    pub fn runtimes(&self) -> PathBuf {
        self.layout.runtimes()
    }

    /// A folder for temporary files, which the next build clears if this one dies.
    pub fn scratch(&self) -> Result<PathBuf> {
        self.enter().map(|()| self.layout.scratch())
    }

    /// Waits until no other build holds the lock of this name, calling `on_wait` if that takes time.
    pub fn lock(&self, name: Digest, on_wait: impl FnOnce()) -> Result<Lock> {
        self.enter()?;
        let file = open_lock(&self.layout.lock(name))?;
        if file.try_lock().is_err() {
            on_wait();
            file.lock()?;
        }
        Ok(Lock(file))
    }

    fn enter(&self) -> Result<()> {
        let join = || -> Result<File> {
            for folder in [self.layout.scratch(), self.layout.locks()] {
                fs::create_dir_all(folder)?;
            }
            let file = open_lock(&self.layout.presence())?;
            if file.try_lock().is_ok() {
                scratch::sweep(&self.layout.scratch());
                self.layout.write_markers()?;
            }
            file.lock_shared()?;
            Ok(file)
        };
        let presence = self
            .presence
            .get_or_init(|| join().map_err(|error| format!("{error:#}")));
        presence
            .as_ref()
            .map(|_| ())
            .map_err(|error| anyhow::anyhow!("{error}"))
            .with_context(|| self.write_advice())
    }

    /// Writes a file whole or not at all.
    fn write(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.enter()?;
        let write = || -> Result<()> {
            let mut file = scratch::file_in(&self.layout.scratch())?;
            file.as_file_mut().write_all(bytes)?;
            self.place(file, path)
        };
        write().with_context(|| self.write_advice())
    }

    fn place(&self, file: tempfile::NamedTempFile, path: &Path) -> Result<()> {
        if let Err(refused) = file.persist(path) {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            refused
                .file
                .persist(path)
                .map_err(|refused| refused.error)?;
        }
        Ok(())
    }

    fn write_advice(&self) -> String {
        format!(
            "cannot write to the cache {} (`qbuild cache gc` frees space, `--cache` picks another folder)",
            self.layout.root().display()
        )
    }
}

fn open_lock(path: &Path) -> Result<File> {
    Ok(OpenOptions::new()
        .create(true)
        .truncate(false)
        .read(true)
        .write(true)
        .open(path)?)
}
