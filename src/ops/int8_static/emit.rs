//! Puts a QuantizeLinear and a DequantizeLinear after each marked activation.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::marks::{QdqMarks, ScaleSource};
use crate::onnx::{DataType, Graph, Node, NodeId, ScopeId, Slot, TensorProto, ValueId};
use crate::ops::shared::codes::{Int8Form, QuantizedValue, ScaleAndZeroPoint};

/// The initializers that a QuantizeLinear reads.
#[derive(Clone, Copy)]
struct ScaleInputs {
    scale: ValueId,
    zero_point: ValueId,
}

pub fn emit(
    graph: &mut Graph,
    marks: QdqMarks,
    weights: BTreeMap<Int8Form, QuantizedValue>,
    signed: bool,
) {
    for (node, is_folded) in graph.node_ids().zip(&marks.is_folded) {
        if *is_folded {
            graph.bypass(node);
        }
    }
    // Taken now, so that the new QuantizeLinear nodes are not among the readers.
    let mut readers = graph.slots();
    readers.retain(|&(slot, value)| reads_dequantized(graph, &marks, slot, value));

    let element = if signed {
        DataType::Int8
    } else {
        DataType::Uint8
    };
    let mut scale_inputs: BTreeMap<ScaleSource, ScaleInputs> = BTreeMap::new();
    let mut dequantized = HashMap::new();
    for (&activation, &source) in &marks.activations {
        let inputs = *scale_inputs.entry(source).or_insert_with(|| match source {
            ScaleSource::Activation(owner) => {
                add_scale_inputs(graph, owner, marks.scales[&owner], element)
            }
            ScaleSource::Table(form) => ScaleInputs {
                scale: weights[&form].scale,
                zero_point: weights[&form].zero_point,
            },
        });
        dequantized.insert(activation, add_pair(graph, activation, inputs, element));
    }

    let mut renamed_outputs = HashSet::new();
    for (slot, activation) in readers {
        let floats = dequantized[&activation];
        graph.redirect(slot, floats);
        if matches!(slot, Slot::Output(ScopeId::MAIN, _)) && !renamed_outputs.contains(&activation)
        {
            graph.hand_over_name(activation, floats, "_QuantizeLinear_Input");
            renamed_outputs.insert(activation);
        }
    }
}

/// A runtime fuses a node with the pair after it only if the pair is its one reader, so all others
/// read after the pair. A value from a float node or from outside keeps its bits for float readers.
fn reads_dequantized(graph: &Graph, marks: &QdqMarks, slot: Slot, value: ValueId) -> bool {
    if !marks.activations.contains_key(&value) {
        return false;
    }
    let is_quantized = |node: NodeId| marks.is_quantized.get(node.0) == Some(&true);
    let has_quantized_reader = matches!(slot, Slot::Input(reader, _) if is_quantized(reader));
    has_quantized_reader || graph[value].producer.is_some_and(is_quantized)
}

fn add_scale_inputs(
    graph: &mut Graph,
    owner: ValueId,
    fitted: ScaleAndZeroPoint,
    element: DataType,
) -> ScaleInputs {
    let scale = TensorProto::scalar(DataType::Float, fitted.scale);
    let zero_point = TensorProto::inline(element, &[], vec![fitted.zero_point as u8]);
    ScaleInputs {
        scale: graph.derive_initializer(owner, "_scale", scale),
        zero_point: graph.derive_initializer(owner, "_zero_point", zero_point),
    }
}

/// Returns the floats that come out of the pair.
fn add_pair(
    graph: &mut Graph,
    activation: ValueId,
    inputs: ScaleInputs,
    element: DataType,
) -> ValueId {
    let ScaleInputs { scale, zero_point } = inputs;
    let name = format!("{}_QuantizeLinear", graph[activation].name);
    let quantize = Node::new("QuantizeLinear", [activation, scale, zero_point]).named(&name);
    let quantized = QuantizedValue {
        codes: graph.emit(ScopeId::MAIN, quantize, &format!("{name}_Output"), element),
        scale,
        zero_point,
    };
    add_dequantize(graph, quantized, activation, None)
}

/// Adds a DequantizeLinear that is named after the value for which the codes stand.
pub fn add_dequantize(
    graph: &mut Graph,
    quantized: QuantizedValue,
    original: ValueId,
    axis: Option<usize>,
) -> ValueId {
    let name = format!("{}_DequantizeLinear", graph[original].name);
    let mut dequantize = Node::new("DequantizeLinear", quantized.values()).named(&name);
    if let Some(axis) = axis {
        dequantize.set_int("axis", axis as i64);
    }
    let name = format!("{name}_Output");
    graph.emit(graph[original].scope, dequantize, &name, DataType::Float)
}
