//! Smooths the inputs of layers, and keeps their statistics true, so that nothing is calibrated twice.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::factors::ChannelSizes;
use super::path::ScalingPath;
use crate::kernels::channels::ChannelSummary;
use crate::kernels::range::Channels;
use crate::onnx::{DataType, Node, Slot, Uses, ValueId};
use crate::ops::shared::fragile::FragileLayers;
use crate::ops::shared::layers::{Layer, Layout};
use crate::ops::shared::observe;
use crate::ops::shared::pass::Pass;
use crate::tensors::MatrixView;

/// Of [`ChannelSizes::unevenness`]. Channels without outliers reach about 2.
const WORTH_A_NODE: f32 = 3.0;

/// What calibration saw of the channels of the layers' inputs, and of the values that scale with those.
pub struct LayerInputs {
    pub channels: BTreeMap<ValueId, Vec<ChannelSummary>>,
    layouts: BTreeMap<ValueId, Layout>,
    /// The values that smoothing has scaled or added.
    pub changed: BTreeSet<ValueId>,
}

impl LayerInputs {
    pub fn measure(pass: &Pass) -> Result<Self> {
        let graph = &pass.graph;
        let uses = graph.uses();
        let mut layouts = BTreeMap::new();
        for layer in Layer::all(graph) {
            let Some(channels) = layer.input_channels else {
                continue;
            };
            let path = ScalingPath::find(graph, &uses, layer.input, layer.layout, channels.count);
            for value in path.map_or(vec![layer.input], |path| path.values) {
                layouts.entry(value).or_insert(layer.layout);
            }
        }
        Ok(Self {
            channels: observe::channels(pass, &layouts)?,
            layouts,
            changed: BTreeSet::new(),
        })
    }

    /// `None` if the samples never reached the layer.
    pub fn of(&self, layer: &Layer) -> Option<&[ChannelSummary]> {
        let channels = self.channels.get(&layer.input)?;
        let fits = self.layouts[&layer.input] == layer.layout
            && channels.len() == layer.input_channels?.count;
        fits.then_some(channels)
    }

    /// Records that `value` now holds the channels of `original`, times `factors`.
    fn record(&mut self, value: ValueId, original: ValueId, factors: &[f32]) {
        let Some(channels) = self.channels.get(&original) else {
            return;
        };
        let scaled = channels.iter().zip(factors);
        let scaled = scaled
            .map(|(channel, factor)| channel.times(*factor))
            .collect();
        self.channels.insert(value, scaled);
        self.layouts.insert(value, self.layouts[&original]);
        self.changed.insert(value);
    }
}

/// What a Mul costs that is added before a layer.
#[derive(Clone, Copy, PartialEq)]
pub enum AddedNode {
    /// The runtime fuses it with the rounding.
    Free,
    /// A pass over the input, which only uneven channels are worth.
    Slow,
    Forbidden,
}

