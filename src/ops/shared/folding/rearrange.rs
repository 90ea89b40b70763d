//! The terms of operators that only pick and rearrange values.

use super::terms::TermId;
use super::translator::Translator;
use crate::onnx::{Dim, Node, ValueId, permutation, position};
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
        let order = permutation(node, old_shape.len())?;
        let shape = order.iter().map(|axis| old_shape[*axis]).collect();
        let strides = order.iter().map(|axis| old_strides[*axis]).collect();
        self.table.strided(data, shape, 0, strides)
    }

    fn slice(&mut self, node: &Node, result: ValueId) -> Option<TermId> {
        let data = self.operand(node, 0)?;
        let old_shape = self.table.shape(data);
        // The sizes of the result already account for the ends.
        let shape = self.shape(result)?;
        let mut strides = strides_of(old_shape);
        let mut first = 0;
        for slice in self.shapes.slices(self.graph, node)? {
            let axis = slice.axis;
            let taken = slice.taken(&Dim::Fixed(*old_shape.get(axis)? as i64))?;
            first += taken.first as usize * strides[axis] as usize;
            if taken.count > 1 {
                strides[axis] = strides[axis].checked_mul(slice.step.try_into().ok()?)?;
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
