//! The one place that knows the cache's paths.

use std::io;
use std::path::{Path, PathBuf};

use crate::digest::Digest;

/// A kind of record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordKind {
    /// Results, by action key.
    Actions,
    /// Calibration statistics, the figures of gates, and what was worked out from single tensors.
    Measurements,
    /// The digests of source files, by file identity.
    Sources,
    /// What was published, by output path.
    Outputs,
    /// The last action of each step, for explanations.
    History,
}

impl RecordKind {
    pub const ALL: [Self; 5] = [
        Self::Actions,
        Self::Measurements,
        Self::Sources,
        Self::Outputs,
        Self::History,
    ];
}

pub struct CacheLayout {
    root: PathBuf,
}

impl CacheLayout {
    pub fn new(cache: &Path) -> Self {
        Self {
            root: cache.join("v1"),
        }
    }

    /// A remote is laid out as a cache is.
    pub fn shared() -> Self {
        Self::new(Path::new(""))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn blobs(&self) -> PathBuf {
        self.root.join("blobs")
    }

    pub fn blob(&self, digest: Digest) -> PathBuf {
        let name = digest.to_string();
        self.blobs().join(&name[..1]).join(name)
    }

    pub fn records(&self, kind: RecordKind) -> PathBuf {
        self.root.join(match kind {
            RecordKind::Actions => "actions",
            RecordKind::Measurements => "measurements",
            RecordKind::Sources => "sources",
            RecordKind::Outputs => "outputs",
            RecordKind::History => "history",
        })
    }

    pub fn record(&self, kind: RecordKind, key: Digest) -> PathBuf {
        self.records(kind).join(key.to_string())
    }

    pub fn scratch(&self) -> PathBuf {
        self.root.join("tmp")
    }

    pub fn uv(&self) -> PathBuf {
        self.root.join("uv")
    }

    pub fn runtimes(&self) -> PathBuf {
        self.root.join("onnxruntime")
    }

    pub fn checkouts(&self) -> PathBuf {
        self.root.join("git")
    }

    pub fn links(&self) -> PathBuf {
        self.root.join("links")
    }

    pub fn locks(&self) -> PathBuf {
        self.root.join("locks")
    }

    pub fn lock(&self, name: Digest) -> PathBuf {
        self.locks().join(name.to_string())
    }

    pub fn presence(&self) -> PathBuf {
        self.root.join("lock")
    }

    /// Tells backup tools and git to pass the cache by.
    pub fn write_markers(&self) -> io::Result<()> {
        const CACHE_TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n\
                                 # A qbuild cache. It is safe to delete.\n";
        for (name, text) in [("CACHEDIR.TAG", CACHE_TAG), (".gitignore", "*\n")] {
            let path = self.root.join(name);
            if !path.exists() {
                fs_err::write(path, text)?;
            }
        }
        Ok(())
    }
}
