//! Finds a piece by its digest: in the source if steps left it untouched, and otherwise in the cache.

use std::io::{Read, Seek, SeekFrom};

use anyhow::Result;
use fs_err::File;
use prost::Message;

use super::source::Source;
use crate::digest::Digest;
use crate::engine::Session;
use crate::onnx::{ModelProto, Piece};
use crate::tensors::{Evaluator, PieceReader, TensorStorage};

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

    /// Whether the remote has a piece, after uploading it if need be.
    pub fn share(&self, piece: &Piece) -> bool {
        let open = || {
            let PieceReader {
                mut file,
                start: offset,
            } = self.open(piece).ok()?;
            file.seek(SeekFrom::Start(offset)).ok()?;
            Some(Box::new(file.take(piece.length)) as Box<dyn Read>)
        };
        piece
            .id()
            .is_ok_and(|digest| self.session.store.share_blob(digest, open))
    }
}

impl TensorStorage for Content<'_> {
    fn open(&self, piece: &Piece) -> Result<PieceReader> {
        let (file, start) = match self.source.locate(self.session, piece.id()?)? {
            Some((path, offset)) => (File::open(path)?, offset),
            None => (self.session.store.open_blob(piece.id()?)?, 0),
        };
        Ok(PieceReader {
            file: Box::new(file),
            start,
        })
    }
    fn put(&self, bytes: &[u8]) -> Result<Digest> {
        self.session.store.put(bytes)
    }
    fn recall(&self, key: Digest) -> Option<Vec<u8>> {
        let record: serde_json::Value = self
            .session
            .record(crate::store::RecordKind::Measurements, key)?;
        self.session
            .store
            .read(serde_json::from_value(record["blobs"][0].clone()).ok()?)
            .ok()
    }
    fn remember(&self, key: Digest, answer: &[u8], _: &[Piece]) -> Result<()> {
        self.session.keep(
            crate::store::RecordKind::Measurements,
            key,
            &serde_json::json!({"blobs": [self.put(answer)?]}),
        )
    }
}
impl Content<'_> {
    pub fn evaluator(&self) -> Evaluator<'_> {
        Evaluator::new(self, self.session.pool)
    }
}
