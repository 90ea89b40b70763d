//! Finds the stored tensor behind a node's input.

use super::graph::Graph;
use super::ids::{NodeId, ScopeId, ValueId};
use super::origins::Through;
use super::proto::TensorProto;
use super::proto::tensor_proto::DataType;

/// A constant as a node sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Weight {
    /// The initializer, or the output of the Constant node.
    pub source: ValueId,
    /// The transpose of the matrix whose rows are the first axis.
    pub transposed: bool,
    /// The type that the node gets, which a Cast may have widened.
    pub element: DataType,
}

impl Graph {
    /// The constant that reaches `value` through Identity nodes, lossless Casts and Transposes of a
    /// matrix.
    pub fn weight(&self, value: ValueId) -> Option<Weight> {
        let origin = self.origin(value, Through::WeightForms);
        let source = origin.value;
        let tensor = self.constant(source)?;
        // The default of a subgraph's input is always overridden by the node around it.
        if self[source].scope != ScopeId::MAIN && self.is_overridable(source) {
            return None;
        }
        if origin.has_transpose && tensor.dims.len() != 2 {
            return None;
        }
        Some(Weight {
            source,
            transposed: origin.transposed,
            element: self[value].ty.element()?,
        })
    }

    /// The values of the weight behind `value` in the order in which they are stored, if they are in the graph.
    pub fn small_weight(&self, value: ValueId) -> Option<Vec<f32>> {
        self.weight(value)?.tensor(self).small_values()
    }

    /// The constants that a node reads, in the order of its inputs.
    pub fn weights_of(&self, node: NodeId) -> impl Iterator<Item = Weight> {
        let inputs = self[node].inputs.iter().flatten();
        inputs.filter_map(|input| self.weight(*input))
    }

    /// Each initializer that was derived from a value, after that value.
    pub fn derived_initializers(&self) -> impl Iterator<Item = (ValueId, ValueId)> {
        let initializers = self.scopes.iter().flat_map(|scope| &scope.initializers);
        initializers
            .filter(|initializer| initializer.place != initializer.value)
            .map(|initializer| (initializer.place, initializer.value))
    }
}

impl Weight {
    pub fn tensor(self, graph: &Graph) -> &TensorProto {
        graph
            .constant(self.source)
            .expect("a weight's source is a constant")
    }

    pub fn shape(self, graph: &Graph) -> Vec<usize> {
        match &self.tensor(graph).shape()[..] {
            [rows, rest @ ..] if self.transposed => vec![rest.iter().product(), *rows],
            shape => shape.to_vec(),
        }
    }

    pub fn transpose(self) -> Self {
        Self {
            transposed: !self.transposed,
            ..self
        }
    }

    /// What follows the weight's name in that of a tensor made from it, as ONNX Runtime spells it.
    pub fn suffix(self, rest: &str) -> String {
        if self.transposed {
            format!("_Transposed{rest}")
        } else {
            rest.to_owned()
        }
    }
}
