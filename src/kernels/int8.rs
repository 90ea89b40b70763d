//! Linear 8-bit quantization, to the byte as ONNX Runtime's quantizers do it.

use super::range::Channels;
use super::{Region, Simd, Tile, round_ties_even};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scheme {
    pub signed: bool,
    pub symmetric: bool,
    /// Uses seven bits, so that pairs of products fit the 16-bit sums of CPUs without VNNI.
    pub reduced: bool,
}

impl Scheme {
    /// The scale and zero point for a range that includes zero.
    pub fn fit(self, low: f32, high: f32) -> (f32, i32) {
        let (first, last) = match (self.signed, self.reduced) {
            (true, true) => (-64.0, 64.0),
            (true, false) if self.symmetric => (-127.0, 127.0),
            (true, false) => (-128.0, 127.0),
            (false, true) => (0.0, 127.0),
            (false, false) => (0.0, 255.0),
        };
        let reach = f64::from(high.max(-low));
        let (low, high) = if self.symmetric {
            (-reach, reach)
        } else {
            (f64::from(low), f64::from(high))
        };
        let scale = (high - low) / (last - first);
        if scale < f64::from(f32::MIN_POSITIVE) {
            return (1.0, 0);
        }
        let zero: f64 = if self.symmetric {
            (first + last) / 2.0
        } else {
            first - low / scale
        };
        (scale as f32, zero.round_ties_even() as i32)
    }
}

/// The scale of weight-only quantization, which stays in float32 and has a floor in place of a special case.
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
        let (first, last) = if self.signed { (-128, 127) } else { (0, 255) };
        let columns = &tile.region.columns;
        simd.run(
            #[inline(always)]
            || {
                for (row, values) in tile.rows() {
                    let start = (row - region.rows.start) * region.columns.len() + columns.start
                        - region.columns.start;
                    let target = &mut codes[start..start + values.len()];
                    if self.channels == Channels::Columns {
                        let (scales, zeros) = (
                            &self.scales[columns.clone()],
                            &self.zero_points[columns.clone()],
                        );
                        fill(target, first, last, |index| {
                            (values[index] / scales[index], zeros[index])
                        });
                    } else {
                        let channel = if self.channels == Channels::Rows {
                            row
                        } else {
                            0
                        };
                        let (scale, zero) = (self.scales[channel], self.zero_points[channel]);
                        fill(target, first, last, move |index| {
                            (values[index] / scale, zero)
                        });
                    }
                }
            },
        );
    }
}

/// `scaled` gives each value divided by its scale, and its zero point.
#[inline(always)]
fn fill(target: &mut [u8], first: i32, last: i32, scaled: impl Fn(usize) -> (f32, i32)) {
    for (index, code) in target.iter_mut().enumerate() {
        let (value, zero) = scaled(index);
        *code = round_ties_even(value)
            .wrapping_add(zero)
            .max(first)
            .min(last) as u8;
    }
}
