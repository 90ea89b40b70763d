//! Data flow with control flow made plain, for analyses that follow values across scopes.

use std::collections::VecDeque;

use super::graph::Graph;
use super::ids::{NodeId, ScopeId, Slot, ValueId};
use super::lists::Lists;
use super::node::STANDARD;

/// An ordinary node, or a link: one of the paths by which If, Loop or Scan pass a value on unchanged.
pub struct FlowNode {
    pub node: NodeId,
    pub is_link: bool,
    pub reads: Box<[(Slot, ValueId)]>,
    pub writes: Box<[ValueId]>,
}

impl FlowNode {
    fn new(graph: &Graph, node: NodeId, is_link: bool, ends: FlowEnds) -> Self {
        let mut reads = Vec::with_capacity(ends.from.len());
        for slot in ends.from {
            if let Some(value) = graph.read_by(slot) {
                reads.push((slot, value));
            }
        }
        let mut writes = Vec::with_capacity(ends.to.len());
        writes.extend(ends.to.into_iter().flatten());
        Self {
            node,
            is_link,
            reads: reads.into(),
            writes: writes.into(),
        }
    }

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

    /// The first input at this position.
    pub fn input(&self, index: usize) -> Option<ValueId> {
        let (_, input) = self
            .indexed_inputs()
            .find(|(position, _)| *position == index)?;
        Some(input)
    }

    /// `marks` has an entry for each value of the graph.
    pub fn reads_marked(&self, marks: &[bool]) -> bool {
        self.inputs().any(|input| marks[input.0])
    }

    /// `marks` has an entry for each value of the graph.
    pub fn writes_marked(&self, marks: &[bool]) -> bool {
        self.writes.iter().any(|output| marks[output.0])
    }
}

pub struct Flow {
    pub units: Vec<FlowNode>,
    /// For each value, positions in `units`.
    writers: Vec<Option<usize>>,
    readers: Lists<usize>,
}

impl Flow {
    pub fn of(graph: &Graph) -> Self {
        let mut units = Vec::with_capacity(graph.nodes.len());
        for node in graph.node_ids() {
            if let Some(links) = links(graph, node) {
                for link in links {
                    units.push(FlowNode::new(graph, node, true, link));
                }
            } else {
                let ends = FlowEnds {
                    from: graph.input_slots(node).collect(),
                    to: graph[node].outputs.clone(),
                };
                units.push(FlowNode::new(graph, node, false, ends));
            }
        }
        let mut writers = vec![None; graph.values.len()];
        for (index, unit) in units.iter().enumerate() {
            for value in &unit.writes {
                writers[value.0] = Some(index);
            }
        }
        let readers = Lists::group(graph.values.len(), || {
            let numbered = units.iter().enumerate();
            numbered.flat_map(|(index, unit)| unit.inputs().map(move |value| (value.0, index)))
        });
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
        self.readers.get(value.0)
    }

    /// Visits all units, and again the neighbours of each value that a visit reports as changed, until none does.
    pub fn settle(&self, mut visit: impl FnMut(usize, &FlowNode) -> Vec<ValueId>) {
        let mut queue: VecDeque<usize> = (0..self.units.len()).collect();
        let mut is_queued = vec![true; self.units.len()];
        while let Some(index) = queue.pop_front() {
            is_queued[index] = false;
            for value in visit(index, &self.units[index]) {
                for neighbour in self.readers(value).iter().chain(&self.writer(value)) {
                    if !is_queued[*neighbour] {
                        is_queued[*neighbour] = true;
                        queue.push_back(*neighbour);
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
            let mut changed = Vec::new();
            if spreads(unit, &marks) {
                for value in &unit.writes {
                    if !marks[value.0] {
                        marks[value.0] = true;
                        changed.push(*value);
                    }
                }
            }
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
            if marks[value.0] {
                continue;
            }
            marks[value.0] = true;
            let Some(writer) = self.writer(value) else {
                continue;
            };
            let unit = &self.units[writer];
            for (index, input) in unit.indexed_inputs() {
                if passes(unit, index, input) {
                    stack.push(input);
                }
            }
        }
        marks
    }
}

/// What a unit reads and writes, with the slots that are empty or missing still among them.
struct FlowEnds {
    from: Vec<Slot>,
    to: Vec<Option<ValueId>>,
}

/// Where the values that a Loop or Scan carries from one round to the next stand.
struct CarriedValues {
    count: usize,
    /// Among the node's inputs.
    first_input: usize,
    /// Among the body's inputs.
    first_parameter: usize,
    /// Among the body's outputs.
    first_result: usize,
}

/// The links of a control-flow node, or `None` for any other node.
fn links(graph: &Graph, node: NodeId) -> Option<Vec<FlowEnds>> {
    let body = *graph[node].bodies.first()?;
    match graph[node].standard_op() {
        "If" => Some(if_links(graph, node)),
        "Loop" => {
            // The trip count and the condition come first.
            let carried = CarriedValues {
                count: graph[node].inputs.len().saturating_sub(2),
                first_input: 2,
                first_parameter: 2,
                first_result: 1,
            };
            Some(loop_links(graph, node, body, &carried))
        }
        "Scan" => scan_links(graph, node, body),
        _ => None,
    }
}

fn if_links(graph: &Graph, node: NodeId) -> Vec<FlowEnds> {
    let mut links = Vec::new();
    for (index, output) in graph[node].outputs.iter().enumerate() {
        let branches = graph[node].bodies.iter();
        links.push(FlowEnds {
            from: branches
                .map(|branch| Slot::Output(*branch, index))
                .collect(),
            to: vec![*output],
        });
    }
    links
}

/// Each result of the body goes out. A carried one also comes in from outside, and goes on to the next round.
fn loop_links(
    graph: &Graph,
    node: NodeId,
    body: ScopeId,
    carried: &CarriedValues,
) -> Vec<FlowEnds> {
    let mut links = Vec::new();
    for index in 0..graph[node].outputs.len().max(carried.count) {
        let mut link = FlowEnds {
            from: vec![Slot::Output(body, carried.first_result + index)],
            to: vec![graph[node].output(index)],
        };
        if index < carried.count {
            let parameter = graph[body].inputs.get(carried.first_parameter + index);
            link.from
                .push(Slot::Input(node, carried.first_input + index));
            link.to.push(parameter.copied());
        }
        links.push(link);
    }
    links
}

fn scan_links(graph: &Graph, node: NodeId, body: ScopeId) -> Option<Vec<FlowEnds>> {
    // Before opset 9 the lengths of the sequences came first.
    let first_input = if graph.opset(STANDARD)? < 9 { 1 } else { 0 };
    let parameters = graph[node].inputs.len().checked_sub(first_input)?;
    let scanned = usize::try_from(graph[node].int("num_scan_inputs")?).ok()?;
    let carried = CarriedValues {
        count: parameters.checked_sub(scanned)?,
        first_input,
        first_parameter: 0,
        first_result: 0,
    };
    let mut links = loop_links(graph, node, body, &carried);
    for index in carried.count..parameters {
        links.push(FlowEnds {
            from: vec![Slot::Input(node, first_input + index)],
            to: vec![graph[body].inputs.get(index).copied()],
        });
    }
    Some(links)
}
