//! Runs a large model on a step's calibration data, one part after the other.

use std::collections::BTreeMap;

use anyhow::Result;
use indexmap::IndexSet;

use crate::onnx::{DataType, Graph, NodeId, ScopeId, Type, ValueId};
use crate::ops::runner::{ModelRunner, SampleRuns};
use crate::runtime::{Reading, SpilledValue, Summary, Tensor};

/// Only the weights and activations of one part are in memory at a time. What later parts read of
/// earlier ones is spilled to disk.
pub struct Stages<'a> {
    graph: &'a Graph,
    runner: &'a dyn ModelRunner,
    spilled: BTreeMap<ValueId, SpilledValue>,
}

impl<'a> Stages<'a> {
    pub fn new(graph: &'a Graph, runner: &'a dyn ModelRunner) -> Self {
        Self {
            graph,
            runner,
            spilled: BTreeMap::new(),
        }
    }

    /// Calls `visit` with a summary of each `wanted` value, for each sample. `later` are all that further
    /// calls may want.
    pub fn run(
        &mut self,
        wanted: &[ValueId],
        later: &[ValueId],
        summary_of: impl Fn(ValueId) -> Summary,
        mut visit: impl FnMut(&[Tensor]),
    ) -> Result<()> {
        if wanted.is_empty() {
            return Ok(());
        }
        let known: Vec<ValueId> = self.spilled.keys().copied().collect();
        let needed_later = self.needed_later(&known, wanted, later)?;
        let mut outputs = IndexSet::new();
        let mut readings = Vec::new();
        let mut add_reading = |value: ValueId, summary: Summary| {
            let (output, _) = outputs.insert_full(value);
            readings.push(Reading { output, summary });
        };
        for value in wanted {
            add_reading(*value, summary_of(*value));
        }
        let mut newly_spilled = Vec::new();
        for value in &needed_later {
            if !self.spilled.contains_key(value) {
                add_reading(*value, Summary::Whole);
                newly_spilled.push((*value, self.runner.new_spilled_value()?));
            }
        }

        let (part, read) = self.graph.part(&known, &Vec::from_iter(outputs))?;
        let inputs: Vec<&SpilledValue> = read.iter().map(|value| &self.spilled[value]).collect();
        let mut take_results = |sample: usize, results: Vec<Tensor>| {
            let (summaries, to_spill) = results.split_at(wanted.len());
            visit(summaries);
            for ((_, spilled), result) in newly_spilled.iter().zip(to_spill) {
                spilled.put(sample, result)?;
            }
            Ok(())
        };
        let runs = SampleRuns {
            limit: usize::MAX,
            spilled: &inputs,
            readings: &readings,
        };
        self.runner.run(&part.encode()?, runs, &mut take_results)?;

        self.spilled.retain(|value, _| needed_later.contains(value));
        self.spilled.extend(newly_spilled);
        Ok(())
    }

    /// Of the values that are known, or are computed on the way to `wanted`, those from which `later`
    /// can be computed with the least work.
    fn needed_later(
        &self,
        known: &[ValueId],
        wanted: &[ValueId],
        later: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let (part, _) = self.graph.part(known, wanted)?;
        let is_live = part.live_values()?;
        let mut available = Vec::new();
        for node in part.node_ids() {
            let outputs = part[node].outputs.iter().flatten();
            let runs = part.is_current(node) && outputs.clone().any(|value| is_live[value.0]);
            if runs && self.can_spill_outputs(node) {
                available.extend(outputs);
            }
        }
        available.extend(known);
        let (_, read) = self.graph.part(&available, later)?;
        Ok(read)
    }

    /// Any other node runs again in each part that needs it.
    fn can_spill_outputs(&self, node: NodeId) -> bool {
        let node = &self.graph[node];
        let mut outputs = node.outputs.iter().flatten();
        node.scope == ScopeId::MAIN
            && node.bodies.is_empty()
            && outputs.all(|value| self.can_spill(*value))
    }

    fn can_spill(&self, value: ValueId) -> bool {
        use DataType::{Bool, Float, Float16, Int32, Int64};
        let has_common_type = matches!(
            self.graph[value].ty,
            Type::Tensor(Bool | Float | Float16 | Int32 | Int64)
        );
        has_common_type && self.graph.weight(value).is_none()
    }
}
