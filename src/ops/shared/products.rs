//! Finds the products of an activation and a weight matrix, and replaces them with a node that computes
//! `activation × matrix`, whichever side and shape the weight had.

use std::collections::HashSet;

use anyhow::Result;

use super::pass::{LARGE_ELEMENTS, Pass};
use super::{gemm, roles};
use crate::onnx::{
    DataType, Flow, Graph, Node, NodeId, Opset, ScopeId, TensorProto, ValueId, Weight,
};

/// The smallest block.
pub const MIN_CHANNELS: usize = 16;

pub struct Product {
    pub node: NodeId,
    /// The node as the model had it, which may be a Gemm.
    pub origin: NodeId,
    /// Oriented as a right operand: rows are inputs, columns outputs.
    pub weight: Weight,
    pub input: Input,
    output: ValueId,
}

/// Equal for products whose weights multiply the same rows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Input {
    pub activation: ValueId,
    pub scope: ScopeId,
    side: Side,
}

/// Where the weight stands.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Side {
    Right,
    Left,
    /// In a convolution with a kernel of one, and these strides.
    Kernel(Vec<i64>),
}

/// The operators to look in.
pub struct Wanted {
    pub matmul: bool,
    pub gemm: bool,
    pub conv: bool,
}

/// Each selected Gemm that `splits` accepts, with the MatMul made from it.
pub fn split_gemms(
    pass: &mut Pass,
    splits: impl Fn(&Pass, NodeId) -> bool,
) -> Vec<(NodeId, NodeId)> {
    let gemms = pass
        .graph
        .node_ids()
        .filter(|node| pass.graph[*node].standard_op() == "Gemm");
    let gemms: HashSet<NodeId> = gemms.filter(|node| splits(pass, *node)).collect();
    let gemms = pass.select(|_, node| gemms.contains(&node));
    gemms
        .into_iter()
        .filter_map(|node| Some((node, gemm::split(&mut pass.graph, node)?)))
        .collect()
}

pub fn has_weight(pass: &Pass, node: NodeId) -> bool {
    pass.float_weight(node, 1)
        .or(left_weight(pass, node))
        .is_some()
}

/// A constant on the left is often a small table of frequencies, so only a large matrix counts as a weight.
pub fn left_weight(pass: &Pass, node: NodeId) -> Option<Weight> {
    let weight = pass.float_weight(node, 0)?;
    let tensor = weight.tensor(&pass.graph);
    (tensor.element_count() >= LARGE_ELEMENTS && roles::is_matrix(tensor)).then_some(weight)
}

/// The tables that a Gather reads, leaving out the Gathers in `except`.
pub fn embeddings(graph: &Graph, except: &HashSet<NodeId>) -> HashSet<ValueId> {
    let gathers = graph
        .node_ids()
        .filter(|node| graph[*node].standard_op() == "Gather" && !except.contains(node));
    gathers
        .filter_map(|node| Some(graph.weight(graph[node].input(0)?)?.source))
        .collect()
}

/// `lookups` are the Gathers that the op converts too, so that a layer tied to their table can follow.
pub fn find(pass: &mut Pass, wanted: Wanted, lookups: &HashSet<NodeId>) -> Result<Vec<Product>> {
    let plain = pass.select(|graph, node| match graph[node].standard_op() {
        "MatMul" => wanted.matmul,
        op => op == "Conv" && wanted.conv,
    });
    let split = split_gemms(pass, |pass, node| wanted.gemm && has_weight(pass, node));
    let embeddings = embeddings(&pass.graph, lookups);
    let feeds_log = roles::feeds_log(&pass.graph, &Flow::of(&pass.graph));
    let mut products = Vec::new();
    for (origin, node) in plain.into_iter().map(|node| (node, node)).chain(split) {
        let Some(product) = Product::at(pass, origin, node) else {
            continue;
        };
        let (is_on_left, is_kernel) = (
            product.input.side == Side::Left,
            matches!(product.input.side, Side::Kernel(_)),
        );
        let obstacle = match &product.weight.shape(&pass.graph)[..] {
            _ if is_kernel && !is_pointwise(&pass.graph, &product) => {
                Some("not a pointwise convolution")
            }
            [channels, _] if is_kernel && *channels < MIN_CHANNELS => {
                Some("too few input channels to fill a block")
            }
            [] | [_] => Some("a vector"),
            [batch @ .., _, _] if batch.iter().any(|size| *size != 1) => {
                Some("a batch of matrices")
            }
            _ if is_on_left && product.weight.tensor(&pass.graph).dims.len() > 2 => {
                Some("a batch of matrices")
            }
            _ if (is_on_left || is_kernel) && feeds_log[product.output.0] => {
                Some(roles::FILTER_BANK)
            }
            _ if product.weight.transposed && embeddings.contains(&product.weight.source) => {
                Some("tied to an embedding")
            }
            _ => None,
        };
        match obstacle {
            Some(reason) => pass.leave(product.weight.source, reason),
            None => products.push(product),
        }
    }
    if products.iter().any(|product| {
        product.input.side != Side::Right || product.weight.shape(&pass.graph).len() > 2
    }) {
        pass.graph.require_opset(Opset::V11)?;
    }
    Ok(products)
}

