//! Folds BatchNormalization, and constant factors and offsets, into the layers beside them. Each would otherwise be a
//! float node between two quantized ones, or a place to round once more.

use anyhow::Result;

use super::editor::Editor;
use crate::onnx::{DataType, Graph, Node, NodeId, Shapes, Slot, Uses, ValueId};
use crate::ops::shared::layers::{Layer, Layout};

/// An offset this many times its factor would drown the values that it is added to before that.
const MAX_OFFSET: f64 = 1e3;

/// Nodes in a row that together give `factor * x + offset`, with one of each for each channel.
struct AffineChain {
    factors: Vec<f64>,
    offsets: Vec<f64>,
    nodes: Vec<NodeId>,
    input: ValueId,
    output: ValueId,
}

struct ChainFinder<'a> {
    editor: &'a Editor<'a>,
    uses: &'a Uses,
    shapes: &'a Shapes,
    layout: Layout,
    count: usize,
}

pub fn fold(editor: &mut Editor) -> Result<()> {
    let mut folded = Vec::new();
    let shapes = editor.graph.shapes();
    for fold_side in [fold_after, fold_before] {
        let uses = editor.graph.uses();
        for layer in Layer::all(&editor.graph) {
            if editor.may_change(layer.node) && layer.owns_weight(&editor.graph, &uses) {
                let nodes = fold_side(editor, &uses, &shapes, &layer)?;
                folded.extend(
                    nodes
                        .iter()
                        .map(|node| editor.graph[*node].op_type().to_owned()),
                );
            }
        }
        editor.graph.clear_dead_nodes()?;
    }
    editor.report("folded into layers: {}", &folded);

    for node in editor.graph.node_ids() {
        if editor.graph[node].standard_op() == "BatchNormalization" && editor.may_change(node) {
            let reason = "it is not the one reader of a layer that has a weight of its own";
            editor.near_miss("a BatchNormalization to fold", node, reason);
        }
    }
    Ok(())
}

/// Returns the nodes that are gone.
fn fold_after(
    editor: &mut Editor,
    uses: &Uses,
    shapes: &Shapes,
    layer: &Layer,
) -> Result<Vec<NodeId>> {
    let finder = ChainFinder {
        editor,
        uses,
        shapes,
        layout: layer.layout,
        count: layer.output_channels.count,
    };
    let mut chain = finder.after(layer.output)?;
    let takes_bias = layer.takes_bias(&editor.graph);
    // A MatMul needs an Add anyway.
    let gains_nothing =
        !takes_bias && chain.nodes.len() == 1 && chain.factors.iter().all(|factor| *factor == 1.0);
    let Some(bias) = layer.bias(&editor.graph, editor.tensors)? else {
        return Ok(Vec::new());
    };
    if chain.nodes.is_empty() || gains_nothing {
        return Ok(Vec::new());
    }
    let (graph, tensors) = (&mut editor.graph, editor.tensors);
    layer.scale_weight(
        graph,
        tensors,
        layer.output_channels,
        &narrow(&chain.factors),
    )?;
    for ((offset, factor), bias) in chain.offsets.iter_mut().zip(&chain.factors).zip(bias) {
        *offset += factor * f64::from(bias);
    }
    let bias = narrow(&chain.offsets);
    let has_bias = bias.iter().any(|value| *value != 0.0);

    if has_bias && !takes_bias {
        let add = Node::new("Add", [layer.output]).named_after(&graph[layer.node], "_bias");
        let add = graph.add_node(add, [chain.output]);
        graph.set_constant_input(
            add,
            1,
            "_values",
            tensors.store_floats(&[bias.len()], &bias)?,
        );
        let first_add = chain
            .nodes
            .iter()
            .position(|node| graph[*node].standard_op() == "Add");
        // The new Add stands in for that one, so it does not count as gone.
        if let Some(index) = first_add {
            chain.nodes.remove(index);
        }
        return Ok(chain.nodes);
    }
    if has_bias || graph[layer.node].input(2).is_some() {
        layer.set_bias(graph, tensors, &bias)?;
    }
    // The layer writes the chain's result, and so keeps its name and its place among the nodes.
    graph[layer.output].producer = None;
    graph[layer.node].outputs[0] = Some(chain.output);
    graph[chain.output].producer = Some(layer.node);
    Ok(chain.nodes)
}

