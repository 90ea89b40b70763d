//! ONNX Runtime's CPU provider computes most half-precision nodes in float32, and skips the rounding between two
//! of them. A value that would overflow on a GPU then goes unseen.

use anyhow::Result;

use crate::onnx::{DataType, Graph, Node, NodeId, Type};

/// The model with every half-precision result really rounded, as long as it runs without optimizations. `None` if
/// it computes nothing in half precision.
pub fn with_rounded_halves(model: &[u8]) -> Result<Option<Vec<u8>>> {
    let mut graph = Graph::decode(model)?;
    let mut has_halves = false;
    for node in graph.node_ids() {
        if graph[node].standard_op() == "Constant" || !graph[node].bodies.is_empty() {
            continue;
        }
        for index in 0..graph[node].outputs.len() {
            has_halves |= round_output(&mut graph, node, index);
        }
    }
    if !has_halves {
        return Ok(None);
    }
    Ok(Some(graph.encode()?))
}

/// The runtime merges Casts, and widens a lone node between two. It leaves a pair of Identity nodes in half.
fn round_output(graph: &mut Graph, node: NodeId, index: usize) -> bool {
    let Some(output) = graph[node].output(index) else {
        return false;
    };
    if graph[output].ty != Type::Tensor(DataType::Float16) {
        return false;
    }
    let scope = graph[output].scope;
    let name = format!("{}_unrounded", graph[output].name);
    let unrounded = graph.add_value(scope, &name, DataType::Float16);
    graph[unrounded].producer = Some(node);
    graph[node].outputs[index] = Some(unrounded);

    let copy = graph.emit(
        scope,
        Node::new("Identity", [unrounded]),
        &name,
        DataType::Float16,
    );
    graph.add_node(Node::new("Identity", [copy]), [output]);
    true
}
