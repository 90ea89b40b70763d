//! What fused attention nodes demand of a decoder's past.

use crate::onnx::{Graph, Node, ValueId};

/// More than lie between a projection and its attention.
const MOST_STEPS: usize = 16;

/// The size of one head, by the name of each input that such a node reads as past keys or values.
pub fn head_sizes(graph: &Graph) -> Vec<(String, i64)> {
    let mut sizes = Vec::new();
    for node in graph.node_ids() {
        let node = &graph[node];
        let past_slots = match node.microsoft_op() {
            "GroupQueryAttention" | "SparseAttention" => [3, 4],
            "MultiHeadAttention" => [6, 7],
            _ => continue,
        };
        let Some(size) = head_size(graph, node) else {
            continue;
        };
        let pasts = past_slots.into_iter().filter_map(|slot| node.input(slot));
        for mut past in pasts {
            // An fp16 model may take its past in float32.
            if let Some(cast) = graph.producer(past).filter(|node| node.op_type() == "Cast") {
                past = cast.input(0).unwrap_or(past);
            }
            if graph[past].is_input {
                sizes.push((graph[past].name.clone(), size));
            }
        }
    }
    sizes
}

fn head_size(graph: &Graph, attention: &Node) -> Option<i64> {
    let mut heads = attention.int("num_heads")?;
    // Without keys of their own, the queries have keys and values packed behind them.
    if attention.input(1).is_none() {
        heads += 2 * attention.int("kv_num_heads")?;
    }
    let width = width_of(graph, attention.input(0)?)?;
    (heads > 0 && width > 0 && width % heads == 0).then(|| width / heads)
}

/// The size of a value's last axis: as the file declares it, or as the layer that makes it has it.
fn width_of(graph: &Graph, mut value: ValueId) -> Option<i64> {
    for _ in 0..MOST_STEPS {
        if let Some(width) = graph.declared_width(value) {
            return Some(width);
        }
        let node = graph.producer(value)?;
        match node.op_type() {
            "MatMul" => return graph.constant(node.input(1)?)?.dims.last().copied(),
            "MatMulNBits" => return node.int("N"),
            "Add" | "Cast" | "RotaryEmbedding" => value = node.input(0)?,
            _ => return None,
        }
    }
    None
}
