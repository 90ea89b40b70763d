//! The Hugging Face cache, laid out and configured as `huggingface_hub` does it, so that both share downloads.

use std::env;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fs_err as fs;

use crate::scratch;

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn flag(name: &str) -> bool {
    variable(name)
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn home() -> Option<PathBuf> {
    let caches = || {
        variable("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache")))
    };
    variable("HF_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(caches()?.join("huggingface")))
}

pub fn token() -> Option<String> {
    let saved = || {
        fs::read_to_string(
            variable("HF_TOKEN_PATH")
                .map(PathBuf::from)
                .or_else(|| Some(home()?.join("token")))?,
        )
        .ok()
    };
    let token = variable("HF_TOKEN")
        .or_else(|| variable("HUGGING_FACE_HUB_TOKEN"))
        .or_else(saved)?;
    Some(token.trim().to_owned())
        .filter(|token| !token.is_empty() && !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// One repository's part of the cache.
pub struct RepositoryCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepositoryCache {
    pub fn of(repository: &str) -> Result<Self> {
        let chosen = variable("HF_HUB_CACHE")
            .or_else(|| variable("HUGGINGFACE_HUB_CACHE"))
            .map(PathBuf::from);
        let root = chosen
            .or_else(|| Some(home()?.join("hub")))
            .context("there is no home folder; set HF_HOME")?;
        let name = format!("models--{}", repository.replace('/', "--"));
        Ok(Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(name),
        })
    }

    /// The commit that a revision stood for when it was last looked up.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let saved = || {
            Some(
                fs::read_to_string(self.folder.join("refs").join(revision))
                    .ok()?
                    .trim()
                    .to_owned(),
            )
        };
        Some(revision.to_owned())
            .filter(|revision| is_commit(revision))
            .or_else(saved)
            .filter(|commit| is_commit(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        Ok(scratch::write_whole(
            &self.folder.join("refs").join(revision),
            commit.as_bytes(),
        )?)
    }

    pub fn snapshot(&self, commit: &str, path: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(path)
    }

    /// The empty file which records that a commit has no such path.
    pub fn absence(&self, commit: &str, path: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(path)
    }

    pub fn mark_absent(&self, commit: &str, path: &str) -> Result<()> {
        let marker = self.absence(commit, path);
        parent_of(&marker)?;
        Ok(fs::write(marker, "")?)
    }

    /// Links a blob into a snapshot. `download` fills the blob, unless it is there already.
    pub fn add(
        &self,
        commit: &str,
        path: &str,
        etag: &str,
        download: impl FnOnce(&mut fs::File) -> Result<()>,
    ) -> Result<PathBuf> {
        let (blob, link) = (
            self.folder.join("blobs").join(etag),
            self.snapshot(commit, path),
        );
        fs::create_dir_all(&self.locks)?;
        let lock = fs::File::create(self.locks.join(format!("{etag}.lock")))?;
        lock.lock()?;
        if !blob.exists() {
            let partial = parent_of(&blob)?.join(format!("{etag}.incomplete"));
            let mut file = fs::File::create(&partial)?;
            download(&mut file).inspect_err(|_| _ = fs::remove_file(&partial))?;
            // Nothing checks these files later, so a power cut must not leave a torn one.
            file.sync_all()?;
            fs::rename(partial, &blob)?;
        }
        if !link.exists() {
            parent_of(&link)?;
            let up = "../".repeat(path.split('/').count() + 1);
            place(&blob, Path::new(&format!("{up}blobs/{etag}")), &link)?;
        }
        Ok(link)
    }
}

/// Creates the folder for `path`.
fn parent_of(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map(|()| parent)
}

#[cfg(unix)]
fn place(_: &Path, relative: &Path, link: &Path) -> io::Result<()> {
    // A link whose blob was deleted may be in the way.
    let _ = fs::remove_file(link);
    fs::os::unix::fs::symlink(relative, link)
}

#[cfg(not(unix))]
fn place(blob: &Path, _: &Path, link: &Path) -> io::Result<()> {
    fs::hard_link(blob, link)
}
