//! What is known of one product of an activation and a weight.

use crate::onnx::{Graph, NodeId, ScopeId, ValueId, Weight};

pub struct Product {
    /// A MatMul or a Conv.
    pub node: NodeId,
    /// The node as the model had it, which may be a Gemm.
    pub origin: NodeId,
    /// Oriented as a right operand: rows are input channels, and columns are output channels.
    pub weight: Weight,
    pub input: ProductInput,
    pub output: ValueId,
}

/// Equal for products whose weights multiply the same rows.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProductInput {
    pub activation: ValueId,
    pub scope: ScopeId,
    pub side: WeightSide,
}

/// Where the weight stands in its product.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum WeightSide {
    Right,
    Left,
    /// It is the kernel of a convolution, and has a size of one on each spatial axis.
    Kernel {
        strides: Vec<i64>,
    },
}

impl Product {
    pub fn input_channels(&self, graph: &Graph) -> usize {
        let shape = self.weight.shape(graph);
        shape[shape.len() - 2]
    }

    pub fn output_channels(&self, graph: &Graph) -> usize {
        let shape = self.weight.shape(graph);
        shape[shape.len() - 1]
    }

    /// Whether the weight is a plain matrix on the right, so that one node can replace the product.
    pub(super) fn is_plain(&self, graph: &Graph) -> bool {
        self.input.side == WeightSide::Right && self.weight.shape(graph).len() == 2
    }
}
