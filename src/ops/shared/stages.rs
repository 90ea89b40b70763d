//! Runs a large model on a step's calibration data, one part after the other.

use std::collections::BTreeMap;

use anyhow::Result;
use indexmap::IndexSet;

use crate::onnx::{DataType, Graph, NodeId, ScopeId, Type, ValueId};
use crate::ops::runner::{ModelRunner, SampleRuns, VisitOutputs};
use crate::runtime::{Reading, SpilledValue, Summary, Tensor};

/// Only the weights and activations of one part are in memory at a time. What later parts read of
/// earlier ones is spilled to disk.
///
/// Each call names the graph. Between calls it may gain nodes, and those that have not run may be replaced.
pub struct Stages<'a> {
    runner: &'a dyn ModelRunner,
    /// Which samples run, and how.
    runs: SampleRuns<'static>,
    spilled: BTreeMap<ValueId, SpilledValue>,
}

impl<'a> Stages<'a> {
    pub fn new(runner: &'a dyn ModelRunner, runs: SampleRuns<'static>) -> Self {
        Self {
            runner,
            runs,
            spilled: BTreeMap::new(),
        }
    }

    /// Calls `visit` with each sample's index, and a summary of each `wanted` value. `later` are all that further
    /// calls may want.
    pub fn run(
        &mut self,
        graph: &Graph,
        wanted: &[ValueId],
        later: &[ValueId],
        summary_of: impl Fn(ValueId) -> Summary,
        mut visit: impl FnMut(usize, &[Tensor]) -> Result<()>,
    ) -> Result<()> {
        if wanted.is_empty() {
            return Ok(());
        }
        let needed_later = self.needed_later(graph, wanted, later)?;
        let mut readings = Vec::from_iter(wanted.iter().map(|value| (*value, summary_of(*value))));
        // Each has its position among the readings.
        let mut newly_spilled = Vec::new();
        for value in &needed_later {
            if !self.spilled.contains_key(value) {
                let whole = (*value, Summary::Whole);
                let position = readings.iter().position(|reading| *reading == whole);
                if position.is_none() {
                    readings.push(whole);
                }
                let position = position.unwrap_or(readings.len() - 1);
                newly_spilled.push((*value, position, self.runner.new_spilled_value()?));
            }
        }

        self.read(graph, &readings, &mut |sample, results| {
            visit(sample, &results[..wanted.len()])?;
            for (_, position, spilled) in &newly_spilled {
                spilled.put(sample, &results[*position])?;
            }
            Ok(())
        })?;

        self.spilled.retain(|value, _| needed_later.contains(value));
        for (value, _, spilled) in newly_spilled {
            self.spilled.insert(value, spilled);
        }
        Ok(())
    }

    /// Goes on from what has run to the whole `wanted` values, and keeps nothing of that.
    pub fn look_ahead(&self, graph: &Graph, wanted: &[ValueId], visit: VisitOutputs) -> Result<()> {
        let readings = wanted.iter().map(|value| (*value, Summary::Whole));
        self.read(graph, &Vec::from_iter(readings), visit)
    }

    fn read(
        &self,
        graph: &Graph,
        wanted: &[(ValueId, Summary)],
        visit: VisitOutputs,
    ) -> Result<()> {
        let mut outputs = IndexSet::new();
        let mut readings = Vec::new();
        for &(value, summary) in wanted {
            let (output, _) = outputs.insert_full(value);
            readings.push(Reading { output, summary });
        }
        let (part, read) = graph.part(&self.known(), &Vec::from_iter(outputs))?;
        let inputs: Vec<&SpilledValue> = read.iter().map(|value| &self.spilled[value]).collect();
        let runs = SampleRuns {
            spilled: &inputs,
            readings: &readings,
            ..self.runs
        };
        self.runner.run(&part.encode()?, runs, visit)
    }

    fn known(&self) -> Vec<ValueId> {
        self.spilled.keys().copied().collect()
    }

    /// Of the values that are known, or are computed on the way to `wanted`, those from which `later`
    /// can be computed with the least work.
    fn needed_later(
        &self,
        graph: &Graph,
        wanted: &[ValueId],
        later: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let known = self.known();
        let (part, _) = graph.part(&known, wanted)?;
        let is_live = part.live_values()?;
        let mut available = Vec::new();
        for node in part.node_ids() {
            let outputs = part[node].outputs.iter().flatten();
            let runs = part.is_current(node) && outputs.clone().any(|value| is_live[value.0]);
            if runs && can_spill_outputs(graph, node) {
                available.extend(outputs);
            }
        }
        available.extend(known);
        let (_, read) = graph.part(&available, later)?;
        Ok(read)
    }
}

/// Any other node runs again in each part that needs it.
fn can_spill_outputs(graph: &Graph, node: NodeId) -> bool {
    let node = &graph[node];
    let mut outputs = node.outputs.iter().flatten();
    node.scope == ScopeId::MAIN
        && node.bodies.is_empty()
        && outputs.all(|value| can_spill(graph, *value))
}

fn can_spill(graph: &Graph, value: ValueId) -> bool {
    use DataType::{Bool, Float, Float16, Int32, Int64};
    let has_common_type = matches!(
        graph[value].ty,
        Type::Tensor(Bool | Float | Float16 | Int32 | Int64)
    );
    has_common_type && graph.weight(value).is_none()
}