/// Only before a Conv. The gain of a norm before a MatMul costs nothing, and is where smoothing goes.
fn fold_before(
    editor: &mut Editor,
    uses: &Uses,
    shapes: &Shapes,
    layer: &Layer,
) -> Result<Vec<NodeId>> {
    let (Some(channels), "Conv") = (layer.input_channels, editor.graph[layer.node].standard_op())
    else {
        return Ok(Vec::new());
    };
    let finder = ChainFinder {
        editor,
        uses,
        shapes,
        layout: layer.layout,
        count: channels.count,
    };
    let mut chain = finder.before(layer.input)?;
    let Some(mut bias) = layer.bias(&editor.graph, editor.tensors)? else {
        return Ok(Vec::new());
    };
    let early_offsets = Vec::from_iter(
        chain
            .offsets
            .iter()
            .zip(&chain.factors)
            .map(|(offset, factor)| offset / factor),
    );
    let has_offsets = chain.offsets.iter().any(|offset| *offset != 0.0);
    // Padding would get no offset, so one Add stays.
    let keeps_add = has_offsets && is_padded(&editor.graph[layer.node]);
    let is_tame = early_offsets
        .iter()
        .all(|offset| offset.abs() <= MAX_OFFSET);
    let nodes_after = usize::from(keeps_add);
    if chain.nodes.len() <= nodes_after || !is_tame {
        return Ok(Vec::new());
    }

    let (graph, tensors) = (&mut editor.graph, editor.tensors);
    if keeps_add {
        let is_uniform = early_offsets
            .iter()
            .all(|offset| *offset == early_offsets[0]);
        let offsets = if is_uniform {
            tensors.store_floats(&[], &narrow(&early_offsets[..1]))?
        } else {
            tensors.store_floats(
                &layer.layout.vector_shape(channels.count),
                &narrow(&early_offsets),
            )?
        };
        let add = Node::new("Add", [chain.input]).named_after(&graph[layer.node], "_offset");
        let add = graph.add_node(add, [chain.output]);
        graph.set_constant_input(add, 1, "_values", offsets);
        chain.nodes.pop();
    } else {
        graph.redirect(Slot::Input(layer.node, 0), chain.input);
        if has_offsets {
            let weights = tensors.read_floats(layer.weight.tensor(graph))?;
            for (bias, sum) in bias
                .iter_mut()
                .zip(layer.multiply(&weights, &chain.offsets))
            {
                *bias = (f64::from(*bias) + sum) as f32;
            }
            layer.set_bias(graph, tensors, &bias)?;
        }
    }
    layer.scale_weight(graph, tensors, channels, &narrow(&chain.factors))?;
    Ok(chain.nodes)
}

fn is_padded(conv: &Node) -> bool {
    conv.ints("pads")
        .unwrap_or_default()
        .iter()
        .any(|pad| *pad != 0)
        || conv
            .text("auto_pad")
            .is_some_and(|mode| mode.starts_with(b"SAME"))
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|value| *value as f32).collect()
}

impl AffineChain {
    fn empty(value: ValueId, count: usize) -> Self {
        Self {
            factors: vec![1.0; count],
            offsets: vec![0.0; count],
            nodes: Vec::new(),
            input: value,
            output: value,
        }
    }

    fn followed_by(mut self, next: Self) -> Self {
        for (channel, factor) in next.factors.iter().enumerate() {
            self.factors[channel] *= factor;
            self.offsets[channel] = self.offsets[channel] * factor + next.offsets[channel];
        }
        self.nodes.extend(next.nodes);
        self.output = next.output;
        self
    }
}

