//! The bytes of a large tensor are a list of pieces, each named by its digest and stored outside the graph.

use anyhow::{Context, Result};

use super::proto::{Expression, Piece, TensorProto};
use crate::digest::Digest;

/// Tensors up to this size stay in the graph.
pub const INLINE_BYTES: usize = 8 << 10;
/// The size of a source's pieces, and about that of a derived tensor's parts.
pub const PIECE_BYTES: usize = 4 << 20;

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

impl Expression {
    /// The tensor that its function converts.
    pub fn source(&self) -> Result<&TensorProto> {
        self.operands
            .first()
            .context("an expression has no operand")
    }
}
