//! Parts of a graph that can run alone, for watching its inner values.

use anyhow::Result;

use super::proto::ValueInfoProto;
use super::{DataType, Graph, Node, Opset, ScopeId, TensorProto, ValueId};

impl Graph {
    /// A copy that computes only `outputs`, and takes the values `known` as given. Those of them that it reads
    /// become its last inputs, and are returned. All are tensors of the main graph.
    pub fn part(&self, known: &[ValueId], outputs: &[ValueId]) -> Result<(Self, Vec<ValueId>)> {
        let mut graph = self.clone();
        graph.unread.clear();
        graph[ScopeId::MAIN].outputs = outputs.to_vec();
        graph[ScopeId::MAIN].declared_outputs = vec![ValueInfoProto::default(); outputs.len()];
        for value in known {
            let value = &mut graph[*value];
            (value.producer, value.is_input, value.declared) =
                (None, true, Some(ValueInfoProto::default()));
        }
        let is_live = graph.live_values()?;
        let read: Vec<ValueId> = known
            .iter()
            .copied()
            .filter(|value| is_live[value.0])
            .collect();
        graph[ScopeId::MAIN].inputs.extend(&read);
        Ok((graph, read))
    }

    /// A value of the main graph that equals this one in float32, or is empty when `scope` does not run.
    /// `None` inside a loop.
    pub fn expose(&mut self, mut scope: ScopeId, value: ValueId) -> Result<Option<ValueId>> {
        if scope == ScopeId::MAIN && self[value].ty.element() == Some(DataType::Float) {
            return Ok(Some(value));
        }
        let name = format!("{}_exposed", self[value].name);
        let mut value = self.emit(
            scope,
            Node::cast(value, DataType::Float),
            &name,
            DataType::Float,
        );
        while scope != ScopeId::MAIN {
            let owner = self
                .node_ids()
                .find(|node| self[*node].bodies.contains(&scope));
            let Some(owner) = owner.filter(|node| self[*node].standard_op() == "If") else {
                return Ok(None);
            };
            // Before this opset, both branches must give the same shape.
            self.require_opset(Opset::V11)?;
            for branch in self[owner].bodies.clone() {
                let result = if branch == scope {
                    value
                } else {
                    let empty = self.add_initializer(branch, &name, TensorProto::from_floats(&[]));
                    self.emit(
                        branch,
                        Node::new("Identity", [empty]),
                        &name,
                        DataType::Float,
                    )
                };
                self[branch].outputs.push(result);
                self[branch]
                    .declared_outputs
                    .push(ValueInfoProto::default());
            }
            scope = self[owner].scope;
            value = self.add_value(scope, &name, DataType::Float);
            self[value].producer = Some(owner);
            self[owner].outputs.push(Some(value));
        }
        Ok(Some(value))
    }
}
