//! What is to be quantized: the outcome of marking, from which the graph is then edited.

use std::collections::BTreeMap;

use crate::onnx::{NodeId, ScopeId, Slot, ValueId, Weight};
use crate::ops::shared::codes::{Int8Form, ScaleAndZeroPoint};

pub struct QdqMarks {
    /// The activations that get a QuantizeLinear and a DequantizeLinear.
    pub activations: BTreeMap<ValueId, ScaleSource>,
    /// Of each activation that is a [`ScaleSource`].
    pub scales: BTreeMap<ValueId, ScaleAndZeroPoint>,
    pub constants: Vec<MarkedConstant>,
    pub biases: Vec<MarkedBias>,
    /// For each node, whether it reads quantized values.
    pub is_quantized: Vec<bool>,
    /// For each node, whether it is a Relu or Clip that its output's range makes needless.
    pub is_folded: Vec<bool>,
}

/// Where an activation's scale and zero point come from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScaleSource {
    /// Its own range, or that of an activation whose values it holds.
    Activation(ValueId),
    /// The table from which it was gathered.
    Table(Int8Form),
}

/// A place that is to read a constant from 8-bit codes.
pub struct MarkedConstant {
    pub slot: Slot,
    pub form: Int8Form,
    /// Where its DequantizeLinear stands.
    pub scope: ScopeId,
}

/// A place that is to read a layer's bias from 32-bit codes. Their scale is the input's times the weight's.
pub struct MarkedBias {
    pub slot: Slot,
    pub bias: Weight,
    pub input: ValueId,
    pub weight: Int8Form,
}

impl QdqMarks {
    pub fn new(node_count: usize) -> Self {
        Self {
            activations: BTreeMap::new(),
            scales: BTreeMap::new(),
            constants: Vec::new(),
            biases: Vec::new(),
            is_quantized: vec![false; node_count],
            is_folded: vec![false; node_count],
        }
    }

    pub fn quantizes(&self, node: NodeId) -> bool {
        self.is_quantized.get(node.0) == Some(&true)
    }

    pub fn add_constant(&mut self, reader: NodeId, index: usize, form: Int8Form, scope: ScopeId) {
        let slot = Slot::Input(reader, index);
        self.constants.push(MarkedConstant { slot, form, scope });
    }
}
