//! Block-wise quantization in the layout of MatMulNBits, to the byte as ONNX Runtime does it.
//!
//! A block is consecutive rows of one column, so neighbouring columns are the lanes of a vector.

use std::array::from_fn;
use std::ops::Range;

pub use super::block_format::{Format, Packed};
use super::grid::Grid;
use super::scalar::{ROUNDER, greater, lesser, reciprocal_or_zero};
use super::simd::Simd;
use super::tile::Tile;

/// One cache line of a row.
const LANES: usize = 16;

/// The quantized form of whole columns of a matrix, filled tile by tile. All buffers are
/// column-major.
pub struct Strip {
    format: Format,
    height: usize,
    columns: Range<usize>,
    codes: Vec<u8>,
    scales: Vec<f32>,
    /// One to a byte until `finish`, and none for a symmetric format.
    zero_points: Vec<u8>,
    is_finite: bool,
}

impl Strip {
    pub fn new(format: Format, height: usize, columns: Range<usize>) -> Self {
        let blocks = height.div_ceil(format.block_size) * columns.len();
        Self {
            format,
            height,
            columns,
            codes: vec![0; blocks * format.block_bytes()],
            scales: vec![0.0; blocks],
            zero_points: vec![0; if format.symmetric { 0 } else { blocks }],
            is_finite: true,
        }
    }

    /// The first `columns` of codes that are chosen already, given row by row as steps from their
    /// zero points.
    pub(super) fn of_steps(grid: &Grid, steps: &[f32], columns: usize) -> Self {
        let format = grid.format;
        let mut strip = Self::new(format, steps.len() / grid.width, 0..columns);
        let blocks = strip.blocks_per_column();
        for (block, rows) in steps.chunks(format.block_size * grid.width).enumerate() {
            for column in 0..columns {
                let place = column * blocks + block;
                let zero = grid.zeros[block * grid.width + column];
                strip.scales[place] = grid.scales[block * grid.width + column];
                if !format.symmetric {
                    strip.zero_points[place] = zero as u8;
                }
                let codes = &mut strip.codes[place * format.block_bytes()..];
                for (row, steps) in rows[column..].iter().step_by(grid.width).enumerate() {
                    let bit = row * format.bits;
                    codes[bit / 8] |= ((steps + zero) as u8) << (bit % 8);
                }
            }
        }
        strip
    }

    #[inline(always)]
    fn blocks_per_column(&self) -> usize {
        self.height.div_ceil(self.format.block_size)
    }

    /// The tile holds whole blocks.
    pub fn add(&mut self, simd: Simd, tile: &Tile) {
        simd.run(
            #[inline(always)]
            || {
                if self.format.bits == 4 {
                    self.add_tile::<8>(tile)
                } else {
                    self.add_tile::<4>(tile)
                }
            },
        );
    }

    /// `PER_WORD` codes fill 32 bits.
    #[inline(always)]
    fn add_tile<const PER_WORD: usize>(&mut self, tile: &Tile) {
        let block_size = self.format.block_size;
        let width = tile.width();
        let blocks = self.blocks_per_column();
        let first_column = tile.region.columns.start - self.columns.start;
        let first_block = tile.region.rows.start / block_size;
        for (block, values) in (first_block..).zip(tile.values.chunks(block_size * width)) {
            // This pass goes in the order of memory, and so also fetches the block into the cache for those below.
            self.is_finite &= are_finite(values);
            let place = |column: usize| (first_column + column) * blocks + block;
            // Columns go a vector at a time, and those that are left over one by one.
            let whole = width - width % LANES;
            for column in (0..whole).step_by(LANES) {
                self.add_blocks::<LANES, PER_WORD>(&values[column..], width, place(column), blocks);
            }
            for column in whole..width {
                self.add_blocks::<1, PER_WORD>(&values[column..], width, place(column), blocks);
            }
        }
    }

