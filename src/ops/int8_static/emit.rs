//! Puts a QuantizeLinear and a DequantizeLinear after each marked activation.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::marks::{QdqMarks, ScaleSource};
use crate::onnx::{DataType, Graph, Node, ScopeId, Slot, TensorProto, ValueId};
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
    let mut codes = HashMap::new();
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
        let quantized = add_quantize(graph, activation, inputs, element);
        let scope = graph[activation].scope;
        let floats = add_dequantize(graph, scope, quantized, activation, None);
        codes.insert(activation, quantized);
        dequantized.insert((activation, scope), floats);
    }

    let mut renamed_outputs = HashSet::new();
    for (slot, activation) in readers {
        // A runtime fuses a node only with a DequantizeLinear of its own subgraph.
        let scope = match slot {
            Slot::Input(reader, _) if marks.quantizes(reader) => graph[reader].scope,
            _ => graph[activation].scope,
        };
        let floats = *dequantized
            .entry((activation, scope))
            .or_insert_with(|| add_dequantize(graph, scope, codes[&activation], activation, None));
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
    let has_quantized_reader = matches!(slot, Slot::Input(reader, _) if marks.quantizes(reader));
    has_quantized_reader
        || graph[value]
            .producer
            .is_some_and(|producer| marks.quantizes(producer))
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

fn add_quantize(
    graph: &mut Graph,
    activation: ValueId,
    inputs: ScaleInputs,
    element: DataType,
) -> QuantizedValue {
    let ScaleInputs { scale, zero_point } = inputs;
    let name = format!("{}_QuantizeLinear", graph[activation].name);
    let quantize = Node::new("QuantizeLinear", [activation, scale, zero_point]).named(&name);
    QuantizedValue {
        codes: graph.emit(
            graph[activation].scope,
            quantize,
            &format!("{name}_Output"),
            element,
        ),
        scale,
        zero_point,
    }
}

/// Adds a DequantizeLinear that is named after the value for which the codes stand.
pub fn add_dequantize(
    graph: &mut Graph,
    scope: ScopeId,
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
    graph.emit(scope, dequantize, &name, DataType::Float)
}
