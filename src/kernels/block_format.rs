//! The options of block-wise quantization, and the buffers that it gives.

use half::f16;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

    pub(super) fn highest_code(self) -> f32 {
        ((1 << self.bits) - 1) as f32
    }

    /// The zero point of a symmetric block.
    pub(super) fn middle_code(self) -> f32 {
        (1 << (self.bits - 1)) as f32
    }

    /// The scale as the file will have it.
    pub(super) fn storable(self, scale: f32) -> f32 {
        if self.half_scales {
            f16::from_f32(scale).to_f32()
        } else {
            scale
        }
    }
}

/// Codes, with a scale and a zero point for each block. Four-bit values go two to a byte.
pub struct Packed {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub zero_points: Vec<u8>,
}
