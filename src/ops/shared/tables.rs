//! Which Gathers read an embedding table that can bear quantizing.

use anyhow::Result;

use super::pass::Pass;
use super::roles::{self, Roles};
use crate::onnx::{Flow, NodeId, Weight};

pub struct Tables<'a> {
    pass: &'a Pass<'a>,
    roles: &'a Roles,
    in_mask: Vec<bool>,
}

impl<'a> Tables<'a> {
    pub fn new(pass: &'a Pass, flow: &Flow, roles: &'a Roles) -> Self {
        let in_mask =
            roles.with_sources(&pass.graph, flow, roles.masks.iter().map(|(_, mask)| *mask));
        Self {
            pass,
            roles,
            in_mask,
        }
    }

    /// The table, or the reason to leave it.
    pub fn of(&self, gather: NodeId) -> Result<Result<Weight, &'static str>> {
        let graph = &self.pass.graph;
        let Some((table, output)) = self
            .pass
            .float_weight(gather, 0)
            .zip(graph[gather].output(0))
        else {
            return Ok(Err(roles::NOT_CONSTANT));
        };
        let is_mask = || {
            let magnitude = self.pass.magnitude(table.source)?;
            anyhow::Ok(magnitude.has_non_finite || magnitude.largest >= roles::MASK_MAGNITUDE)
        };
        Ok(match () {
            _ if self.roles.exact[output.0] => Err(roles::EXACT),
            _ if self.in_mask[output.0] && is_mask()? => Err("a mask"),
            _ if table.shape(graph).len() < 2 => Err("a list of single values"),
            _ => Ok(table),
        })
    }
}
