//! Content-addressed files.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use fs_err::File;
use parking_lot::MutexGuard;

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

    /// Stores a file of any size as one blob. Returns its digest and length.
    pub fn put_file(&self, path: &Path) -> Result<(Digest, u64)> {
        let mut copy = crate::scratch::file_in(&self.scratch()?)?;
        let length = std::io::copy(File::open(path)?.file_mut(), copy.as_file_mut())
            .with_context(|| self.write_advice())?;
        let digest = blake3::Hasher::new()
            .update_reader(copy.reopen()?)?
            .finalize()
            .into();
        self.place(copy, &self.layout.blob(digest))?;
        self.sound().insert(digest);
        Ok((digest, length))
    }

    /// Opens a blob, having checked it once.
    pub fn open_blob(&self, digest: Digest) -> Result<File> {
        let mut file = self.open_unchecked(digest)?;
        if !self.sound().contains(&digest) {
            let found = blake3::Hasher::new()
                .update_reader(&mut file)
                .map(|hasher| hasher.finalize().into());
            self.judge(
                digest,
                found.is_ok_and(|found: Digest| found == digest) || self.fetch(digest),
            )?;
            return self.open_unchecked(digest);
        }
        Ok(file)
    }

    pub fn read(&self, digest: Digest) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = match self.open_unchecked(digest) {
            Err(error) if self.is_dry => return self.fetch_into_memory(digest).ok_or(error),
            file => file?.file_mut().read_to_end(&mut bytes),
        };
        self.judge(digest, read.is_ok() && Digest::of(&bytes) == digest)
            .map(|()| bytes)
    }

    /// Hands a blob to `consume`, which reads it all and returns its length. Fails afterwards if it was damaged.
    pub fn stream(
        &self,
        digest: Digest,
        length: u64,
        consume: impl FnOnce(&mut dyn Read) -> Result<u64>,
    ) -> Result<()> {
        let hasher = (!self.sound().contains(&digest)).then(blake3::Hasher::new);
        let mut reader = Hashing {
            input: self.open_unchecked(digest)?.take(length),
            hasher,
        };
        let is_whole = consume(&mut reader)? == length;
        self.judge(
            digest,
            is_whole
                && reader
                    .hasher
                    .is_none_or(|hasher| digest == hasher.finalize().into()),
        )
    }

    fn open_unchecked(&self, digest: Digest) -> Result<File> {
        let open = || File::open(self.layout.blob(digest)).ok();
        open()
            .or_else(|| self.fetch(digest).then(open)?)
            .ok_or_else(|| self.damaged(digest))
    }

    fn judge(&self, digest: Digest, is_sound: bool) -> Result<()> {
        if !is_sound {
            return Err(self.damaged(digest));
        }
        self.sound().insert(digest);
        Ok(())
    }

    /// A bad blob stays until `put` renames a good one over it. Removing it could hit another build's repair.
    pub(super) fn damaged(&self, digest: Digest) -> anyhow::Error {
        self.sound().remove(&digest);
        Damaged(self.layout.blob(digest).display().to_string()).into()
    }

    pub(super) fn sound(&self) -> MutexGuard<'_, HashSet<Digest>> {
        self.sound.lock()
    }
}

struct Hashing<R> {
    input: R,
    hasher: Option<blake3::Hasher>,
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        // blake3 is fastest on runs that are aligned in its input, and small enough to be still in the CPU's cache.
        const RUN: usize = 128 << 10;
        let Some(hasher) = &mut self.hasher else {
            return self.input.read(buffer);
        };
        let room = buffer.len().min(RUN - hasher.count() as usize % RUN);
        self.input
            .read(&mut buffer[..room])
            .inspect(|count| _ = hasher.update(&buffer[..*count]))
    }
}
