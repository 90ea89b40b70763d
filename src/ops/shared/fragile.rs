//! The layers whose weights no quantizer takes, because they are mathematics and were not learned.

use std::collections::HashMap;

use anyhow::Result;

use super::pass::Pass;
use crate::analysis::roles::{self, Roles};
use crate::onnx::{Flow, FlowNode, Graph, ValueId};

const FILTER_BANK: &str = "a filter bank before a logarithm";
const FOURIER_BASIS: &str = "makes the spectrum for a filter bank";

/// The reason to leave each, by the layer's output.
pub struct FragileLayers(HashMap<ValueId, &'static str>);

impl FragileLayers {
    pub fn of(pass: &Pass) -> Result<Self> {
        let flow = Flow::of(&pass.graph);
        Self::find(pass, &flow, &Roles::of(&pass.graph, &flow))
    }

    pub fn find(pass: &Pass, flow: &Flow, roles: &Roles) -> Result<Self> {
        let graph = &pass.graph;
        let feeds_log = roles::feeds_log(graph, flow);
        let mut reasons = HashMap::new();
        let mut spectra = Vec::new();
        for (layer, output) in layers(graph, flow) {
            if roles.exact[output.0] {
                reasons.insert(output, roles::EXACT);
            } else if feeds_log[output.0] && is_filter_bank(pass, layer)? {
                reasons.insert(output, FILTER_BANK);
                spectra.extend(layer.inputs());
            }
        }

        let in_spectrum = flow.mark_backward(spectra, |unit, _, _| !roles::is_layer(graph, unit));
        for (layer, output) in layers(graph, flow) {
            if in_spectrum[output.0] && !layer.reads_marked(&roles.learned) {
                reasons.entry(output).or_insert(FOURIER_BASIS);
            }
        }
        Ok(Self(reasons))
    }

    pub fn reason_to_leave(&self, output: ValueId) -> Option<&'static str> {
        self.0.get(&output).copied()
    }
}

fn layers<'a>(graph: &'a Graph, flow: &'a Flow) -> impl Iterator<Item = (&'a FlowNode, ValueId)> {
    let layers = flow
        .units
        .iter()
        .filter(|unit| roles::is_layer(graph, unit));
    layers.filter_map(|layer| Some((layer, *layer.writes.first()?)))
}

/// On the right of a product, where learned weights stand too, a bank is told by having no negative entry.
fn is_filter_bank(pass: &Pass, layer: &FlowNode) -> Result<bool> {
    let Some(right) = pass.float_weight(layer.node, 1) else {
        return Ok(pass.float_weight(layer.node, 0).is_some());
    };
    if layer.op(&pass.graph) == "Conv" {
        return Ok(true);
    }
    Ok(pass.tensors.range(right.tensor(&pass.graph))?.low >= 0.0)
}
