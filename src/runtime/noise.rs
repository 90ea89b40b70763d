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
    with_seeds(model, |number, _| number * 256 + u32::from(seed))
}

/// The same for a part of a model: a node draws the same noise in any part that has it.
pub fn with_noise_by_name(model: &[u8]) -> Result<Option<Vec<u8>>> {
    with_seeds(model, |_, output| {
        let [a, b, c, d, ..] = *blake3::hash(output.as_bytes()).as_bytes();
        u32::from_le_bytes([a, b, c, d])
    })
}

/// `seed_of` gets a random node's number, from 1, and the name of its output.
fn with_seeds(model: &[u8], seed_of: impl Fn(u32, &str) -> u32) -> Result<Option<Vec<u8>>> {
    let mut graph = Graph::decode(model)?;
    let mut count = 0;
    for node in graph.node_ids() {
        if RANDOM_OPS.contains(&graph[node].standard_op()) {
            count += 1;
            let output = graph[node].output(0).map_or("", |value| &graph[value].name);
            // The runtime's generator starts alike for neighbouring seeds, so they lie far apart.
            let spread = seed_of(count, output).wrapping_mul(0x9e37_79b1) >> 8;
            graph[node].set_float("seed", spread as f32);
        }
    }
    if count == 0 {
        return Ok(None);
    }
    Ok(Some(graph.encode()?))
}
