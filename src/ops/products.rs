//! Finds the products of an activation and a weight matrix, and replaces them with a node that computes
//! `activation × matrix`, whichever side and shape the weight had.

use std::collections::HashSet;

use anyhow::Result;

use super::rewrite::{LARGE_ELEMENTS, Rewrite};
use super::{gemm, roles};
use crate::onnx::{DataType, Flow, Graph, Node, NodeId, Opset, TensorProto, ValueId, Weight};

pub struct Product {
    pub node: NodeId,
    /// Oriented as a right operand: rows are inputs, columns outputs.
    pub weight: Weight,
    activation: ValueId,
    output: ValueId,
    is_on_left: bool,
}

/// The selected MatMuls, and those made from the selected Gemms that `splits` accepts.
pub fn matmuls(
    rewrite: &mut Rewrite,
    with_matmul: bool,
    splits: impl Fn(&Rewrite, NodeId) -> bool,
) -> [Vec<NodeId>; 2] {
    let plain = rewrite.select(|graph, node| with_matmul && graph[node].standard_op() == "MatMul");
    let gemms = rewrite.graph.node_ids().filter(|node| rewrite.graph[*node].standard_op() == "Gemm");
    let gemms: HashSet<NodeId> = gemms.filter(|node| splits(rewrite, *node)).collect();
    let gemms = rewrite.select(|_, node| gemms.contains(&node));
    [plain, gemms.into_iter().filter_map(|node| gemm::split(&mut rewrite.graph, node)).collect()]
}

pub fn has_weight(rewrite: &Rewrite, node: NodeId) -> bool {
    rewrite.float_weight(node, 1).or(left_weight(rewrite, node)).is_some()
}

/// A constant on the left is often a small table of frequencies, so only a large matrix counts as a weight.
pub fn left_weight(rewrite: &Rewrite, node: NodeId) -> Option<Weight> {
    let weight = rewrite.float_weight(node, 0)?;
    let tensor = weight.tensor(&rewrite.graph);
    (tensor.element_count() >= LARGE_ELEMENTS && roles::is_matrix(tensor)).then_some(weight)
}

/// The tables that a Gather reads.
pub fn embeddings(graph: &Graph) -> HashSet<ValueId> {
    let gathers = graph.node_ids().filter(|node| graph[*node].standard_op() == "Gather");
    gathers.filter_map(|node| Some(graph.weight(graph[node].input(0)?)?.source)).collect()
}

pub fn find(rewrite: &mut Rewrite, with_matmul: bool, with_gemm: bool) -> Result<Vec<Product>> {
    let [plain, split] = matmuls(rewrite, with_matmul, |rewrite, node| with_gemm && has_weight(rewrite, node));
    let embeddings = embeddings(&rewrite.graph);
    let feeds_log = roles::feeds_log(&rewrite.graph, &Flow::of(&rewrite.graph));
    let mut products = Vec::new();
    for node in plain.into_iter().chain(split) {
        let Some(product) = Product::at(rewrite, node) else { continue };
        let obstacle = match &product.weight.shape(&rewrite.graph)[..] {
            [] | [_] => Some("a vector"),
            [batch @ .., _, _] if batch.iter().any(|size| *size != 1) => Some("a batch of matrices"),
            [_, _, _, ..] if product.is_on_left => Some("a batch of matrices"),
            _ if product.is_on_left && feeds_log[product.output.0] => Some(roles::FILTER_BANK),
            _ if product.weight.transposed && embeddings.contains(&product.weight.source) => {
                Some("tied to an embedding")
            }
            _ => None,
        };
        match obstacle {
            Some(reason) => rewrite.leave(product.weight.source, reason),
            None => products.push(product),
        }
    }
    if products.iter().any(|product| product.is_on_left || product.weight.shape(&rewrite.graph).len() > 2) {
        rewrite.graph.require_opset(Opset::V11)?;
    }
    Ok(products)
}

