//! What fused attention nodes demand of a decoder's past.

use crate::onnx::{Graph, Node, ValueId};

/// More than lie between a projection and its attention.
const MOST_STEPS: usize = 16;

/// The size of one head, for each input that such a node reads as past keys or values.
pub fn head_sizes(graph: &Graph) -> Vec<(ValueId, i64)> {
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
        sizes.extend(
            pasts
                .filter(|past| graph[*past].is_input)
                .map(|past| (past, size)),
        );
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
