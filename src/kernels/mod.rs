//! The arithmetic: slices in, slices out. Every kernel gives the same bytes on every CPU, except the matrix
//! products of `moments` and `gptq`, which give the same on one kind of CPU.

pub mod bnb4;
pub mod distance;
pub mod float16;
pub mod gptq;
mod grid;
pub mod histogram;
pub mod int8;
pub mod moments;
pub mod nbits;
pub mod range;
mod simd;
pub mod table;
#[cfg(test)]
mod tests;
mod tile;

pub use simd::Simd;
pub use tile::{Region, Tile, transpose};

/// Adding this to a float below 2^22 rounds it, ties to even, into the low bits of the mantissa.
/// Unlike a cast, that vectorises on every target.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
fn round_ties_even(value: f32) -> i32 {
    ((value + ROUNDER).to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32)
}
