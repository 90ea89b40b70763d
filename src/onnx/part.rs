//! Parts of a graph that can run alone, for watching its inner values.

use anyhow::Result;

use super::graph::Graph;
use super::ids::{ScopeId, ValueId};
use super::proto::ValueInfoProto;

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
}
