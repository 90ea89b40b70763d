//! A set of the places that read values, with one flag for each place in the graph.

use crate::onnx::{Graph, Slot};

/// It knows only the slots that the graph had when the set was made.
pub struct SlotSet {
    /// Where the flags for each node's inputs start.
    node_starts: Vec<usize>,
    /// Where the flags for each scope's outputs start.
    scope_starts: Vec<usize>,
    flags: Vec<bool>,
}

impl SlotSet {
    pub fn empty(graph: &Graph) -> Self {
        let mut count = 0;
        let mut node_starts = Vec::new();
        for node in graph.node_ids() {
            node_starts.push(count);
            count += graph[node].inputs.len();
        }
        let mut scope_starts = Vec::new();
        for scope in graph.scope_ids() {
            scope_starts.push(count);
            count += graph[scope].outputs.len();
        }
        Self {
            node_starts,
            scope_starts,
            flags: vec![false; count],
        }
    }

    pub fn insert(&mut self, slot: Slot) {
        let position = self.position(slot);
        self.flags[position] = true;
    }

    pub fn contains(&self, slot: Slot) -> bool {
        self.flags[self.position(slot)]
    }

    fn position(&self, slot: Slot) -> usize {
        match slot {
            Slot::Input(node, index) => self.node_starts[node.0] + index,
            Slot::Output(scope, index) => self.scope_starts[scope.0] + index,
        }
    }
}
