//! Which nodes a target gains from quantizing. Each pair rounds, so one that buys no integer kernel is a loss.

use super::marks::QdqMarks;
use super::options::Placement;
use crate::analysis::operators::{Operator, QdqRule};
use crate::analysis::roles::is_matrix;
use crate::onnx::{Flow, Graph, Node, Through, Type, ValueId};

/// How much of a node is quantized.
#[derive(Clone, Copy, PartialEq)]
pub enum QdqExtent {
    Nothing,
    /// Its result stays in float.
    Inputs,
    InputsAndOutputs,
}

pub struct PlacementRule<'a> {
    graph: &'a Graph,
    placement: Placement,
    /// For each value, whether it reaches a layer's input through nodes that can work on codes.
    leads_to_layer: Vec<bool>,
}

impl<'a> PlacementRule<'a> {
    pub fn new(graph: &'a Graph, placement: Placement) -> Self {
        let mut leads_to_layer = Vec::new();
        if placement == Placement::Cpu {
            let layers = graph.node_ids().filter(|node| is_layer(&graph[*node]));
            let inputs = layers.filter_map(|layer| graph[layer].input(0));
            leads_to_layer = Flow::of(graph).mark_backward(inputs, |unit, _, _| {
                let rule = Operator::of_unit(graph, unit).qdq_rule();
                rule.is_some_and(|rule| rule != QdqRule::Weighted)
            });
        }
        Self {
            graph,
            placement,
            leads_to_layer,
        }
    }

    /// Whether a layer may be quantized although its input cannot be. That saves bytes, and costs time.
    pub fn takes_weights_alone(&self) -> bool {
        matches!(self.placement, Placement::Ort | Placement::Qnn)
    }

    /// `marks` has those of the nodes before this one.
    pub fn extent(&self, node: &Node, marks: &QdqMarks) -> QdqExtent {
        let has_matrix_at = |index: usize| {
            let weight = node.input(index).and_then(|input| self.graph.weight(input));
            weight.is_some_and(|weight| is_matrix(weight.tensor(self.graph)))
        };
        let gains =
            |holds: bool, extent: QdqExtent| if holds { extent } else { QdqExtent::Nothing };
        match (self.placement, node.standard_op()) {
            (Placement::Ort | Placement::Qnn, _) => QdqExtent::InputsAndOutputs,
            (_, "Gather") if has_matrix_at(0) => QdqExtent::InputsAndOutputs,

            // ONNX Runtime has an integer Conv only with codes on both sides, and no integer ConvTranspose.
            (Placement::Cpu, "Conv") => gains(has_matrix_at(1), QdqExtent::InputsAndOutputs),
            (Placement::Cpu, "Gemm" | "MatMul") => gains(has_matrix_at(1), QdqExtent::Inputs),
            (Placement::Cpu, _) => gains(
                self.continues_chain(node, marks),
                QdqExtent::InputsAndOutputs,
            ),

            (Placement::Tensorrt, "Add") => {
                gains(self.joins_shortcut(node, marks), QdqExtent::Inputs)
            }
            (Placement::Tensorrt, _) => gains(
                is_layer(node) && !reads_probabilities(self.graph, node),
                QdqExtent::Inputs,
            ),
        }
    }

    /// Whether a node stands between quantized layers, so that leaving it in float would cost two conversions.
    fn continues_chain(&self, node: &Node, marks: &QdqMarks) -> bool {
        let data = match Operator::of(node).qdq_rule() {
            Some(QdqRule::OwnRanges) if !matches!(node.standard_op(), "Softmax" | "CumSum") => {
                &node.inputs[..]
            }
            Some(QdqRule::KeepsRange | QdqRule::Special) if !node.inputs.is_empty() => {
                &node.inputs[..1]
            }
            _ => return false,
        };
        let mut floats = data
            .iter()
            .flatten()
            .filter(|input| self.graph[**input].ty == Type::FLOAT);
        let is_written_in_codes = |input: &ValueId| {
            self.graph[*input]
                .producer
                .is_some_and(|producer| marks.writes_codes(producer))
        };
        // A clamp goes into the range of the layer before it, and so is free.
        let is_free = matches!(node.standard_op(), "Relu" | "Clip");
        floats
            .clone()
            .all(|input| marks.activations.contains_key(input))
            && floats.any(is_written_in_codes)
            && node
                .output(0)
                .is_some_and(|output| is_free || self.leads_to_layer[output.0])
    }

    /// TensorRT fuses the Add of a residual block into the Conv before it only if the shortcut comes in codes.
    fn joins_shortcut(&self, add: &Node, marks: &QdqMarks) -> bool {
        let is_conv_result = |value: ValueId| {
            let producer = self.graph[value].producer;
            producer.is_some_and(|conv| {
                self.graph[conv].standard_op() == "Conv" && marks.reads_codes(conv)
            })
        };
        let is_marked = |value: ValueId| marks.activations.contains_key(&value);
        match (add.input(0), add.input(1)) {
            (Some(left), Some(right)) => {
                (is_conv_result(left) && is_marked(right))
                    || (is_conv_result(right) && is_marked(left))
            }
            _ => false,
        }
    }
}

pub fn is_layer(node: &Node) -> bool {
    matches!(
        node.standard_op(),
        "Conv" | "ConvTranspose" | "Gemm" | "MatMul"
    )
}

/// Over a long sequence, most weights of an attention are below one step.
pub fn reads_probabilities(graph: &Graph, layer: &Node) -> bool {
    layer.inputs.iter().flatten().any(|input| {
        let mut value = graph.origin(*input, Through::Casts).value;
        // An old Softmax is followed by a Reshape, and a masked one by a Where.
        if let Some(node) = graph.producer(value)
            && matches!(node.standard_op(), "Reshape" | "Where" | "Dropout")
        {
            let mut inputs = node.inputs.iter().flatten();
            value = *inputs
                .find(|input| graph.producer_of_kind(**input, "Softmax").is_some())
                .unwrap_or(&value);
        }
        graph.producer_of_kind(value, "Softmax").is_some()
    })
}
