//! The two 4-bit code books of MatMulBnb4, to the byte as ONNX Runtime applies them.

use super::Simd;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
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
            CodeBook::Nf4 => quantize_with(nf4, block_size, values),
            CodeBook::Fp4 => quantize_with(fp4, block_size, values),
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
    for (block, bytes) in values
        .chunks(block_size)
        .zip(packed.chunks_mut(block_size / 2))
    {
        let peak = f32::from_bits(
            block
                .iter()
                .map(|value| value.abs().to_bits())
                .fold(0, u32::max),
        );
        let reciprocal = if peak == 0.0 { 0.0 } else { 1.0 / peak };
        codes[block.len()..].fill(code(0.0));
        for (target, value) in codes.iter_mut().zip(block) {
            *target = code(value * reciprocal);
        }
        for (byte, pair) in bytes.iter_mut().zip(codes.chunks_exact(2)) {
            *byte = (pair[0] << 4 | pair[1]) as u8;
        }
        peaks.push(peak);
    }
    (packed, peaks)
}

#[inline(always)]
fn nf4(value: f32) -> u32 {
    NF4_BOUNDS
        .iter()
        .map(|bound| u32::from(value > *bound))
        .sum()
}

#[inline(always)]
fn fp4(value: f32) -> u32 {
    let magnitude = FP4_BOUNDS.iter().fold(
        0,
        |code, (bound, above)| if value.abs() > *bound { *above } else { code },
    );
    magnitude + if value < 0.0 { 8 } else { 0 }
}
