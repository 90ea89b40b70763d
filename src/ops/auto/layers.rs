//! The layers that a plan converts, and that can be taken back one by one.

use anyhow::Result;
use indexmap::IndexMap;

use super::chain::ChainBuilder;
use super::plan::{Fallback, PlainOp, Plan, Stage};
use crate::onnx::{Graph, Node};
use crate::ops::int8_static::{is_layer, reads_probabilities};
use crate::ops::shared::candidates::candidates;
use crate::ops::shared::pass::LARGE_ELEMENTS;

#[derive(Clone)]
pub struct MixedLayer {
    pub name: String,
    pub is_convolution: bool,
    pub weight_bytes: u64,
}

/// Layers of one kind follow each other, since a fault often lies in the same place of every block.
pub fn converted_by(
    builder: &ChainBuilder,
    plan: &Plan,
    fallback: Fallback,
) -> Result<Vec<MixedLayer>> {
    let model = builder.optimized(plan)?.model;
    let graph = Graph::decode(&model)?;
    let mut by_kind: IndexMap<_, IndexMap<String, MixedLayer>> = IndexMap::new();
    for stage in plan
        .varied_stages()
        .into_iter()
        .filter(|stage| stage.op.fallback() == Some(fallback))
    {
        let kept_layers = plan.layers_kept_from(stage.op);
        let Some(stage) = builder.with_selection(stage, &model, &kept_layers)? else {
            continue;
        };
        for candidate in candidates(&model, stage.op.configure(&stage.options)?.as_ref())? {
            let node = &graph[candidate.node];
            if takes(&stage, &graph, node, candidate.weight_bytes) {
                let fed_by = node
                    .input(0)
                    .and_then(|input| graph.producer(input))
                    .map(Node::op_type);
                let layer = MixedLayer {
                    name: candidate.name.clone(),
                    is_convolution: candidate.op.contains("Conv"),
                    weight_bytes: candidate.weight_bytes,
                };
                let kind = (candidate.op, candidate.weight_bytes, fed_by);
                by_kind
                    .entry(kind)
                    .or_default()
                    .insert(candidate.name, layer);
            }
        }
    }
    Ok(by_kind
        .into_values()
        .flat_map(IndexMap::into_values)
        .collect())
}

fn takes(stage: &Stage, graph: &Graph, node: &Node, weight_bytes: u64) -> bool {
    let op = match node.op_type() {
        "Einsum" => "MatMul",
        op => op,
    };
    let ops = stage.options.get("ops").and_then(|ops| ops.as_array());
    let is_listed = ops.is_none_or(|ops| ops.iter().any(|listed| listed == op));
    is_listed
        && match stage.op {
            PlainOp::Static => {
                (is_layer(node) || node.op_type() == "Einsum") && !reads_probabilities(graph, node)
            }
            PlainOp::Weights => weight_bytes >= 4 * LARGE_ELEMENTS as u64,
            _ => true,
        }
}

/// How many nodes sum products, with or without a weight.
pub fn count_all(model: &[u8]) -> Result<usize> {
    let graph = Graph::decode(model)?;
    Ok(graph
        .node_ids()
        .filter(|node| is_layer(&graph[*node]))
        .count())
}

/// The share of the layers' weights that are kernels of convolutions.
pub fn share_of_kernels(model: &[u8]) -> Result<f64> {
    let graph = Graph::decode(model)?;
    let (mut kernel_bytes, mut all_bytes) = (0, 0);
    for node in graph.node_ids().filter(|node| is_layer(&graph[*node])) {
        let bytes: u64 = graph
            .weights_of(node)
            .map(|weight| weight.tensor(&graph).byte_length())
            .sum();
        all_bytes += bytes;
        if graph[node].standard_op() == "Conv" {
            kernel_bytes += bytes;
        }
    }
    Ok(kernel_bytes as f64 / all_bytes.max(1) as f64)
}