impl ChainFinder<'_> {
    fn after(&self, value: ValueId) -> Result<AffineChain> {
        let mut chain = AffineChain::empty(value, self.count);
        while let Some((reader, _)) = self.uses.sole_reader(chain.output)
            && let Some(link) = self.link(reader)?
            && link.input == chain.output
        {
            chain = chain.followed_by(link);
        }
        Ok(chain)
    }

    fn before(&self, value: ValueId) -> Result<AffineChain> {
        let graph = &self.editor.graph;
        let mut chain = AffineChain::empty(value, self.count);
        while self.uses.sole_reader(chain.input).is_some()
            && let Some(producer) = graph[chain.input].producer
            && let Some(link) = self.link(producer)?
            && self.has_all_channels(graph, &link)
        {
            chain = link.followed_by(chain);
        }
        Ok(chain)
    }

    /// Otherwise its constant may be what stretches the input over the channels.
    fn has_all_channels(&self, graph: &Graph, link: &AffineChain) -> bool {
        let mut inputs = graph[link.nodes[0]].inputs.iter().flatten();
        let (before, after) = (self.shapes.of(link.input), self.shapes.of(link.output));
        inputs.any(|input| graph.scalar(*input).is_some())
            || before.zip(after).is_some_and(|(before, after)| {
                let channels = before.get(1).and_then(|size| size.fixed());
                before.len() == after.len() && channels == Some(self.count as i64)
            })
    }

    /// The chain of this one node.
    fn link(&self, id: NodeId) -> Result<Option<AffineChain>> {
        let graph = &self.editor.graph;
        let node = &graph[id];
        let (Some(first), Some(second), Some(output)) =
            (node.input(0), node.input(1), node.output(0))
        else {
            return Ok(None);
        };
        let is_reversed = graph[first].is_constant();
        let (input, constant) = if is_reversed {
            (second, first)
        } else {
            (first, second)
        };
        if !self.editor.may_change(id) || graph[input].scope != node.scope {
            return Ok(None);
        }
        let mut link = AffineChain {
            nodes: vec![id],
            output,
            ..AffineChain::empty(input, self.count)
        };
        if node.standard_op() == "BatchNormalization" {
            return Ok(self.batch_norm(node, link)?.filter(is_finite));
        }
        if !matches!(node.standard_op(), "Add" | "Sub" | "Mul" | "Div") {
            return Ok(None);
        }
        let Some(values) =
            self.layout
                .channel_values(graph, self.editor.tensors, constant, self.count)?
        else {
            return Ok(None);
        };
        let values = values.into_iter().map(f64::from);
        match (node.standard_op(), is_reversed) {
            ("Add", _) => link.offsets = values.collect(),
            ("Sub", false) => link.offsets = values.map(|value| -value).collect(),
            ("Sub", true) => {
                (link.factors, link.offsets) = (vec![-1.0; self.count], values.collect())
            }
            ("Mul", _) => link.factors = values.collect(),
            ("Div", false) => link.factors = values.map(f64::recip).collect(),
            _ => return Ok(None),
        }
        Ok(is_finite(&link).then_some(link))
    }

    fn batch_norm(&self, node: &Node, mut link: AffineChain) -> Result<Option<AffineChain>> {
        let graph = &self.editor.graph;
        let is_training =
            node.int("training_mode") == Some(1) || node.outputs.iter().flatten().count() > 1;
        // It scales the second axis, which is the last only of a matrix.
        let has_same_channels = self.layout != Layout::ChannelsLast
            || graph.producer_of_kind(link.input, "Gemm").is_some()
            || self
                .shapes
                .of(link.input)
                .is_some_and(|shape| shape.len() == 2);
        if is_training || !has_same_channels {
            return Ok(None);
        }
        let mut vectors = Vec::new();
        for input in node.inputs[1..].iter().flatten() {
            match graph.weight(*input).map(|weight| weight.tensor(graph)) {
                Some(tensor)
                    if tensor.element() == DataType::Float && tensor.shape() == [self.count] =>
                {
                    vectors.push(self.editor.tensors.read_floats(tensor)?);
                }
                _ => return Ok(None),
            }
        }
        let [gains, biases, means, variances] = &vectors[..] else {
            return Ok(None);
        };
        let epsilon = f64::from(node.float("epsilon").unwrap_or(1e-5));
        for channel in 0..self.count {
            let factor =
                f64::from(gains[channel]) / (f64::from(variances[channel]) + epsilon).sqrt();
            link.factors[channel] = factor;
            link.offsets[channel] = f64::from(biases[channel]) - factor * f64::from(means[channel]);
        }
        Ok(Some(link))
    }
}

/// An infinite offset is a mask, which must stay one.
fn is_finite(link: &AffineChain) -> bool {
    let mut numbers = link.factors.iter().chain(&link.offsets);
    numbers.all(|number| number.is_finite())
}
