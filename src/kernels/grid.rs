//! The scales and zero points of a strip of columns, and the search for those that lose least.

use std::array::from_fn;

use super::block_format::Format;
use super::scalar::{ROUNDER, greater, lesser};
use super::simd::Simd;

/// A strip's width is padded to a multiple of this.
pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];

/// How many step sizes are tried, from one that leaves a code unused to one that clips the extremes
/// by two.
const STRETCHES: usize = 24;
pub const CANDIDATES: usize = 2 * STRETCHES;

/// `scales` and `zeros` have one row of `width` for each block.
pub struct Grid {
    pub format: Format,
    pub width: usize,
    pub scales: Vec<f32>,
    pub zeros: Vec<f32>,
}

impl Grid {
    /// The grid with the least squared error, with each row of `weights` counting by its
    /// `importance`.
    pub fn search(simd: Simd, format: Format, weights: &[f32], importance: &[f32]) -> Self {
        let width = weights.len() / importance.len();
        let vectors_per_row = width / LANES;
        let mut grid = Self {
            format,
            width,
            scales: Vec::new(),
            zeros: Vec::new(),
        };
        let mut rows: Vec<Lanes> = Vec::new();
        let blocks = weights.chunks(format.block_size * width);
        for (block, importance) in blocks.zip(importance.chunks(format.block_size)) {
            let (vectors, _) = block.as_chunks::<LANES>();
            for first in 0..vectors_per_row {
                // The search reads these columns many times, so they are gathered first.
                rows.clear();
                rows.extend(vectors[first..].iter().step_by(vectors_per_row));
                let best = simd.run(
                    #[inline(always)]
                    || search_block(format, &rows, importance),
                );
                grid.scales
                    .extend(best.scale.map(|scale| format.storable(scale)));
                grid.zeros.extend(best.zero);
            }
        }
        grid
    }

    /// Sets `steps` to the nearest whole numbers of steps, from the zero point, to these values of a
    /// row.
    #[inline(always)]
    pub fn round(&self, row: usize, values: &[f32], steps: &mut [f32]) {
        let top = self.format.highest_code();
        let start = self.start_of(row);
        let grid = self.scales[start..].iter().zip(&self.zeros[start..]);
        for ((steps, value), (scale, zero)) in steps.iter_mut().zip(values).zip(grid) {
            let exact = if *scale == 0.0 { 0.0 } else { value / scale };
            *steps = nearest_steps(exact, *zero, top);
        }
    }

    #[inline(always)]
    pub fn scales_of(&self, row: usize) -> &[f32] {
        &self.scales[self.start_of(row)..][..self.width]
    }

    #[inline(always)]
    pub fn scales_of_mut(&mut self, row: usize) -> &mut [f32] {
        let start = self.start_of(row);
        &mut self.scales[start..][..self.width]
    }

    /// Where the scales and zero points of this row's block start.
    #[inline(always)]
    fn start_of(&self, row: usize) -> usize {
        row / self.format.block_size * self.width
    }
}

/// The nearest whole number of steps from `zero` that stays within the codes `0..=top`.
#[inline(always)]
pub fn nearest_steps(steps: f32, zero: f32, top: f32) -> f32 {
    let clamped = lesser(greater(steps, -zero), top - zero);
    (clamped + ROUNDER) - ROUNDER
}

/// A scale and a zero point for one block of each of `LANES` columns.
pub struct BlockScales {
    pub scale: Lanes,
    pub zero: Lanes,
}

/// Tries every candidate on all lanes at once, and keeps the best one for each lane.
#[inline(always)]
fn search_block(format: Format, rows: &[Lanes], importance: &[f32]) -> BlockScales {
    let top = format.highest_code();
    let (low, high) = extremes(rows);
    // Errors are counted in units of the block's range, so that their squares neither overflow nor
    // vanish.
    let unit: Lanes = from_fn(|lane| 1.0 / (high[lane] - low[lane]));

    let mut least_loss = [f32::INFINITY; LANES];
    let mut best = BlockScales {
        scale: [0.0; LANES],
        zero: [format.middle_code(); LANES],
    };
    for index in 0..CANDIDATES {
        let BlockScales { scale, zero } = candidate(format, index, &low, &high);

        // Round every weight, and sum what a least-squares fit of the scale needs.
        let reciprocal: Lanes = from_fn(|lane| 1.0 / scale[lane]);
        let mut squared_errors = [0.0; LANES];
        let mut error_times_steps = [0.0; LANES];
        let mut squared_steps = [0.0; LANES];
        for (row, importance) in rows.iter().zip(importance) {
            for lane in 0..LANES {
                let exact = row[lane] * reciprocal[lane];
                let steps = nearest_steps(exact, zero[lane], top);
                squared_errors[lane] += importance * (exact - steps) * (exact - steps);
                error_times_steps[lane] += importance * (exact - steps) * steps;
                squared_steps[lane] += importance * steps * steps;
            }
        }

        // With these codes, least squares gives a better scale, and the candidate is judged by that.
        // A block of zeros gives NaN, which never wins. Every lane is assigned, to avoid a branch.
        for lane in 0..LANES {
            let correction = error_times_steps[lane] / squared_steps[lane];
            let corrected = scale[lane] * (1.0 + correction);
            let step = scale[lane] * unit[lane];
            let loss = (squared_errors[lane] - correction * error_times_steps[lane]) * step * step;
            let wins = loss < least_loss[lane];
            least_loss[lane] = if wins { loss } else { least_loss[lane] };
            best.scale[lane] = if wins { corrected } else { best.scale[lane] };
            best.zero[lane] = if wins { zero[lane] } else { best.zero[lane] };
        }
    }
    best
}

/// The least and the greatest value of each lane, or else zero.
#[inline(always)]
pub fn extremes(rows: &[Lanes]) -> (Lanes, Lanes) {
    let mut low = [0.0; LANES];
    let mut high = [0.0; LANES];
    for row in rows {
        low = from_fn(|lane| lesser(row[lane], low[lane]));
        high = from_fn(|lane| greater(row[lane], high[lane]));
    }
    (low, high)
}

/// There are two candidates for each stretch, which is how many steps the block's range reaches
/// beyond the codes.
#[inline(always)]
pub fn candidate(format: Format, index: usize, low: &Lanes, high: &Lanes) -> BlockScales {
    let top = format.highest_code();
    let middle = format.middle_code();
    let stretch = (index / 2) as f32 / 8.0 - 1.0;
    let is_second = index % 2 == 1;
    if format.symmetric {
        // There is one more code below zero than above, and the largest value may go to either end.
        let end = if is_second {
            middle - 1.0 + stretch
        } else {
            -middle - stretch
        };
        let scale = from_fn(|lane| {
            let is_high = high[lane] > -low[lane];
            let largest = if is_high { high[lane] } else { low[lane] };
            largest / end
        });
        BlockScales {
            scale,
            zero: [middle; LANES],
        }
    } else {
        // The zero point that centres the range is rarely whole, so both its neighbours are tried.
        let scale: Lanes = from_fn(|lane| (high[lane] - low[lane]) / (top + stretch));
        let shift = stretch / 2.0 + if is_second { 0.5 } else { -0.5 };
        let zero = from_fn(|lane| nearest_steps(-low[lane] / scale[lane] - shift, 0.0, top));
        BlockScales { scale, zero }
    }
}
