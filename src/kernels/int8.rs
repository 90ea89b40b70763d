//! Linear 8-bit quantization, to the byte as ONNX Runtime's quantizers do it.

use serde::{Deserialize, Serialize};

use super::range::Channels;
use super::scalar::round_ties_even;
use super::simd::Simd;
use super::tile::{Region, Tile};

/// Narrowing a whole vector of codes at once takes far fewer shuffles than narrowing eight.
const CODES_PER_VECTOR: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Scheme {
    pub signed: bool,
    pub symmetric: bool,
    /// Uses seven bits, so that pairs of products fit the 16-bit sums of CPUs without VNNI.
    pub reduced: bool,
    /// Uses 16 bits.
    pub wide: bool,
}

impl Scheme {
    /// The lowest and the highest code that its type holds.
    pub fn type_range(self) -> (i32, i32) {
        match (self.signed, self.wide) {
            (true, true) => (i16::MIN.into(), i16::MAX.into()),
            (true, false) => (i8::MIN.into(), i8::MAX.into()),
            (false, true) => (0, u16::MAX.into()),
            (false, false) => (0, u8::MAX.into()),
        }
    }

    /// One value's code. [`Quantizer`] is the quick way for 8 bits.
    pub fn code(self, value: f32, scale: f32, zero_point: i32) -> i32 {
        let (first, last) = self.type_range();
        let steps = (value / scale).round_ties_even() as i32;
        steps.saturating_add(zero_point).clamp(first, last)
    }

    /// What the code of a value stands for.
    pub fn rounded(self, value: f32, scale: f32, zero_point: i32) -> f32 {
        (self.code(value, scale, zero_point) - zero_point) as f32 * scale
    }

    /// The scale and zero point for a range that includes zero.
    pub fn fit(self, low: f32, high: f32) -> (f32, i32) {
        let (first_code, last_code) = self.code_range();
        let (low, high) = if self.symmetric {
            let reach = f64::from(high.max(-low));
            (-reach, reach)
        } else {
            (f64::from(low), f64::from(high))
        };
        let scale = (high - low) / (last_code - first_code);
        // Such a scale would be zero or subnormal as a float32.
        if scale < f64::from(f32::MIN_POSITIVE) {
            return (1.0, 0);
        }
        let zero_point = if self.symmetric {
            (first_code + last_code) / 2.0
        } else {
            first_code - low / scale
        };
        (scale as f32, zero_point.round_ties_even() as i32)
    }

    /// The codes that the two ends of a range get.
    fn code_range(self) -> (f64, f64) {
        let (first, last) = self.type_range();
        match (self.signed, self.reduced && !self.wide) {
            (true, true) => (-64.0, 64.0),
            (false, true) => (0.0, 127.0),
            (true, false) if self.symmetric => (f64::from(-last), f64::from(last)),
            _ => (f64::from(first), f64::from(last)),
        }
    }
}

/// The scale of weight-only quantization, which stays in float32 and has a floor in place of a
/// special case.
pub fn weight_only_scale(low: f32, high: f32) -> f32 {
    (high.max(-low) / 127.0).max(1e-12)
}

/// A scale and a zero point for each channel of a matrix.
pub struct Quantizer {
    pub signed: bool,
    pub channels: Channels,
    pub scales: Vec<f32>,
    pub zero_points: Vec<i32>,
}

impl Quantizer {
    /// Writes a tile's codes to their places in `codes`, which covers `region` row by row.
    pub fn quantize(&self, simd: Simd, tile: &Tile, region: &Region, codes: &mut [u8]) {
        simd.run(
            #[inline(always)]
            || self.quantize_rows(tile, region, codes),
        );
    }

    #[inline(always)]
    fn quantize_rows(&self, tile: &Tile, region: &Region, codes: &mut [u8]) {
        let columns = &tile.region.columns;
        let left_margin = columns.start - region.columns.start;
        let start_of = |row: usize| (row - region.rows.start) * region.columns.len() + left_margin;
        // A convolution's rows may have a single value, so rows that need no telling apart go as one run.
        if self.channels == Channels::Whole && *columns == region.columns {
            let start = start_of(tile.region.rows.start);
            return self.quantize_run(0, tile.values, &mut codes[start..]);
        }
        for (row, values) in tile.rows() {
            let target = &mut codes[start_of(row)..];
            match self.channels {
                Channels::Whole => self.quantize_run(0, values, target),
                Channels::Rows => self.quantize_run(row, values, target),
                Channels::Columns => {
                    let scales = &self.scales[columns.clone()];
                    let zero_points = &self.zero_points[columns.clone()];
                    for ((code, value), (scale, zero_point)) in target
                        .iter_mut()
                        .zip(values)
                        .zip(scales.iter().zip(zero_points))
                    {
                        *code = self.code(value / scale, *zero_point) as u8;
                    }
                }
            }
        }
    }

    /// Quantizes values that share a channel, into the start of `target`.
    #[inline(always)]
    fn quantize_run(&self, channel: usize, values: &[f32], target: &mut [u8]) {
        let scale = self.scales[channel];
        let zero_point = self.zero_points[channel];
        let (chunks, rest) = values.as_chunks::<CODES_PER_VECTOR>();
        let (targets, rest_target) = target[..values.len()].as_chunks_mut::<CODES_PER_VECTOR>();
        for (codes, chunk) in targets.iter_mut().zip(chunks) {
            for lane in 0..CODES_PER_VECTOR {
                codes[lane] = self.code(chunk[lane] / scale, zero_point) as u8;
            }
        }
        for (code, value) in rest_target.iter_mut().zip(rest) {
            *code = self.code(value / scale, zero_point) as u8;
        }
    }

    /// The code of a value that is already divided by its scale.
    #[inline(always)]
    fn code(&self, scaled: f32, zero_point: i32) -> i32 {
        let (first, last) = if self.signed { (-128, 127) } else { (0, 255) };
        round_ties_even(scaled)
            .wrapping_add(zero_point)
            .max(first)
            .min(last)
    }
}
