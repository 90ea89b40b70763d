//! Which Gathers read an embedding table that can bear quantizing.

use std::collections::HashSet;

use anyhow::Result;

use super::pass::Pass;
use crate::analysis::roles::{self, Roles};
use crate::onnx::{Flow, Graph, NodeId, ValueId, Weight};

pub struct Tables<'a> {
    pass: &'a Pass<'a>,
    roles: &'a Roles,
    /// For each value, whether it goes into an attention mask.
    feeds_mask: Vec<bool>,
}

impl<'a> Tables<'a> {
    pub fn new(pass: &'a Pass, flow: &Flow, roles: &'a Roles) -> Self {
        let masks = roles.masks.iter().map(|(_, mask)| *mask);
        Self {
            pass,
            roles,
            feeds_mask: roles.with_sources(&pass.graph, flow, masks),
        }
    }

    /// The table, or the reason to leave it.
    pub fn of(&self, gather: NodeId) -> Result<Result<Weight, &'static str>> {
        let graph = &self.pass.graph;
        let Some(table) = self.pass.float_weight(gather, 0) else {
            return Ok(Err(roles::NOT_CONSTANT));
        };
        let Some(output) = graph[gather].output(0) else {
            return Ok(Err(roles::NOT_CONSTANT));
        };
        if self.roles.exact[output.0] {
            return Ok(Err(roles::EXACT));
        }
        if self.feeds_mask[output.0] && self.has_mask_values(table)? {
            return Ok(Err("a mask"));
        }
        if table.shape(graph).len() < 2 {
            return Ok(Err("a list of single values"));
        }
        Ok(Ok(table))
    }

    /// A learned bias is added to scores as a mask is, and only its values tell it from one.
    pub fn has_mask_values(&self, table: Weight) -> Result<bool> {
        let magnitude = self.pass.magnitude(table.source)?;
        Ok(magnitude.has_non_finite || magnitude.largest >= roles::MASK_MAGNITUDE)
    }
}

/// The tables that a Gather reads, leaving out the Gathers in `except`.
pub fn embeddings(graph: &Graph, except: &HashSet<NodeId>) -> HashSet<ValueId> {
    let mut tables = HashSet::new();
    for node in graph.node_ids() {
        if graph[node].standard_op() == "Gather"
            && !except.contains(&node)
            && let Some(input) = graph[node].input(0)
            && let Some(table) = graph.weight(input)
        {
            tables.insert(table.source);
        }
    }
    tables
}
