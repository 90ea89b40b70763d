//! The nodes that a step could be told to leave alone, for trying them one at a time.

use anyhow::Result;
use indexmap::IndexMap;

use super::roles;
use crate::onnx::Graph;
use crate::ops::registry::ConfiguredOp;

pub struct Candidate {
    pub name: String,
    pub op: String,
    pub weight_bytes: u64,
}

pub fn candidates(model: &[u8], op: &ConfiguredOp) -> Result<Vec<Candidate>> {
    let graph = Graph::decode(model)?;
    let Some(selection) = op.op.selection() else {
        return Ok(Vec::new());
    };
    let globs = |key: &str, globs: &super::selection::Globs| {
        let mut globs = globs.clone();
        globs.allow_unmatched();
        anyhow::Ok((globs.is_empty(), globs.matching_nodes(&graph, key)?))
    };
    let ((_, excluded), (takes_all, listed)) = (
        globs("exclude", selection.exclude)?,
        globs("only", selection.only)?,
    );
    let mut found = IndexMap::new();
    for node in graph
        .node_ids()
        .filter(|node| !excluded[node.0] && (takes_all || listed[node.0]))
    {
        let weights = graph[node]
            .inputs
            .iter()
            .flatten()
            .filter_map(|input| Some(graph.weight(*input)?.tensor(&graph)));
        let matrices =
            weights.filter(|tensor| tensor.element().widens_to_float() && roles::is_matrix(tensor));
        let weight_bytes: u64 = matrices.map(|tensor| tensor.byte_length()).sum();
        let passes_on = matches!(graph[node].standard_op(), "Identity" | "Transpose" | "Cast");
        if weight_bytes > 0 && !passes_on || op.op.changes_without_weights(&graph[node]) {
            let (name, op) = (
                graph.label(node).to_owned(),
                graph[node].op_type().to_owned(),
            );
            found.entry(name.clone()).or_insert(Candidate {
                name,
                op,
                weight_bytes,
            });
        }
    }
    Ok(found.into_values().collect())
}
