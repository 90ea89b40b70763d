//! How ops run a model on a step's calibration data.

use std::collections::BTreeMap;

use anyhow::Result;
use indexmap::IndexSet;

use crate::onnx::{DataType, Graph, NodeId, ScopeId, Type, ValueId};
use crate::ops::runner::ModelRunner;
use crate::runtime::{OutputTensor, SpilledValue};

/// Runs a graph one part after the other, so that only the weights and activations of one part are in memory.
/// What later parts read of earlier ones waits on disk.
pub struct Stages<'a> {
    graph: &'a Graph,
    runner: &'a dyn ModelRunner,
    relays: BTreeMap<ValueId, SpilledValue>,
}

impl<'a> Stages<'a> {
    pub fn new(graph: &'a Graph, runner: &'a dyn ModelRunner) -> Self {
        Self {
            graph,
            runner,
            relays: BTreeMap::new(),
        }
    }

    /// Calls `visit` with the `wanted` values of each sample. `later` are all that further calls may want.
    pub fn run(
        &mut self,
        wanted: &[ValueId],
        later: &[ValueId],
        mut visit: impl FnMut(&[&OutputTensor]),
    ) -> Result<()> {
        if wanted.is_empty() {
            return Ok(());
        }
        let known: Vec<ValueId> = self.relays.keys().copied().collect();
        let (part, _) = self.graph.part(&known, wanted)?;
        let is_live = part.live_values()?;
        let runs = |node: &NodeId| {
            part.is_current(*node) && part[*node].outputs.iter().flatten().any(|v| is_live[v.0])
        };
        let ran = part
            .node_ids()
            .filter(runs)
            .filter(|node| self.can_relay(*node));
        let available: Vec<ValueId> = ran
            .flat_map(|node| part[node].outputs.iter().flatten().copied())
            .chain(known.iter().copied())
            .collect();
        let (_, kept) = self.graph.part(&available, later)?;
        let new = kept.iter().filter(|value| !self.relays.contains_key(value));
        let new: Vec<(ValueId, SpilledValue)> = new
            .map(|value| Ok((*value, self.runner.new_spilled_value()?)))
            .collect::<Result<_>>()?;

        let outputs: IndexSet<ValueId> = wanted
            .iter()
            .copied()
            .chain(new.iter().map(|(value, _)| *value))
            .collect();
        let (part, read) = self
            .graph
            .part(&known, &Vec::from_iter(outputs.iter().copied()))?;
        let relays: Vec<&SpilledValue> = read.iter().map(|value| &self.relays[value]).collect();
        self.runner.run(
            &part.encode()?,
            usize::MAX,
            &relays,
            &mut |sample, results| {
                let result = |value: &ValueId| {
                    outputs
                        .get_index_of(value)
                        .and_then(|index| results.get(index))
                };
                visit(&Vec::from_iter(wanted.iter().filter_map(result)));
                new.iter()
                    .filter_map(|(value, relay)| Some(relay.put(sample, result(value)?)))
                    .collect()
            },
        )?;
        self.relays.retain(|value, _| kept.contains(value));
        self.relays.extend(new);
        Ok(())
    }

    /// Any other node runs again in each part that needs it.
    fn can_relay(&self, node: NodeId) -> bool {
        use DataType::{Bool, Float, Float16, Int32, Int64};
        let (graph, node) = (self.graph, &self.graph[node]);
        let fits = |value: &ValueId| {
            matches!(
                graph[*value].ty,
                Type::Tensor(Bool | Float | Float16 | Int32 | Int64)
            ) && graph.weight(*value).is_none()
        };
        node.scope == ScopeId::MAIN
            && node.bodies.is_empty()
            && node.outputs.iter().flatten().all(fits)
    }
}