    /// One block of `N` columns, whose rows lie `width` apart in `values`. The first column's block
    /// has the index `place` in this strip, and each next column's is `blocks` further on.
    #[inline(always)]
    fn add_blocks<const N: usize, const PER_WORD: usize>(
        &mut self,
        values: &[f32],
        width: usize,
        place: usize,
        blocks: usize,
    ) {
        let format = self.format;
        let top = format.highest_code();
        let height = values.len().div_ceil(width);
        let row = |index: usize| -> [f32; N] {
            *values[index * width..]
                .first_chunk()
                .expect("a row has N more columns")
        };

        // First pass: each column's extremes.
        let mut low = row(0);
        let mut high = row(0);
        for index in 0..height {
            let row = row(index);
            low = from_fn(|lane| lesser(row[lane], low[lane]));
            high = from_fn(|lane| greater(row[lane], high[lane]));
        }

        let (scale, zero) = fit(format, low, high);
        let reciprocal: [f32; N] = from_fn(|lane| reciprocal_or_zero(scale[lane]));
        for lane in 0..N {
            self.scales[place + lane * blocks] = scale[lane];
            if !format.symmetric {
                self.zero_points[place + lane * blocks] = zero[lane] as u8;
            }
        }

        // Second pass: each lane gathers a word of its column's codes, which then goes to that
        // column's place. Rows that a last block lacks stay zero.
        for first in (0..height).step_by(PER_WORD) {
            let mut words = [0; N];
            for position in 0..PER_WORD.min(height - first) {
                let row = row(first + position);
                words = from_fn(|lane| {
                    let code = nearest_code(row[lane] * reciprocal[lane] + zero[lane], top);
                    words[lane] | code << (position * 32 / PER_WORD)
                });
            }
            let start = place * format.block_bytes() + first * 4 / PER_WORD;
            let targets = self.codes[start..].chunks_mut(blocks * format.block_bytes());
            for (target, word) in targets.zip(words) {
                target[..4].copy_from_slice(&u32::to_le_bytes(word));
            }
        }
    }

    /// `None` if a value was infinite or NaN.
    pub fn finish(mut self) -> Option<Packed> {
        if !self.is_finite {
            return None;
        }
        if self.format.bits == 4 {
            self.fill_spare_nibbles();
            self.pack_zero_points();
        }
        Some(Packed {
            codes: self.codes,
            scales: self.scales,
            zero_points: self.zero_points,
        })
    }

    /// ONNX Runtime leaves a stale code in the spare nibble of an odd height. Its kernels never read
    /// it, but the files are to be the same.
    fn fill_spare_nibbles(&mut self) {
        let height = self.height;
        if height.is_multiple_of(2) || (height - 1).is_multiple_of(2 * self.format.block_size) {
            return;
        }
        let column_bytes = self.blocks_per_column() * self.format.block_bytes();
        for column in self.codes.chunks_exact_mut(column_bytes) {
            column[height / 2] |= column[height / 2 - 1] & 0xf0;
        }
    }

    /// Two to a byte. Each column starts a new byte, and an odd one is padded with 8.
    fn pack_zero_points(&mut self) {
        self.zero_points = self
            .zero_points
            .chunks_exact(self.blocks_per_column())
            .flat_map(|column| column.chunks(2))
            .map(|pair| pair[0] | pair.get(1).unwrap_or(&8) << 4)
            .collect();
    }
}

/// `all` would stop early, and so take a branch for each value.
#[inline(always)]
fn are_finite(values: &[f32]) -> bool {
    let largest = values
        .iter()
        .map(|value| value.abs().to_bits())
        .fold(0, u32::max);
    largest < f32::INFINITY.to_bits()
}

/// The scales and the zero points for blocks with these extremes.
#[inline(always)]
fn fit<const N: usize>(format: Format, low: [f32; N], high: [f32; N]) -> ([f32; N], [f32; N]) {
    let middle = format.middle_code();
    let top = format.highest_code();
    let mut scale: [f32; N];
    let zero: [f32; N];
    if format.symmetric {
        // The value of the largest magnitude gets the code 0, so a scale may be negative.
        scale = from_fn(|lane| {
            let is_high = high[lane].abs() > low[lane].abs();
            let reach = if is_high { -high[lane] } else { -low[lane] };
            reach / middle
        });
        zero = [middle; N];
    } else {
        // The codes span the block's range, widened to include zero.
        let low: [f32; N] = from_fn(|lane| lesser(low[lane], 0.0));
        scale = from_fn(|lane| (greater(high[lane], 0.0) - low[lane]) / top);
        zero = from_fn(|lane| {
            if scale[lane] == 0.0 {
                0.0
            } else {
                nearest_code(-low[lane] / scale[lane], top) as i32 as f32
            }
        });
    }
    if format.half_scales {
        scale = scale.map(|scale| format.storable(scale));
    }
    (scale, zero)
}

/// Clamps to `0..=top` and rounds ties away from zero.
#[inline(always)]
fn nearest_code(value: f32, top: f32) -> u32 {
    let value = lesser(greater(value, 0.0), top);
    // The addition rounds ties to even, so those that went down are put right afterwards.
    let shifted = value + ROUNDER;
    let tie_went_down = value - (shifted - ROUNDER) == 0.5;
    shifted.to_bits() - ROUNDER.to_bits() + u32::from(tie_went_down)
}
