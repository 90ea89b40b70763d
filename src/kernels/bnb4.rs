//! The two 4-bit code books of MatMulBnb4, to the byte as ONNX Runtime applies them.

use serde::{Deserialize, Serialize};

use super::scalar::reciprocal_or_zero;
use super::simd::Simd;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CodeBook {
    Fp4,
    Nf4,
}

/// Midpoints between neighbouring NF4 values.
const NF4_BOUNDS: [f32; 15] = [
    -0.848_096_4,
    -0.610_632_9,
    -0.459_995_27,
    -0.339_679_43,
    -0.234_607_4,
    -0.137_911_74,
    -0.045_525_018,
    0.039_790_15,
    0.120_255_25,
    0.203_521_25,
    0.292_013_76,
    0.389_312_54,
    0.501_663_4,
    0.642_786_9,
    0.861_478_4,
];

/// Midpoints between neighbouring FP4 magnitudes, each with the code of the magnitude above it.
const FP4_BOUNDS: [(f32, u32); 7] = [
    (0.002_604_17, 1),
    (0.085_937_5, 6),
    (0.208_333_33, 7),
    (0.291_666_67, 4),
    (0.416_666_7, 5),
    (0.583_333, 2),
    (0.833_333_3, 3),
];

/// The packed codes of finite `values` and the largest magnitude of each block. `block_size` is even.
pub fn quantize(
    simd: Simd,
    book: CodeBook,
    block_size: usize,
    values: &[f32],
) -> (Vec<u8>, Vec<f32>) {
    simd.run(
        #[inline(always)]
        || match book {
            CodeBook::Nf4 => quantize_with(nf4_code, block_size, values),
            CodeBook::Fp4 => quantize_with(fp4_code, block_size, values),
        },
    )
}

#[inline(always)]
fn quantize_with(
    code: impl Fn(f32) -> u32,
    block_size: usize,
    values: &[f32],
) -> (Vec<u8>, Vec<f32>) {
    let mut packed = vec![0; values.len().div_ceil(2)];
    let mut peaks = Vec::with_capacity(values.len().div_ceil(block_size));
    let mut codes = vec![0; block_size];
    let targets = packed.chunks_mut(block_size / 2);
    for (block, bytes) in values.chunks(block_size).zip(targets) {
        // The code books span -1 to 1, so each block is divided by its largest magnitude.
        let peak = largest_magnitude(block);
        let reciprocal = reciprocal_or_zero(peak);
        // A last block of an odd length is padded with the code of zero.
        codes[block.len()..].fill(code(0.0));
        for (target, value) in codes.iter_mut().zip(block) {
            *target = code(value * reciprocal);
        }
        // The first code of a pair takes the high nibble.
        for (byte, pair) in bytes.iter_mut().zip(codes.chunks_exact(2)) {
            *byte = (pair[0] << 4 | pair[1]) as u8;
        }
        peaks.push(peak);
    }
    (packed, peaks)
}

/// Magnitudes have the same order as their bits, and the maximum of integers vectorises.
#[inline(always)]
fn largest_magnitude(values: &[f32]) -> f32 {
    let bits = values.iter().map(|value| value.abs().to_bits());
    f32::from_bits(bits.fold(0, u32::max))
}

/// NF4's values are in order, so a code is the number of midpoints below the value.
#[inline(always)]
fn nf4_code(value: f32) -> u32 {
    NF4_BOUNDS
        .iter()
        .map(|bound| u32::from(value > *bound))
        .sum()
}

#[inline(always)]
fn fp4_code(value: f32) -> u32 {
    let mut magnitude = 0;
    for (bound, code_above) in FP4_BOUNDS {
        if value.abs() > bound {
            magnitude = code_above;
        }
    }
    let sign = if value < 0.0 { 8 } else { 0 };
    magnitude + sign
}
