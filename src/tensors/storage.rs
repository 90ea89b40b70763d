//! What the evaluator needs of the cache: stored pieces, and answers that it worked out before.

use std::io::{Read, Seek};

use anyhow::Result;

use crate::digest::Digest;
use crate::onnx::Piece;

pub trait ReadSeek: Read + Seek {}

impl<T: Read + Seek> ReadSeek for T {}

/// An open file, and the offset at which a piece starts in it.
pub struct PieceReader {
    pub file: Box<dyn ReadSeek>,
    pub start: u64,
}

pub trait TensorStorage: Sync {
    fn open(&self, piece: &Piece) -> Result<PieceReader>;

    fn put(&self, bytes: &[u8]) -> Result<Digest>;

    /// Says that these pieces are about to be read, so that those on a remote can come side by side.
    fn prefetch(&self, _pieces: &[Piece]) {}

    /// The lowest and highest of a piece's bytes read as float32, if that was noted when it was hashed.
    fn float_range(&self, _piece: &Piece) -> Option<(f32, f32)> {
        None
    }

    /// The answer that was remembered under `key`, provided that all its pieces are still sound.
    fn recall(&self, _key: Digest) -> Option<Vec<u8>> {
        None
    }

    /// Remembers an answer, and keeps the pieces that it names for as long as the answer.
    fn remember(&self, _key: Digest, _answer: &[u8], _pieces: &[Piece]) -> Result<()> {
        Ok(())
    }
}

#[cfg(any(test, feature = "fuzzing"))]
pub use memory::MemoryStorage;

#[cfg(any(test, feature = "fuzzing"))]
mod memory {
    use std::collections::HashMap;
    use std::io::{Cursor, Read, Seek, SeekFrom};
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use anyhow::{Context, Result};
    use parking_lot::Mutex;

    use super::{Digest, Piece, PieceReader, TensorStorage};

    /// Storage for tests and fuzzing, which counts the bytes that are read from it.
    #[derive(Default)]
    pub struct MemoryStorage {
        pieces: Mutex<HashMap<Digest, Arc<[u8]>>>,
        answers: Mutex<HashMap<Digest, Vec<u8>>>,
        bytes_read: Arc<AtomicUsize>,
    }

    #[cfg(test)]
    impl MemoryStorage {
        /// The bytes read since the last call.
        pub fn take_bytes_read(&self) -> usize {
            self.bytes_read.swap(0, Ordering::Relaxed)
        }

        pub fn bytes_stored(&self) -> usize {
            self.pieces.lock().values().map(|piece| piece.len()).sum()
        }
    }

    impl TensorStorage for MemoryStorage {
        fn open(&self, piece: &Piece) -> Result<PieceReader> {
            let bytes = self.pieces.lock().get(&piece.id()?).cloned();
            let reader = CountingReader {
                content: Cursor::new(bytes.context("there is no such piece")?),
                bytes_read: self.bytes_read.clone(),
            };
            Ok(PieceReader {
                file: Box::new(reader),
                start: 0,
            })
        }

        fn put(&self, bytes: &[u8]) -> Result<Digest> {
            let digest = Digest::of(bytes);
            self.pieces.lock().insert(digest, bytes.into());
            Ok(digest)
        }

        fn recall(&self, key: Digest) -> Option<Vec<u8>> {
            self.answers.lock().get(&key).cloned()
        }

        fn remember(&self, key: Digest, answer: &[u8], _pieces: &[Piece]) -> Result<()> {
            self.answers.lock().insert(key, answer.to_vec());
            Ok(())
        }
    }

    struct CountingReader {
        content: Cursor<Arc<[u8]>>,
        bytes_read: Arc<AtomicUsize>,
    }

    impl Read for CountingReader {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            let count = self.content.read(buffer)?;
            self.bytes_read.fetch_add(count, Ordering::Relaxed);
            Ok(count)
        }
    }

    impl Seek for CountingReader {
        fn seek(&mut self, position: SeekFrom) -> std::io::Result<u64> {
            self.content.seek(position)
        }
    }
}
