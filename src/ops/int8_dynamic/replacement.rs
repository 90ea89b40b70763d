//! What the plan says of one node.

use super::options::DynamicOperator;
use crate::onnx::{DataType, NodeId, ValueId};
use crate::ops::shared::codes::Int8Form;

/// A node to replace with one that works on codes.
pub struct DynamicReplacement {
    pub node: NodeId,
    pub operator: DynamicOperator,
    /// The first output that the node has.
    pub output: ValueId,
    /// The float type of that output.
    pub element: DataType,
    pub weights: Vec<WeightInput>,
}

/// A weight that a node reads, in the form that its replacement needs.
pub struct WeightInput {
    /// The position among the node's inputs.
    pub index: usize,
    pub form: Int8Form,
}
