//! Measures each float32 constant and makes its half-precision twin.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use half::f16;
use rayon::prelude::*;

use crate::kernels::range::Magnitude;
use crate::kernels::{Simd, float16};
use crate::onnx::{
    DataType, Flow, Matrix, NewTensor, PIECE_BYTES, PieceStore, TensorProto, Type, ValueId,
};
use crate::ops::shared::rewrite::{Rewrite, require_finite};
use crate::ops::shared::roles;

pub struct Narrowed {
    pub magnitude: Magnitude,
    /// `None` if the recipe keeps all its readers in float32.
    pub half: Option<TensorProto>,
}

pub type Constants = BTreeMap<ValueId, Narrowed>;

pub fn narrow_constants(
    rewrite: &Rewrite,
    flow: &Flow,
    vetoes: &[Option<&str>],
) -> Result<Constants> {
    let graph = &rewrite.graph;
    let floats = graph
        .value_ids()
        .filter(|value| graph[*value].ty == Type::FLOAT && graph.constant(*value).is_some());
    let convert = |value: &ValueId| {
        let tensor = graph.constant(*value).context("it is not a constant")?;
        let mut readers = flow
            .readers(*value)
            .iter()
            .filter(|unit| vetoes[**unit].is_none())
            .peekable();
        if readers.peek().is_none() {
            return Ok(Narrowed {
                magnitude: rewrite.magnitude(*value)?,
                half: None,
            });
        }
        let (half, magnitude) = narrow(rewrite.store, tensor)?;
        // Infinities make masks, and NaN a fill value. In a weight, either is a broken export.
        let is_weight = readers.any(|unit| {
            roles::is_layer(graph, &flow.units[*unit])
                && graph[flow.units[*unit].node].op_type() != "Attention"
        });
        require_finite(
            !(is_weight && magnitude.has_non_finite
                || magnitude.has_nan
                    && tensor.element_count() > 1
                    && graph[*value].producer.is_none()),
        )?;
        Ok(Narrowed {
            magnitude,
            half: Some(half),
        })
    };
    rewrite.convert_each(floats, |value| *value, convert)
}

fn narrow(store: &dyn PieceStore, tensor: &TensorProto) -> Result<(TensorProto, Magnitude)> {
    let matrix = Matrix::new(store, tensor, 1);
    let half = NewTensor::new(store, DataType::Float16, &tensor.shape());
    let regions = matrix
        .whole()
        .split_contiguous(PIECE_BYTES / 2)
        .into_par_iter()
        .map(|region| {
            let (mut halves, mut magnitude) = (
                bytemuck::zeroed_vec::<f16>(region.area()),
                Magnitude::default(),
            );
            matrix.for_each_tile(&region, 1, |tile| {
                let start = tile.region.columns.start - region.columns.start;
                float16::narrow(
                    Simd::best(),
                    tile.values,
                    &mut halves[start..start + tile.values.len()],
                );
                magnitude = magnitude.merge(Magnitude::of(Simd::best(), tile.values));
            })?;
            Ok((half.part(bytemuck::cast_slice(&halves))?, magnitude))
        });
    let (parts, magnitudes): (Vec<_>, Vec<_>) = regions.collect::<Result<_>>()?;
    Ok((
        half.finish(parts),
        magnitudes
            .into_iter()
            .fold(Magnitude::default(), Magnitude::merge),
    ))
}
