//! Four-bit embedding tables for GatherBlockQuantized, to the byte as ONNX Runtime's Python tool makes them.
//!
//! Unlike weights for MatMulNBits, they divide, round ties to even, and compute in the table's own type.

use super::nbits::{Format, Packed};

/// `values` are whole rows of `width`. Codes and zero points are packed with no gap between rows.
/// `None` if a value is infinite or NaN.
pub fn quantize(format: Format, values: &[f32], width: usize) -> Option<Packed> {
    values.iter().all(|value| value.is_finite()).then_some(())?;
    let narrow = |value: f32| format.storable(value);
    let (mut codes, mut scales, mut zeros) =
        (Vec::with_capacity(values.len()), Vec::new(), Vec::new());
    for block in values
        .chunks_exact(width)
        .flat_map(|row| row.chunks(format.block_size))
    {
        let (low, high) = block.iter().fold((0f32, 0f32), |(low, high), value| {
            (low.min(*value), high.max(*value))
        });
        let (scale, zero, range) = if format.symmetric {
            (
                narrow(if high > -low { high } else { low } / -8.0),
                0.0,
                -8.0..7.0,
            )
        } else {
            let scale = narrow(narrow(high - low) / 15.0);
            (
                scale,
                if scale == 0.0 {
                    8.0
                } else {
                    narrow(-low / scale).round_ties_even().clamp(0.0, 15.0)
                },
                0.0..15.0,
            )
        };
        let code = |value: &f32| {
            if scale == 0.0 {
                zero
            } else {
                narrow(narrow(value / scale) + zero)
            }
        };
        codes.extend(
            block.iter().map(|value| {
                super::round_ties_even(code(value).clamp(range.start, range.end)) as u8
            }),
        );
        scales.push(scale);
        zeros.push(zero as u8);
    }
    let pack = |codes: &[u8]| {
        codes
            .chunks(2)
            .map(|pair| pair[0] & 15 | pair.get(1).unwrap_or(&0) << 4)
            .collect()
    };
    Some(Packed {
        codes: pack(&codes),
        scales,
        zero_points: pack(&zeros),
    })
}
