//! The nodes that a step could be told to leave alone, for trying them one at a time.

use anyhow::Result;
use indexmap::IndexMap;

use super::folding::FoldPlan;
use super::selection::{Aliases, Globs};
use crate::analysis::operators::{Operator, Property};
use crate::analysis::roles;
use crate::onnx::{Graph, NodeId};
use crate::ops::op::Op;

pub struct Candidate {
    pub name: String,
    /// The first that has the name, in the graph that the model decodes to.
    pub node: NodeId,
    pub op: String,
    pub weight_bytes: u64,
}

/// In the model's order. Nodes with the same name count as one, since a pattern cannot tell them apart.
pub fn candidates(model: &[u8], op: &dyn Op) -> Result<Vec<Candidate>> {
    let graph = Graph::decode(model)?;
    let Some(selection) = op.selection() else {
        return Ok(Vec::new());
    };
    let plan = FoldPlan::of(&graph);
    let aliases = plan.aliases(&graph);
    let folded_bytes = plan.weight_bytes();
    let computes_weight = plan.nodes_on_the_way(&graph);
    let is_excluded = matching_nodes(&graph, &aliases, selection.exclude, "exclude")?;
    let is_listed = matching_nodes(&graph, &aliases, selection.only, "only")?;
    let mut found = IndexMap::new();
    for node in graph.node_ids() {
        let is_selected = selection.only.is_empty() || is_listed[node.0];
        if is_excluded[node.0] || !is_selected || computes_weight.contains(&node) {
            continue;
        }
        let weight_bytes = matrix_bytes(&graph, node) + folded_bytes.get(&node).unwrap_or(&0);
        let passes_weight_on = Operator::of(&graph[node]).has(Property::PassesWeight);
        let uses_weight = weight_bytes > 0 && !passes_weight_on;
        if uses_weight || op.changes_without_weights(&graph[node]) {
            let name = graph.label(node);
            found.entry(name).or_insert(Candidate {
                name: name.to_owned(),
                node,
                op: graph[node].op_type().to_owned(),
                weight_bytes,
            });
        }
    }
    Ok(found.into_values().collect())
}

/// A pattern that matches nothing is for the step itself to report.
fn matching_nodes(graph: &Graph, aliases: &Aliases, globs: &Globs, key: &str) -> Result<Vec<bool>> {
    let mut globs = globs.clone();
    globs.allow_unmatched();
    globs.matching_nodes(graph, aliases, key)
}

/// The size of the float matrices that a node reads.
fn matrix_bytes(graph: &Graph, node: NodeId) -> u64 {
    graph
        .weights_of(node)
        .map(|weight| weight.tensor(graph))
        .filter(|tensor| tensor.element().widens_to_float() && roles::is_matrix(tensor))
        .map(|tensor| tensor.byte_length())
        .sum()
}
