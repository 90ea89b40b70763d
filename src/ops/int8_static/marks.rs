//! What is to be quantized: the outcome of marking, from which the graph is then edited.

use std::collections::{BTreeMap, BTreeSet};

use super::options::NodeFormat;
use crate::kernels::int8::Scheme;
use crate::onnx::{NodeId, ScopeId, Slot, ValueId, Weight};
use crate::ops::shared::codes::{Int8Form, ScaleAndZeroPoint};
use crate::tensors::ValueRange;

pub struct QdqMarks {
    /// The activations that get a QuantizeLinear and a DequantizeLinear.
    pub activations: BTreeMap<ValueId, ScaleSource>,
    /// Of each activation that is a [`ScaleSource`].
    pub ranges: BTreeMap<ValueId, CodeRange>,
    pub constants: Vec<MarkedConstant>,
    pub biases: Vec<MarkedBias>,
    /// The inputs and outputs of the model that are to be codes.
    pub interface: BTreeSet<ValueId>,
    /// One for each node that the graph had when it was marked.
    pub nodes: Vec<NodeMarks>,
    /// Of a value that no quantized node writes.
    pub default_scheme: Scheme,
}

#[derive(Clone, Copy)]
pub struct NodeMarks {
    pub format: NodeFormat,
    pub reads_codes: bool,
    /// Whether it is meant to fuse with the pair after it.
    pub writes_codes: bool,
    /// Whether it is a Relu or Clip that its output's range makes needless.
    pub is_folded: bool,
}

/// Where an activation's scale and zero point come from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScaleSource {
    /// Its own range, or that of an activation whose values it holds.
    Activation(ValueId),
    /// The table from which it was gathered.
    Table(Int8Form),
}

/// What an activation's codes cover.
#[derive(Clone, Copy)]
pub struct CodeRange {
    pub range: ValueRange,
    /// QNN computes a Sigmoid or Tanh in 16 bits only with the scale that spans all of its results.
    pub bounded_by: Option<BoundedFunction>,
}

#[derive(Clone, Copy)]
pub enum BoundedFunction {
    Sigmoid,
    Tanh,
}

/// A place that is to read a constant from codes.
pub struct MarkedConstant {
    pub slot: Slot,
    pub form: Int8Form,
    /// Where its DequantizeLinear stands.
    pub scope: ScopeId,
}

/// A layer's bias, which must fit 32-bit codes. Their scale is the input's times the weight's.
pub struct MarkedBias {
    pub layer: NodeId,
    pub bias: Weight,
    pub input: ValueId,
    pub weight: Int8Form,
    /// ONNX Runtime then makes the codes when it loads the model, and does not check that they fit.
    pub stays_in_float: bool,
}

impl QdqMarks {
    /// `formats` has an entry for each node.
    pub fn new(formats: &[NodeFormat], default_scheme: Scheme) -> Self {
        let unmarked = |format: &NodeFormat| NodeMarks {
            format: *format,
            reads_codes: false,
            writes_codes: false,
            is_folded: false,
        };
        Self {
            activations: BTreeMap::new(),
            ranges: BTreeMap::new(),
            constants: Vec::new(),
            biases: Vec::new(),
            interface: BTreeSet::new(),
            nodes: formats.iter().map(unmarked).collect(),
            default_scheme,
        }
    }

    pub fn reads_codes(&self, node: NodeId) -> bool {
        self.nodes
            .get(node.0)
            .is_some_and(|marks| marks.reads_codes)
    }

    pub fn writes_codes(&self, node: NodeId) -> bool {
        self.nodes
            .get(node.0)
            .is_some_and(|marks| marks.writes_codes)
    }

    /// Of the activations that a node reads and writes.
    pub fn scheme_of(&self, node: NodeId) -> Scheme {
        self.nodes[node.0].format.activations
    }

    pub fn add_constant(&mut self, reader: NodeId, index: usize, form: Int8Form, scope: ScopeId) {
        let slot = Slot::Input(reader, index);
        self.constants.push(MarkedConstant { slot, form, scope });
    }
}

impl CodeRange {
    pub fn fit(self, scheme: Scheme) -> ScaleAndZeroPoint {
        let (steps_to_one, zero_point) = match self.bounded_by {
            Some(_) if scheme.wide && scheme.signed => (32768.0, 0),
            Some(BoundedFunction::Sigmoid) if scheme.wide => (65536.0, 0),
            Some(BoundedFunction::Tanh) if scheme.wide => (32768.0, 32768),
            _ => return ScaleAndZeroPoint::fit(scheme, self.range),
        };
        ScaleAndZeroPoint {
            scale: 1.0 / steps_to_one,
            zero_point,
        }
    }
}
