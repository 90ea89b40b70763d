//! Inputs and outputs that are integer codes, with their scales and zero points in the model's metadata.

use anyhow::Result;

use super::encoded::read_encoded_outline;
use super::graph::Graph;
use super::ids::{ScopeId, Slot, ValueId};
use super::interface::Interface;
use super::node::Node;
use super::proto::{DataType, StringStringEntryProto, TensorProto};
use super::types::Type;

const SCALE: &str = "quantization_scale";
const ZERO_POINT: &str = "quantization_zero_point";

/// The encoded `model`, with a conversion at each coded input and output that is float32 in the model which
/// `read_original` gives.
pub fn with_float_ports(
    model: Vec<u8>,
    read_original: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let metadata = read_encoded_outline(&model)?.metadata_props;
    if !metadata.iter().any(|entry| entry.key().starts_with(SCALE)) {
        return Ok(model);
    }
    let Interface { inputs, outputs } = Interface::of(&read_original()?)?;
    let mut graph = Graph::decode(&model)?;
    graph.restore_float_ports(|name| {
        let mut ports = inputs.iter().chain(&outputs);
        ports.any(|port| port.name == name && port.element_type() == "float32")
    });
    graph.encode()
}

impl Graph {
    pub fn set_code_parameters(&mut self, port: &str, scale: f32, zero_point: i64) {
        for (key, value) in [
            (SCALE, scale.to_string()),
            (ZERO_POINT, zero_point.to_string()),
        ] {
            let key = Some(format!("{key}.{port}"));
            let entries = &mut self.model.metadata_props;
            entries.retain(|entry| entry.key != key);
            entries.push(StringStringEntryProto {
                key,
                value: Some(value),
            });
        }
    }

    fn restore_float_ports(&mut self, was_float: impl Fn(&str) -> bool) {
        let uses = self.uses();
        for input in self.required_inputs() {
            if was_float(&self[input].name)
                && let Some(element) = self[input].ty.element()
                && let Some(quantize) = self.converter("QuantizeLinear", input, element)
            {
                let name = format!("{}_codes", self[input].name);
                let codes = self.emit(ScopeId::MAIN, quantize, &name, element);
                self[input].ty = Type::FLOAT;
                for slot in uses.of(input) {
                    self.redirect(*slot, codes);
                }
            }
        }
        for (index, output) in self[ScopeId::MAIN].outputs.clone().into_iter().enumerate() {
            if was_float(&self[output].name)
                && let Some(element) = self[output].ty.element()
                && let Some(dequantize) = self.converter("DequantizeLinear", output, element)
            {
                let floats = self.emit(ScopeId::MAIN, dequantize, "floats", DataType::Float);
                self.hand_over_name(output, floats, "_codes");
                self.redirect(Slot::Output(ScopeId::MAIN, index), floats);
            }
        }
    }

    fn converter(&mut self, op: &str, port: ValueId, element: DataType) -> Option<Node> {
        if !element.is_integer() {
            return None;
        }
        let text_of = |key: &str| {
            let key = format!("{key}.{}", self[port].name);
            let mut entries = self.model.metadata_props.iter();
            entries
                .find(|entry| entry.key() == key)
                .map(|entry| entry.value())
        };
        let scale = TensorProto::scalar(DataType::Float, text_of(SCALE)?.parse().ok()?);
        let zero_point = text_of(ZERO_POINT)?.parse().ok()?;
        let zero_point = TensorProto::from_integers(element, &[], &[zero_point]);
        let scale = self.add_initializer(ScopeId::MAIN, SCALE, scale);
        let zero_point = self.add_initializer(ScopeId::MAIN, ZERO_POINT, zero_point);
        // This one takes every type of code in any opset.
        Some(Node::microsoft(op, [port, scale, zero_point]))
    }
}
