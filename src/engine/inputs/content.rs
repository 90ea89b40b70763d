//! Finds a piece by its digest: in the source if steps left it untouched, and otherwise in the cache.

use std::io::{Read, Seek, SeekFrom};

use anyhow::{Result, ensure};
use fs_err::File;
use prost::Message;

use super::source::Source;
use crate::digest::Digest;
use crate::engine::Session;
use crate::onnx::{FilePlan, ModelProto, Piece, PieceStore, Segment};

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

    /// Downloads side by side the pieces that only the remote has.
    pub fn prefetch(&self, plan: &FilePlan) {
        let digests = plan.segments.iter().filter_map(|segment| match segment {
            Segment::Piece(piece) => piece.id().ok(),
            _ => None,
        });
        self.session.store.prefetch(
            digests.filter(|piece| matches!(self.source.locate(self.session, *piece), Ok(None))),
        );
    }

    /// Whether the remote has a piece, after uploading it if need be.
    pub fn share(&self, piece: &Piece) -> bool {
        let open = || {
            let (mut file, offset) = self.open(piece).ok()?;
            file.seek(SeekFrom::Start(offset)).ok()?;
            Some(Box::new(file.take(piece.length)) as Box<dyn Read>)
        };
        piece
            .id()
            .is_ok_and(|digest| self.session.store.share_blob(digest, open))
    }

    /// Hands a piece to `consume` as a reader. A blob that is not known to be sound is checked on the way.
    pub fn stream(
        &self,
        piece: &Piece,
        consume: impl FnOnce(&mut dyn Read) -> Result<u64>,
    ) -> Result<()> {
        let digest = piece.id()?;
        let Some((path, offset)) = self.source.locate(self.session, digest)? else {
            return self.session.store.stream(digest, piece.length, consume);
        };
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(offset))?;
        ensure!(
            consume(&mut file.take(piece.length))? == piece.length,
            "{} is cut short",
            path.display()
        );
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
