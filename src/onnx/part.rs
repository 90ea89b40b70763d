//! Parts of a graph that can run alone, for watching its inner values.

use anyhow::Result;

use super::graph::Graph;
use super::ids::{NodeId, ScopeId, ValueId};
use super::node::Node;
use super::opset::Opset;
use super::proto::{DataType, TensorProto, ValueInfoProto};
use super::types::Type;

impl Graph {
    /// A copy that computes only `outputs`, and takes the values `known` as given. Those of them that it reads
    /// become its last inputs, and are returned. All are tensors of the main graph.
    pub fn part(&self, known: &[ValueId], outputs: &[ValueId]) -> Result<(Self, Vec<ValueId>)> {
        let mut graph = self.clone();
        graph.unread.clear();
        graph[ScopeId::MAIN].outputs = outputs.to_vec();
        graph[ScopeId::MAIN].declared_outputs = vec![ValueInfoProto::default(); outputs.len()];
        for value in known {
            graph[*value].producer = None;
            graph[*value].is_input = true;
            graph.declare(*value, &ValueInfoProto::default());
        }
        let is_live = graph.live_values()?;
        let mut read = known.to_vec();
        read.retain(|value| is_live[value.0]);
        graph[ScopeId::MAIN].inputs.extend(&read);
        Ok((graph, read))
    }

    /// A value of the main graph that equals this one in float32, or is empty when `scope` does not run.
    /// `None` inside a loop.
    pub fn expose(&mut self, mut scope: ScopeId, value: ValueId) -> Result<Option<ValueId>> {
        if scope == ScopeId::MAIN && self[value].ty == Type::FLOAT {
            return Ok(Some(value));
        }
        let name = format!("{}_exposed", self[value].name);
        let cast = Node::cast(value, DataType::Float);
        let mut value = self.emit(scope, cast, &name, DataType::Float);
        while scope != ScopeId::MAIN {
            let Some(owner) = self.if_node_around(scope) else {
                return Ok(None);
            };
            // Before this opset, both branches must give the same shape.
            self.require_opset(Opset::V11)?;
            value = self.pass_out_of_branch(owner, value, &name);
            scope = self[owner].scope;
        }
        Ok(Some(value))
    }

    fn if_node_around(&self, branch: ScopeId) -> Option<NodeId> {
        self.node_ids()
            .find(|node| self[*node].bodies.contains(&branch) && self[*node].standard_op() == "If")
    }

    /// Gives an If node one more output: `value` from its own branch, and an empty tensor from the other.
    fn pass_out_of_branch(&mut self, owner: NodeId, value: ValueId, name: &str) -> ValueId {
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
            self[branch].outputs.push(result);
            self[branch]
                .declared_outputs
                .push(ValueInfoProto::default());
        }
        let output = self.add_value(self[owner].scope, name, DataType::Float);
        self[output].producer = Some(owner);
        self[owner].outputs.push(Some(output));
        output
    }
}
