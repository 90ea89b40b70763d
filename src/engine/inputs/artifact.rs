//! A model or a file, known by its digest. Actions pass these to each other.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::source_files::{ArtifactKind, SourceFiles};
use crate::digest::Digest;
use crate::engine::session::Session;
use crate::onnx::Piece;
use crate::source::Location;

/// What is not serialised is true only in this process. Without it, all bytes are looked for in the cache.
#[derive(Clone, Serialize, Deserialize)]
pub struct Artifact {
    pub kind: ArtifactKind,
    /// Of a model's canonical graph, or of a plain file's content.
    pub digest: Digest,
    pub bytes: u64,
    /// How the recipe named it.
    #[serde(skip)]
    pub location: Option<Location>,
    /// Where the pieces lie that the cache does not hold. A step's result has those of its model.
    #[serde(skip)]
    pub source: Option<Arc<SourceFiles>>,
    /// Only a step's result can have derived tensors.
    #[serde(skip)]
    pub is_step_result: bool,
}

impl Artifact {
    pub fn in_cache(kind: ArtifactKind, digest: Digest, bytes: u64) -> Self {
        Self {
            kind,
            digest,
            bytes,
            location: None,
            source: None,
            is_step_result: false,
        }
    }

    pub fn of_source(kind: ArtifactKind, source: SourceFiles) -> Self {
        let artifact = Self::in_cache(kind, source.digest(), source.bytes());
        Self {
            source: Some(Arc::new(source)),
            ..artifact
        }
    }

    /// A model that was made from this one.
    pub fn result(&self, digest: Digest, bytes: u64) -> Self {
        Self {
            source: self.source.clone(),
            is_step_result: true,
            ..Self::in_cache(ArtifactKind::Model, digest, bytes)
        }
    }

    /// The files that are this artifact, if it lies outside the cache.
    pub fn own_files(&self) -> Option<&SourceFiles> {
        if self.is_step_result {
            None
        } else {
            self.source.as_deref()
        }
    }

    pub fn paths(&self) -> &[PathBuf] {
        self.own_files().map_or(&[], |files| &files.paths)
    }

    /// What reading its own files has put into the cache.
    pub fn index_blobs(&self) -> &[Digest] {
        self.own_files().map_or(&[], SourceFiles::blobs)
    }

    /// Where a plain file can be read.
    pub fn path(&self, session: &Session) -> Result<PathBuf> {
        match self.paths().first() {
            Some(path) => Ok(path.clone()),
            None => Ok(session.store.open_blob(self.digest)?.path().to_owned()),
        }
    }

    /// The content of a plain file.
    pub fn read(&self, session: &Session) -> Result<Vec<u8>> {
        self.while_unchanged(session, || Ok(fs_err::read(self.path(session)?)?))
    }

    /// A plain file is one piece.
    pub fn as_piece(&self) -> Piece {
        Piece::new(self.digest, self.bytes)
    }

    pub fn require_unchanged(&self, session: &Session) -> Result<()> {
        match &self.source {
            Some(source) => source.require_unchanged(session),
            None => Ok(()),
        }
    }

    /// Runs `work`, which reads this artifact. A source that changed meanwhile is an error, and the better
    /// explanation of any other.
    pub fn while_unchanged<T>(
        &self,
        session: &Session,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let result = work();
        self.require_unchanged(session)?;
        result
    }
}
