//! Data flow with control flow made plain, for analyses that follow values across scopes.

use std::collections::VecDeque;

use super::graph::Graph;
use super::ids::{NodeId, Slot, ValueId};

/// An ordinary node, or a link: one of the paths by which If, Loop or Scan pass a value on unchanged.
pub struct FlowNode {
    pub node: NodeId,
    pub is_link: bool,
    pub reads: Vec<(Slot, ValueId)>,
    pub writes: Vec<ValueId>,
}

pub struct Flow {
    pub units: Vec<FlowNode>,
    writers: Vec<Option<usize>>,
    readers: Vec<Vec<usize>>,
}

impl FlowNode {
    /// The standard operator, with links counting as Identity.
    pub fn op<'a>(&self, graph: &'a Graph) -> &'a str {
        if self.is_link {
            "Identity"
        } else {
            graph[self.node].standard_op()
        }
    }

    pub fn inputs(&self) -> impl Iterator<Item = ValueId> {
        self.reads.iter().map(|(_, value)| *value)
    }

    /// Each input with its position. All inputs of a link count as the first.
    pub fn indexed_inputs(&self) -> impl Iterator<Item = (usize, ValueId)> {
        self.reads.iter().map(|(slot, value)| match slot {
            Slot::Input(_, index) if !self.is_link => (*index, *value),
            _ => (0, *value),
        })
    }
}

impl Flow {
    pub fn of(graph: &Graph) -> Self {
        let mut units = Vec::new();
        for id in graph.node_ids() {
            let mut add = |is_link, slots: Vec<Slot>, writes: Vec<Option<ValueId>>| {
                let reads = slots
                    .into_iter()
                    .filter_map(|slot| Some((slot, graph.read_by(slot)?)))
                    .collect();
                units.push(FlowNode {
                    node: id,
                    is_link,
                    reads,
                    writes: writes.into_iter().flatten().collect(),
                });
            };
            match links(graph, id) {
                Some(links) => links
                    .into_iter()
                    .for_each(|(slots, writes)| add(true, slots, writes)),
                None => {
                    let slots = (0..graph[id].inputs.len()).map(|index| Slot::Input(id, index));
                    add(false, slots.collect(), graph[id].outputs.clone());
                }
            }
        }
        let (mut writers, mut readers) = (
            vec![None; graph.values.len()],
            vec![Vec::new(); graph.values.len()],
        );
        for (index, unit) in units.iter().enumerate() {
            unit.writes
                .iter()
                .for_each(|value| writers[value.0] = Some(index));
            unit.inputs().for_each(|value| readers[value.0].push(index));
        }
        Self {
            units,
            writers,
            readers,
        }
    }

    pub fn writer(&self, value: ValueId) -> Option<usize> {
        self.writers[value.0]
    }

    pub fn readers(&self, value: ValueId) -> &[usize] {
        &self.readers[value.0]
    }

    /// Visits all units, and again the neighbours of each value that a visit reports as changed, until none does.
    pub fn settle(&self, mut visit: impl FnMut(usize, &FlowNode) -> Vec<ValueId>) {
        let mut queue: VecDeque<usize> = (0..self.units.len()).collect();
        let mut queued = vec![true; self.units.len()];
        while let Some(index) = queue.pop_front() {
            queued[index] = false;
            for value in visit(index, &self.units[index]) {
                for neighbour in self
                    .readers(value)
                    .iter()
                    .copied()
                    .chain(self.writer(value))
                {
                    if !std::mem::replace(&mut queued[neighbour], true) {
                        queue.push_back(neighbour);
                    }
                }
            }
        }
    }

    /// Marks the outputs of each unit for which `spreads` holds, given the marks so far.
    pub fn mark_forward(
        &self,
        mut marks: Vec<bool>,
        spreads: impl Fn(&FlowNode, &[bool]) -> bool,
    ) -> Vec<bool> {
        self.settle(|_, unit| {
            let unmarked = unit.writes.iter().copied().filter(|value| !marks[value.0]);
            let changed: Vec<ValueId> = if spreads(unit, &marks) {
                unmarked.collect()
            } else {
                Vec::new()
            };
            changed.iter().for_each(|value| marks[value.0] = true);
            changed
        });
        marks
    }

    /// Marks `seeds`, and each input that `passes` accepts, by position, of a unit with a marked output.
    pub fn mark_backward(
        &self,
        seeds: impl IntoIterator<Item = ValueId>,
        passes: impl Fn(&FlowNode, usize, ValueId) -> bool,
    ) -> Vec<bool> {
        let mut marks = vec![false; self.writers.len()];
        let mut stack: Vec<ValueId> = seeds.into_iter().collect();
        while let Some(value) = stack.pop() {
            if let (false, Some(writer)) = (
                std::mem::replace(&mut marks[value.0], true),
                self.writer(value),
            ) {
                let unit = &self.units[writer];
                stack.extend(
                    unit.indexed_inputs()
                        .filter(|(index, input)| passes(unit, *index, *input))
                        .map(|(_, v)| v),
                );
            }
        }
        marks
    }
}

type Link = (Vec<Slot>, Vec<Option<ValueId>>);

/// The links of a control-flow node, or `None` for any other node.
fn links(graph: &Graph, id: NodeId) -> Option<Vec<Link>> {
    let node = &graph[id];
    let body = *node.bodies.first()?;
    let parameter = |index: usize| graph[body].inputs.get(index).copied();
    // A loop's carried values come in from outside and from the last round, and go to the next round and out.
    let looped =
        |carried: usize, first_input: usize, first_parameter: usize, first_result: usize| {
            let link = |index: usize| {
                let (mut reads, mut writes) = (
                    vec![Slot::Output(body, first_result + index)],
                    vec![node.output(index)],
                );
                if index < carried {
                    reads.push(Slot::Input(id, first_input + index));
                    writes.push(parameter(first_parameter + index));
                }
                (reads, writes)
            };
            (0..node.outputs.len().max(carried))
                .map(link)
                .collect::<Vec<Link>>()
        };
    match node.standard_op() {
        "If" => {
            let results = |index| {
                node.bodies
                    .iter()
                    .map(|branch| Slot::Output(*branch, index))
                    .collect()
            };
            Some(
                (0..node.outputs.len())
                    .map(|index| (results(index), vec![node.output(index)]))
                    .collect(),
            )
        }
        "Loop" => Some(looped(node.inputs.len().saturating_sub(2), 2, 2, 1)),
        "Scan" => {
            let first_input = usize::from(graph.opset("ai.onnx")? < 9);
            let parameters = node.inputs.len().checked_sub(first_input)?;
            let carried = parameters.checked_sub(node.int("num_scan_inputs")?.try_into().ok()?)?;
            let mut links = looped(carried, first_input, 0, 0);
            links.extend(
                (carried..parameters)
                    .map(|i| (vec![Slot::Input(id, first_input + i)], vec![parameter(i)])),
            );
            Some(links)
        }
        _ => None,
    }
}
