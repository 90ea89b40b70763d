//! Stores weights as 8-bit codes and biases as 32-bit ones, each behind a DequantizeLinear.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::marks::{Bias, Form, Marks, Owner};
use crate::kernels::range::Channels;
use crate::onnx::{DataType, Graph, Node, TensorProto, ValueId};
use crate::ops::shared::codes::{Coded, Encoding};
use crate::ops::shared::pass::{Pass, matrix_view, require_finite};
use crate::tensors::MatrixView;

/// The bias of a layer that reads a weight, with the scale of that layer's input and the bias's values.
type Reader<'a> = (&'a Bias, f32, Vec<f32>);

pub fn store(pass: &mut Pass, marks: &Marks) -> Result<BTreeMap<Form, Coded<ValueId>>> {
    // A table's scale is not known yet, so a layer that reads one directly keeps its bias in float.
    let input_scale = |bias: &Bias| match marks.activations.get(&bias.input)? {
        Owner::Activation(owner) => Some(marks.parameters[owner].0),
        Owner::Table(_) => None,
    };
    let mut biases: BTreeMap<Form, Vec<Reader>> = BTreeMap::new();
    for (bias, scale) in marks
        .biases
        .iter()
        .filter_map(|bias| Some((bias, input_scale(bias)?)))
    {
        let values = pass.tensors.read_floats(bias.bias.tensor(&pass.graph))?;
        let name = &pass.graph[bias.bias.source].name;
        require_finite(values.iter().all(|value| value.is_finite()))
            .with_context(|| format!("weight `{name}`"))?;
        biases
            .entry(bias.weight)
            .or_default()
            .push((bias, scale, values));
    }
    let forms = marks.constants.iter().map(|(_, form)| *form);
    let encoded = pass.convert_each(
        forms,
        |form| form.weight.source,
        |form| encode(pass, form, biases.get(form).map_or(&[], Vec::as_slice)),
    )?;

    let (mut stored, mut dequantized) = (BTreeMap::new(), BTreeMap::new());
    for (form, tensors) in encoded {
        for (bias, input_scale, values) in biases.get(&form).into_iter().flatten() {
            let scales: Vec<f32> = pass
                .tensors
                .read_floats(&tensors.scale)?
                .iter()
                .map(|scale| scale * input_scale)
                .collect();
            store_bias(pass, bias, values, &scales)?;
        }
        if tensors.codes.dims.len() >= 2 {
            pass.count_converted(form.weight.source);
        }
        let suffixes =
            ["_quantized", "_scale", "_zero_point"].map(|suffix| form.weight.suffix(suffix));
        let coded = tensors.add_to(&mut pass.graph, form.weight.source, suffixes);
        dequantized.insert(
            form,
            dequantize(&mut pass.graph, coded, form.weight.source, form.axis),
        );
        stored.insert(form, coded);
    }
    marks
        .constants
        .iter()
        .for_each(|(slot, form)| pass.graph.redirect(*slot, dequantized[form]));
    Ok(stored)
}

fn encode(pass: &Pass, form: &Form, biases: &[Reader]) -> Result<Coded<TensorProto>> {
    let (graph, store) = (&pass.graph, pass.tensors);
    let shape = form.weight.shape(graph);
    let matrix = if shape.len() > 2 {
        MatrixView::new(form.weight.tensor(graph), shape[0])
    } else {
        matrix_view(graph, form.weight)
    };
    let (channels, group) = match form.axis {
        None => (Channels::Whole, 1),
        Some(0) => (Channels::Rows, 1),
        Some(_) => (Channels::Columns, shape[2..].iter().product()),
    };
    let scale_shape = form.axis.map(|axis| shape[axis]).into_iter().collect();
    let encoding = Encoding {
        tensor: form.weight.tensor(graph),
        matrices: vec![matrix],
        channels,
        group,
        signed: form.scheme.signed,
        shape,
        scale_shape,
    };
    encoding.run(store, |channel, low, high| {
        let (scale, zero_point) = form.scheme.fit(low, high);
        let widen = |scale, (_, input_scale, values): &Reader| {
            let values = if form.axis.is_some() {
                &values[channel..=channel]
            } else {
                &values[..]
            };
            fit_bias(
                scale,
                *input_scale,
                values
                    .iter()
                    .fold(0.0, |largest, value| value.abs().max(largest)),
            )
        };
        (biases.iter().fold(scale, widen), zero_point)
    })
}

/// Widens a weight's scale until the bias, whose scale follows from it, fits 32 bits.
fn fit_bias(weight_scale: f32, input_scale: f32, largest_bias: f32) -> f32 {
    let needed = 1.0001 * (2.0 * f64::from(largest_bias)) / f64::from(u32::MAX - 1);
    let product = f64::from(input_scale) * f64::from(weight_scale);
    if product < needed {
        (f64::from(weight_scale) * (needed / product)) as f32
    } else {
        weight_scale
    }
}

fn store_bias(pass: &mut Pass, bias: &Bias, values: &[f32], scales: &[f32]) -> Result<()> {
    let code = |(value, scale): (&f32, &f32)| {
        ((f64::from(*value) / f64::from(*scale)).round_ties_even() as i32).to_le_bytes()
    };
    let codes: Vec<u8> = values
        .iter()
        .zip(scales.iter().cycle())
        .flat_map(code)
        .collect();
    let axis = bias.weight.axis.map(|_| 0);
    let zero_shape: Vec<usize> = axis.map(|_| scales.len()).into_iter().collect();
    let tensor = |element, shape: &[usize], bytes: &[u8]| pass.tensors.store(element, shape, bytes);
    let tensors = Coded {
        codes: tensor(DataType::Int32, &bias.bias.shape(&pass.graph), &codes)?,
        scale: tensor(
            DataType::Float,
            &[scales.len()],
            &DataType::Float.encode(scales),
        )?,
        zero_point: tensor(DataType::Int32, &zero_shape, &vec![0; 4 * scales.len()])?,
    };
    let (graph, source) = (&mut pass.graph, bias.bias.source);
    let coded = tensors.add_to(
        graph,
        source,
        ["_quantized", "_quantized_scale", "_quantized_zero_point"],
    );
    let value = dequantize(graph, coded, source, axis);
    graph.redirect(bias.slot, value);
    Ok(())
}

pub fn dequantize(
    graph: &mut Graph,
    coded: Coded<ValueId>,
    original: ValueId,
    axis: Option<usize>,
) -> ValueId {
    let name = format!("{}_DequantizeLinear", graph[original].name);
    let mut node = Node::new("DequantizeLinear", coded.inputs()).named(&name);
    axis.into_iter()
        .for_each(|axis| node.set_int("axis", axis as i64));
    graph.emit(
        graph[original].scope,
        node,
        &format!("{name}_Output"),
        DataType::Float,
    )
}
