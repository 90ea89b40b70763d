//! A node together with what is known of its inputs, which is all that a shape rule sees.

use std::collections::HashMap;

use super::dim::{Dim, all_fixed, position};
use crate::onnx::graph::Graph;
use crate::onnx::ids::ValueId;
use crate::onnx::node::Node;

/// Elements are followed only in tensors up to this size.
pub const MAX_ELEMENTS: usize = 1024;
pub const MAX_RANK: usize = 64;

/// What is known of a tensor whose rank is known.
#[derive(Clone)]
pub struct KnownTensor {
    pub shape: Vec<Dim>,
    /// In row-major order, for a small integer or boolean tensor. Its shape is then fixed.
    pub elements: Option<Vec<Dim>>,
}

pub struct Operands<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    /// The version of the standard operators.
    pub opset: i64,
    pub known: &'a HashMap<ValueId, KnownTensor>,
}

/// A list of integers that a node may leave out, such as its axes.
pub enum IntList {
    Absent,
    Given(Vec<i64>),
}

impl IntList {
    pub fn or(self, default: Vec<i64>) -> Vec<i64> {
        match self {
            Self::Absent => default,
            Self::Given(values) => values,
        }
    }
}

impl Operands<'_> {
    pub fn shape(&self, input: usize) -> Option<&[Dim]> {
        Some(&self.known.get(&self.node.input(input)?)?.shape)
    }

    pub fn elements(&self, input: usize) -> Option<&[Dim]> {
        self.known
            .get(&self.node.input(input)?)?
            .elements
            .as_deref()
    }

    /// The elements of an input with one axis. They are all unknown if only its length is known.
    pub fn vector(&self, input: usize) -> Option<Vec<Dim>> {
        if let Some(elements) = self.elements(input) {
            return Some(elements.to_vec());
        }
        match self.shape(input)? {
            [Dim::Fixed(length)] if *length <= 2 * MAX_RANK as i64 => {
                Some(vec![Dim::Unknown; *length as usize])
            }
            _ => None,
        }
    }

    /// The element of an input that has just one.
    pub fn scalar(&self, input: usize) -> Option<&Dim> {
        match self.elements(input)? {
            [element] => Some(element),
            _ => None,
        }
    }

    /// A list that is an attribute in old opsets and an input in new ones. `None` if it is computed as the model runs.
    pub fn list(&self, attribute: &str, input: usize) -> Option<IntList> {
        if let Some(values) = self.node.ints(attribute) {
            return Some(IntList::Given(values.to_vec()));
        }
        if self.node.input(input).is_none() {
            return Some(IntList::Absent);
        }
        Some(IntList::Given(all_fixed(&self.vector(input)?)?))
    }

    /// The position that the `axis` attribute names.
    pub fn axis(&self, default: i64, rank: usize) -> Option<usize> {
        position(self.node.int("axis").unwrap_or(default), rank)
    }

    pub fn flag(&self, attribute: &str, default: bool) -> bool {
        self.node.int(attribute).map_or(default, |value| value != 0)
    }
}

/// The positions of `axes`, provided that they are in range and all differ.
pub fn distinct_positions(axes: &[i64], rank: usize) -> Option<Vec<usize>> {
    let mut found = Vec::new();
    for axis in axes {
        let axis = position(*axis, rank)?;
        if found.contains(&axis) {
            return None;
        }
        found.push(axis);
    }
    Some(found)
}

pub fn all_axes(rank: usize) -> Vec<i64> {
    (0..rank as i64).collect()
}
