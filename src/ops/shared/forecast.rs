//! The size that an op would give a model, from its plan alone and so without reading the weights.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::rewrite::Rewrite;
use super::selection::Globs;
use crate::onnx::{DataType, ModelProto, Weight};
use crate::ops::{ConfiguredOp, Context};

/// One quantized form of a weight.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Shrink {
    pub weight: Weight,
    pub code_bytes: usize,
    pub scales: usize,
}

/// How many bytes of tensors `op` would save, and how many of them would still be float32.
pub fn forecast(model: ModelProto, op: &ConfiguredOp, context: &Context) -> Result<(u64, u64)> {
    let mut rewrite = Rewrite::new(model, context, &Globs::default(), &Globs::default())?;
    let shrinks = BTreeSet::from_iter(op.op.forecast(&mut rewrite)?);
    let graph = &rewrite.graph;
    let constants = graph
        .value_ids()
        .filter_map(|value| Some((value, graph.constant(value)?)));
    let mut left: BTreeMap<_, _> = constants.collect();
    let (mut removed, mut added, mut floats) = (0, 0, 0);
    for Shrink {
        weight,
        code_bytes,
        scales,
    } in shrinks
    {
        let scales = (scales * weight.element.encode(&[0.0]).len()) as u64;
        removed += left
            .remove(&weight.source)
            .map_or(0, |tensor| tensor.byte_length());
        added += code_bytes as u64 + scales;
        floats += if weight.element == DataType::Float {
            scales
        } else {
            0
        };
    }
    floats += left
        .values()
        .filter(|tensor| tensor.element() == DataType::Float)
        .map(|tensor| tensor.byte_length())
        .sum::<u64>();
    Ok((removed.saturating_sub(added), floats))
}
