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
            PlainOp::Weights => {
                let stated = stage
                    .options
                    .get("min_elements")
                    .and_then(|count| count.as_u64());
                weight_bytes >= 4 * stated.unwrap_or(LARGE_ELEMENTS as u64)
            }
            _ => true,
        }
}

/// The sizes of a model's layers, and of its other weights.
pub struct LayerCensus {
    /// How many nodes sum products, with or without a weight.
    pub count: usize,
    /// The elements of each constant that a node reads, in rising order.
    weights: Vec<usize>,
    layer_elements: usize,
    kernel_elements: usize,
}

impl LayerCensus {
    pub fn of(model: &[u8]) -> Result<Self> {
        let graph = Graph::decode(model)?;
        let mut census = Self {
            count: 0,
            weights: Vec::new(),
            layer_elements: 0,
            kernel_elements: 0,
        };
        for node in graph.node_ids() {
            let weights = graph.weights_of(node);
            let sizes = Vec::from_iter(weights.map(|weight| weight.tensor(&graph).element_count()));
            let largest = sizes.iter().copied().max().unwrap_or(0);
            census.weights.extend(sizes);
            if is_layer(&graph[node]) {
                census.count += 1;
                census.layer_elements += largest;
            }
            if graph[node].standard_op() == "Conv" {
                census.kernel_elements += largest;
            }
        }
        census.weights.sort_unstable();
        Ok(census)
    }

    pub fn share_of_kernels(&self) -> f64 {
        self.kernel_elements as f64 / self.layer_elements.max(1) as f64
    }

    /// The largest size such that the weights up to it are together at most this share of all.
    pub fn size_of_smallest(&self, share: f64) -> usize {
        let mut room = share * self.weights.iter().sum::<usize>() as f64;
        let mut size = 0;
        for equals in self.weights.chunk_by(usize::eq) {
            room -= equals.iter().sum::<usize>() as f64;
            if room < 0.0 {
                break;
            }
            size = equals[0];
        }
        size
    }
}
