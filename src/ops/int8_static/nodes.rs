//! Adds QuantizeLinear and DequantizeLinear nodes, under the names that ONNX Runtime's quantizer gives them.

use crate::onnx::{DataType, Graph, Node, ScopeId, ValueId};
use crate::ops::shared::codes::QuantizedValue;

#[derive(Clone, Copy)]
pub struct QdqNodes {
    /// Before opset 21, only ONNX Runtime's own operators take 16 bits.
    pub are_runtime_operators: bool,
}

impl QdqNodes {
    fn node(self, op: &str, inputs: [ValueId; 3], name: &str) -> Node {
        if self.are_runtime_operators {
            Node::microsoft(op, inputs).named(name)
        } else {
            Node::new(op, inputs).named(name)
        }
    }

    pub fn quantize(
        self,
        graph: &mut Graph,
        floats: ValueId,
        scale: ValueId,
        zero_point: ValueId,
    ) -> QuantizedValue {
        let name = format!("{}_QuantizeLinear", graph[floats].name);
        let quantize = self.node("QuantizeLinear", [floats, scale, zero_point], &name);
        let element = graph[zero_point].ty.element().unwrap_or_default();
        QuantizedValue {
            codes: graph.emit(
                graph[floats].scope,
                quantize,
                &format!("{name}_Output"),
                element,
            ),
            scale,
            zero_point,
        }
    }

    /// The node is named after the `original` value for which the codes stand.
    pub fn dequantize(
        self,
        graph: &mut Graph,
        scope: ScopeId,
        quantized: QuantizedValue,
        original: ValueId,
        axis: Option<usize>,
    ) -> ValueId {
        let name = format!("{}_DequantizeLinear", graph[original].name);
        let mut dequantize = self.node("DequantizeLinear", quantized.values(), &name);
        if let Some(axis) = axis {
            dequantize.set_int("axis", axis as i64);
        }
        graph.emit(
            scope,
            dequantize,
            &format!("{name}_Output"),
            DataType::Float,
        )
    }
}
