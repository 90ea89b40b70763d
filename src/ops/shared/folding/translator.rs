//! What is known while a graph's nodes are spelled as terms, and how a node's operands are looked up.

use std::collections::{HashMap, HashSet};

use half::{bf16, f16};

use super::terms::{TermId, TermTable};
use crate::onnx::{DataType, Graph, Node, Shapes, TensorProto, ValueId, position};

pub struct Translator<'a> {
    pub graph: &'a Graph,
    pub shapes: Shapes,
    pub table: TermTable,
    pub terms: HashMap<ValueId, TermId>,
    /// The integers that a QuantizeLinear computes, also after a Clip or a rearrangement.
    pub codes: HashSet<ValueId>,
}

impl Translator<'_> {
    pub fn operand(&mut self, node: &Node, index: usize) -> Option<TermId> {
        let value = node.input(index)?;
        if let Some(term) = self.terms.get(&value) {
            return Some(*term);
        }
        // Numbers are known by their values, so that it does not matter which node holds them.
        if let Some(integers) = self.shapes.ints(value) {
            let values: Vec<f32> = integers.iter().map(|integer| *integer as f32).collect();
            return self.table.literal(&values, self.shape(value)?);
        }
        let tensor = self.graph.fixed_constant(value)?;
        if let Some(number) = single_value(tensor) {
            return self.table.literal(&[number], tensor.shape());
        }
        if !tensor.element().widens_to_float() && !tensor.element().is_integer() {
            return None;
        }
        self.table.read(value, tensor.shape())
    }

    pub fn operands(&mut self, node: &Node) -> Option<Vec<TermId>> {
        let indices = 0..node.inputs.len();
        indices.map(|index| self.operand(node, index)).collect()
    }

    pub fn shape(&self, value: ValueId) -> Option<Vec<usize>> {
        let sizes = self.shapes.fixed(value)?.into_iter();
        sizes.map(|size| size.try_into().ok()).collect()
    }

    pub fn axis(&self, term: TermId, axis: i64) -> Option<usize> {
        position(axis, self.table.shape(term).len())
    }

    /// Integers that older opsets give as an attribute, and newer ones as an input. The list is empty
    /// if the node has neither, and `None` if it is not constant.
    pub fn list(&self, node: &Node, attribute: &str, input: usize) -> Option<Vec<i64>> {
        match node.input(input) {
            Some(value) => self.shapes.ints(value),
            None => Some(node.ints(attribute).unwrap_or_default().to_vec()),
        }
    }
}

/// The value of a float tensor that has just one.
pub fn single_value(tensor: &TensorProto) -> Option<f32> {
    match (tensor.element(), tensor.raw_data.as_deref()?) {
        (DataType::Float16, &[low, high]) => Some(f16::from_le_bytes([low, high]).to_f32()),
        (DataType::Bfloat16, &[low, high]) => Some(bf16::from_le_bytes([low, high]).to_f32()),
        _ if tensor.element_count() == 1 => tensor.small_values()?.first().copied(),
        _ => None,
    }
}
