//! Empties the nodes that nothing needs any more, for edits that other passes will look at.

use anyhow::Result;

use super::graph::Graph;
use super::order::Order;

impl Graph {
    /// Each keeps its number, but has no operator, inputs or outputs. Constants stay constants.
    pub fn clear_dead_nodes(&mut self) -> Result<()> {
        let is_needed = Order::of(self)?.placed_nodes(self);
        for node in self.node_ids() {
            if is_needed[node.0] || self[node].standard_op() == "Constant" {
                continue;
            }
            self.unread.remove(&node);
            let dead = std::mem::take(&mut self[node]);
            for output in dead.outputs.into_iter().flatten() {
                if self[output].producer == Some(node) {
                    self[output].producer = None;
                }
            }
        }
        Ok(())
    }
}
