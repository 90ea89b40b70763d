//! The arithmetic: slices in, slices out. Every kernel gives the same bytes on every CPU, except the
//! matrix products of `moments`, `drift`, `gptq` and `sequential` and the transforms of `mel`, which give the same on
//! one kind of CPU.

pub mod alignment;
mod block_format;
mod block_search;
pub mod bnb4;
pub mod channels;
pub mod distance;
pub mod drift;
pub mod extremes;
pub mod float16;
pub mod gptq;
mod grid;
pub mod histogram;
pub mod int8;
mod linear;
pub mod mel;
pub mod moments;
pub mod nbits;
pub mod range;
mod scalar;
pub mod scales;
pub mod sequential;
mod simd;
pub mod table;
#[cfg(test)]
mod tests;
mod tile;

pub use simd::Simd;
pub use tile::{Region, Tile, transpose};
