//! What a pass must know of a tensor's values. An answer comes from what was noted when the source
//! was hashed, or from the expression itself, or from the cache. Only failing those is the tensor read.

use anyhow::{Result, ensure};
use half::f16;
use rayon::prelude::*;

use super::evaluator::{Evaluator, tensor_digest};
use super::function::{Function, NOT_FINITE};
use super::matrix::{Matrix, MatrixView};
use super::reader::TensorReader;
use crate::digest::Digest;
use crate::kernels::range::{Channels, Magnitude, Ranges};
use crate::kernels::{Region, Simd};
use crate::onnx::{DataType, PIECE_BYTES, TensorProto};

/// A smaller tensor is read faster than an answer is stored.
const MIN_CACHED_BYTES: u64 = 256 << 10;

/// The lowest and highest of some values, widened to include zero. A NaN becomes one of the ends.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ValueRange {
    pub low: f32,
    pub high: f32,
}

impl ValueRange {
    pub fn is_finite(self) -> bool {
        self.low.is_finite() && self.high.is_finite()
    }

    /// The order is that of the kernels, in which a NaN lies beyond the infinity of its sign.
    pub fn union(self, other: Self) -> Self {
        Self {
            low: std::cmp::min_by(self.low, other.low, f32::total_cmp),
            high: std::cmp::max_by(self.high, other.high, f32::total_cmp),
        }
    }

    /// The largest absolute value of a finite range.
    pub fn reach(self) -> f32 {
        self.high.abs().max(self.low.abs())
    }
}

impl Evaluator<'_> {
    pub fn range(&self, tensor: &TensorProto) -> Result<ValueRange> {
        if let Some(range) = self.noted_range(tensor) {
            return Ok(range);
        }
        if let Some((Function::Float16, source)) = derivation(tensor)? {
            // Rounding keeps the order of values, so the ends stay the ends.
            let range = self.range(source)?;
            return Ok(ValueRange {
                low: f16::from_f32(range.low).to_f32(),
                high: f16::from_f32(range.high).to_f32(),
            });
        }
        let view = MatrixView::new(tensor, 1);
        Ok(self.measured_ranges(tensor, view, Channels::Whole)?[0])
    }

    /// One range for each channel of a matrix.
    pub fn channel_ranges(
        &self,
        tensor: &TensorProto,
        view: MatrixView,
        channels: Channels,
    ) -> Result<Vec<ValueRange>> {
        if channels == Channels::Whole && view.whole().area() == tensor.element_count() {
            return Ok(vec![self.range(tensor)?]);
        }
        self.measured_ranges(tensor, view, channels)
    }

    pub fn require_finite(&self, tensor: &TensorProto) -> Result<()> {
        ensure!(self.range(tensor)?.is_finite(), NOT_FINITE);
        Ok(())
    }

    pub fn magnitude(&self, tensor: &TensorProto) -> Result<Magnitude> {
        let finite = |largest| Magnitude {
            largest,
            ..Magnitude::default()
        };
        if let Some((Function::Blocks(blocks), weight)) = derivation(tensor)?
            && blocks.format.symmetric
            && tensor.element() == DataType::Float
        {
            // These are scales, and each is its block's largest value over a power of two.
            let steps = (1 << (blocks.format.bits - 1)) as f32;
            return Ok(finite(self.range(weight)?.reach() / steps));
        }
        let range = self.range(tensor)?;
        if range.is_finite() {
            return Ok(finite(range.reach()));
        }
        self.measured_magnitude(tensor)
    }

    fn noted_range(&self, tensor: &TensorProto) -> Option<ValueRange> {
        if tensor.element() != DataType::Float || tensor.pieces.is_empty() {
            return None;
        }
        let mut range = ValueRange::default();
        for piece in &tensor.pieces {
            let (low, high) = self.storage.float_range(piece)?;
            range = range.union(ValueRange { low, high });
        }
        Some(range)
    }

    fn measured_ranges(
        &self,
        tensor: &TensorProto,
        view: MatrixView,
        channels: Channels,
    ) -> Result<Vec<ValueRange>> {
        if tensor.byte_length() < MIN_CACHED_BYTES {
            let ranges = self.ranges_in(tensor, view, channels, &view.whole())?;
            return Ok(ranges
                .iter()
                .map(|(low, high)| ValueRange { low, high })
                .collect());
        }
        let key = Digest::of_json(&("ranges", tensor_digest(tensor), view, channels))?;
        let answer = match self.storage.recall(key) {
            Some(answer) => answer,
            None => {
                let ranges = self.ranges_in_parallel(tensor, view, channels)?;
                let ends: Vec<[f32; 2]> = ranges.iter().map(|(low, high)| [low, high]).collect();
                let answer = bytemuck::cast_slice(&ends).to_vec();
                self.remember_cheap(key, &answer);
                answer
            }
        };
        let ends: Vec<[f32; 2]> = bytemuck::pod_collect_to_vec(&answer);
        Ok(ends
            .into_iter()
            .map(|[low, high]| ValueRange { low, high })
            .collect())
    }

    fn ranges_in_parallel(
        &self,
        tensor: &TensorProto,
        view: MatrixView,
        channels: Channels,
    ) -> Result<Ranges> {
        let whole = view.whole();
        // Splitting across the channels keeps the partial results as small as the final one.
        let regions = match channels {
            Channels::Columns => whole.split(view.rows, (PIECE_BYTES / view.rows).max(1024)),
            Channels::Rows | Channels::Whole => whole.split_contiguous(PIECE_BYTES),
        };
        let parts: Vec<Ranges> = self.pool.install(|| {
            regions
                .par_iter()
                .map(|region| self.ranges_in(tensor, view, channels, region))
                .collect::<Result<_>>()
        })?;
        let mut ranges = Ranges::new(channels, &whole);
        for part in &parts {
            ranges.merge(part);
        }
        Ok(ranges)
    }

    fn ranges_in(
        &self,
        tensor: &TensorProto,
        view: MatrixView,
        channels: Channels,
        region: &Region,
    ) -> Result<Ranges> {
        let reader = TensorReader::new(self.storage);
        let mut ranges = Ranges::new(channels, region);
        Matrix::open(&reader, tensor, view)?
            .for_each_tile(region, 1, |tile| ranges.add(Simd::best(), tile))?;
        Ok(ranges)
    }

    /// Only masks and broken weights get here, so the answer is not worth caching.
    fn measured_magnitude(&self, tensor: &TensorProto) -> Result<Magnitude> {
        let reader = TensorReader::new(self.storage);
        let view = MatrixView::new(tensor, 1);
        let mut magnitude = Magnitude::default();
        Matrix::open(&reader, tensor, view)?.for_each_tile(&view.whole(), 1, |tile| {
            magnitude = magnitude.merge(Magnitude::of(Simd::best(), tile.values));
        })?;
        Ok(magnitude)
    }
}

/// The function of a derived tensor, and the tensor that it converts.
fn derivation(tensor: &TensorProto) -> Result<Option<(Function, &TensorProto)>> {
    let Some(expression) = &tensor.expression else {
        return Ok(None);
    };
    let source = expression.source()?;
    Ok(Some((Function::decode(&expression.function)?, source)))
}