impl Product {
    fn at(rewrite: &Rewrite, node: NodeId) -> Option<Self> {
        let (weight, side) = match rewrite.float_weight(node, 1) {
            Some(weight) => (weight, 0),
            None => (left_weight(rewrite, node)?.transpose(), 1),
        };
        let (activation, output) = (rewrite.graph[node].input(side)?, rewrite.graph[node].output(0)?);
        Some(Self { node, weight, activation, output, is_on_left: side == 1 })
    }

    /// The matrix's rows and columns.
    pub fn size(&self, graph: &Graph) -> (usize, usize) {
        let shape = self.weight.shape(graph);
        (shape[shape.len() - 2], shape[shape.len() - 1])
    }

    /// `multiply` makes the new node, given its activation.
    pub fn replace(&self, graph: &mut Graph, multiply: impl FnOnce(ValueId) -> Node) {
        let (rank, (_, columns)) = (self.weight.shape(graph).len(), self.size(graph));
        let allows_zero = graph.opset("ai.onnx") >= Some(14);
        let reshape = |inputs: [ValueId; 2]| {
            let node = Node::new("Reshape", inputs);
            if allows_zero { node.with_int("allowzero", 1) } else { node }
        };
        let mut steps = Steps { graph, output: self.output };
        let element = self.weight.element;
        let last = if self.is_on_left {
            // W × X = (Xᵀ × Wᵀ)ᵀ. The rank of X is unknown, so it passes through three dimensions.
            let shape = steps.shape(Node::new("Shape", [self.activation]));
            let (batch, tail) = (steps.slice(shape, 0, -2), steps.slice(shape, -2, i64::MAX));
            let parts = [steps.shape(Node::new("ReduceProd", [batch])), tail, steps.ints(&[1])];
            let padded = steps.concat(&parts);
            let stacked_shape = steps.slice(padded, 0, 3);
            let stacked = steps.add(reshape([self.activation, stacked_shape]), element);
            let swap = |value| Node::new("Transpose", [value]).with_ints("perm", &[0, 2, 1]);
            let flipped = steps.add(swap(stacked), element);
            let product = steps.add(multiply(flipped), element);
            let parts = [batch, steps.ints(&[columns as i64]), steps.slice(tail, 1, 2)];
            reshape([steps.add(swap(product), element), steps.concat(&parts)])
        } else if rank > 2 {
            // The weight's leading ones broadcast into the result.
            let product = steps.add(multiply(self.activation), element);
            let shape = steps.shape(Node::new("Shape", [product]));
            let parts = [steps.ints(&vec![1; rank - 2]), steps.slice(shape, -2, i64::MAX)];
            Node::new("Expand", [product, steps.concat(&parts)])
        } else {
            multiply(self.activation)
        };
        graph.add_node(last, [self.output]);
    }
}

/// Adds the nodes that lead up to `output`.
struct Steps<'a> {
    graph: &'a mut Graph,
    output: ValueId,
}

impl Steps<'_> {
    fn add(&mut self, node: Node, element: DataType) -> ValueId {
        let name = format!("{}_{}", self.graph[self.output].name, node.op_type());
        self.graph.emit(self.graph[self.output].scope, node, &name, element)
    }

    fn shape(&mut self, node: Node) -> ValueId {
        self.add(node, DataType::Int64)
    }

    fn ints(&mut self, values: &[i64]) -> ValueId {
        self.graph.derive_initializer(self.output, "_dims", TensorProto::from_ints(values))
    }

    fn slice(&mut self, shape: ValueId, start: i64, end: i64) -> ValueId {
        let inputs = [shape, self.ints(&[start]), self.ints(&[end])];
        self.shape(Node::new("Slice", inputs))
    }

    fn concat(&mut self, parts: &[ValueId]) -> ValueId {
        self.shape(Node::new("Concat", parts.iter().copied()).with_int("axis", 0))
    }
}
