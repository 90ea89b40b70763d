//! Block-wise quantization in the layout of MatMulNBits, to the byte as ONNX Runtime does it.
//!
//! A block is consecutive rows of one column, so neighbouring columns are the lanes of a vector.

use std::array::from_fn;
use std::ops::Range;

use super::grid::Grid;
use super::{ROUNDER, Simd, Tile};

/// One cache line of a row.
const LANES: usize = 16;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Format {
    /// 4 or 8.
    pub bits: usize,
    /// A multiple of 16.
    pub block_size: usize,
    pub symmetric: bool,
    /// The scales will be stored as float16, so codes are computed against the rounded scales.
    pub half_scales: bool,
}

impl Format {
    pub fn block_bytes(self) -> usize {
        self.block_size * self.bits / 8
    }

    /// The scales and zero points for blocks with these extremes.
    #[inline(always)]
    fn fit<const N: usize>(self, low: [f32; N], high: [f32; N]) -> ([f32; N], [f32; N]) {
        let (middle, top) = ((1 << (self.bits - 1)) as f32, self.top());
        let (scale, zero) = if self.symmetric {
            (
                from_fn(|lane| if high[lane].abs() > low[lane].abs() { -high[lane] } else { -low[lane] } / middle),
                [middle; N],
            )
        } else {
            let low: [f32; N] = from_fn(|lane| if low[lane] < 0.0 { low[lane] } else { 0.0 });
            let scale: [f32; N] =
                from_fn(|lane| (if high[lane] > 0.0 { high[lane] } else { 0.0 } - low[lane]) / top);
            (
                scale,
                from_fn(|lane| {
                    if scale[lane] == 0.0 {
                        0.0
                    } else {
                        code(-low[lane] / scale[lane], top) as i32 as f32
                    }
                }),
            )
        };
        (
            if self.half_scales {
                scale.map(|scale| self.storable(scale))
            } else {
                scale
            },
            zero,
        )
    }

    pub(super) fn top(self) -> f32 {
        ((1 << self.bits) - 1) as f32
    }
}

/// The quantized form of whole columns of a matrix, filled tile by tile. All buffers are column-major.
pub struct Strip {
    format: Format,
    height: usize,
    columns: Range<usize>,
    codes: Vec<u8>,
    scales: Vec<f32>,
    zero_points: Vec<u8>,
    is_finite: bool,
}

pub struct Packed {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub zero_points: Vec<u8>,
}

impl Strip {
    pub fn new(format: Format, height: usize, columns: Range<usize>) -> Self {
        let blocks = height.div_ceil(format.block_size) * columns.len();
        let (codes, scales) = (vec![0; blocks * format.block_bytes()], vec![0.0; blocks]);
        let zero_points = vec![0; if format.symmetric { 0 } else { blocks }];
        Self {
            format,
            height,
            columns,
            codes,
            scales,
            zero_points,
            is_finite: true,
        }
    }

    /// The first `columns` of codes that are chosen already, given row by row as steps from their zero points.
    pub(super) fn of_steps(grid: &Grid, steps: &[f32], columns: usize) -> Self {
        let (format, height) = (grid.format, steps.len() / grid.width);
        let (mut strip, blocks) = (
            Self::new(format, height, 0..columns),
            height.div_ceil(format.block_size),
        );
        for (block, rows) in steps.chunks(format.block_size * grid.width).enumerate() {
            for column in 0..columns {
                let (place, zero) = (
                    column * blocks + block,
                    grid.zeros[block * grid.width + column],
                );
                strip.scales[place] = grid.scales[block * grid.width + column];
                if !format.symmetric {
                    strip.zero_points[place] = zero as u8;
                }
                let codes = &mut strip.codes[place * format.block_bytes()..];
                for (bit, steps) in (0..)
                    .step_by(format.bits)
                    .zip(rows[column..].iter().step_by(grid.width))
                {
                    codes[bit / 8] |= ((steps + zero) as u8) << (bit % 8);
                }
            }
        }
        strip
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
        let (block_size, width) = (self.format.block_size, tile.width());
        let blocks = self.height.div_ceil(block_size);
        let first_column = tile.region.columns.start - self.columns.start;
        for (block, values) in
            (tile.region.rows.start / block_size..).zip(tile.values.chunks(block_size * width))
        {
            let place = |column: usize| (first_column + column) * blocks + block;
            let whole = width - width % LANES;
            for column in (0..whole).step_by(LANES) {
                self.add_blocks::<LANES, PER_WORD>(&values[column..], width, place(column), blocks);
            }
            for column in whole..width {
                self.add_blocks::<1, PER_WORD>(&values[column..], width, place(column), blocks);
            }
        }
    }

