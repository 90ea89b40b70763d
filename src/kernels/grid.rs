//! The scales and zero points of a strip of columns, and the search for those that lose least.

use std::array::from_fn;

use half::f16;

use super::nbits::Format;
use super::{ROUNDER, Simd};

/// A strip's width is padded to a multiple of this.
pub const LANES: usize = 16;
type Lanes = [f32; LANES];

/// How many step sizes are tried, from one that leaves a code unused to one that clips the extremes by two.
const STRETCHES: usize = 24;

/// One row for each block.
pub struct Grid {
    pub format: Format,
    pub width: usize,
    pub scales: Vec<f32>,
    pub zeros: Vec<f32>,
}

impl Grid {
    /// The grid with the least squared error, with each row of `weights` counting by its `importance`.
    pub fn search(simd: Simd, format: Format, weights: &[f32], importance: &[f32]) -> Self {
        let width = weights.len() / importance.len();
        let (mut scales, mut zeros, mut rows) = (Vec::new(), Vec::new(), Vec::new());
        for (block, importance) in weights
            .chunks(format.block_size * width)
            .zip(importance.chunks(format.block_size))
        {
            for first in 0..width / LANES {
                rows.clear();
                rows.extend(
                    block.as_chunks::<LANES>().0[first..]
                        .iter()
                        .step_by(width / LANES),
                );
                let (scale, zero) = simd.run(
                    #[inline(always)]
                    || search_block(format, &rows, importance),
                );
                scales.extend(scale.map(|scale| format.storable(scale)));
                zeros.extend(zero);
            }
        }
        Self {
            format,
            width,
            scales,
            zeros,
        }
    }

    /// Sets `steps` to the nearest whole numbers of steps, from the zero point, to these values of a row.
    #[inline(always)]
    pub fn round(&self, row: usize, values: &[f32], steps: &mut [f32]) {
        let (top, start) = (self.format.top(), row / self.format.block_size * self.width);
        let grid = self.scales[start..].iter().zip(&self.zeros[start..]);
        for ((steps, value), (scale, zero)) in steps.iter_mut().zip(values).zip(grid) {
            *steps = nearest(if *scale == 0.0 { 0.0 } else { value / scale }, *zero, top);
        }
    }

    #[inline(always)]
    pub fn scales_of(&self, row: usize) -> &[f32] {
        &self.scales[row / self.format.block_size * self.width..][..self.width]
    }
}

impl Format {
    /// The scale as the file will have it.
    pub(super) fn storable(self, scale: f32) -> f32 {
        if self.half_scales {
            f16::from_f32(scale).to_f32()
        } else {
            scale
        }
    }
}

#[inline(always)]
fn nearest(steps: f32, zero: f32, top: f32) -> f32 {
    let steps = if steps > -zero { steps } else { -zero };
    (if steps < top - zero {
        steps
    } else {
        top - zero
    } + ROUNDER)
        - ROUNDER
}

#[inline(always)]
fn search_block(format: Format, rows: &[Lanes], importance: &[f32]) -> (Lanes, Lanes) {
    let (top, middle) = (format.top(), (format.top() + 1.0) / 2.0);
    let (mut low, mut high) = ([0.0; LANES], [0.0; LANES]);
    for row in rows {
        low = from_fn(|lane| {
            if row[lane] < low[lane] {
                row[lane]
            } else {
                low[lane]
            }
        });
        high = from_fn(|lane| {
            if row[lane] > high[lane] {
                row[lane]
            } else {
                high[lane]
            }
        });
    }
    // Errors are counted in units of the block's range, so that their squares neither overflow nor vanish.
    let unit: Lanes = from_fn(|lane| 1.0 / (high[lane] - low[lane]));
    let (mut least, mut best) = ([f32::INFINITY; LANES], ([0.0; LANES], [middle; LANES]));
    for index in 0..2 * STRETCHES {
        let (stretch, is_other) = ((index / 2) as f32 / 8.0 - 1.0, index % 2 == 1);
        let (scale, zero): (Lanes, Lanes) = if format.symmetric {
            // There is one more code below zero than above, and the largest value may go to either end.
            let end = if is_other {
                middle - 1.0 + stretch
            } else {
                -middle - stretch
            };
            (from_fn(|lane| if high[lane] > -low[lane] { high[lane] } else { low[lane] } / end), [middle; LANES])
        } else {
            let scale: Lanes = from_fn(|lane| (high[lane] - low[lane]) / (top + stretch));
            let shift = stretch / 2.0 + if is_other { 0.5 } else { -0.5 };
            (
                scale,
                from_fn(|lane| nearest(-low[lane] / scale[lane] - shift, 0.0, top)),
            )
        };
        let reciprocal: Lanes = from_fn(|lane| 1.0 / scale[lane]);
        let (mut errors, mut drift, mut sizes) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
        for (row, importance) in rows.iter().zip(importance) {
            for lane in 0..LANES {
                let exact = row[lane] * reciprocal[lane];
                let steps = nearest(exact, zero[lane], top);
                errors[lane] += importance * (exact - steps) * (exact - steps);
                drift[lane] += importance * (exact - steps) * steps;
                sizes[lane] += importance * steps * steps;
            }
        }
        for lane in 0..LANES {
            // With these codes, least squares gives a better scale. A block of zeros gives NaN, which never wins.
            let (correction, step) = (drift[lane] / sizes[lane], scale[lane] * unit[lane]);
            let loss = (errors[lane] - correction * drift[lane]) * step * step;
            let wins = loss < least[lane];
            least[lane] = if wins { loss } else { least[lane] };
            best.0[lane] = if wins {
                scale[lane] * (1.0 + correction)
            } else {
                best.0[lane]
            };
            best.1[lane] = if wins { zero[lane] } else { best.1[lane] };
        }
    }
    best
}
