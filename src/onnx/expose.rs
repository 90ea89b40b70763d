//! Brings values out of subgraphs, for watching them: a runtime shows only those of the main graph.

use std::collections::HashMap;

use anyhow::Result;

use super::graph::Graph;
use super::ids::{NodeId, ScopeId, ValueId};
use super::node::{Node, STANDARD};
use super::opset::Opset;
use super::proto::{DataType, TensorProto, ValueInfoProto};
use super::types::Type;

/// The node that each subgraph belongs to.
pub struct Owners(HashMap<ScopeId, NodeId>);

/// How much of a scope's values can be brought out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Visibility {
    Hidden,
    /// Inside a loop, whose rounds may give values of different shapes.
    Extremes,
    Whole,
}

impl Owners {
    pub fn of(graph: &Graph) -> Self {
        let mut owners = HashMap::new();
        for node in graph.node_ids().filter(|node| graph.is_current(*node)) {
            owners.extend(graph[node].bodies.iter().map(|body| (*body, node)));
        }
        Self(owners)
    }

    pub fn owner(&self, scope: ScopeId) -> Option<NodeId> {
        self.0.get(&scope).copied()
    }

    pub fn visibility(&self, graph: &Graph, scope: ScopeId) -> Visibility {
        // Before opset 11, both branches of an If must give the same shape.
        if scope != ScopeId::MAIN && graph.opset(STANDARD) < Some(11) {
            return Visibility::Hidden;
        }
        self.visibility_by_nesting(graph, scope)
    }

    fn visibility_by_nesting(&self, graph: &Graph, mut scope: ScopeId) -> Visibility {
        let mut visibility = Visibility::Whole;
        while scope != ScopeId::MAIN {
            let Some(owner) = self.owner(scope) else {
                return Visibility::Hidden;
            };
            match graph[owner].standard_op() {
                "If" => {}
                "Loop" | "Scan" => visibility = Visibility::Extremes,
                _ => return Visibility::Hidden,
            }
            scope = graph[owner].scope;
        }
        visibility
    }
}

impl Graph {
    /// A value of the main graph that equals this one in float32, or is empty when `scope` does not run.
    /// `None` inside a loop.
    pub fn expose(&mut self, scope: ScopeId, value: ValueId) -> Result<Option<ValueId>> {
        let owners = Owners::of(self);
        if owners.visibility_by_nesting(self, scope) != Visibility::Whole {
            return Ok(None);
        }
        if scope != ScopeId::MAIN {
            self.require_opset(Opset::V11)?;
        }
        Ok(Some(self.bring_out(&owners, scope, value)))
    }

    /// A value of the main graph that shows as much of this one as the [`Visibility`] of `scope` allows.
    pub fn bring_out(&mut self, owners: &Owners, mut scope: ScopeId, value: ValueId) -> ValueId {
        if scope == ScopeId::MAIN && self[value].ty == Type::FLOAT {
            return value;
        }
        let name = format!("{}_exposed", self[value].name);
        let cast = Node::cast(value, DataType::Float);
        let mut value = self.emit(scope, cast, &name, DataType::Float);
        while let Some(owner) = owners.owner(scope) {
            if self[owner].standard_op() == "If" {
                self.add_to_branches(owner, value, &name);
            } else {
                let extremes = self.extremes_of(value, &name);
                self.add_scan_output(owner, scope, extremes);
            }
            scope = self[owner].scope;
            value = self.add_value(scope, &name, DataType::Float);
            self[value].producer = Some(owner);
            self[owner].outputs.push(Some(value));
        }
        value
    }

    /// Gives an If's branches one more output: `value` in its own, and an empty tensor in the other.
    fn add_to_branches(&mut self, owner: NodeId, value: ValueId, name: &str) {
        for branch in self[owner].bodies.clone() {
            let result = if branch == self[value].scope {
                value
            } else {
                let empty = self.add_initializer(branch, name, TensorProto::from_floats(&[]));
                self.emit(
                    branch,
                    Node::new("Identity", [empty]),
                    name,
                    DataType::Float,
                )
            };
            self.add_output(branch, result);
        }
    }

    fn add_scan_output(&mut self, owner: NodeId, body: ScopeId, value: ValueId) {
        for key in ["scan_output_axes", "scan_output_directions"] {
            if let Some(entries) = self[owner].ints(key) {
                let extended = [entries, &[0]].concat();
                self[owner].set_ints(key, &extended);
            }
        }
        self.add_output(body, value);
    }

    pub fn add_output(&mut self, scope: ScopeId, value: ValueId) {
        self[scope].outputs.push(value);
        self[scope].declared_outputs.push(ValueInfoProto::default());
    }

    /// The least and the greatest of a value's entries and zero, which stands in if it has none.
    fn extremes_of(&mut self, value: ValueId, name: &str) -> ValueId {
        let scope = self[value].scope;
        let one_axis = self.add_initializer(scope, name, TensorProto::from_ints(&[-1]));
        let zero = self.add_initializer(scope, name, TensorProto::from_floats(&[0.0]));
        let mut emit = |node: Node| self.emit(scope, node, name, DataType::Float);
        let flat = emit(Node::new("Reshape", [value, one_axis]));
        let entries = emit(Node::new("Concat", [flat, zero]).with_int("axis", 0));
        let least = emit(Node::new("ReduceMin", [entries]));
        let greatest = emit(Node::new("ReduceMax", [entries]));
        emit(Node::new("Concat", [least, greatest]).with_int("axis", 0))
    }
}
