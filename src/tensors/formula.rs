//! A formula says how one tensor is computed from stored ones, in a few primitive operations.

use serde::Serialize;

use crate::onnx::DataType;

pub struct Formula {
    /// Each term comes after its operands, and the last is the result. A term may have several
    /// readers, so a formula is never larger than the nodes that it came from.
    pub terms: Vec<Term>,
    /// The type of the result. All terms are float32.
    pub element: DataType,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Term {
    pub operation: TermOperation,
    /// The positions of earlier terms.
    pub operands: Vec<usize>,
    /// No size is zero.
    pub shape: Vec<usize>,
}

impl Term {
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum TermOperation {
    /// Consecutive elements of one of the stored tensors.
    Read {
        tensor: usize,
        first: usize,
    },
    /// The bits of float32 values.
    Literal(Vec<u32>),
    Reshape,
    /// Elements at regular distances, which covers transposing, slicing and broadcasting. A step along
    /// an axis of the result is a step of that axis's stride through the operand's elements.
    Strided {
        first: usize,
        strides: Vec<isize>,
    },
    Concat {
        axis: usize,
    },
    /// The second operand holds the indices.
    Gather {
        axis: usize,
    },
    Unary(UnaryOperation),
    /// Both operands are broadcast to the term's shape.
    Binary(BinaryOperation),
    /// Combines the operand's elements along each axis whose size is one in the term's shape.
    Reduce(BinaryOperation),
    /// Of two matrices.
    MatMul,
}

impl TermOperation {
    /// Whether it does more than pick and rearrange values.
    pub fn computes(&self) -> bool {
        matches!(
            self,
            Self::Unary(_) | Self::Binary(_) | Self::Reduce(_) | Self::MatMul
        )
    }
}

/// IEEE 754 fixes the result of each of these, so every CPU gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum UnaryOperation {
    Abs,
    Neg,
    Reciprocal,
    Sqrt,
    /// To the nearest integer, and ties to the even one.
    Round,
    RoundToFloat16,
    RoundToBfloat16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum BinaryOperation {
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
}

/// For each axis of a row-major tensor, the distance between neighbours along it.
pub fn strides_of(shape: &[usize]) -> Vec<isize> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as isize;
    }
    strides
}

/// The strides that stretch a tensor of `shape` over one with `rank` axes, which are no fewer.
pub fn broadcast_strides(shape: &[usize], rank: usize) -> Vec<isize> {
    let mut strides = vec![0; rank - shape.len()];
    for (size, stride) in shape.iter().zip(strides_of(shape)) {
        strides.push(if *size == 1 { 0 } else { stride });
    }
    strides
}
