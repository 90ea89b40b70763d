//! Spells a Gemm out around a MatMul, so that quantizers need to know only MatMul.

use crate::onnx::{DataType, Graph, Node, NodeId, TensorProto, ValueId};

/// Replaces a Gemm with `alpha * MatMul(left, right) + beta * bias`, less the parts that do nothing.
/// Returns the new MatMul, or `None` if the node is malformed or of an unknown type.
pub fn split(graph: &mut Graph, id: NodeId) -> Option<NodeId> {
    let gemm = graph[id].clone();
    let left = gemm.input(0)?;
    let right = gemm.input(1)?;
    let output = gemm.output(0)?;
    let element = graph[output].ty.element()?;
    if !element.widens_to_float() {
        return None;
    }
    let mut builder = GemmBuilder {
        output_name: graph[output].name.clone(),
        graph,
        gemm: &gemm,
        element,
    };

    let left = builder.transpose_if("transA", left);
    let right = builder.transpose_if("transB", right);
    let matmul = Node::new("MatMul", [left, right]).named_after(&gemm, "_MatMul");
    let bias = match gemm.float("beta") {
        Some(0.0) => None,
        _ => gemm.input(2),
    };
    if bias.is_none() && builder.factor("alpha") == 1.0 {
        return Some(graph.add_node(matmul, [output]));
    }

    let product = builder.emit(matmul, "MatMul");
    let last = match bias {
        None => builder.multiply_by("alpha", product),
        Some(bias) => {
            let scaled_product = builder.scale("alpha", product, "scaled_product");
            let scaled_bias = builder.scale("beta", bias, "scaled_bias");
            Node::new("Add", [scaled_product, scaled_bias]).named_after(&gemm, "_Add")
        }
    };
    graph.add_node(last, [output]);
    graph[product].producer
}

/// Adds the nodes that stand in for one Gemm. Their values are named after its output.
struct GemmBuilder<'a> {
    graph: &'a mut Graph,
    gemm: &'a Node,
    output_name: String,
    element: DataType,
}

impl GemmBuilder<'_> {
    fn transpose_if(&mut self, attribute: &str, value: ValueId) -> ValueId {
        if !self.gemm.is_set(attribute) {
            return value;
        }
        let node = Node::new("Transpose", [value]).named_after(self.gemm, &format!("_{attribute}"));
        self.emit(node, attribute)
    }

    fn factor(&self, attribute: &str) -> f32 {
        self.gemm.float(attribute).unwrap_or(1.0)
    }

    fn scale(&mut self, attribute: &str, value: ValueId, suffix: &str) -> ValueId {
        if self.factor(attribute) == 1.0 {
            return value;
        }
        let node = self.multiply_by(attribute, value);
        self.emit(node, suffix)
    }

    fn multiply_by(&mut self, attribute: &str, value: ValueId) -> Node {
        let name = format!("{}_{attribute}", self.output_name);
        let tensor = TensorProto::scalar(self.element, self.factor(attribute));
        let factor = self.graph.add_initializer(self.gemm.scope, &name, tensor);
        Node::new("Mul", [value, factor]).named_after(self.gemm, &format!("_{attribute}"))
    }

    fn emit(&mut self, node: Node, suffix: &str) -> ValueId {
        let name = format!("{}_{suffix}", self.output_name);
        self.graph.emit(self.gemm.scope, node, &name, self.element)
    }
}
