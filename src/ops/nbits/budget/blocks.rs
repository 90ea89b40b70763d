//! Cuts a deep model into residual blocks, inside which the errors of weights can be compared cheaply.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use super::groups::WeightGroup;
use crate::onnx::{Graph, NodeId, ScopeId, ValueId};
use crate::ops::nbits::find::{WeightReader, WeightUse};
use crate::ops::nbits::residual::Residual;

/// With no more groups than this, each is followed to the outputs.
const FEW_GROUPS: usize = 24;

/// The nodes that lie between one residual sum and the next. The numbers are positions of groups.
#[derive(Default)]
pub struct ResidualBlock {
    /// `None` for the nodes after the last sum.
    pub sum: Option<ValueId>,
    /// Those whose nodes are all in this block, and lead to its sum.
    pub inner_groups: Vec<usize>,
    /// The others that start here.
    pub open_groups: Vec<usize>,
}

/// In the order in which they run.
pub fn residual_blocks(
    graph: &Graph,
    uses: &[WeightUse],
    groups: &[WeightGroup],
) -> Vec<ResidualBlock> {
    let mut blocks = Vec::new();
    let mut block_of = HashMap::new();
    if groups.len() > FEW_GROUPS {
        for sum in residual_sums(graph, uses) {
            if claim_nodes(graph, sum, blocks.len(), &mut block_of) {
                blocks.push(ResidualBlock {
                    sum: Some(sum),
                    ..ResidualBlock::default()
                });
            }
        }
    }
    let last = blocks.len();
    blocks.push(ResidualBlock::default());

    for (index, group) in groups.iter().enumerate() {
        let mut places = BTreeSet::new();
        let mut has_only_products = true;
        for reader in group.uses.iter().map(|position| &uses[*position].reader) {
            let node = reader.node();
            let is_in_main = graph[node].scope == ScopeId::MAIN;
            has_only_products &= is_in_main && matches!(reader, WeightReader::Product(_));
            // Any block may have the If or the Loop around a subgraph.
            let fallback = if is_in_main { last } else { 0 };
            places.insert(block_of.get(&node).copied().unwrap_or(fallback));
        }
        let first = places.first().copied().unwrap_or(last);
        if has_only_products && places.len() == 1 && first != last {
            blocks[first].inner_groups.push(index);
        } else {
            blocks[first].open_groups.push(index);
        }
    }
    blocks
}

fn residual_sums(graph: &Graph, uses: &[WeightUse]) -> BTreeSet<ValueId> {
    let readers = graph.uses();
    let mut sums = BTreeSet::new();
    for weight_use in uses {
        if let WeightReader::Product(product) = &weight_use.reader
            && product.input.scope == ScopeId::MAIN
            && let Some(residual) = Residual::of(graph, &readers, product)
        {
            sums.insert(residual.sum);
        }
    }
    sums
}

/// Gives `block` the nodes before `sum` that have none yet. Returns whether there were any.
fn claim_nodes(
    graph: &Graph,
    sum: ValueId,
    block: usize,
    block_of: &mut HashMap<NodeId, usize>,
) -> bool {
    let claimed_before = block_of.len();
    let mut waiting = vec![sum];
    while let Some(value) = waiting.pop() {
        if let Some(node) = graph[value].producer
            && let Entry::Vacant(entry) = block_of.entry(node)
        {
            entry.insert(block);
            waiting.extend(graph[node].inputs.iter().flatten());
        }
    }
    block_of.len() > claimed_before
}
