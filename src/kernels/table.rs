//! Four-bit embedding tables for GatherBlockQuantized, to the byte as ONNX Runtime's Python tool
//! makes them.
//!
//! Unlike weights for MatMulNBits, they divide, round ties to even, and compute in the table's own
//! type. That is why each step of the arithmetic goes through `Format::storable`.

use super::block_format::{Format, Packed};
use super::scalar::round_ties_even;

/// `values` are whole rows of `width`. Codes and zero points are packed with no gap between rows.
/// `None` if a value is infinite or NaN.
pub fn quantize(format: Format, values: &[f32], width: usize) -> Option<Packed> {
    if !values.iter().all(|value| value.is_finite()) {
        return None;
    }
    let (first_code, last_code) = if format.symmetric {
        (-8.0, 7.0)
    } else {
        (0.0, 15.0)
    };
    let mut codes = Vec::with_capacity(values.len());
    let mut scales = Vec::new();
    let mut zero_points = Vec::new();
    for row in values.chunks_exact(width) {
        for block in row.chunks(format.block_size) {
            let (scale, zero) = fit(format, block);
            codes.extend(block.iter().map(|value| {
                let code = unrounded_code(format, *value, scale, zero);
                round_ties_even(code.clamp(first_code, last_code)) as u8
            }));
            scales.push(scale);
            zero_points.push(zero as u8);
        }
    }
    Some(Packed {
        codes: two_to_a_byte(&codes),
        scales,
        zero_points: two_to_a_byte(&zero_points),
    })
}

/// A block's scale and zero point.
fn fit(format: Format, block: &[f32]) -> (f32, f32) {
    let mut low = 0f32;
    let mut high = 0f32;
    for value in block {
        low = low.min(*value);
        high = high.max(*value);
    }
    if format.symmetric {
        // The value of the largest magnitude gets the code -8, so a scale may be negative.
        let largest = if high > -low { high } else { low };
        return (format.storable(largest / -8.0), 0.0);
    }
    let scale = format.storable(format.storable(high - low) / 15.0);
    if scale == 0.0 {
        return (scale, 8.0);
    }
    let zero = format.storable(-low / scale).round_ties_even();
    (scale, zero.clamp(0.0, 15.0))
}

#[inline(always)]
fn unrounded_code(format: Format, value: f32, scale: f32, zero: f32) -> f32 {
    if scale == 0.0 {
        zero
    } else {
        format.storable(format.storable(value / scale) + zero)
    }
}

fn two_to_a_byte(nibbles: &[u8]) -> Vec<u8> {
    nibbles
        .chunks(2)
        .map(|pair| (pair[0] & 15) | (pair.get(1).unwrap_or(&0) << 4))
        .collect()
}
