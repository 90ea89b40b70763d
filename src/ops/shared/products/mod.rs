//! The products of an activation and a weight matrix. An op finds them, and replaces each with a node
//! that computes `activation × matrix`, whichever side and shape the weight had.

mod find;
mod product;
mod replace;

pub use find::{MIN_CHANNELS, ProductOperators, find, has_weight, left_weight, split_gemms};
pub use product::{Product, ProductInput, WeightSide};
