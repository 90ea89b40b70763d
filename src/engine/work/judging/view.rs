//! Makes two models comparable number by number.

use anyhow::Result;

use crate::analysis::outputs::OutputRoles;
use crate::onnx::{Graph, ScopeId};
use crate::runtime::with_seeded_noise;

const SEED: u8 = 0;

/// The model with its noise drawn from a fixed seed, and with the stand-ins for some outputs as further outputs.
pub fn comparable(model: &[u8], roles: &OutputRoles) -> Result<Vec<u8>> {
    let model = with_seeded_noise(model, SEED)?.unwrap_or_else(|| model.to_vec());
    if roles.stand_ins.is_empty() {
        return Ok(model);
    }
    let mut graph = Graph::decode(&model)?;
    for value in graph.value_ids() {
        if graph[value].scope == ScopeId::MAIN && roles.stand_ins.contains(&graph[value].name) {
            graph.add_output(ScopeId::MAIN, value);
        }
    }
    graph.encode()
}

pub fn draws_noise(model: &[u8]) -> Result<bool> {
    Ok(with_seeded_noise(model, SEED)?.is_some())
}
