//! The bytes of a large tensor are a list of pieces, each named by its digest and stored outside the graph.

use std::io::{Read, Seek, SeekFrom};

use anyhow::{Context, Result};
use fs_err::File;

use super::{DataType, Piece, TensorProto};
use crate::digest::Digest;

/// Tensors up to this size stay in the graph.
pub const INLINE_BYTES: usize = 8 << 10;
/// The size of a source's pieces, and about that of an op's: the unit of parallel work and of memory use.
pub const PIECE_BYTES: usize = 4 << 20;

pub trait PieceStore: Sync {
    /// The file that holds a piece, and the piece's offset in it.
    fn open(&self, piece: &Piece) -> Result<(File, u64)>;
    fn put(&self, bytes: &[u8]) -> Result<Digest>;
}

impl Piece {
    pub fn new(digest: Digest, length: u64) -> Self {
        Self {
            digest: digest.as_bytes().to_vec(),
            length,
        }
    }

    pub fn id(&self) -> Result<Digest> {
        Digest::from_slice(&self.digest).context("a piece of a tensor has no digest")
    }
}

/// Reads ranges of one tensor's bytes.
pub struct TensorReader<'a> {
    store: &'a dyn PieceStore,
    tensor: &'a TensorProto,
    /// The offset in the tensor at which each piece ends.
    ends: Vec<u64>,
    current: Option<(usize, File, u64)>,
}

impl<'a> TensorReader<'a> {
    pub fn new(store: &'a dyn PieceStore, tensor: &'a TensorProto) -> Self {
        let ends = tensor.pieces.iter().scan(0, |end, piece| {
            *end += piece.length;
            Some(*end)
        });
        Self {
            store,
            tensor,
            ends: ends.collect(),
            current: None,
        }
    }

    pub fn read(&mut self, mut offset: u64, mut target: &mut [u8]) -> Result<()> {
        const OUT_OF_RANGE: &str = "read past the end of a tensor";
        if let Some(bytes) = &self.tensor.raw_data {
            target.copy_from_slice(
                bytes
                    .get(offset as usize..offset as usize + target.len())
                    .context(OUT_OF_RANGE)?,
            );
            return Ok(());
        }
        while !target.is_empty() {
            let index = self.ends.partition_point(|end| *end <= offset);
            let piece = self.tensor.pieces.get(index).context(OUT_OF_RANGE)?;
            let (mut file, start) = match self.current.take() {
                Some((open, file, start)) if open == index => (file, start),
                _ => self.store.open(piece)?,
            };
            let left = self.ends[index] - offset;
            let (head, tail) = target.split_at_mut(target.len().min(left as usize));
            file.seek(SeekFrom::Start(start + piece.length - left))?;
            file.read_exact(head)
                .with_context(|| format!("cannot read {}", file.path().display()))?;
            offset += head.len() as u64;
            target = tail;
            self.current = Some((index, file, start));
        }
        Ok(())
    }
}

/// A tensor whose parts are being produced, in any order and on any thread.
pub struct NewTensor<'a> {
    store: &'a dyn PieceStore,
    tensor: TensorProto,
}

pub enum Part {
    Inline(Vec<u8>),
    Stored(Piece),
}

impl<'a> NewTensor<'a> {
    pub fn new(store: &'a dyn PieceStore, element: DataType, dims: &[usize]) -> Self {
        Self {
            store,
            tensor: TensorProto::inline(element, dims, Vec::new()),
        }
    }

    pub fn part(&self, bytes: &[u8]) -> Result<Part> {
        Ok(if self.tensor.byte_length() <= INLINE_BYTES as u64 {
            Part::Inline(bytes.to_vec())
        } else {
            Part::Stored(Piece::new(self.store.put(bytes)?, bytes.len() as u64))
        })
    }

    pub fn finish(mut self, parts: impl IntoIterator<Item = Part>) -> TensorProto {
        let mut inline = Vec::new();
        for part in parts {
            match part {
                Part::Inline(bytes) => inline.extend(bytes),
                Part::Stored(piece) => self.tensor.pieces.push(piece),
            }
        }
        self.tensor.raw_data = self.tensor.pieces.is_empty().then_some(inline);
        self.tensor
    }

    pub fn filled_with(self, bytes: &[u8]) -> Result<TensorProto> {
        let parts = bytes
            .chunks(PIECE_BYTES)
            .map(|chunk| self.part(chunk))
            .collect::<Result<Vec<_>>>()?;
        Ok(self.finish(parts))
    }
}
