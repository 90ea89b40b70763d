//! Which subgraphs are quantized: the branches of an If, as far as the samples reach them.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::options::Int8Static;
use crate::analysis::operators::{Operator, Property, QdqRule};
use crate::kernels::extremes::Extremes;
use crate::onnx::{Graph, NodeId, Owners, ScopeId, Type, ValueId, Visibility};
use crate::ops::shared::pass::Pass;

/// What calibration saw of each scope.
pub struct SeenScopes {
    watched: HashSet<ScopeId>,
    /// The branches whose activations were all empty.
    untaken: HashSet<ScopeId>,
    /// The Ifs that may give other values than the samples showed. One that only reshapes is not among them.
    half_seen: BTreeSet<NodeId>,
}

impl SeenScopes {
    /// `graph` must still have the opset at which it was calibrated.
    pub fn of(graph: &Graph, extremes: &BTreeMap<ValueId, Extremes>) -> Self {
        let owners = Owners::of(graph);
        let scopes = graph.scope_ids();
        let watched: HashSet<ScopeId> = scopes
            .filter(|scope| owners.visibility(graph, *scope) == Visibility::Whole)
            .collect();

        let mut untaken: HashSet<ScopeId> =
            extremes.keys().map(|value| graph[*value].scope).collect();
        untaken.retain(|scope| *scope != ScopeId::MAIN && watched.contains(scope));
        for (value, seen) in extremes {
            if seen.reach() > 0.0 {
                untaken.remove(&graph[*value].scope);
            }
        }

        let nodes = graph
            .node_ids()
            .filter(|node| computes_floats(graph, *node));
        let computing: HashSet<ScopeId> = nodes.map(|node| graph[node].scope).collect();
        let mut half_seen: BTreeSet<NodeId> = untaken
            .iter()
            .filter_map(|scope| owners.owner(*scope))
            .collect();
        half_seen.retain(|owner| {
            let is_decided = graph[*owner]
                .input(0)
                .is_some_and(|condition| graph.fixed_constant(condition).is_some());
            !is_decided
                && graph[*owner]
                    .bodies
                    .iter()
                    .any(|branch| computing.contains(branch))
        });
        Self {
            watched,
            untaken,
            half_seen,
        }
    }

    /// The results of the Ifs that the samples showed only in part.
    pub fn half_seen_values<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = ValueId> + 'a {
        self.half_seen
            .iter()
            .flat_map(|owner| graph[*owner].outputs.iter().flatten().copied())
    }

    /// The nodes that may be quantized. In a branch that never ran, they are the layers with weights: those are
    /// often shared with the other branch, and would be stored twice.
    pub fn select_nodes(&self, pass: &mut Pass, options: &Int8Static) -> Vec<NodeId> {
        let mut nodes = Vec::new();
        for node in pass.select(|graph, node| options.rule_for(&graph[node]).is_some()) {
            let scope = pass.graph[node].scope;
            if !self.watched.contains(&scope) {
                pass.leave_node(
                    node,
                    "in a loop, or a subgraph that calibration cannot watch",
                );
            } else if !self.untaken.contains(&scope) || has_weight(pass, options, node) {
                nodes.push(node);
            }
        }
        nodes
    }

    pub fn warn_of_untaken(&self, pass: &mut Pass) {
        if let Some(owner) = self.half_seen.first() {
            pass.warn(format!(
                "no calibration sample takes one branch of the If `{}`, so that computes in float, and what follows \
                 has the other branch's ranges; add samples that take it",
                pass.graph.label(*owner)
            ));
        }
    }
}

fn computes_floats(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    let mut outputs = node.outputs.iter().flatten();
    !Operator::of(node).has(Property::Moves)
        && outputs.any(|output| graph[*output].ty == Type::FLOAT && !graph[*output].is_constant())
}

fn has_weight(pass: &Pass, options: &Int8Static, id: NodeId) -> bool {
    let node = &pass.graph[id];
    match options.rule_for(node) {
        Some(QdqRule::Weighted) => pass.float_weight(id, 1).is_some(),
        _ => node.standard_op() == "Gather" && pass.float_weight(id, 0).is_some(),
    }
}
