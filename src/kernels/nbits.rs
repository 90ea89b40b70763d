//! Block-wise quantization in the layout of MatMulNBits, to the byte as ONNX Runtime does it.
//!
//! A block is consecutive rows of one column, so the loops run along rows and treat columns as lanes.

use std::ops::Range;

use half::f16;

use super::{ROUNDER, Simd, Tile};

#[derive(Clone, Copy, Debug)]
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

    fn middle(self) -> f32 {
        (1 << (self.bits - 1)) as f32
    }

    fn top(self) -> f32 {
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
    lanes: Lanes,
}

pub struct Packed {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub zero_points: Vec<u8>,
}

/// Working values of one block in each column of a tile.
#[derive(Default)]
struct Lanes {
    low: Vec<f32>,
    high: Vec<f32>,
    scale: Vec<f32>,
    reciprocal: Vec<f32>,
    zero: Vec<f32>,
    /// Four rows of packed words: sixteen bytes of codes for each column.
    words: Vec<u32>,
}

impl Strip {
    pub fn new(format: Format, height: usize, columns: Range<usize>) -> Self {
        let blocks = height.div_ceil(format.block_size) * columns.len();
        let (codes, scales) = (vec![0; blocks * format.block_bytes()], vec![0.0; blocks]);
        let zero_points = vec![0; if format.symmetric { 0 } else { blocks }];
        Self { format, height, columns, codes, scales, zero_points, lanes: Lanes::default() }
    }

    /// The tile holds whole blocks of finite values.
    pub fn add(&mut self, simd: Simd, tile: &Tile) {
        let (format, width) = (self.format, tile.width());
        let blocks = self.height.div_ceil(format.block_size);
        let first_column = tile.region.columns.start - self.columns.start;
        let first_block = tile.region.rows.start / format.block_size;
        self.lanes.resize(width);
        simd.run(
            #[inline(always)]
            || {
                for (block, values) in (first_block..).zip(tile.values.chunks(format.block_size * width)) {
                    let first = first_column * blocks + block;
                    self.lanes.fit(format, values);
                    for (column, scale) in self.lanes.scale.iter().enumerate() {
                        self.scales[first + column * blocks] = *scale;
                    }
                    if !format.symmetric {
                        for (column, zero) in self.lanes.zero.iter().enumerate() {
                            self.zero_points[first + column * blocks] = *zero as u8;
                        }
                    }
                    let codes = &mut self.codes[first * format.block_bytes()..];
                    match format.bits {
                        4 => self.lanes.pack::<8>(format, values, codes, blocks * format.block_bytes()),
                        _ => self.lanes.pack::<4>(format, values, codes, blocks * format.block_bytes()),
                    }
                }
            },
        );
    }

    pub fn finish(mut self) -> Packed {
        let Format { bits, block_size, .. } = self.format;
        let blocks = self.height.div_ceil(block_size);
        if bits == 4 {
            // ONNX Runtime leaves a stale code in the spare nibble of an odd height. Kernels never read it.
            if self.height % 2 == 1 && !(self.height - 1).is_multiple_of(2 * block_size) {
                for column in self.codes.chunks_exact_mut(blocks * self.format.block_bytes()) {
                    column[self.height / 2] |= column[self.height / 2 - 1] & 0xf0;
                }
            }
            let pairs = self.zero_points.chunks_exact(blocks).flat_map(|column| column.chunks(2));
            self.zero_points = pairs.map(|pair| pair[0] | pair.get(1).unwrap_or(&8) << 4).collect();
        }
        Packed { codes: self.codes, scales: self.scales, zero_points: self.zero_points }
    }
}

impl Lanes {
    fn resize(&mut self, width: usize) {
        for lane in [&mut self.low, &mut self.high, &mut self.scale, &mut self.reciprocal, &mut self.zero] {
            lane.resize(width, 0.0);
        }
        self.words.resize(4 * width, 0);
    }

    /// Finds the scale and zero point of each column of one block.
    #[inline(always)]
    fn fit(&mut self, format: Format, block: &[f32]) {
        let width = self.low.len();
        self.low.copy_from_slice(&block[..width]);
        self.high.copy_from_slice(&block[..width]);
        for row in block.chunks_exact(width) {
            for ((low, high), value) in self.low.iter_mut().zip(&mut self.high).zip(row) {
                *low = if *value < *low { *value } else { *low };
                *high = if *value > *high { *value } else { *high };
            }
        }
        let (middle, top) = (format.middle(), format.top());
        let lanes = self.scale.iter_mut().zip(&mut self.zero).zip(self.low.iter().zip(&self.high));
        if format.symmetric {
            for ((scale, zero), (low, high)) in lanes {
                (*scale, *zero) = (if high.abs() > low.abs() { -high } else { -low } / middle, middle);
            }
        } else {
            for ((scale, zero), (low, high)) in lanes {
                let (low, high) = (if *low < 0.0 { *low } else { 0.0 }, if *high > 0.0 { *high } else { 0.0 });
                *scale = (high - low) / top;
                *zero = if *scale == 0.0 { 0.0 } else { code(-low / *scale, top) as f32 };
            }
        }
        if format.half_scales {
            for scale in &mut self.scale {
                *scale = f16::from_f32(*scale).to_f32();
            }
        }
        for (reciprocal, scale) in self.reciprocal.iter_mut().zip(&self.scale) {
            *reciprocal = if *scale == 0.0 { 0.0 } else { 1.0 / *scale };
        }
    }

    /// Writes one block's codes; those of the next column lie `stride` bytes on. Missing rows stay zero.
    #[inline(always)]
    fn pack<const PER_WORD: usize>(&mut self, format: Format, block: &[f32], codes: &mut [u8], stride: usize) {
        let (width, top) = (self.low.len(), format.top());
        let (reciprocal, zero) = (&self.reciprocal[..width], &self.zero[..width]);
        for (index, band) in block.chunks(4 * PER_WORD * width).enumerate() {
            self.words.fill(0);
            for (words, rows) in self.words.chunks_exact_mut(width).zip(band.chunks(PER_WORD * width)) {
                for (position, row) in rows.chunks_exact(width).enumerate() {
                    for ((word, value), (reciprocal, zero)) in
                        words.iter_mut().zip(row).zip(reciprocal.iter().zip(zero))
                    {
                        *word |= code(*value * *reciprocal + *zero, top) << (position * 32 / PER_WORD);
                    }
                }
            }
            let words: [&[u32]; 4] = std::array::from_fn(|row| &self.words[row * width..][..width]);
            for (column, target) in codes[index * 16..].chunks_mut(stride).take(width).enumerate() {
                let bytes: [u8; 16] = bytemuck::cast(words.map(|row| row[column].to_le()));
                match format.block_bytes() {
                    8 => target[..8].copy_from_slice(&bytes[..8]),
                    _ => target[..16].copy_from_slice(&bytes),
                }
            }
        }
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
