//! The terms of operators that only pick and rearrange values.

use super::terms::TermId;
use super::translator::Translator;
use crate::onnx::{Node, ValueId, distinct_positions, position};
use crate::tensors::strides_of;

/// Indices are held as float32, which is exact up to here.
const MAX_GATHERED_SIZE: usize = 1 << 24;

impl Translator<'_> {
    pub fn rearranged(&mut self, node: &Node, result: ValueId) -> Option<TermId> {
        match node.standard_op() {
            "Identity" => self.operand(node, 0),
            "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" => {
                let data = self.operand(node, 0)?;
                self.table.reshape(data, self.shape(result)?)
            }
            "Expand" => {
                let data = self.operand(node, 0)?;
                self.table.expand(data, self.shape(result)?)
            }
            "Transpose" => self.transpose(node),
            "Slice" => self.slice(node, result),
            "Split" => self.split(node, result),
            "Concat" => {
                let parts = self.operands(node)?;
                let axis = self.axis(*parts.first()?, node.int("axis")?)?;
                self.table.concat(&parts, axis)
            }
            "Gather" => self.gather(node),
            _ => None,
        }
    }

    fn transpose(&mut self, node: &Node) -> Option<TermId> {
        let data = self.operand(node, 0)?;
        let old_shape = self.table.shape(data);
        let old_strides = strides_of(old_shape);
        let order = match node.ints("perm") {
            Some(order) => distinct_positions(order, old_shape.len())?,
            None => (0..old_shape.len()).rev().collect(),
        };
        if order.len() != old_shape.len() {
            return None;
        }
        let shape = order.iter().map(|axis| old_shape[*axis]).collect();
        let strides = order.iter().map(|axis| old_strides[*axis]).collect();
        self.table.strided(data, shape, 0, strides)
    }

    fn slice(&mut self, node: &Node, result: ValueId) -> Option<TermId> {
        let data = self.operand(node, 0)?;
        let old_shape = self.table.shape(data);
        // The sizes of the result already account for the ends.
        let shape = self.shape(result)?;
        let starts = self.list(node, "starts", 1)?;
        let steps = self.list(node, "steps", 4)?;
        let mut axes = self.list(node, "axes", 3)?;
        if axes.is_empty() {
            axes = (0..starts.len() as i64).collect();
        }
        let mut strides = strides_of(old_shape);
        let mut first = 0;
        let axes = distinct_positions(&axes, old_shape.len())?;
        for (index, axis) in axes.into_iter().enumerate() {
            let size = old_shape[axis] as i64;
            let start = *starts.get(index)?;
            let start = if start < 0 { start + size } else { start };
            first += start.clamp(0, size - 1) as usize * strides[axis] as usize;
            if *shape.get(axis)? > 1 {
                let step = steps.get(index).copied().unwrap_or(1);
                strides[axis] = strides[axis].checked_mul(step.try_into().ok()?)?;
            }
        }
        self.table.strided(data, shape, first, strides)
    }

    fn split(&mut self, node: &Node, result: ValueId) -> Option<TermId> {
        let data = self.operand(node, 0)?;
        let axis = self.axis(data, node.int("axis").unwrap_or(0))?;
        let mut start = 0;
        let mut end: usize = 0;
        for output in &node.outputs {
            if *output == Some(result) {
                start = end;
            }
            end = end.checked_add(*self.shape((*output)?)?.get(axis)?)?;
        }
        if end != self.table.shape(data)[axis] {
            return None;
        }
        let strides = strides_of(self.table.shape(data));
        let first = start * strides[axis] as usize;
        self.table
            .strided(data, self.shape(result)?, first, strides)
    }

    fn gather(&mut self, node: &Node) -> Option<TermId> {
        let data = self.operand(node, 0)?;
        let indices = self.operand(node, 1)?;
        let axis = self.axis(data, node.int("axis").unwrap_or(0))?;
        let mut shape = self.table.shape(data).to_vec();
        let is_integer = self.graph[node.input(1)?].ty.element()?.is_integer();
        if !is_integer || shape[axis] > MAX_GATHERED_SIZE {
            return None;
        }
        let mut positions = Vec::new();
        for index in self.table.literal_values(indices).unwrap_or_default() {
            positions.push(position(index as i64, shape[axis])?);
        }
        // One layer of a stack is a slice, which reads nothing of the other layers.
        if let ([position], []) = (&positions[..], self.table.shape(indices)) {
            let mut strides = strides_of(&shape);
            let first = position * strides.remove(axis) as usize;
            shape.remove(axis);
            return self.table.strided(data, shape, first, strides);
        }
        self.table.gather(data, indices, axis)
    }
}
