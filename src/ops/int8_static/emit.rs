//! Puts a QuantizeLinear and a DequantizeLinear after each marked activation.

use std::collections::{BTreeMap, HashMap};

use super::constants::dequantize;
use super::marks::{Form, Marks, Owner};
use crate::kernels::int8::Scheme;
use crate::onnx::{DataType, Graph, Node, ScopeId, Slot, TensorProto, ValueId};
use crate::ops::shared::codes::Coded;

pub fn emit(
    graph: &mut Graph,
    marks: &Marks,
    stored: &BTreeMap<Form, Coded<ValueId>>,
    scheme: Scheme,
) {
    marks.folded.iter().for_each(|node| graph.bypass(*node));
    let slots = graph.slots();
    let element = if scheme.signed {
        DataType::Int8
    } else {
        DataType::Uint8
    };
    let mut parameters: BTreeMap<Owner, (ValueId, ValueId)> = BTreeMap::new();
    let mut dequantized = HashMap::new();
    for (value, owner) in &marks.activations {
        let (scale, zero_point) = *parameters.entry(*owner).or_insert_with(|| match owner {
            Owner::Table(form) => (stored[form].scale, stored[form].zero_point),
            Owner::Activation(owner) => {
                let (scale, zero_point) = marks.parameters[owner];
                let scale = graph.derive_initializer(
                    *owner,
                    "_scale",
                    TensorProto::scalar(DataType::Float, scale),
                );
                (
                    scale,
                    graph.derive_initializer(
                        *owner,
                        "_zero_point",
                        TensorProto::inline(element, &[], vec![zero_point as u8]),
                    ),
                )
            }
        });
        let name = format!("{}_QuantizeLinear", graph[*value].name);
        let quantize = Node::new("QuantizeLinear", [*value, scale, zero_point]).named(&name);
        let codes = graph.emit(ScopeId::MAIN, quantize, &format!("{name}_Output"), element);
        dequantized.insert(
            *value,
            dequantize(
                graph,
                Coded {
                    codes,
                    scale,
                    zero_point,
                },
                *value,
                None,
            ),
        );
    }
    for (slot, value, twin) in slots
        .into_iter()
        .filter_map(|(slot, value)| Some((slot, value, *dequantized.get(&value)?)))
    {
        // A runtime fuses a node with the pair after it only if the pair is its one reader. An input has no such node.
        let is_quantized_reader =
            matches!(slot, Slot::Input(node, _) if marks.nodes.contains(&node));
        let is_fused = graph[value]
            .producer
            .is_some_and(|node| marks.nodes.contains(&node));
        if !is_quantized_reader && !is_fused {
            continue;
        }
        let is_first_use_as_output = matches!(slot, Slot::Output(ScopeId::MAIN, _))
            && !graph[ScopeId::MAIN].outputs.contains(&twin);
        graph.redirect(slot, twin);
        if is_first_use_as_output {
            graph.hand_over_name(value, twin, "_QuantizeLinear_Input");
        }
    }
}
