//! Finds where a product's result is added to the stream that its input was computed from.

use std::collections::{HashSet, VecDeque};

use crate::onnx::{Graph, NodeId, Slot, Uses, ValueId};
use crate::ops::shared::products::{Product, WeightSide};

/// A bias, a change of shape and a parallel branch may lie between the product and the sum.
const MOST_STEPS_TO_SUM: usize = 5;
/// More than any one block of a transformer has before its last product.
const MOST_NODES_IN_BRANCH: usize = 512;

#[derive(Clone, Copy)]
pub struct Residual {
    /// What the product's branch started from.
    pub stream: ValueId,
    /// The stream with the branch added or, if the graph has only that, the norm of it.
    pub sum: ValueId,
}

impl Residual {
    pub fn of(graph: &Graph, uses: &Uses, product: &Product) -> Option<Self> {
        if product.input.side != WeightSide::Right {
            return None;
        }
        let mut value = product.output;
        for _ in 0..MOST_STEPS_TO_SUM {
            let (node, slot) = sole_reader_of_data(graph, uses, value)?;
            let node = &graph[node];
            let sum = match node.op_type() {
                "Add" => node.output(0)?,
                "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" if slot < 2 => {
                    node.output(3).or(node.output(0))?
                }
                "Reshape" | "Identity" | "Dropout" if slot == 0 => {
                    value = node.output(0)?;
                    continue;
                }
                _ => return None,
            };
            let stream = node.input(1 - slot)?;
            if graph.weight(stream).is_none() && leads_to(graph, stream, product.input.activation) {
                return Some(Self { stream, sum });
            }
            if node.op_type() != "Add" {
                return None;
            }
            value = sum;
        }
        None
    }
}

fn sole_reader_of_data(graph: &Graph, uses: &Uses, value: ValueId) -> Option<(NodeId, usize)> {
    let mut readers = Vec::new();
    for slot in uses.of(value) {
        match *slot {
            Slot::Input(node, _) if graph[node].standard_op() == "Shape" => {}
            Slot::Input(node, index) => readers.push((node, index)),
            Slot::Output(..) => return None,
        }
    }
    (readers.len() == 1).then(|| readers[0])
}

/// Whether `stream` is there once `activation` is. A fused norm gives the stream beside what the branch reads.
fn leads_to(graph: &Graph, stream: ValueId, activation: ValueId) -> bool {
    let mut seen = HashSet::new();
    let mut waiting = VecDeque::from([activation]);
    while let Some(value) = waiting.pop_front() {
        let producer = graph[value].producer;
        if value == stream || (producer.is_some() && producer == graph[stream].producer) {
            return true;
        }
        if let Some(node) = producer
            && seen.len() < MOST_NODES_IN_BRANCH
            && seen.insert(node)
        {
            waiting.extend(graph[node].inputs.iter().flatten());
        }
    }
    false
}
