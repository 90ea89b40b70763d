//! Finds the stored tensor behind a node's input.

use super::{DataType, Graph, ScopeId, TensorProto, Type, ValueId};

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
    /// The constant that reaches `value` through Identity nodes, lossless Casts and Transposes of a matrix.
    pub fn weight(&self, value: ValueId) -> Option<Weight> {
        let (mut transposed, mut saw_transpose, mut source) = (false, false, value);
        while self[source].constant.is_none() {
            let node = self.producer(source)?;
            let input = node.input(0)?;
            match node.standard_op() {
                "Identity" => {}
                "Cast"
                    if self[source].ty == Type::FLOAT
                        && self[input].ty.element()?.widens_to_float() => {}
                "Transpose" => {
                    saw_transpose = true;
                    transposed ^= node
                        .attribute("perm")
                        .is_none_or(|perm| perm.ints == [1, 0]);
                }
                _ => return None,
            }
            source = input;
        }
        // The default of a subgraph's input is always overridden by the node around it.
        let is_fed = self[source].scope != ScopeId::MAIN && self.is_overridable(source);
        let weight = Weight {
            source,
            transposed,
            element: self[value].ty.element()?,
        };
        (!is_fed && (!saw_transpose || weight.tensor(self).dims.len() == 2)).then_some(weight)
    }
}

impl Weight {
    pub fn tensor(self, graph: &Graph) -> &TensorProto {
        graph[self.source]
            .constant
            .as_ref()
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

    /// The start of the names of tensors made from this weight, as ONNX Runtime spells it.
    pub fn suffix(self, rest: &str) -> String {
        format!("{}{rest}", if self.transposed { "_Transposed" } else { "" })
    }
}
