//! Streams a weight through the 8-bit kernels, for every op that stores 8-bit codes.

use anyhow::Result;
use rayon::prelude::*;

use super::rewrite::require_finite;
use crate::kernels::Simd;
use crate::kernels::int8::Quantizer;
use crate::kernels::range::{Channels, Ranges};
use crate::onnx::{
    DataType, Graph, Matrix, NewTensor, PIECE_BYTES, PieceStore, TensorProto, ValueId,
};

/// 8-bit codes with their scale and zero point: first as tensors, then as values of the graph.
#[derive(Clone, Copy)]
pub struct Coded<T> {
    pub codes: T,
    pub scale: T,
    pub zero_point: T,
}

pub struct Encoding<'a> {
    /// Their codes follow each other, as do their channels.
    pub matrices: Vec<Matrix<'a>>,
    pub channels: Channels,
    /// How many neighbouring channels share a scale. Only columns are ever grouped.
    pub group: usize,
    pub signed: bool,
    pub shape: Vec<usize>,
    pub scale_shape: Vec<usize>,
}

impl Encoding<'_> {
    /// `fit` gives the scale and zero point for a channel's index and range.
    pub fn run(
        &self,
        store: &dyn PieceStore,
        fit: impl Fn(usize, f32, f32) -> (f32, i32),
    ) -> Result<Coded<TensorProto>> {
        let element = if self.signed {
            DataType::Int8
        } else {
            DataType::Uint8
        };
        let codes = NewTensor::new(store, element, &self.shape);
        let (mut parts, mut all_scales, mut all_zero_points) = (Vec::new(), Vec::new(), Vec::new());
        for matrix in &self.matrices {
            let ranges = ranges(matrix, self.channels)?;
            require_finite(
                ranges
                    .iter()
                    .all(|(low, high)| low.is_finite() && high.is_finite()),
            )?;
            let ranges: Vec<(f32, f32)> = ranges.iter().collect();
            let widest = ranges.chunks(self.group).map(|group| {
                group.iter().fold((0.0f32, 0.0f32), |all, one| {
                    (all.0.min(one.0), all.1.max(one.1))
                })
            });
            let fitted: Vec<(f32, i32)> = widest
                .enumerate()
                .map(|(channel, (low, high))| fit(channel, low, high))
                .collect();
            let (scales, zero_points) = fitted
                .iter()
                .flat_map(|pair| std::iter::repeat_n(*pair, self.group))
                .unzip();
            let quantizer = Quantizer {
                signed: self.signed,
                channels: self.channels,
                scales,
                zero_points,
            };
            let regions = matrix
                .whole()
                .split_contiguous(PIECE_BYTES)
                .into_par_iter()
                .map(|region| {
                    let mut bytes = vec![0; region.area()];
                    matrix.for_each_tile(&region, 1, |tile| {
                        quantizer.quantize(Simd::best(), tile, &region, &mut bytes)
                    })?;
                    codes.part(&bytes)
                });
            parts.extend(regions.collect::<Result<Vec<_>>>()?);
            all_scales.extend(fitted.iter().flat_map(|(scale, _)| scale.to_le_bytes()));
            all_zero_points.extend(fitted.iter().map(|(_, zero)| *zero as u8));
        }
        Ok(Coded {
            codes: codes.finish(parts),
            scale: NewTensor::new(store, DataType::Float, &self.scale_shape)
                .filled_with(&all_scales)?,
            zero_point: NewTensor::new(store, element, &self.scale_shape)
                .filled_with(&all_zero_points)?,
        })
    }
}

fn ranges(matrix: &Matrix, channels: Channels) -> Result<Ranges> {
    let whole = matrix.whole();
    // Splitting across the channels keeps the partial results as small as the final one.
    let regions = match channels {
        Channels::Columns => whole.split(matrix.rows, (PIECE_BYTES / matrix.rows).max(1024)),
        _ => whole.split_contiguous(PIECE_BYTES),
    };
    let parts = regions.into_par_iter().map(|region| {
        let mut part = Ranges::new(channels, &region);
        matrix.for_each_tile(&region, 1, |tile| part.add(Simd::best(), tile))?;
        Ok(part)
    });
    let mut ranges = Ranges::new(channels, &whole);
    parts
        .collect::<Result<Vec<_>>>()?
        .iter()
        .for_each(|part| ranges.merge(part));
    Ok(ranges)
}

impl Coded<TensorProto> {
    /// Adds the three tensors beside `source`, named by these suffixes.
    pub fn add_to(
        self,
        graph: &mut Graph,
        source: ValueId,
        suffixes: [impl AsRef<str>; 3],
    ) -> Coded<ValueId> {
        Coded {
            codes: graph.derive_initializer(source, suffixes[0].as_ref(), self.codes),
            scale: graph.derive_initializer(source, suffixes[1].as_ref(), self.scale),
            zero_point: graph.derive_initializer(source, suffixes[2].as_ref(), self.zero_point),
        }
    }
}

impl Coded<ValueId> {
    /// The inputs of a DequantizeLinear.
    pub fn inputs(self) -> [ValueId; 3] {
        [self.codes, self.scale, self.zero_point]
    }
}
