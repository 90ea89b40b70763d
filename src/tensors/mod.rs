//! The values of tensors. A tensor is stored, or it is an expression over others that is evaluated
//! whenever it is read. This folder builds such expressions, answers questions about values, and
//! streams tensors into files.

mod arithmetic;
mod buffer;
mod evaluator;
mod fold;
mod formula;
mod function;
mod matrix;
mod query;
mod reader;
mod scaled;
mod storage;
mod stream;
#[cfg(test)]
mod tests;
mod work;

pub use buffer::aligned;
pub use evaluator::{Evaluator, tensor_digest};
pub use formula::{
    BinaryOperation, Formula, Term, TermOperation, UnaryOperation, broadcast_strides, strides_of,
};
pub use function::{BlockFormat, Function, Int8Codes, NOT_FINITE};
pub use matrix::MatrixView;
pub use query::ValueRange;
#[cfg(any(test, feature = "fuzzing"))]
pub use storage::MemoryStorage;
pub use storage::{PieceReader, TensorStorage};
pub use stream::{TargetFile, has_content, write_files};