fn is_pointwise(graph: &Graph, product: &Product) -> bool {
    let conv = &graph[product.node];
    product.weight.tensor(graph).dims[2..]
        .iter()
        .all(|size| *size == 1)
        && conv.int("group").is_none_or(|groups| groups == 1)
        && conv
            .attribute("pads")
            .is_none_or(|pads| pads.ints.iter().all(|pad| *pad == 0))
}

impl Product {
    fn at(pass: &Pass, origin: NodeId, id: NodeId) -> Option<Self> {
        let node = &pass.graph[id];
        let (weight, side) = match pass.float_weight(id, 1) {
            weight if node.standard_op() == "Conv" => {
                let axes = weight?
                    .tensor(&pass.graph)
                    .dims
                    .len()
                    .checked_sub(2)
                    .filter(|axes| *axes > 0)?;
                let strides = node
                    .attribute("strides")
                    .map_or(vec![1; axes], |strides| strides.ints.clone());
                (
                    weight?.transpose(),
                    Side::Kernel(Some(strides).filter(|strides| strides.len() == axes)?),
                )
            }
            Some(weight) => (weight, Side::Right),
            None => (left_weight(pass, id)?.transpose(), Side::Left),
        };
        let input = Input {
            activation: node.input(usize::from(side == Side::Left))?,
            scope: node.scope,
            side,
        };
        Some(Self {
            node: id,
            origin,
            weight,
            input,
            output: node.output(0)?,
        })
    }

    /// Adds the nodes that turn the activation into the rows which the matrix multiplies, and returns those.
    pub fn rows(&self, graph: &mut Graph) -> ValueId {
        let mut rows = self.input.activation;
        self.replace(graph, |activation| {
            rows = activation;
            Node::new("Identity", [activation])
        });
        graph[self.output].producer = Some(self.node);
        rows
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
            if allows_zero {
                node.with_int("allowzero", 1)
            } else {
                node
            }
        };
        let mut steps = Steps {
            graph,
            output: self.output,
        };
        let (element, activation) = (self.weight.element, self.input.activation);
        let last = if let Side::Kernel(strides) = &self.input.side {
            let (axes, mut picked) = (Vec::from_iter(2..strides.len() as i64 + 2), activation);
            if strides.iter().any(|stride| *stride != 1) {
                let [starts, ends] =
                    [0, i64::MAX].map(|bound| steps.ints(&vec![bound; axes.len()]));
                let inputs = [
                    activation,
                    starts,
                    ends,
                    steps.ints(&axes),
                    steps.ints(strides),
                ];
                picked = steps.add(Node::new("Slice", inputs), element);
            }
            let transpose = |value, order: &[&[i64]]| {
                Node::new("Transpose", [value]).with_ints("perm", &order.concat())
            };
            let channels_last = steps.add(transpose(picked, &[&[0], &axes, &[1]]), element);
            let mut product = steps.add(multiply(channels_last), element);
            if let Some(bias) = steps.graph[self.node].input(2) {
                product = steps.add(Node::new("Add", [product, bias]), element);
            }
            transpose(
                product,
                &[
                    &[0, axes.len() as i64 + 1],
                    &Vec::from_iter(1..=axes.len() as i64),
                ],
            )
        } else if self.input.side == Side::Left {
            // W × X = (Xᵀ × Wᵀ)ᵀ. The rank of X is unknown, so it passes through three dimensions.
            let shape = steps.shape(Node::new("Shape", [activation]));
            let (batch, tail) = (steps.slice(shape, 0, -2), steps.slice(shape, -2, i64::MAX));
            let parts = [
                steps.shape(Node::new("ReduceProd", [batch])),
                tail,
                steps.ints(&[1]),
            ];
            let padded = steps.concat(&parts);
            let stacked_shape = steps.slice(padded, 0, 3);
            let stacked = steps.add(reshape([activation, stacked_shape]), element);
            let swap = |value| Node::new("Transpose", [value]).with_ints("perm", &[0, 2, 1]);
            let flipped = steps.add(swap(stacked), element);
            let product = steps.add(multiply(flipped), element);
            let parts = [
                batch,
                steps.ints(&[columns as i64]),
                steps.slice(tail, 1, 2),
            ];
            reshape([steps.add(swap(product), element), steps.concat(&parts)])
        } else if rank > 2 {
            // The weight's leading ones broadcast into the result.
            let product = steps.add(multiply(activation), element);
            let shape = steps.shape(Node::new("Shape", [product]));
            let parts = [
                steps.ints(&vec![1; rank - 2]),
                steps.slice(shape, -2, i64::MAX),
            ];
            Node::new("Expand", [product, steps.concat(&parts)])
        } else {
            multiply(activation)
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
        self.graph
            .emit(self.graph[self.output].scope, node, &name, element)
    }

    fn shape(&mut self, node: Node) -> ValueId {
        self.add(node, DataType::Int64)
    }

    fn ints(&mut self, values: &[i64]) -> ValueId {
        self.graph
            .derive_initializer(self.output, "_dims", TensorProto::from_ints(values))
    }

    fn slice(&mut self, shape: ValueId, start: i64, end: i64) -> ValueId {
        let inputs = [shape, self.ints(&[start]), self.ints(&[end])];
        self.shape(Node::new("Slice", inputs))
    }

    fn concat(&mut self, parts: &[ValueId]) -> ValueId {
        self.shape(Node::new("Concat", parts.iter().copied()).with_int("axis", 0))
    }
}
