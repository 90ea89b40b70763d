//! Puts a QuantizeLinear and a DequantizeLinear after each marked activation.

use std::collections::{BTreeMap, HashSet};

use super::marks::{QdqMarks, ScaleSource};
use super::nodes::QdqNodes;
use crate::kernels::int8::Scheme;
use crate::onnx::{DataType, Graph, ScopeId, Slot, TensorProto, ValueId};
use crate::ops::shared::codes::{Int8Form, QuantizedValue, code_type};

/// The initializers that a QuantizeLinear reads.
#[derive(Clone, Copy)]
struct ScaleInputs {
    scale: ValueId,
    zero_point: ValueId,
}

struct PairEmitter<'a> {
    graph: &'a mut Graph,
    marks: &'a QdqMarks,
    weights: BTreeMap<Int8Form, QuantizedValue>,
    nodes: QdqNodes,
    scale_inputs: BTreeMap<(ScaleSource, Scheme), ScaleInputs>,
    codes: BTreeMap<(ValueId, Scheme), QuantizedValue>,
    dequantized: BTreeMap<(ValueId, Scheme, ScopeId), ValueId>,
}

pub fn emit(
    graph: &mut Graph,
    marks: &QdqMarks,
    weights: BTreeMap<Int8Form, QuantizedValue>,
    nodes: QdqNodes,
) {
    for (node, node_marks) in graph.node_ids().zip(&marks.nodes) {
        if node_marks.is_folded {
            graph.bypass(node);
        }
    }
    let mut emitter = PairEmitter {
        graph,
        marks,
        weights,
        nodes,
        scale_inputs: BTreeMap::new(),
        codes: BTreeMap::new(),
        dequantized: BTreeMap::new(),
    };
    // Taken now, so that the new QuantizeLinear nodes are not among the readers.
    let mut readers = emitter.graph.slots();
    readers.retain(|&(slot, value)| emitter.reads_dequantized(slot, value));
    for &activation in marks.activations.keys() {
        emitter.own_floats(activation);
    }

    let mut renamed_outputs = HashSet::new();
    for (slot, activation) in readers {
        let floats = emitter.floats_for(slot, activation);
        emitter.graph.redirect(slot, floats);
        if matches!(slot, Slot::Output(ScopeId::MAIN, _)) && renamed_outputs.insert(activation) {
            emitter
                .graph
                .hand_over_name(activation, floats, "_QuantizeLinear_Input");
        }
    }
}

impl PairEmitter<'_> {
    /// A runtime fuses a node with the pair after it only if the pair is its one reader, so all others
    /// read after the pair. A value from a float node or from outside keeps its bits for float readers.
    fn reads_dequantized(&self, slot: Slot, value: ValueId) -> bool {
        if !self.marks.activations.contains_key(&value) {
            return false;
        }
        let has_quantized_reader =
            matches!(slot, Slot::Input(reader, _) if self.marks.reads_codes(reader));
        // An input that is also an output would lose its name.
        let is_passed_through = self.graph[value].is_input && matches!(slot, Slot::Output(..));
        has_quantized_reader || (self.exists_only_as_codes(value) && !is_passed_through)
    }

    fn exists_only_as_codes(&self, value: ValueId) -> bool {
        let producer = self.graph[value].producer;
        self.marks.interface.contains(&value)
            || producer.is_some_and(|node| self.marks.writes_codes(node))
    }

    fn own_scheme(&self, activation: ValueId) -> Scheme {
        match self.graph[activation].producer {
            Some(producer) if self.marks.writes_codes(producer) => self.marks.scheme_of(producer),
            _ => self.marks.default_scheme,
        }
    }

    fn own_floats(&mut self, activation: ValueId) -> ValueId {
        self.floats(
            activation,
            self.own_scheme(activation),
            self.graph[activation].scope,
        )
    }

    fn floats_for(&mut self, slot: Slot, activation: ValueId) -> ValueId {
        let reader = match slot {
            Slot::Input(reader, _) if self.marks.reads_codes(reader) => reader,
            _ => return self.own_floats(activation),
        };
        let scheme = match self.marks.activations[&activation] {
            ScaleSource::Activation(_) => self.marks.scheme_of(reader),
            ScaleSource::Table(_) => self.own_scheme(activation),
        };
        // A runtime fuses a node only with a DequantizeLinear of its own subgraph.
        self.floats(activation, scheme, self.graph[reader].scope)
    }

    fn floats(&mut self, activation: ValueId, scheme: Scheme, scope: ScopeId) -> ValueId {
        if let Some(floats) = self.dequantized.get(&(activation, scheme, scope)) {
            return *floats;
        }
        let codes = self.codes(activation, scheme);
        let floats = self
            .nodes
            .dequantize(self.graph, scope, codes, activation, None);
        self.dequantized.insert((activation, scheme, scope), floats);
        floats
    }

    fn codes(&mut self, activation: ValueId, scheme: Scheme) -> QuantizedValue {
        if let Some(codes) = self.codes.get(&(activation, scheme)) {
            return *codes;
        }
        // A second pair converts the codes of a node to the type of its reader.
        let is_conversion =
            scheme != self.own_scheme(activation) && self.exists_only_as_codes(activation);
        let floats = if is_conversion {
            self.own_floats(activation)
        } else {
            activation
        };
        let ScaleInputs { scale, zero_point } =
            self.scale_inputs(self.marks.activations[&activation], scheme);
        let codes = self.nodes.quantize(self.graph, floats, scale, zero_point);
        self.codes.insert((activation, scheme), codes);
        codes
    }

    fn scale_inputs(&mut self, source: ScaleSource, scheme: Scheme) -> ScaleInputs {
        *self
            .scale_inputs
            .entry((source, scheme))
            .or_insert_with(|| match source {
                ScaleSource::Activation(owner) => {
                    let fitted = self.marks.ranges[&owner].fit(scheme);
                    let scale = TensorProto::scalar(DataType::Float, fitted.scale);
                    let zero_point = TensorProto::from_integers(
                        code_type(scheme),
                        &[],
                        &[fitted.zero_point.into()],
                    );
                    ScaleInputs {
                        scale: self.graph.derive_initializer(owner, "_scale", scale),
                        zero_point: self
                            .graph
                            .derive_initializer(owner, "_zero_point", zero_point),
                    }
                }
                ScaleSource::Table(form) => ScaleInputs {
                    scale: self.weights[&form].scale,
                    zero_point: self.weights[&form].zero_point,
                },
            })
    }
}
