//! Rounding and comparing one float, in forms that the compiler vectorises on every target.

/// Adding this to a float below 2^22 rounds it, ties to even, into the low bits of the mantissa.
/// Unlike a cast, that vectorises on every target.
pub const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
pub fn round_ties_even(value: f32) -> i32 {
    ((value + ROUNDER).to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32)
}

/// `b` if they are equal or either is NaN. That is one instruction, which `f32::min` is not.
#[inline(always)]
pub fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// `b` if they are equal or either is NaN. That is one instruction, which `f32::max` is not.
#[inline(always)]
pub fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Zero for a scale of zero, so that a block of zeros gets the code of its zero point.
#[inline(always)]
pub fn reciprocal_or_zero(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}
