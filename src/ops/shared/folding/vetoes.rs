//! Passes the veto of a node back to the nodes that compute its weights.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::plan::FoldPlan;
use crate::onnx::{Graph, NodeId, ValueId};
use crate::ops::shared::ways::raise;

/// A vetoed reader of a weight. Where the ways of several meet, the last one gives the reason.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ReaderVeto {
    position: usize,
    reason: &'static str,
}

/// Returns for each group whether the recipe keeps a node that computes one of its weights: by name,
/// or for a reader in this group or an earlier one.
pub fn pass_vetoes_back(
    graph: &Graph,
    plan: &FoldPlan,
    vetoes: &mut [Option<&'static str>],
) -> Vec<bool> {
    let mut reasons = Vec::new();
    let mut vetoing_groups = Vec::new();
    for (index, group) in plan.groups.iter().enumerate() {
        for read in group.weight_reads() {
            if let Some(reason) = vetoes[read.reader.0] {
                let position = reasons.len();
                reasons.push((read.weight, ReaderVeto { position, reason }));
                vetoing_groups.push((read.weight, Reverse(index)));
            }
        }
    }

    let first_groups = by_producer(graph, plan.ways.spread_back(vetoing_groups));
    let vetoed_since = plan.ways.spread_forward(|value| {
        let node = graph[value].producer?;
        match vetoes[node.0] {
            Some(_) => Some(Reverse(0)),
            None => first_groups.get(&node).copied(),
        }
    });
    for (node, veto) in by_producer(graph, plan.ways.spread_back(reasons)) {
        vetoes[node.0] = Some(veto.reason);
    }

    let mut has_veto = Vec::new();
    for (index, group) in plan.groups.iter().enumerate() {
        let reads = group.weight_reads();
        let mut since = reads.filter_map(|read| vetoed_since.get(&read.weight));
        has_veto.push(since.any(|Reverse(first)| *first <= index));
    }
    has_veto
}

/// For each node, the greatest mark of its results.
fn by_producer<Mark: Ord + Copy>(
    graph: &Graph,
    marks: HashMap<ValueId, Mark>,
) -> HashMap<NodeId, Mark> {
    let mut by_node = HashMap::new();
    for (value, mark) in marks {
        if let Some(node) = graph[value].producer {
            raise(&mut by_node, node, mark);
        }
    }
    by_node
}
