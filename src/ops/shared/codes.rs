//! 8-bit codes with their scales and zero points, for every op that stores such codes.

use anyhow::{Result, ensure};

use crate::kernels::range::Channels;
use crate::onnx::{DataType, Graph, TensorProto, ValueId};
use crate::tensors::{Evaluator, Function, Int8Codes, MatrixView, NOT_FINITE, ValueRange};

/// 8-bit codes with their scale and zero point: first as tensors, then as values of the graph.
#[derive(Clone, Copy)]
pub struct Coded<T> {
    pub codes: T,
    pub scale: T,
    pub zero_point: T,
}

pub struct Encoding<'a> {
    pub tensor: &'a TensorProto,
    /// Their codes follow each other, as do their channels.
    pub matrices: Vec<MatrixView>,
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
        self,
        tensors: Evaluator,
        fit: impl Fn(usize, f32, f32) -> (f32, i32),
    ) -> Result<Coded<TensorProto>> {
        let mut scales = Vec::new();
        let mut zero_points = Vec::new();
        for matrix in &self.matrices {
            let ranges = tensors.channel_ranges(self.tensor, *matrix, self.channels)?;
            for (channel, group) in ranges.chunks(self.group).enumerate() {
                let range = group
                    .iter()
                    .copied()
                    .fold(ValueRange::default(), ValueRange::union);
                ensure!(range.is_finite(), NOT_FINITE);
                let (scale, zero_point) = fit(channel, range.low, range.high);
                scales.extend(scale.to_le_bytes());
                zero_points.push(zero_point as u8);
            }
        }
        let codes = Int8Codes {
            matrices: self.matrices,
            channels: self.channels,
            group: self.group,
            signed: self.signed,
            shape: self.shape,
        };
        let scale = tensors.store(DataType::Float, &self.scale_shape, &scales)?;
        let zero_point = tensors.store(codes.element(), &self.scale_shape, &zero_points)?;
        let mut results =
            tensors.derive(&Function::Int8(codes), &[self.tensor, &scale, &zero_point])?;
        Ok(Coded {
            codes: results.remove(0),
            scale,
            zero_point,
        })
    }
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
