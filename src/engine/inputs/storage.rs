//! Finds an artifact's pieces: in its source if they came from there, and otherwise in the cache.

use std::path::Path;

use anyhow::Result;
use fs_err::File;
use serde::{Deserialize, Serialize};

use super::artifact::Artifact;
use super::hashing::HashedPiece;
use crate::digest::Digest;
use crate::engine::session::Session;
use crate::onnx::{DataFiles, FilePlan, Piece, lay_out};
use crate::store::RecordKind;
use crate::tensors::{Evaluator, PieceReader, TargetFile, TensorStorage, write_files};

#[derive(Clone, Copy)]
pub struct ArtifactStorage<'a> {
    pub session: &'a Session<'a>,
    pub artifact: &'a Artifact,
}

/// The record of something that was measured or worked out.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    /// The answer itself, then any pieces that it names.
    pub blobs: Vec<Digest>,
}

impl<'a> ArtifactStorage<'a> {
    pub fn new(session: &'a Session<'a>, artifact: &'a Artifact) -> Self {
        Self { session, artifact }
    }

    pub fn evaluator(&self) -> Evaluator<'_> {
        Evaluator::new(self, &self.session.pool)
    }

    pub fn is_in_source(&self, piece: Digest) -> Result<bool> {
        Ok(self.find_in_source(piece)?.is_some())
    }

    /// Those of `pieces` that the cache must keep.
    pub fn blobs_among(&self, pieces: &[Piece]) -> Result<Vec<Digest>> {
        let mut blobs = indexmap::IndexSet::new();
        for piece in pieces {
            if !self.is_in_source(piece.id()?)? {
                blobs.insert(piece.id()?);
            }
        }
        Ok(blobs.into_iter().collect())
    }

    /// Writes an encoded model where only this build looks. Returns the size of its files.
    pub fn write_model(&self, model: &[u8], layout: &DataFiles, path: &Path) -> Result<u64> {
        let (graph, data_files) = lay_out(model, layout)?;
        self.artifact.while_unchanged(self.session, || {
            let mut bytes = self.write_file(&graph, path)?;
            for (name, plan) in &data_files {
                bytes += self.write_file(plan, &path.with_file_name(name))?;
            }
            Ok(bytes)
        })
    }

    fn write_file(&self, plan: &FilePlan, path: &Path) -> Result<u64> {
        let failure = format!("cannot write {}", path.display());
        write_files(
            self.evaluator(),
            &[TargetFile {
                path,
                plan,
                failure,
            }],
            &|_, _| (),
        )?;
        Ok(plan.length)
    }

    fn find_in_source(&self, piece: Digest) -> Result<Option<(&Path, &HashedPiece)>> {
        let Some(source) = &self.artifact.source else {
            return Ok(None);
        };
        let found = source.pieces(self.session)?.get(&piece);
        Ok(found.map(|piece| (source.paths[piece.extent.file].as_path(), piece)))
    }
}

impl TensorStorage for ArtifactStorage<'_> {
    fn open(&self, piece: &Piece) -> Result<PieceReader> {
        let (file, start) = match self.find_in_source(piece.id()?)? {
            Some((path, hashed)) => (File::open(path)?, hashed.extent.offset),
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

    fn prefetch(&self, pieces: &[Piece]) {
        // A failure here comes again, and is reported, when the piece is opened.
        let blobs = self.blobs_among(pieces).unwrap_or_default();
        self.session.store.prefetch(blobs.into_iter());
    }

    fn float_range(&self, piece: &Piece) -> Option<(f32, f32)> {
        let (_, hashed) = self.find_in_source(piece.id().ok()?).ok()??;
        Some(hashed.float_range())
    }

    fn recall(&self, key: Digest) -> Option<Vec<u8>> {
        let store = &self.session.store;
        let record: Answer = self.session.find_local(RecordKind::Measurements, key)?;
        let (answer, pieces) = record.blobs.split_first()?;
        if !pieces.iter().all(|piece| store.is_sound(*piece)) {
            return None;
        }
        store.read(*answer).ok()
    }

    fn remember(&self, key: Digest, answer: &[u8], pieces: &[Piece]) -> Result<()> {
        let mut blobs = vec![self.put(answer)?];
        blobs.extend(self.blobs_among(pieces)?);
        self.session
            .keep(RecordKind::Measurements, key, &Answer { blobs })
    }
}
