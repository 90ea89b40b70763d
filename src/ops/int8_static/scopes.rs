//! Which subgraphs are quantized: the branches of an If, as far as the samples reach them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::options::Int8Static;
use crate::analysis::operators::QdqRule;
use crate::onnx::{NodeId, Owners, ScopeId, ValueId, Visibility};
use crate::ops::shared::pass::Pass;
use crate::tensors::ValueRange;

/// The nodes that may be quantized. In a branch that never ran, they are the layers with weights: those are often
/// shared with the other branch, and would be stored twice.
pub fn select_nodes(
    pass: &mut Pass,
    options: &Int8Static,
    ranges: &BTreeMap<ValueId, ValueRange>,
) -> Vec<NodeId> {
    let owners = Owners::of(&pass.graph);
    let mut ran: HashSet<ScopeId> = ranges
        .keys()
        .map(|value| pass.graph[*value].scope)
        .collect();
    ran.insert(ScopeId::MAIN);

    let mut nodes = Vec::new();
    let mut half_calibrated = BTreeSet::new();
    for node in pass.select(|graph, node| options.rule_for(&graph[node]).is_some()) {
        let scope = pass.graph[node].scope;
        if owners.visibility(&pass.graph, scope) != Visibility::Whole {
            pass.leave_node(
                node,
                "in a loop, or a subgraph that calibration cannot watch",
            );
        } else if ran.contains(&scope) {
            nodes.push(node);
        } else if has_weight(pass, options, node) {
            nodes.push(node);
            half_calibrated.extend(owners.owner(scope));
        }
    }
    if let Some(owner) = half_calibrated.first() {
        pass.warn(format!(
            "no calibration sample takes one branch of the If `{}`, so its layers get 8-bit weights but compute in \
             float; add samples that take it",
            pass.graph.label(*owner)
        ));
    }
    nodes
}

fn has_weight(pass: &Pass, options: &Int8Static, id: NodeId) -> bool {
    let node = &pass.graph[id];
    match options.rule_for(node) {
        Some(QdqRule::Weighted) => pass.float_weight(id, 1).is_some(),
        _ => node.standard_op() == "Gather" && pass.float_weight(id, 0).is_some(),
    }
}
