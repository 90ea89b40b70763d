//! The Hugging Face cache, laid out as `huggingface_hub` does it, so that both share downloads.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err::{self as fs, File};

use super::hub_settings;
use super::location::with_repository_type;
use super::revision::is_commit;
use crate::scratch;

/// `huggingface_hub` puts this file into the folder of blobs that all repositories share.
const SHARED_BLOBS_MARKER: &str = ".huggingface-shared-blobs";

/// One repository's part of the cache.
///
/// Refs and marks of absence only spare later requests. Failing to write them is no error, so that a
/// read-only cache serves the files that it has.
pub struct RepositoryCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepositoryCache {
    pub fn of(repository: &str) -> Result<Self> {
        let root = hub_settings::cache_folder().context("there is no home folder; set HF_HOME")?;
        let name = with_repository_type(repository).replace('/', "--");
        Ok(Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(name),
        })
    }

    /// The commit that a revision stood for when it was last looked up.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let saved = fs::read_to_string(self.ref_file(revision)).ok()?;
        let commit = saved.trim();
        is_commit(commit).then(|| commit.to_owned())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) {
        if self.commit(revision).as_deref() != Some(commit) {
            let _ = scratch::write_whole(&self.ref_file(revision), commit.as_bytes());
        }
    }

    /// Where a commit's file is, if it has been downloaded.
    pub fn find(&self, commit: &str, path: &str) -> Option<PathBuf> {
        Some(self.snapshot(commit, path)).filter(|link| link.is_file())
    }

    /// Whether the hub has said before that a commit has no such path.
    pub fn is_marked_absent(&self, commit: &str, path: &str) -> bool {
        self.absence_marker(commit, path).is_file()
    }

    pub fn mark_absent(&self, commit: &str, path: &str) {
        let marker = self.absence_marker(commit, path);
        let _ = create_parent(&marker).and_then(|()| fs::write(marker, ""));
    }

    pub fn unmark_absent(&self, commit: &str, path: &str) {
        let _ = fs::remove_file(self.absence_marker(commit, path));
    }

    /// Links a blob into a snapshot. Unless the blob is there already, `download` completes the file at
    /// the path that it gets.
    pub fn add(
        &self,
        commit: &str,
        path: &str,
        etag: &str,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        if let Some(link) = self.find(commit, path) {
            return Ok(link);
        }
        // `huggingface_hub` takes the same lock.
        fs::create_dir_all(&self.locks)?;
        let lock = File::create(self.locks.join(format!("{etag}.lock")))?;
        lock.lock()?;

        let blob = self.folder.join("blobs").join(etag);
        if !blob.exists() {
            write_blob(&blob, download)?;
        }
        let link = self.snapshot(commit, path);
        if !link.exists() {
            create_parent(&link)?;
            let up_to_repository = "../".repeat(path.split('/').count() + 1);
            let relative = format!("{up_to_repository}blobs/{etag}");
            link_blob(&blob, Path::new(&relative), &link)?;
        }
        Ok(link)
    }

    fn snapshot(&self, commit: &str, path: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(path)
    }

    fn ref_file(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    fn absence_marker(&self, commit: &str, path: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(path)
    }
}

/// Whether `real`, a path without links, is a blob that all repositories share in the hub cache that
/// holds `folder`. They lie at `CACHE/blobs/XX/HASH`.
pub fn is_shared_blob_for(folder: &Path, real: &Path) -> bool {
    let Some(blobs) = real.ancestors().nth(2) else {
        return false;
    };
    let is_same_cache = blobs
        .parent()
        .is_some_and(|cache| folder.starts_with(cache));
    is_same_cache && blobs.join(SHARED_BLOBS_MARKER).is_file()
}

fn write_blob(blob: &Path, download: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    create_parent(blob)?;
    let partial = blob.with_added_extension("incomplete");
    if let Err(error) = download(&partial) {
        if partial.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            let _ = fs::remove_file(&partial);
        }
        return Err(error);
    }
    Ok(fs::rename(partial, blob)?)
}

fn create_parent(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))
}

#[cfg(unix)]
fn link_blob(_blob: &Path, relative: &Path, link: &Path) -> io::Result<()> {
    // A link whose blob was deleted may be in the way.
    let _ = fs::remove_file(link);
    fs::os::unix::fs::symlink(relative, link)
}

#[cfg(not(unix))]
fn link_blob(blob: &Path, _relative: &Path, link: &Path) -> io::Result<()> {
    fs::hard_link(blob, link)
}
