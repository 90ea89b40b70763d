//! `bias_correction` (Nagel et al., 2019): rounded weights shift each output channel by their errors times the means of
//! the input channels. The bias takes that shift back.

use std::collections::BTreeMap;

use anyhow::Result;

use super::constants::ENCODER;
use super::marks::QdqMarks;
use crate::onnx::{NodeId, Slot, Uses, ValueId};
use crate::ops::shared::codes::{Int8Form, ScaleAndZeroPoint};
use crate::ops::shared::layers::{Layer, Layout};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::smoothing::LayerInputs;

/// The layers whose bias nothing else reads, each with that bias.
pub struct OwnBiases(BTreeMap<NodeId, (Layer, ValueId)>);

impl OwnBiases {
    /// Gives each of `layers` such a bias, unless it is a MatMul without one. This must come before any analysis of
    /// the graph, since it adds values.
    pub fn make(pass: &mut Pass, layers: Vec<Layer>) -> Result<Self> {
        let uses = pass.graph.uses();
        let mut biases = BTreeMap::new();
        for layer in layers {
            let bias = if !layer.takes_bias(&pass.graph) {
                copy_added_bias(pass, &uses, &layer)?
            } else if let Some(values) = layer.bias(&pass.graph, pass.tensors)? {
                Some(layer.set_bias(&mut pass.graph, pass.tensors, &values)?)
            } else {
                None
            };
            if let Some(bias) = bias {
                biases.insert(layer.node, (layer, bias));
            }
        }
        Ok(Self(biases))
    }

    pub fn correct(&self, pass: &mut Pass, inputs: &LayerInputs, marks: &QdqMarks) -> Result<()> {
        let mut forms = Vec::new();
        for constant in &marks.constants {
            if let Slot::Input(node, 1) = constant.slot
                && self
                    .0
                    .get(&node)
                    .is_some_and(|(layer, _)| inputs.of(layer).is_some())
            {
                forms.push((node, constant.form));
            }
        }
        let shifts = pass.inspect_each(forms, |(node, form)| {
            shift_of(pass, &self.0[node].0, form, inputs)
        })?;
        for ((node, _), shift) in shifts {
            let (_, bias) = self.0[&node];
            let Some(tensor) = pass.graph.constant(bias) else {
                continue;
            };
            let values = pass.tensors.read_floats(tensor)?.into_iter().zip(shift);
            let corrected =
                Vec::from_iter(values.map(|(value, shift)| (f64::from(value) - shift) as f32));
            let tensor = pass.tensors.store_floats(&[corrected.len()], &corrected)?;
            pass.graph.replace_constant(bias, tensor);
        }
        Ok(())
    }
}

/// Has the Add after a MatMul read a copy of its bias, and returns that.
fn copy_added_bias(pass: &mut Pass, uses: &Uses, layer: &Layer) -> Result<Option<ValueId>> {
    let graph = &pass.graph;
    let count = layer.output_channels.count;
    if let Some((add, index @ (0 | 1))) = uses.sole_reader(layer.output)
        && graph[add].standard_op() == "Add"
        && let Some(bias) = graph[add].input(1 - index)
        && let Some(values) =
            Layout::ChannelsLast.channel_values(graph, pass.tensors, bias, count)?
    {
        let tensor = pass.tensors.store_floats(&[count], &values)?;
        return Ok(Some(pass.graph.set_constant_input(
            add,
            1 - index,
            "_bias",
            tensor,
        )));
    }
    Ok(None)
}

/// How far rounding moves the mean of each output channel.
fn shift_of(pass: &Pass, layer: &Layer, form: &Int8Form, inputs: &LayerInputs) -> Result<Vec<f64>> {
    let scales = ENCODER.fit_channels(pass, form)?;
    let mut errors = pass.tensors.read_floats(layer.weight.tensor(&pass.graph))?;
    for (index, value) in errors.iter_mut().enumerate() {
        let ScaleAndZeroPoint { scale, zero_point } =
            scales[layer.output_channels.of(index) % scales.len()];
        *value = form.scheme.rounded(*value, scale, zero_point) - *value;
    }
    let means = inputs
        .of(layer)
        .unwrap_or_default()
        .iter()
        .map(|channel| channel.mean());
    let mut shift = layer.multiply(&errors, &Vec::from_iter(means));
    // Each output of a ConvTranspose meets only one of so many weights.
    if pass.graph[layer.node].standard_op() == "ConvTranspose" {
        let strides: i64 = pass.graph[layer.node]
            .ints("strides")
            .unwrap_or_default()
            .iter()
            .product();
        for value in &mut shift {
            *value /= strides.max(1) as f64;
        }
    }
    Ok(shift)
}
