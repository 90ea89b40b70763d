//! The limits of half precision, which has 11 bits, ends at 65504 and loses bits below 6.1e-5.

/// A few values of this size add up to an overflow.
const HUGE: f32 = 16384.0;
/// An activation that was seen to be this large may well overflow on other data.
pub const OVERFLOWING: f32 = 32752.0;
/// The smallest normal half. GPUs may flush what is below.
const TINY: f32 = 6.103_515_6e-5;

pub fn is_out_of_range(magnitude: f32) -> bool {
    is_huge(magnitude) || is_tiny(magnitude)
}

pub fn is_huge(magnitude: f32) -> bool {
    magnitude > HUGE
}

pub fn is_tiny(magnitude: f32) -> bool {
    magnitude > 0.0 && magnitude < TINY
}
