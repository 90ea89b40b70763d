//! Measures each float32 constant and makes its half-precision twin.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::kernels::range::Magnitude;
use crate::onnx::{Flow, TensorProto, Type, ValueId};
use crate::ops::shared::pass::{Pass, require_finite};
use crate::ops::shared::roles;
use crate::tensors::Function;

pub struct Narrowed {
    pub magnitude: Magnitude,
    /// `None` if the recipe keeps all its readers in float32.
    pub half: Option<TensorProto>,
}

pub type Constants = BTreeMap<ValueId, Narrowed>;

pub fn narrow_constants(pass: &Pass, flow: &Flow, vetoes: &[Option<&str>]) -> Result<Constants> {
    let graph = &pass.graph;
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
                magnitude: pass.magnitude(*value)?,
                half: None,
            });
        }
        let magnitude = pass.tensors.magnitude(tensor)?;
        let half = pass
            .tensors
            .derive(&Function::Float16, &[tensor])?
            .remove(0);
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
    pass.convert_each(floats, |value| *value, convert)
}
