//! The nodes that a step could be told to leave alone, for trying them one at a time.

use anyhow::Result;
use indexmap::IndexMap;

use super::roles;
use super::selection::Globs;
use crate::onnx::{Graph, ModelProto};
use crate::ops::{ConfiguredOp, OptionError};

pub struct Candidate {
    pub name: String,
    pub op: String,
    pub weight_bytes: u64,
}

pub fn candidates(model: ModelProto, op: &ConfiguredOp) -> Result<Vec<Candidate>> {
    let graph = Graph::new(model)?;
    let globs = |key: &str| {
        let mut globs: Globs = serde_json::from_value(op.options[key].clone())?;
        globs.allow_unmatched();
        anyhow::Ok((globs.is_empty(), globs.matching_nodes(&graph, key)?))
    };
    let ((_, excluded), (takes_all, listed)) = (globs("exclude")?, globs("only")?);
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

impl ConfiguredOp {
    /// The same op, applied to one node alone.
    pub fn only(&self, node: &str) -> Result<Self, OptionError> {
        let mut options = self.options.clone();
        options["only"] = [pattern_for(node)].into();
        options.get_mut("budget").map(serde_json::Value::take);
        self.kind.configure(options)
    }
}

/// A glob that matches this name and no other.
pub fn pattern_for(name: &str) -> String {
    globset::escape(name).replace('\\', "\\\\")
}
