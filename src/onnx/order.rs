//! Which nodes and values are still needed, and an order in which the nodes can run.

use anyhow::{Result, bail};

use super::{Graph, NodeId, ScopeId, ValueId};

pub struct Order {
    /// The live nodes of each scope. The file's order is kept wherever it was valid.
    pub nodes: Vec<Vec<NodeId>>,
    pub is_read: Vec<bool>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Dead,
    Live,
    Open,
    Placed,
}

struct Sorter<'a> {
    graph: &'a Graph,
    marks: Vec<Mark>,
    order: Order,
}

impl Order {
    /// Fails on a cycle.
    pub fn of(graph: &Graph) -> Result<Self> {
        let order = Self {
            nodes: vec![Vec::new(); graph.scopes.len()],
            is_read: vec![false; graph.values.len()],
        };
        let mut sorter = Sorter {
            graph,
            marks: vec![Mark::Dead; graph.nodes.len()],
            order,
        };
        sorter.mark_live();
        sorter.sort(ScopeId::MAIN)?;
        Ok(sorter.order)
    }
}

pub fn reject_cycles(graph: &Graph) -> Result<()> {
    let mut is_placed = vec![false; graph.nodes.len()];
    Order::of(graph)?
        .nodes
        .iter()
        .flatten()
        .for_each(|node| is_placed[node.0] = true);
    // Before any edit, a node that leads neither to an output nor to an unread node must lead into a cycle.
    match graph
        .node_ids()
        .find(|node| !is_placed[node.0] && graph[*node].standard_op() != "Constant")
    {
        Some(node) => {
            bail!(
                "the graph has a cycle at or after the {} node `{}`",
                graph[node].op_type(),
                graph.label(node)
            )
        }
        None => Ok(()),
    }
}

impl Sorter<'_> {
    /// The node that now does the work of one that the file had.
    fn successor(&self, node: NodeId) -> NodeId {
        self.graph[node]
            .outputs
            .iter()
            .flatten()
            .find_map(|output| self.graph[*output].producer)
            .unwrap_or(node)
    }

    fn mark_live(&mut self) {
        let graph = self.graph;
        let (mut scopes, mut nodes, mut values) =
            (vec![ScopeId::MAIN], Vec::new(), graph.idle_inputs.clone());
        loop {
            if let Some(value) = values.pop() {
                self.order.is_read[value.0] = true;
                nodes.extend(graph[value].producer);
            } else if let Some(node) = nodes.pop() {
                if std::mem::replace(&mut self.marks[node.0], Mark::Live) == Mark::Dead {
                    values.extend(graph[node].inputs.iter().flatten());
                    scopes.extend(&graph[node].bodies);
                }
            } else if let Some(scope) = scopes.pop() {
                values.extend(&graph[scope].outputs);
                let unread = graph[scope]
                    .nodes
                    .iter()
                    .filter(|node| graph.unread.contains(node));
                nodes.extend(unread.map(|node| self.successor(*node)));
            } else {
                return;
            }
        }
    }

    /// Orders one scope, and returns the values that it takes from those around it.
    fn sort(&mut self, scope: ScopeId) -> Result<Vec<ValueId>> {
        let graph = self.graph;
        let mut captured: Vec<ValueId> = graph[scope]
            .outputs
            .iter()
            .copied()
            .filter(|v| graph[*v].scope != scope)
            .collect();
        let own_outputs = graph[scope]
            .outputs
            .iter()
            .filter(|value| graph[**value].scope == scope);
        // A node that took an initializer's place comes first, as the initializer did.
        let mut starts: Vec<NodeId> = graph[scope]
            .initializers
            .iter()
            .filter_map(|value| graph[*value].producer)
            .collect();
        starts.extend(graph[scope].nodes.iter().map(|node| self.successor(*node)));
        starts.extend(own_outputs.filter_map(|value| graph[*value].producer));
        // An explicit stack, since chains of nodes can be very long.
        let mut stack: Vec<(NodeId, bool)> =
            starts.into_iter().rev().map(|node| (node, false)).collect();
        while let Some((node, inputs_placed)) = stack.pop() {
            match self.marks[node.0] {
                Mark::Dead | Mark::Placed => {}
                Mark::Open if inputs_placed => {
                    self.marks[node.0] = Mark::Placed;
                    self.order.nodes[scope.0].push(node);
                }
                Mark::Open => {
                    bail!(
                        "the graph has a cycle through the {} node `{}`",
                        graph[node].op_type(),
                        graph.label(node)
                    )
                }
                Mark::Live => {
                    self.marks[node.0] = Mark::Open;
                    stack.push((node, true));
                    let mut needed: Vec<ValueId> =
                        graph[node].inputs.iter().flatten().copied().collect();
                    for body in &graph[node].bodies {
                        needed.extend(self.sort(*body)?);
                    }
                    for value in needed.into_iter().rev() {
                        match graph[value].producer {
                            _ if graph[value].scope != scope => captured.push(value),
                            Some(producer) => stack.push((producer, false)),
                            None => {}
                        }
                    }
                }
            }
        }
        Ok(captured)
    }
}
