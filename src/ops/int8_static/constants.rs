//! Stores weights as codes, and biases as 32-bit ones, each behind a DequantizeLinear.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::marks::{MarkedBias, MarkedConstant, QdqMarks, ScaleSource};
use super::nodes::QdqNodes;
use crate::onnx::{DataType, Slot, TensorProto, Weight};
use crate::ops::shared::codes::{
    Int8Encoder, Int8Form, ORT_SUFFIXES, QuantizedValue, ScaleAndZeroPoint,
};
use crate::ops::shared::pass::{Pass, require_finite};
use crate::ops::shared::views::first_axis_as_rows;

pub const ENCODER: Int8Encoder = Int8Encoder {
    suffixes: ORT_SUFFIXES,
    view: first_axis_as_rows,
    fit: ScaleAndZeroPoint::fit,
};

/// A bias with all that decides its codes, but for the scales of its layer's weight.
struct LoadedBias<'a> {
    marked: &'a MarkedBias,
    input_scale: f32,
    values: Vec<f32>,
}

/// One constant to store. The order decides which gets the plain name when a constant is stored twice.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StoredConstant {
    form: Int8Form,
    part: LayerPart,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum LayerPart {
    /// The position among the biases of the layers that read the form.
    Bias(usize),
    Weight,
}

/// The biases of the layers that read each form.
struct LayerBiases<'a>(BTreeMap<Int8Form, Vec<LoadedBias<'a>>>);

/// Has each marked place read its constant from codes. Returns the tensors of all but the biases.
pub fn store(
    pass: &mut Pass,
    marks: &QdqMarks,
    nodes: QdqNodes,
) -> Result<BTreeMap<Int8Form, QuantizedValue>> {
    let biases = LayerBiases::load(pass, marks)?;
    let scales = pass.convert_each(
        marks.constants.iter().map(|constant| constant.form),
        |form| form.weight.source,
        |form| fit_with_biases(pass, form, biases.of(form)),
    )?;

    let mut constants = Vec::new();
    for &form in scales.keys() {
        pass.record_scales(form.weight, form.granularity.axis());
        for (index, bias) in biases.of(&form).iter().enumerate() {
            if !bias.marked.stays_in_float {
                let part = LayerPart::Bias(index);
                constants.push(StoredConstant { form, part });
            }
        }
        let part = LayerPart::Weight;
        constants.push(StoredConstant { form, part });
    }
    let stored = pass.convert_uncounted(
        constants,
        |constant| biases.source_of(constant),
        |pass, StoredConstant { form, part }| match *part {
            LayerPart::Bias(index) => encode_bias(pass, &biases.of(form)[index], &scales[form]),
            LayerPart::Weight => ENCODER.encode(pass, form, &scales[form]),
        },
    )?;

    let mut weights = BTreeMap::new();
    let mut dequantized = BTreeMap::new();
    for (constant, values) in stored {
        let quantized = QuantizedValue::from_slice(&values);
        let source = biases.source_of(&constant).source;
        let form = constant.form;
        let axis = form.granularity.axis();
        match constant.part {
            LayerPart::Bias(index) => {
                // A bias has only one axis.
                let axis = axis.map(|_| 0);
                let slot = Slot::Input(biases.of(&form)[index].marked.layer, 2);
                let scope = pass.graph.scope_of(slot);
                let floats = nodes.dequantize(&mut pass.graph, scope, quantized, source, axis);
                pass.graph.redirect(slot, floats);
            }
            LayerPart::Weight => {
                // Scalars and vectors are stored as codes too, but no report calls them weights.
                if form.weight.shape(&pass.graph).len() >= 2 {
                    pass.count_converted(source);
                }
                let scope = pass.graph[source].scope;
                let floats = nodes.dequantize(&mut pass.graph, scope, quantized, source, axis);
                dequantized.insert((form, scope), floats);
                weights.insert(form, quantized);
            }
        }
    }
    for &MarkedConstant { slot, form, scope } in &marks.constants {
        let floats = *dequantized.entry((form, scope)).or_insert_with(|| {
            let axis = form.granularity.axis();
            nodes.dequantize(
                &mut pass.graph,
                scope,
                weights[&form],
                form.weight.source,
                axis,
            )
        });
        pass.graph.redirect(slot, floats);
    }
    Ok(weights)
}

