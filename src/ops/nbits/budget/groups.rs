//! The groups of nodes that get one precision, because a recipe's patterns cannot tell them apart or
//! because they share a weight.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::unionfind::UnionFind;

use super::knapsack::ByPrecision;
use crate::onnx::Graph;
use crate::ops::nbits::find::WeightUse;
use crate::ops::shared::selection::pattern_for;

#[derive(Default)]
pub struct WeightGroup {
    /// Those that match its nodes.
    pub patterns: BTreeSet<String>,
    pub bytes: ByPrecision<u64>,
    /// The positions of its uses.
    pub uses: Vec<usize>,
}

/// Leaves out the groups whose bits an override states.
pub fn weight_groups(graph: &Graph, uses: &[WeightUse]) -> Vec<WeightGroup> {
    // Each of these maps gives the first use that has a label, a constant, or a form of one.
    let mut by_label = BTreeMap::new();
    let mut by_constant = BTreeMap::new();
    let mut by_form = BTreeMap::new();
    let mut sets = UnionFind::new(uses.len());
    for (index, WeightUse { reader, blocks, .. }) in uses.iter().enumerate() {
        let label = graph.label(reader.origin());
        let first = by_label.entry(label).or_insert(index);
        sets.union(index, *first);
        // The two differ where a lookup shares the blocks of a layer that has a copy of its table.
        for weight in [reader.matrix(), blocks.weight] {
            let first = by_constant.entry(weight.source).or_insert(index);
            sets.union(index, *first);
        }
        by_form.entry(*blocks).or_insert(index);
    }

    let mut groups: BTreeMap<usize, WeightGroup> = BTreeMap::new();
    for (label, index) in by_label {
        let group = groups.entry(sets.find(index)).or_default();
        group.patterns.insert(pattern_for(label));
    }
    for (constant, index) in by_constant {
        let group = groups.entry(sets.find(index)).or_default();
        group.bytes.float += graph.constant_bytes(constant);
    }
    for (blocks, index) in by_form {
        let group = groups.entry(sets.find(index)).or_default();
        group.bytes.base += blocks.bytes_at(graph, blocks.format.bits);
        group.bytes.eight_bits += blocks.bytes_at(graph, 8);
    }
    for index in 0..uses.len() {
        groups.entry(sets.find(index)).or_default().uses.push(index);
    }
    for (index, weight_use) in uses.iter().enumerate() {
        if weight_use.has_stated_bits {
            groups.remove(&sets.find(index));
        }
    }
    groups.into_values().collect()
}
