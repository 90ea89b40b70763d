//! What is known of values before the model runs: their shapes, and the elements of small integer tensors.
//! The two are worked out together, since models compute shapes from integers and integers from shapes.

mod dim;
mod elements;
mod infer;
mod layout;
mod operands;
mod rules;
#[cfg(test)]
mod tests;
mod windows;

pub use dim::{Dim, position};
pub use infer::{OLDEST_OPSET, Shapes};
pub use layout::permutation;
pub use operands::distinct_positions;
