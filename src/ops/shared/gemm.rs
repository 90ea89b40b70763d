//! Spells a Gemm out around a MatMul, so that quantizers need to know only MatMul.

use crate::onnx::{Graph, Node, NodeId, TensorProto, ValueId};

/// Returns the new MatMul, or `None` if the node is malformed or of an unknown type.
pub fn split(graph: &mut Graph, id: NodeId) -> Option<NodeId> {
    let gemm = graph[id].clone();
    let (left, right, output) = (gemm.input(0)?, gemm.input(1)?, gemm.output(0)?);
    let element = graph[output]
        .ty
        .element()
        .filter(|element| element.widens_to_float())?;
    let (scope, name) = (gemm.scope, graph[output].name.clone());
    let mut operand = |value: ValueId, flag: &str| {
        if gemm.int(flag).unwrap_or(0) == 0 {
            return value;
        }
        let transpose = Node::new("Transpose", [value]).named_after(&gemm, &format!("_{flag}"));
        graph.emit(scope, transpose, &format!("{name}_{flag}"), element)
    };
    let mut last = Node::new(
        "MatMul",
        [operand(left, "transA"), operand(right, "transB")],
    )
    .named_after(&gemm, "_MatMul");

    let scaled = |graph: &mut Graph, value: ValueId, factor: &str| {
        let tensor =
            TensorProto::scalar(element, gemm.float(factor).filter(|factor| *factor != 1.0)?);
        let constant = graph.add_initializer(scope, &format!("{name}_{factor}"), tensor);
        Some(Node::new("Mul", [value, constant]).named_after(&gemm, &format!("_{factor}")))
    };
    let bias = gemm.input(2).filter(|_| gemm.float("beta") != Some(0.0));
    if bias.is_none() && gemm.float("alpha").is_none_or(|alpha| alpha == 1.0) {
        return Some(graph.add_node(last, [output]));
    }
    let mut product = graph.add_value(scope, &format!("{name}_MatMul"), element);
    let matmul = graph.add_node(last, [product]);
    let alpha = scaled(graph, product, "alpha");
    last = match bias {
        None => alpha?,
        Some(mut bias) => {
            if let Some(node) = alpha {
                product = graph.emit(scope, node, &format!("{name}_scaled_product"), element);
            }
            if let Some(node) = scaled(graph, bias, "beta") {
                bias = graph.emit(scope, node, &format!("{name}_scaled_bias"), element);
            }
            Node::new("Add", [product, bias]).named_after(&gemm, "_Add")
        }
    };
    graph.add_node(last, [output]);
    Some(matmul)
}
