//! Content-addressed files.

use std::collections::HashSet;
use std::io::Read;
use std::sync::{MutexGuard, PoisonError};

use anyhow::Result;
use fs_err::File;

use super::Store;
use crate::digest::Digest;

/// The build can recover from this by running again the step that made the blob.
#[derive(Debug, thiserror::Error)]
#[error("the cached file {0} is missing or damaged")]
pub struct Damaged(String);

impl Store {
    pub fn put(&self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        let path = self.layout.blob(digest);
        // A file of that name is not enough: a power cut may have left it torn.
        let is_there = || path.exists() && self.open_blob(digest).is_ok();
        if !self.is_dry && !is_there() {
            self.write(&path, bytes)?;
            self.sound().insert(digest);
        }
        Ok(digest)
    }

    /// Opens a blob, having checked it once.
    pub fn open_blob(&self, digest: Digest) -> Result<File> {
        if !self.is_known_sound(digest) {
            self.read_into(digest, &mut Vec::new())?;
        }
        File::open(self.layout.blob(digest)).map_err(|_| self.damaged(digest))
    }

    pub fn read(&self, digest: Digest) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_into(digest, &mut bytes)?;
        Ok(bytes)
    }

    /// Replaces the content of `buffer` with a checked blob.
    pub fn read_into(&self, digest: Digest, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.clear();
        let read = std::fs::File::open(self.layout.blob(digest)).and_then(|mut file| file.read_to_end(buffer));
        if read.is_err() || Digest::of(buffer) != digest {
            return Err(self.damaged(digest));
        }
        self.sound().insert(digest);
        Ok(())
    }

    pub fn is_known_sound(&self, digest: Digest) -> bool {
        self.sound().contains(&digest)
    }

    /// A bad blob stays until `put` renames a good one over it. Removing it could hit another build's repair.
    pub fn damaged(&self, digest: Digest) -> anyhow::Error {
        self.sound().remove(&digest);
        Damaged(self.layout.blob(digest).display().to_string()).into()
    }

    fn sound(&self) -> MutexGuard<'_, HashSet<Digest>> {
        self.sound.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