impl<'a> LayerBiases<'a> {
    fn load(pass: &Pass, marks: &'a QdqMarks) -> Result<Self> {
        let mut biases: BTreeMap<Int8Form, Vec<LoadedBias>> = BTreeMap::new();
        for marked in &marks.biases {
            // A table's scale is not known yet, so a layer that reads one directly keeps its bias in float.
            let Some(ScaleSource::Activation(input)) = marks.activations.get(&marked.input) else {
                continue;
            };
            let values = pass.tensors.read_floats(marked.bias.tensor(&pass.graph))?;
            require_finite(values.iter().all(|value| value.is_finite()))
                .with_context(|| format!("weight `{}`", pass.graph[marked.bias.source].name))?;
            biases.entry(marked.weight).or_default().push(LoadedBias {
                marked,
                input_scale: marks.ranges[input].fit(marks.scheme_of(marked.layer)).scale,
                values,
            });
        }
        Ok(Self(biases))
    }

    fn of(&self, form: &Int8Form) -> &[LoadedBias<'a>] {
        self.0.get(form).map_or(&[], Vec::as_slice)
    }

    fn source_of(&self, constant: &StoredConstant) -> Weight {
        match constant.part {
            LayerPart::Bias(index) => self.of(&constant.form)[index].marked.bias,
            LayerPart::Weight => constant.form.weight,
        }
    }
}

/// The scales of a weight, widened until the biases, whose scales follow from them, fit 32 bits.
fn fit_with_biases(
    pass: &Pass,
    form: &Int8Form,
    biases: &[LoadedBias],
) -> Result<Vec<ScaleAndZeroPoint>> {
    let mut channels = ENCODER.fit_channels(pass, form)?;
    for bias in biases {
        // With one scale for the whole weight, the whole bias is one channel.
        let values_per_channel = bias.values.len() / channels.len();
        let groups = bias.values.chunks(values_per_channel);
        for (channel, values) in channels.iter_mut().zip(groups) {
            let largest = values.iter().map(|value| value.abs()).fold(0.0, f32::max);
            channel.scale = widen_for_bias(channel.scale, bias.input_scale, largest);
        }
    }
    Ok(channels)
}

fn widen_for_bias(weight_scale: f32, input_scale: f32, largest_bias: f32) -> f32 {
    // The margin and the order of operations are ONNX Runtime's.
    let needed = 1.0001 * (2.0 * f64::from(largest_bias)) / f64::from(u32::MAX - 1);
    let bias_scale = f64::from(input_scale) * f64::from(weight_scale);
    if bias_scale < needed {
        (f64::from(weight_scale) * (needed / bias_scale)) as f32
    } else {
        weight_scale
    }
}

/// The codes, scales and zero points of a bias, each after the end of its name.
fn encode_bias(
    pass: &Pass,
    bias: &LoadedBias,
    weight_channels: &[ScaleAndZeroPoint],
) -> Result<Vec<(&'static str, TensorProto)>> {
    let scales: Vec<f32> = weight_channels
        .iter()
        .map(|channel| channel.scale * bias.input_scale)
        .collect();
    let mut code_bytes = Vec::with_capacity(4 * bias.values.len());
    for (value, scale) in bias.values.iter().zip(scales.iter().cycle()) {
        let code = (f64::from(*value) / f64::from(*scale)).round_ties_even() as i32;
        code_bytes.extend(code.to_le_bytes());
    }
    let zero_point_bytes = vec![0; 4 * scales.len()];

    // ONNX Runtime writes a single scale as a list of one, and a single zero point as a scalar.
    let shape = bias.marked.bias.shape(&pass.graph);
    let zero_point_shape = match bias.marked.weight.granularity.axis() {
        Some(_) => vec![scales.len()],
        None => Vec::new(),
    };
    let tensors = pass.tensors;
    let codes = tensors.store(DataType::Int32, &shape, &code_bytes)?;
    let scale = tensors.store_floats(&[scales.len()], &scales)?;
    let zero_point = tensors.store(DataType::Int32, &zero_point_shape, &zero_point_bytes)?;
    Ok(vec![
        ("_quantized", codes),
        ("_quantized_scale", scale),
        ("_quantized_zero_point", zero_point),
    ])
}
