//! The stages of `int8-static`, once the ranges of the activations are known.

use anyhow::Result;

use super::correction::OwnBiases;
use super::nodes::QdqNodes;
use super::options::{Int8Static, NodeFormat, Placement};
use super::protect::ProtectedValues;
use super::ranges::ActivationRanges;
use super::scopes::SeenScopes;
use super::{constants, emit, interface, marker, report};
use crate::onnx::{NodeId, Opset, STANDARD};
use crate::ops::shared::layers::{Layer, Layout};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::smoothing::{self, AddedNode, LayerInputs};

/// The first in which QuantizeLinear takes 16 bits.
const WIDE_OPSET: i64 = 21;
/// With one scale for a whole weight, its channels need evening out as much as those of the input.
const BALANCED: f64 = 0.5;

pub fn quantize(pass: &mut Pass, options: &Int8Static, mut ranges: ActivationRanges) -> Result<()> {
    let scopes = SeenScopes::of(&pass.graph, &ranges.extremes);
    scopes.warn_of_untaken(pass);
    let mut inputs = None;
    if options.bias_correction || !options.smooth.is_off() {
        inputs = Some(LayerInputs::measure(pass)?);
    }

    let mut formats = node_formats(pass, options)?;
    // DequantizeLinear has an axis since opset 13.
    let has_axes =
        options.format(&[]).per_channel || formats.iter().any(|format| format.per_channel);
    pass.graph
        .require_opset(if has_axes { Opset::V13 } else { Opset::V11 })?;
    formats.resize(pass.graph.node_ids().count(), options.format(&[]));
    let nodes = scopes.select_nodes(pass, options);

    if let (Some(strength), Some(inputs)) = (options.smooth.strength(), &mut inputs) {
        smooth(pass, options, inputs, &nodes, &formats, strength)?;
        ranges.follow(inputs);
        formats.resize(pass.graph.node_ids().count(), options.format(&[]));
    }
    let mut biases = None;
    if options.bias_correction {
        let layers = layers_among(pass, &nodes);
        biases = Some(OwnBiases::make(pass, layers)?);
    }

    let protected = ProtectedValues::find(pass, &ranges.extremes, &scopes, options.placement())?;
    protected.warn_of_unbounded(pass);
    let marks = marker::mark(pass, options, &formats, nodes, ranges.chosen, protected);
    if let (Some(biases), Some(inputs)) = (biases, inputs) {
        biases.correct(pass, &inputs, &marks)?;
    }
    let is_wide = marks.default_scheme.wide || formats.iter().any(|format| format.is_wide());
    if options.placement() != Placement::Ort || is_wide {
        report::note_float_nodes(pass, &marks);
    }

    let qdq_nodes = QdqNodes {
        are_runtime_operators: is_wide && pass.graph.opset(STANDARD) < Some(WIDE_OPSET),
    };
    let weights = constants::store(pass, &marks, qdq_nodes)?;
    report::warn_of_crushed_channels(pass, &marks)?;
    emit::emit(&mut pass.graph, &marks, weights, qdq_nodes);
    if options.quantize_io {
        interface::expose_codes(pass)?;
    }
    Ok(())
}

fn node_formats(pass: &Pass, options: &Int8Static) -> Result<Vec<NodeFormat>> {
    let mut matching = vec![Vec::new(); pass.graph.node_ids().count()];
    for entry in &options.overrides {
        let is_matched = pass.matching_nodes(&entry.patterns, "overrides")?;
        for (entries, is_matched) in matching.iter_mut().zip(is_matched) {
            if is_matched {
                entries.push(entry);
            }
        }
    }
    Ok(matching
        .iter()
        .map(|entries| options.format(entries))
        .collect())
}

fn layers_among(pass: &Pass, nodes: &[NodeId]) -> Vec<Layer> {
    nodes
        .iter()
        .filter_map(|node| Layer::at(&pass.graph, *node))
        .collect()
}

fn smooth(
    pass: &mut Pass,
    options: &Int8Static,
    inputs: &mut LayerInputs,
    nodes: &[NodeId],
    formats: &[NodeFormat],
    strength: f64,
) -> Result<()> {
    let layers = layers_among(pass, nodes);
    // Each channel of a depthwise layer has weights of its own, whose scale takes any factor for nothing.
    let strength_for = |layer: &Layer| match (layer.is_depthwise, formats[layer.node.0].per_channel)
    {
        (true, true) => 1.0,
        (true, false) => BALANCED,
        (false, _) => strength,
    };
    // A float Mul would break a chain of integer nodes, and come after the rounding that it is to spare.
    let added_node = |layer: &Layer| match (options.placement(), layer.layout) {
        (Placement::Tensorrt, _) => AddedNode::Free,
        (Placement::Cpu | Placement::Ort, Layout::ChannelsLast) => AddedNode::Slow,
        _ => AddedNode::Forbidden,
    };
    smoothing::smooth(pass, inputs, layers, strength_for, added_node)
}