/// Smooths the `layers` that own their weights. Where no constant before a layer can take the factors, a Mul is added.
pub fn smooth(
    pass: &mut Pass,
    inputs: &mut LayerInputs,
    layers: Vec<Layer>,
    strength_for: impl Fn(&Layer) -> f64,
    added_node: impl Fn(&Layer) -> AddedNode,
) -> Result<()> {
    let uses = pass.graph.uses();
    let fragile = FragileLayers::of(pass)?;
    let mut by_input: BTreeMap<ValueId, Vec<Layer>> = BTreeMap::new();
    for layer in layers {
        if layer.owns_weight(&pass.graph, &uses)
            && inputs.of(&layer).is_some()
            && fragile.reason_to_leave(layer.output).is_none()
        {
            by_input.entry(layer.input).or_default().push(layer);
        }
    }
    // These are found before any edit, since an edit adds values of which `uses` knows nothing.
    let mut groups = Vec::new();
    for readers in by_input.into_values() {
        let path = free_path(pass, &uses, &readers);
        if path.is_some() || added_node(&readers[0]) != AddedNode::Forbidden {
            groups.push((readers, path));
        }
    }

    // Later layers come first, so that a weight has its outputs scaled before its inputs are judged.
    for (readers, path) in groups.into_iter().rev() {
        let first = readers[0];
        let reaches = inputs
            .of(&first)
            .unwrap_or_default()
            .iter()
            .map(|channel| channel.reach());
        let weights = weight_reaches(pass, &readers)?;
        let Some(sizes) = ChannelSizes::new(&Vec::from_iter(reaches), &weights) else {
            continue;
        };
        if path.is_none()
            && added_node(&first) == AddedNode::Slow
            && sizes.unevenness() < WORTH_A_NODE
        {
            continue;
        }
        let divisors = sizes.divisors(strength_for(&first), first.layout);
        for layer in &readers {
            if let Some(channels) = layer.input_channels {
                layer.scale_weight(&mut pass.graph, pass.tensors, channels, &divisors)?;
            }
        }
        let factors = Vec::from_iter(divisors.iter().map(|divisor| 1.0 / divisor));
        match path {
            Some(path) => {
                path.scale(&mut pass.graph, pass.tensors, &factors)?;
                for value in path.values {
                    inputs.record(value, value, &factors);
                }
            }
            None => {
                let scaled = add_multiplication(pass, &readers, &factors)?;
                inputs.record(scaled, first.input, &factors);
            }
        }
    }
    Ok(())
}

/// The path that scales the input of these layers, if nothing else would notice, and the recipe allows it.
fn free_path(pass: &Pass, uses: &Uses, readers: &[Layer]) -> Option<ScalingPath> {
    let graph = &pass.graph;
    let first = readers[0];
    let is_unaffected = |slot: &Slot| match *slot {
        Slot::Input(node, 0) => {
            graph[node].standard_op() == "Shape" || readers.iter().any(|layer| layer.node == node)
        }
        _ => false,
    };
    if !uses.of(first.input).iter().all(is_unaffected) {
        return None;
    }
    let path = ScalingPath::find(
        graph,
        uses,
        first.input,
        first.layout,
        first.input_channels?.count,
    )?;
    path.nodes
        .iter()
        .all(|node| pass.veto(*node).is_none())
        .then_some(path)
}

/// For each input channel, the largest magnitude of the weights that read it.
fn weight_reaches(pass: &Pass, layers: &[Layer]) -> Result<Vec<f32>> {
    let mut reaches = Vec::new();
    for layer in layers {
        let Some(channels) = layer.input_channels else {
            continue;
        };
        reaches.resize(channels.count, 0.0_f32);
        let tensor = layer.weight.tensor(&pass.graph);
        let rows = tensor.element_count() / (channels.count * channels.run);
        let (view, lines, lines_per_channel) = match rows {
            1 => (MatrixView::new(tensor, channels.count), Channels::Rows, 1),
            _ => (
                MatrixView::new(tensor, rows),
                Channels::Columns,
                channels.run,
            ),
        };
        let ranges = pass.tensors.channel_ranges(tensor, view, lines)?;
        for (index, range) in ranges.into_iter().enumerate() {
            let reach = &mut reaches[index / lines_per_channel];
            *reach = reach.max(range.reach());
        }
    }
    Ok(reaches)
}

/// Has the layers read their common input times `factors`, and returns that product.
fn add_multiplication(pass: &mut Pass, layers: &[Layer], factors: &[f32]) -> Result<ValueId> {
    let Layer { input, layout, .. } = layers[0];
    let tensor = pass
        .tensors
        .store_floats(&layout.vector_shape(factors.len()), factors)?;
    let graph = &mut pass.graph;
    let factors = graph.derive_initializer(input, "_smoothing", tensor);
    let name = format!("{}_smoothed", graph[input].name);
    let multiply = Node::new("Mul", [input, factors]).named(format!("{name}_Mul"));
    let scaled = graph.emit(graph[input].scope, multiply, &name, DataType::Float);
    for layer in layers {
        graph.redirect(Slot::Input(layer.node, 0), scaled);
    }
    Ok(scaled)
}
