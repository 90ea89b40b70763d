//! Finds the products whose weights can be quantized, and says why the others stay.

use std::collections::HashSet;

use anyhow::Result;

use super::product::{Product, ProductInput, WeightSide};
use crate::analysis::roles;
use crate::onnx::{Graph, NodeId, Opset, ValueId, Weight};
use crate::ops::shared::fragile::FragileLayers;
use crate::ops::shared::gemm;
use crate::ops::shared::pass::{LARGE_ELEMENTS, Pass};
use crate::ops::shared::tables::embeddings;

/// The smallest block.
pub const MIN_CHANNELS: usize = 16;

/// The operators in which to look for products.
#[derive(Clone, Copy)]
pub struct ProductOperators {
    pub matmul: bool,
    pub gemm: bool,
    pub conv: bool,
}

/// `lookups` are the Gathers that the op converts too, so that a layer tied to their table can follow.
pub fn find(
    pass: &mut Pass,
    operators: ProductOperators,
    lookups: &HashSet<NodeId>,
) -> Result<Vec<Product>> {
    let nodes = pass.select(|graph, node| match graph[node].standard_op() {
        "MatMul" => operators.matmul,
        "Conv" => operators.conv,
        _ => false,
    });
    let gemms = split_gemms(pass, |pass, node| operators.gemm && has_weight(pass, node));
    let mut found = Vec::new();
    for node in nodes {
        found.push(product_at(pass, node, node));
    }
    for (gemm, matmul) in gemms {
        found.push(product_at(pass, gemm, matmul));
    }

    let mut embeddings = embeddings(&pass.graph, lookups);
    embeddings.extend(pass.unfolded_tables());
    let fragile = FragileLayers::of(pass)?;
    let mut products = Vec::new();
    for product in found.into_iter().flatten() {
        match reason_to_leave(&pass.graph, &product, &embeddings, &fragile) {
            Some(reason) => pass.leave(product.weight.source, reason),
            None => products.push(product),
        }
    }
    // The nodes that rearrange the activation are written in the forms of this opset.
    if products.iter().any(|found| !found.is_plain(&pass.graph)) {
        pass.graph.require_opset(Opset::V11)?;
    }
    Ok(products)
}

/// Spells out each selected Gemm that `should_split` accepts, and returns it with its new MatMul.
pub fn split_gemms(
    pass: &mut Pass,
    should_split: impl Fn(&Pass, NodeId) -> bool,
) -> Vec<(NodeId, NodeId)> {
    let mut wanted = HashSet::new();
    for node in pass.graph.node_ids() {
        if pass.graph[node].standard_op() == "Gemm" && should_split(pass, node) {
            wanted.insert(node);
        }
    }
    let mut split = Vec::new();
    for gemm in pass.select(|_, node| wanted.contains(&node)) {
        if let Some(matmul) = gemm::split(&mut pass.graph, gemm) {
            split.push((gemm, matmul));
        }
    }
    split
}

pub fn has_weight(pass: &Pass, node: NodeId) -> bool {
    pass.float_weight(node, 1).is_some() || left_weight(pass, node).is_some()
}

/// A constant on the left is often a small table of frequencies, so only a large matrix counts as a weight.
pub fn left_weight(pass: &Pass, node: NodeId) -> Option<Weight> {
    let weight = pass.float_weight(node, 0)?;
    let tensor = weight.tensor(&pass.graph);
    if tensor.element_count() < LARGE_ELEMENTS || !roles::is_matrix(tensor) {
        return None;
    }
    Some(weight)
}

/// `None` if the node has no weight, or is malformed.
fn product_at(pass: &Pass, origin: NodeId, id: NodeId) -> Option<Product> {
    let node = &pass.graph[id];
    let (weight, side) = if node.standard_op() == "Conv" {
        let kernel = pass.float_weight(id, 1)?;
        let strides = strides_of(&pass.graph, id, kernel)?;
        (kernel.transpose(), WeightSide::Kernel { strides })
    } else if let Some(weight) = pass.float_weight(id, 1) {
        (weight, WeightSide::Right)
    } else {
        (left_weight(pass, id)?.transpose(), WeightSide::Left)
    };
    let activation_slot = if side == WeightSide::Left { 1 } else { 0 };
    Some(Product {
        node: id,
        origin,
        weight,
        input: ProductInput {
            activation: node.input(activation_slot)?,
            scope: node.scope,
            side,
        },
        output: node.output(0)?,
    })
}

/// One stride for each spatial axis of the kernel. `None` if the node is malformed.
fn strides_of(graph: &Graph, conv: NodeId, kernel: Weight) -> Option<Vec<i64>> {
    let rank = kernel.tensor(graph).dims.len();
    if rank < 3 {
        return None;
    }
    match graph[conv].attribute("strides") {
        None => Some(vec![1; rank - 2]),
        Some(strides) if strides.ints.len() == rank - 2 => Some(strides.ints.clone()),
        Some(_) => None,
    }
}

fn reason_to_leave(
    graph: &Graph,
    product: &Product,
    embeddings: &HashSet<ValueId>,
    fragile: &FragileLayers,
) -> Option<&'static str> {
    if let Some(reason) = unfit_shape(graph, product) {
        return Some(reason);
    }
    if let Some(reason) = fragile.reason_to_leave(product.output) {
        return Some(reason);
    }
    // The table would stay in float beside the codes, and the file would grow.
    if product.weight.transposed && embeddings.contains(&product.weight.source) {
        return Some("tied to an embedding");
    }
    None
}

/// Why the weight cannot be read as one matrix, if it cannot.
fn unfit_shape(graph: &Graph, product: &Product) -> Option<&'static str> {
    if let WeightSide::Kernel { .. } = product.input.side {
        if !is_pointwise(graph, product) {
            return Some("not a pointwise convolution");
        }
        if product.input_channels(graph) < MIN_CHANNELS {
            return Some("too few input channels to fill a block");
        }
        return None;
    }
    let [batch @ .., _, _] = &product.weight.tensor(graph).dims[..] else {
        return Some("a vector");
    };
    // On the right, leading axes of size one only broadcast into the result.
    let is_batch = if product.input.side == WeightSide::Left {
        !batch.is_empty()
    } else {
        batch.iter().any(|size| *size != 1)
    };
    if is_batch {
        return Some("a batch of matrices");
    }
    None
}

fn is_pointwise(graph: &Graph, product: &Product) -> bool {
    let conv = &graph[product.node];
    let window = &product.weight.tensor(graph).dims[2..];
    let is_grouped = conv.int("group").is_some_and(|groups| groups != 1);
    let is_padded = conv
        .attribute("pads")
        .is_some_and(|pads| pads.ints.iter().any(|pad| *pad != 0));
    window.iter().all(|size| *size == 1) && !is_grouped && !is_padded
}
