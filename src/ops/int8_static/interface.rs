//! `quantize_io`: moves the first QuantizeLinear and the last DequantizeLinear out of the model, to its caller.

use anyhow::Result;

use crate::onnx::{Graph, Node, ScopeId, Type, ValueId};
use crate::ops::shared::pass::Pass;

/// Each input and output that is to be codes has a pair by now, through which all its readers go.
pub fn expose_codes(pass: &mut Pass) -> Result<()> {
    pass.graph.clear_dead_nodes()?;
    let uses = pass.graph.uses();
    for input in pass.graph.required_inputs() {
        let reader = uses
            .sole_reader(input)
            .map(|(reader, _)| pass.graph[reader].clone());
        let quantize = reader.filter(|reader| reader.op_type() == "QuantizeLinear");
        note(pass, "input", input, quantize.as_ref());
        if let Some(codes) = quantize.and_then(|quantize| quantize.output(0)) {
            pass.graph[input].ty = pass.graph[codes].ty;
            for slot in uses.of(codes) {
                pass.graph.redirect(*slot, input);
            }
        }
    }
    for (index, output) in pass.graph[ScopeId::MAIN]
        .outputs
        .clone()
        .into_iter()
        .enumerate()
    {
        let producer = pass.graph.producer(output).cloned();
        let dequantize = producer.filter(|producer| producer.op_type() == "DequantizeLinear");
        note(pass, "output", output, dequantize.as_ref());
        if let Some(codes) = dequantize.and_then(|dequantize| dequantize.input(0)) {
            if !pass.graph[ScopeId::MAIN].outputs.contains(&codes) {
                pass.graph.hand_over_name(output, codes, "_dequantized");
            }
            pass.graph[ScopeId::MAIN].outputs[index] = codes;
        }
    }
    Ok(())
}

/// Callers need the scale and the zero point, so the file's metadata has them too.
fn note(pass: &mut Pass, kind: &str, value: ValueId, converter: Option<&Node>) {
    let name = pass.graph[value].name.clone();
    match converter.and_then(|node| parameters(&pass.graph, node)) {
        Some((element, scale, zero_point)) => {
            pass.graph.set_code_parameters(&name, scale, zero_point);
            pass.notes.push(format!(
                "the {kind} `{name}` is {element}, with the scale {scale} and the zero point {zero_point}"
            ));
        }
        None if pass.graph[value].ty == Type::FLOAT => {
            pass.warn(format!(
                "the {kind} `{name}` stays in float, since one range would not suit it"
            ));
        }
        None => {}
    }
}

fn parameters(graph: &Graph, converter: &Node) -> Option<(String, f32, i64)> {
    let zero_point = graph.constant(converter.input(2)?)?;
    let scale = graph.scalar(converter.input(1)?)?;
    Some((
        zero_point.element().label(),
        scale,
        zero_point.small_ints()?.pop()?,
    ))
}
