//! A voice draws random numbers, so that no two of its runs agree. Seeds make a measurement of it repeatable.

use anyhow::Result;

use crate::onnx::Graph;

const RANDOM_OPS: [&str; 6] = [
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
];

/// The model with its noise still on, but drawn from `seed`. `None` if it draws none.
pub fn with_seeded_noise(model: &[u8], seed: u8) -> Result<Option<Vec<u8>>> {
    let mut graph = Graph::decode(model)?;
    let mut count = 0;
    for node in graph.node_ids() {
        if RANDOM_OPS.contains(&graph[node].standard_op()) {
            count += 1;
            // The runtime's generator starts alike for neighbouring seeds, so they lie far apart.
            let spread = (count * 256 + u32::from(seed)).wrapping_mul(0x9e37_79b1) >> 8;
            graph[node].set_float("seed", spread as f32);
        }
    }
    if count == 0 {
        return Ok(None);
    }
    Ok(Some(graph.encode()?))
}
