//! Keeps new names from eating what a conversion saves. They repeat old ones, which some exporters make
//! thousands of bytes long.

use std::collections::HashSet;

use anyhow::Result;

use super::graph::Graph;
use super::ids::{NodeId, ValueId};
use super::visit::each_tensor;

/// Names up to this length always stay as the Python tools write them.
const LONG_NAME: usize = 48;
/// New names may take one byte for this many of the weights'. A value's name is stored at least twice.
const WEIGHT_BYTES_PER_NAME_BYTE: u64 = 64;

/// How many nodes and values a graph had at some time.
#[derive(Clone, Copy)]
pub struct GraphSize {
    nodes: usize,
    values: usize,
}

impl Graph {
    pub fn size(&self) -> GraphSize {
        GraphSize {
            nodes: self.nodes.len(),
            values: self.values.len(),
        }
    }

    /// Numbers the long-named nodes and values that came after `before`, if their names weigh much beside the
    /// weights of the encoded model `source`.
    pub fn shorten_names_since(&mut self, before: GraphSize, source: &[u8]) -> Result<()> {
        let outputs: HashSet<&ValueId> = self
            .scopes
            .iter()
            .flat_map(|scope| &scope.outputs)
            .collect();
        let new_values = self.value_ids().skip(before.values);
        let values: Vec<ValueId> = new_values
            .filter(|value| self[*value].name.len() > LONG_NAME && !outputs.contains(value))
            .collect();
        let new_nodes = self.node_ids().skip(before.nodes);
        let nodes: Vec<NodeId> = new_nodes
            .filter(|node| self[*node].name().len() > LONG_NAME)
            .collect();

        let value_lengths = values.iter().map(|value| self[*value].name.len());
        let name_bytes: usize = value_lengths
            .chain(nodes.iter().map(|node| self[*node].name().len()))
            .sum();
        if name_bytes == 0 {
            return Ok(());
        }
        let mut weight_bytes = 0;
        each_tensor(source, |tensor| weight_bytes += tensor.byte_length())?;
        if name_bytes as u64 * WEIGHT_BYTES_PER_NAME_BYTE <= weight_bytes {
            return Ok(());
        }
        for value in values {
            self.values[value.0].name = self.value_names.fresh("value");
        }
        for node in nodes {
            let name = self.node_names.fresh(self.nodes[node.0].op_type());
            self.nodes[node.0].name = Some(name.into());
        }
        Ok(())
    }
}
