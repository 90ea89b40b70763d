//! Finds a piece by its digest: in the source if steps left it untouched, and otherwise in the cache.

use std::io::{self, Read, Seek, SeekFrom, Write};

use anyhow::{Result, ensure};
use fs_err::File;
use prost::Message;

use super::Session;
use super::source::Source;
use crate::digest::Digest;
use crate::onnx::{ModelProto, Piece, PieceStore};

#[derive(Clone, Copy)]
pub struct Content<'a> {
    pub session: &'a Session<'a>,
    pub source: &'a Source,
}

impl Content<'_> {
    pub fn model(&self, graph: Digest) -> Result<ModelProto> {
        Ok(ModelProto::decode(&self.session.store.read(graph)?[..])?)
    }

    /// Reads all of a blob or piece, and fails if it is damaged.
    pub fn verify(&self, digest: Digest) -> Result<()> {
        if self.source.locate(self.session, digest)?.is_none() {
            self.session.store.open_blob(digest)?;
        }
        Ok(())
    }

    /// Appends a piece to `target`. What is known to be sound goes by the system's copy, which may share blocks.
    pub fn copy(&self, piece: &Piece, target: &mut std::fs::File, buffer: &mut Vec<u8>) -> Result<()> {
        let (store, digest) = (&self.session.store, piece.id()?);
        if self.source.locate(self.session, digest)?.is_none() && !store.is_known_sound(digest) {
            store.read_into(digest, buffer)?;
            return Ok(target.write_all(buffer)?);
        }
        let (mut file, offset) = self.open(piece)?;
        file.seek(SeekFrom::Start(offset))?;
        let copied = io::copy(&mut file.file_mut().take(piece.length), target)?;
        ensure!(copied == piece.length, store.damaged(digest));
        Ok(())
    }
}

impl PieceStore for Content<'_> {
    fn open(&self, piece: &Piece) -> Result<(File, u64)> {
        match self.source.locate(self.session, piece.id()?)? {
            Some((path, offset)) => Ok((File::open(path)?, offset)),
            None => Ok((self.session.store.open_blob(piece.id()?)?, 0)),
        }
    }

    fn put(&self, bytes: &[u8]) -> Result<Digest> {
        self.session.store.put(bytes)
    }
}
