//! The precision in which each unit can compute, judged before any Cast is placed.

use std::collections::BTreeMap;

use crate::analysis::hazards::Hazards;
use crate::analysis::operators::{Operator, Property, is_large_pool};
use crate::kernels::range::Magnitude;
use crate::onnx::{Flow, FlowNode, Graph, Node, Rule, Signature, Type, ValueId};

/// All that is known of a graph before any precision is chosen.
pub struct HalfAnalysis<'a> {
    pub graph: &'a Graph,
    pub flow: &'a Flow,
    /// For each unit, why the recipe keeps it in float32.
    pub vetoes: &'a [Option<&'static str>],
    /// Of each float32 constant.
    pub magnitudes: &'a BTreeMap<ValueId, Magnitude>,
    pub hazards: &'a Hazards,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    Half,
    /// The unit only moves values, so it can take the precision that needs fewer Casts.
    Either,
    Float32,
    /// Float32, and for this reason the unit's constants too.
    Untouched(&'static str),
}

impl HalfAnalysis<'_> {
    /// One for each unit.
    pub fn precisions(&self) -> Vec<Precision> {
        let units = 0..self.flow.units.len();
        let mut precisions: Vec<Precision> = units.map(|unit| self.precision_of(unit)).collect();
        self.widen_transposes(&mut precisions);
        precisions
    }

    /// ONNX Runtime fuses a Transpose into a MatMul across a Cast. If that Cast widens half, and its own Casts
    /// stand before the Transpose, the process crashes at load. So the Cast goes before the Transpose.
    fn widen_transposes(&self, precisions: &mut [Precision]) {
        let graph = self.graph;
        let mut operands = Vec::new();
        for (unit, precision) in self.flow.units.iter().zip(&*precisions) {
            let is_product = matches!(graph[unit.node].op_type(), "MatMul" | "FusedMatMul");
            if is_product && *precision != Precision::Half {
                operands.extend(unit.inputs());
            }
        }
        let passes_on = |unit: &FlowNode| {
            !unit.is_link
                && matches!(
                    unit.op(graph),
                    "Transpose" | "Identity" | "Cast" | "Dropout"
                )
        };
        let is_operand = self
            .flow
            .mark_backward(operands, |unit, _, _| passes_on(unit));
        for (unit, precision) in self.flow.units.iter().zip(precisions) {
            let writes_operand = unit.writes_marked(&is_operand);
            if writes_operand && passes_on(unit) && *precision == Precision::Either {
                *precision = Precision::Float32;
            }
        }
    }

    fn precision_of(&self, unit_index: usize) -> Precision {
        let graph = self.graph;
        let unit = &self.flow.units[unit_index];
        if let Some(reason) = self.vetoes[unit_index] {
            return Precision::Untouched(reason);
        }
        let mut values = unit.inputs().chain(unit.writes.iter().copied());
        if values.any(|value| graph[value].ty.element().is_none()) {
            return Precision::Untouched("read beside a sequence or a value of unknown type");
        }
        let node = &graph[unit.node];
        let Some(signature) = Signature::of(graph, node) else {
            return Precision::Untouched("read by an unknown operator");
        };
        // A link passes on values of any type, whatever its If or Loop does besides.
        if !unit.is_link {
            if refuses_half(graph, node, signature) {
                return Precision::Untouched("read by an operator without fp16");
            }
            if needs_float32(node) || sets_own_type(graph, unit, signature) {
                return Precision::Float32;
            }
        }
        if self.hazards.risky[unit_index] {
            Precision::Float32
        } else if Operator::of_unit(graph, unit).has(Property::Moves) {
            Precision::Either
        } else {
            Precision::Half
        }
    }

    /// Whether the recipe lets any reader of a value change.
    pub fn has_selected_reader(&self, value: ValueId) -> bool {
        let readers = self.flow.readers(value);
        readers.iter().any(|unit| self.vetoes[*unit].is_none())
    }
}

/// Whether the operator's type rules forbid half for one of the node's floats, or fix them all.
fn refuses_half(graph: &Graph, node: &Node, signature: &Signature) -> bool {
    let inputs = node.inputs.iter().enumerate();
    let inputs = inputs.map(|(index, value)| (*value, signature.input(index)));
    let outputs = node.outputs.iter().enumerate();
    let outputs = outputs.map(|(index, value)| (*value, signature.output(index)));

    let mut has_fixed_float = false;
    let mut has_free_float = false;
    for (value, rule) in inputs.chain(outputs) {
        if !is_float32(graph, value) {
            continue;
        }
        match rule {
            Rule::Fixed(_) => has_fixed_float = true,
            Rule::Variable { allows_half, .. } if allows_half => has_free_float = true,
            Rule::Variable { .. } | Rule::Any => return true,
        }
    }
    has_fixed_float && !has_free_float
}

/// Whether the node needs float32 although its type rules allow half.
fn needs_float32(node: &Node) -> bool {
    let operator = Operator::of(node);
    if operator.has(Property::ReducesOnlyFloat32) {
        return node.text("reduction").is_some_and(|kind| kind != b"none");
    }
    // An operator with a body, such as BeamSearch, takes its own type from the body's, which stays.
    !node.bodies.is_empty()
        || is_large_pool(node)
        || operator.has_any(&[
            Property::NeedsFloat32,
            Property::InheritsType,
            Property::FaultyInHalf,
        ])
}

/// Whether an attribute or a default makes a result float32, so that half inputs would not change it.
fn sets_own_type(graph: &Graph, unit: &FlowNode, signature: &Signature) -> bool {
    let node = &graph[unit.node];
    // `emit` rewrites the attributes of these two.
    if matches!(node.standard_op(), "Cast" | "ConstantOfShape") {
        return false;
    }
    for (index, output) in node.outputs.iter().enumerate() {
        let rule = signature.output(index);
        if !is_float32(graph, *output) || !matches!(rule, Rule::Variable { .. }) {
            continue;
        }
        let follows_an_input = unit
            .indexed_inputs()
            .any(|(input, _)| signature.input(input) == rule);
        if !follows_an_input {
            return true;
        }
    }
    false
}

fn is_float32(graph: &Graph, value: Option<ValueId>) -> bool {
    value.is_some_and(|value| graph[value].ty == Type::FLOAT)
}
