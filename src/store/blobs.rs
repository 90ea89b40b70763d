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
        if !self.is_dry && !self.has(digest, bytes.len() as u64) {
            self.write(&path, bytes)?;
            self.sound().insert(digest);
        }
        Ok(digest)
    }

    /// Whether a blob seems to be there. Only reading it proves that.
    pub fn has(&self, digest: Digest, length: u64) -> bool {
        self.layout.blob(digest).metadata().is_ok_and(|metadata| metadata.len() == length)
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

    /// Takes a bad blob out of the way, so that it can be stored again.
    pub fn damaged(&self, digest: Digest) -> anyhow::Error {
        let path = self.layout.blob(digest);
        self.sound().remove(&digest);
        if !self.is_dry {
            // If it cannot be removed, storing it again reports why.
            let _ = std::fs::remove_file(&path);
        }
        Damaged(path.display().to_string()).into()
    }

    fn sound(&self) -> MutexGuard<'_, HashSet<Digest>> {
        self.sound.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
