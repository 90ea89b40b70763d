//! The Hugging Face cache, laid out as `huggingface_hub` does it, so that both share downloads.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err::{self as fs, File};

use super::hub_settings;
use super::revision::is_commit;
use crate::scratch;

/// One repository's part of the cache.
pub struct RepositoryCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepositoryCache {
    pub fn of(repository: &str) -> Result<Self> {
        let root = hub_settings::cache_folder().context("there is no home folder; set HF_HOME")?;
        let name = format!("models--{}", repository.replace('/', "--"));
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

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() != Some(commit) {
            scratch::write_whole(&self.ref_file(revision), commit.as_bytes())?;
        }
        Ok(())
    }

    /// Where a commit's file is, once it has been downloaded.
    pub fn snapshot(&self, commit: &str, path: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(path)
    }

    /// Whether the hub has said before that a commit has no such path.
    pub fn is_marked_absent(&self, commit: &str, path: &str) -> bool {
        self.absence_marker(commit, path).exists()
    }

    pub fn mark_absent(&self, commit: &str, path: &str) -> Result<()> {
        let marker = self.absence_marker(commit, path);
        create_parent(&marker)?;
        Ok(fs::write(marker, "")?)
    }

    /// Links a blob into a snapshot. `download` fills the blob, unless it is there already.
    pub fn add(
        &self,
        commit: &str,
        path: &str,
        etag: &str,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<PathBuf> {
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

    fn ref_file(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    fn absence_marker(&self, commit: &str, path: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(path)
    }
}

fn write_blob(blob: &Path, download: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    create_parent(blob)?;
    let partial = blob.with_added_extension("incomplete");
    let mut file = File::create(&partial)?;
    if let Err(error) = download(&mut file) {
        let _ = fs::remove_file(&partial);
        return Err(error);
    }
    // Nothing checks these files later, so a power cut must not leave a torn one.
    file.sync_all()?;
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
