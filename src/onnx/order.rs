//! Which nodes and values are still needed, and an order in which the nodes can run.

use anyhow::{Result, bail, ensure};

use super::graph::Graph;
use super::ids::{NodeId, ScopeId, ValueId};

pub struct Order {
    /// The live nodes of each scope. The file's order is kept wherever it was valid.
    pub nodes: Vec<Vec<NodeId>>,
    pub is_read: Vec<bool>,
}

impl Order {
    /// Fails on a cycle.
    pub fn of(graph: &Graph) -> Result<Self> {
        let mut sorter = Sorter {
            graph,
            marks: vec![Mark::Dead; graph.nodes.len()],
            order: Self {
                nodes: vec![Vec::new(); graph.scopes.len()],
                is_read: vec![false; graph.values.len()],
            },
        };
        sorter.mark_live();
        sorter.sort(ScopeId::MAIN)?;
        Ok(sorter.order)
    }

    /// For each node of `graph`, whether it has a place in the order.
    pub fn placed_nodes(&self, graph: &Graph) -> Vec<bool> {
        let mut is_placed = vec![false; graph.nodes.len()];
        for node in self.nodes.iter().flatten() {
            is_placed[node.0] = true;
        }
        is_placed
    }
}

impl Graph {
    /// For each value, whether anything still reads it.
    pub fn live_values(&self) -> Result<Vec<bool>> {
        Ok(Order::of(self)?.is_read)
    }
}

/// Checks a graph that has not been edited yet.
pub fn reject_cycles(graph: &Graph) -> Result<()> {
    let is_placed = Order::of(graph)?.placed_nodes(graph);
    // Before any edit, a node that leads neither to an output nor to an unread node must lead into a cycle.
    for node in graph.node_ids() {
        ensure!(
            is_placed[node.0] || graph[node].standard_op() == "Constant",
            "the graph has a cycle at or after the {} node `{}`",
            graph[node].op_type(),
            graph.label(node)
        );
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Dead,
    Live,
    /// Waiting for the nodes that it reads to be placed.
    Open,
    Placed,
}

/// Something that turned out to be needed, and whose own needs are yet to be followed.
enum Needed {
    Scope(ScopeId),
    Node(NodeId),
    Value(ValueId),
}

enum SortStep {
    /// Place the nodes that this one reads, and then itself.
    Open(NodeId),
    Place(NodeId),
}

/// It keeps its own stacks, since chains of nodes can be very long.
struct Sorter<'a> {
    graph: &'a Graph,
    marks: Vec<Mark>,
    order: Order,
}

impl Sorter<'_> {
    /// The node that now does the work of one that the file had.
    fn successor(&self, node: NodeId) -> NodeId {
        let mut outputs = self.graph[node].outputs.iter().flatten();
        let producer = outputs.find_map(|output| self.graph[*output].producer);
        producer.unwrap_or(node)
    }

    fn mark_live(&mut self) {
        let graph = self.graph;
        let mut stack = vec![Needed::Scope(ScopeId::MAIN)];
        stack.extend(graph.idle_inputs.iter().copied().map(Needed::Value));
        while let Some(needed) = stack.pop() {
            match needed {
                Needed::Value(value) => {
                    self.order.is_read[value.0] = true;
                    if let Some(producer) = graph[value].producer {
                        stack.push(Needed::Node(producer));
                    }
                }
                Needed::Node(node) if self.marks[node.0] == Mark::Dead => {
                    self.marks[node.0] = Mark::Live;
                    let inputs = graph[node].inputs.iter().flatten();
                    stack.extend(inputs.copied().map(Needed::Value));
                    stack.extend(graph[node].bodies.iter().copied().map(Needed::Scope));
                }
                Needed::Node(_) => {}
                Needed::Scope(scope) => {
                    stack.extend(graph[scope].outputs.iter().copied().map(Needed::Value));
                    for node in &graph[scope].nodes {
                        if graph.unread.contains(node) {
                            stack.push(Needed::Node(self.successor(*node)));
                        }
                    }
                }
            }
        }
    }

    /// Orders one scope, and returns the values that it takes from those around it.
    fn sort(&mut self, id: ScopeId) -> Result<Vec<ValueId>> {
        let graph = self.graph;
        let scope = &graph[id];
        let (own_outputs, mut captured): (Vec<ValueId>, Vec<ValueId>) = scope
            .outputs
            .iter()
            .partition(|value| graph[**value].scope == id);

        // A node that took an initializer's place comes first, as the initializer did.
        for initializer in &scope.initializers {
            if let Some(producer) = graph[initializer.value].producer {
                self.place(producer, id, &mut captured)?;
            }
        }
        for node in &scope.nodes {
            self.place(self.successor(*node), id, &mut captured)?;
        }
        for output in own_outputs {
            if let Some(producer) = graph[output].producer {
                self.place(producer, id, &mut captured)?;
            }
        }
        Ok(captured)
    }

    /// Places a live node after all that it reads in `scope`, and adds what they read outside to `captured`.
    fn place(&mut self, node: NodeId, scope: ScopeId, captured: &mut Vec<ValueId>) -> Result<()> {
        let graph = self.graph;
        let mut stack = vec![SortStep::Open(node)];
        while let Some(step) = stack.pop() {
            let node = match step {
                SortStep::Open(node) => node,
                SortStep::Place(node) => {
                    self.marks[node.0] = Mark::Placed;
                    self.order.nodes[scope.0].push(node);
                    continue;
                }
            };
            match self.marks[node.0] {
                Mark::Dead | Mark::Placed => continue,
                Mark::Open => bail!(
                    "the graph has a cycle through the {} node `{}`",
                    graph[node].op_type(),
                    graph.label(node)
                ),
                Mark::Live => self.marks[node.0] = Mark::Open,
            }
            stack.push(SortStep::Place(node));

            let mut reads: Vec<ValueId> = graph[node].inputs.iter().flatten().copied().collect();
            for body in &graph[node].bodies {
                reads.extend(self.sort(*body)?);
            }
            for value in reads.into_iter().rev() {
                if graph[value].scope != scope {
                    captured.push(value);
                } else if let Some(producer) = graph[value].producer {
                    stack.push(SortStep::Open(producer));
                }
            }
        }
        Ok(())
    }
}
