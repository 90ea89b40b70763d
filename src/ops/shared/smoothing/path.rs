//! Finds the constants that can scale an activation's channels at no cost when the model runs.

use anyhow::Result;

use crate::onnx::{Graph, NodeId, Uses, ValueId};
use crate::ops::shared::layers::{Layer, Layout};
use crate::tensors::Evaluator;

/// The way back from an activation to a node that multiplies each of its channels by a constant.
pub struct ScalingPath {
    layout: Layout,
    /// All whose channels change with the activation's, which is the first.
    pub values: Vec<ValueId>,
    pub nodes: Vec<NodeId>,
    /// The gains and biases on the way, by node and input.
    vectors: Vec<(NodeId, usize)>,
    layer: Option<Layer>,
}

impl ScalingPath {
    pub fn find(
        graph: &Graph,
        uses: &Uses,
        mut value: ValueId,
        layout: Layout,
        count: usize,
    ) -> Option<Self> {
        let mut path = Self {
            layout,
            values: Vec::new(),
            nodes: Vec::new(),
            vectors: Vec::new(),
            layer: None,
        };
        loop {
            let id = graph[value].producer?;
            let node = &graph[id];
            path.values.push(value);
            path.nodes.push(id);
            if node.output(0) != Some(value) {
                return None;
            }
            let is_vector = |index: &usize| {
                // A single number may be a part of an activation, which the runtime would then no longer fuse.
                node.input(*index).is_some_and(|input| {
                    layout.is_channel_vector(graph, input, count)
                        && graph
                            .constant(input)
                            .is_some_and(|tensor| tensor.element_count() == count)
                })
            };
            let is_last = layout == Layout::ChannelsLast;
            value = match node.standard_op() {
                // These give a positive multiple of their result for that multiple of their input.
                "Relu" | "LeakyRelu" => node.input(0)?,
                "MaxPool" | "AveragePool" | "GlobalAveragePool" if !is_last => node.input(0)?,
                "Add" => {
                    let bias = [0, 1].into_iter().find(is_vector)?;
                    path.vectors.push((id, bias));
                    node.input(1 - bias)?
                }
                "Mul" => {
                    path.vectors.push((id, [0, 1].into_iter().find(is_vector)?));
                    return Some(path);
                }
                "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization"
                    if is_last =>
                {
                    for index in 1..node.inputs.len() {
                        if is_vector(&index) {
                            path.vectors.push((id, index));
                        } else if node.input(index).is_some() {
                            return None;
                        }
                    }
                    return (node.int("axis").unwrap_or(-1) == -1).then_some(path);
                }
                _ => {
                    let layer = Layer::at(graph, id)?;
                    let has_plain_bias = node.input(2).is_none_or(|bias| {
                        Layout::ChannelsLast.is_channel_vector(graph, bias, count)
                    });
                    let fits = layer.layout == layout && layer.output_channels.count == count;
                    path.layer = Some(layer);
                    return (fits && has_plain_bias && layer.owns_weight(graph, uses))
                        .then_some(path);
                }
            };
            // Any other reader would see the scaled values.
            uses.sole_reader(value)?;
        }
    }

    pub fn scale(&self, graph: &mut Graph, tensors: Evaluator, factors: &[f32]) -> Result<()> {
        if let Some(layer) = self.layer {
            layer.scale_weight(graph, tensors, layer.output_channels, factors)?;
            if graph[layer.node].input(2).is_some() {
                scale_vector(
                    graph,
                    tensors,
                    (layer.node, 2),
                    Layout::ChannelsLast,
                    factors,
                )?;
            }
        }
        for &slot in &self.vectors {
            scale_vector(graph, tensors, slot, self.layout, factors)?;
        }
        Ok(())
    }
}

fn scale_vector(
    graph: &mut Graph,
    tensors: Evaluator,
    (node, index): (NodeId, usize),
    layout: Layout,
    factors: &[f32],
) -> Result<()> {
    let count = factors.len();
    if let Some(vector) = graph[node].input(index)
        && let Some(values) = layout.channel_values(graph, tensors, vector, count)?
    {
        let scaled = Vec::from_iter(
            values
                .iter()
                .zip(factors)
                .map(|(value, factor)| value * factor),
        );
        let tensor = tensors.store_floats(&layout.vector_shape(count), &scaled)?;
        graph.set_constant_input(node, index, "_smoothed", tensor);
    }
    Ok(())
}
