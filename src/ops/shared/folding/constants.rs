//! Finds the values that may be the same in every run of a model. The search is linear and looks at
//! no shapes, so a graph without constant expressions pays for little else.

use crate::onnx::{Graph, Node, ValueId};

pub struct ConstantValues {
    states: Vec<SearchState>,
    /// Whether what is computed from the shape of an activation is taken for constant.
    trusts_shapes: bool,
    /// Those that a node computes, each after all that it depends on.
    pub computed: Vec<ValueId>,
}

#[derive(Clone, Copy, PartialEq)]
enum SearchState {
    Unseen,
    /// Its operands are being looked at.
    Open,
    Constant,
    Variable,
}

impl ConstantValues {
    pub fn of(graph: &Graph) -> Self {
        Self::search(graph, true)
    }

    /// Only those that depend on no input of the model, not even on its shape.
    pub fn independent_of_inputs(graph: &Graph) -> Self {
        Self::search(graph, false)
    }

    fn search(graph: &Graph, trusts_shapes: bool) -> Self {
        let mut found = Self {
            trusts_shapes,
            states: vec![SearchState::Unseen; graph.value_ids().len()],
            computed: Vec::new(),
        };
        // The stack is explicit, since chains of nodes can be very long.
        let mut stack = Vec::new();
        for start in graph.value_ids() {
            stack.push(start);
            while let Some(value) = stack.pop() {
                found.visit(graph, value, &mut stack);
            }
        }
        found
    }

    pub fn contains(&self, value: ValueId) -> bool {
        self.states[value.0] == SearchState::Constant
    }

    fn visit(&mut self, graph: &Graph, value: ValueId, stack: &mut Vec<ValueId>) {
        if graph[value].is_constant() && !graph.is_overridable(value) {
            self.states[value.0] = SearchState::Constant;
            return;
        }
        let Some(node) = graph.producer(value) else {
            self.states[value.0] = SearchState::Variable;
            return;
        };
        // A subgraph may read any value around it.
        if matches!(node.standard_op(), "If" | "Loop" | "Scan") {
            self.states[value.0] = SearchState::Variable;
            return;
        }
        let mut operands = operands(node, self.trusts_shapes);
        match self.states[value.0] {
            SearchState::Unseen => {
                self.states[value.0] = SearchState::Open;
                stack.push(value);
                stack.extend(operands);
            }
            SearchState::Open => {
                if operands.all(|operand| self.contains(operand)) {
                    self.states[value.0] = SearchState::Constant;
                    self.computed.push(value);
                } else {
                    self.states[value.0] = SearchState::Variable;
                }
            }
            SearchState::Constant | SearchState::Variable => {}
        }
    }
}

/// The inputs whose values matter. A shape may be fixed though the tensor's values are not.
fn operands(node: &Node, trusts_shapes: bool) -> impl Iterator<Item = ValueId> {
    let count = match node.standard_op() {
        "Shape" | "Size" if trusts_shapes => 0,
        "CastLike" => 1,
        _ => node.inputs.len(),
    };
    node.inputs.iter().take(count).flatten().copied()
}