    /// One block of `N` columns, whose rows lie `width` apart in `values`. The first column's block has the
    /// index `place` in this strip, and each next column's is `blocks` further on.
    #[inline(always)]
    fn add_blocks<const N: usize, const PER_WORD: usize>(
        &mut self,
        values: &[f32],
        width: usize,
        place: usize,
        blocks: usize,
    ) {
        let (format, top) = (self.format, self.format.top());
        let height = values.len().div_ceil(width);
        let row = |index: usize| -> [f32; N] {
            *values[index * width..]
                .first_chunk()
                .expect("a row has N more columns")
        };
        let (mut low, mut high, mut poison) = (row(0), row(0), [0.0; N]);
        for index in 0..height {
            let row = row(index);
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
            // Stays zero unless a value is infinite or NaN.
            poison = from_fn(|lane| poison[lane] + row[lane] * 0.0);
        }
        self.is_finite &= poison
            .iter()
            .fold(true, |all, lane: &f32| all & (*lane == 0.0));
        let (scale, zero) = format.fit(low, high);
        let reciprocal: [f32; N] = from_fn(|lane| {
            if scale[lane] == 0.0 {
                0.0
            } else {
                1.0 / scale[lane]
            }
        });
        for lane in 0..N {
            self.scales[place + lane * blocks] = scale[lane];
            if !format.symmetric {
                self.zero_points[place + lane * blocks] = zero[lane] as u8;
            }
        }
        // Rows that a last block lacks stay zero.
        for first in (0..height).step_by(PER_WORD) {
            let mut words = [0; N];
            for position in 0..PER_WORD.min(height - first) {
                let row = row(first + position);
                words = from_fn(|lane| {
                    words[lane]
                        | code(row[lane] * reciprocal[lane] + zero[lane], top)
                            << (position * 32 / PER_WORD)
                });
            }
            let targets = self.codes[place * format.block_bytes() + first * 4 / PER_WORD..]
                .chunks_mut(blocks * format.block_bytes());
            targets
                .zip(words)
                .for_each(|(target, word)| target[..4].copy_from_slice(&u32::to_le_bytes(word)));
        }
    }

    /// `None` if a value was infinite or NaN.
    pub fn finish(mut self) -> Option<Packed> {
        let Format {
            bits, block_size, ..
        } = self.format;
        let blocks = self.height.div_ceil(block_size);
        if bits == 4 {
            // ONNX Runtime leaves a stale code in the spare nibble of an odd height. Kernels never read it.
            if self.height % 2 == 1 && !(self.height - 1).is_multiple_of(2 * block_size) {
                for column in self
                    .codes
                    .chunks_exact_mut(blocks * self.format.block_bytes())
                {
                    column[self.height / 2] |= column[self.height / 2 - 1] & 0xf0;
                }
            }
            let pairs = self
                .zero_points
                .chunks_exact(blocks)
                .flat_map(|column| column.chunks(2));
            self.zero_points = pairs
                .map(|pair| pair[0] | pair.get(1).unwrap_or(&8) << 4)
                .collect();
        }
        self.is_finite.then_some(Packed {
            codes: self.codes,
            scales: self.scales,
            zero_points: self.zero_points,
        })
    }
}

/// Clamps to `0..=top` and rounds ties away from zero.
#[inline(always)]
fn code(value: f32, top: f32) -> u32 {
    let value = if value > 0.0 { value } else { 0.0 };
    let value = if value < top { value } else { top };
    let shifted = value + ROUNDER;
    let tie_went_down = value - (shifted - ROUNDER) == 0.5;
    shifted.to_bits() - ROUNDER.to_bits() + u32::from(tie_went_down)
}
