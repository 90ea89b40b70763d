//! Finds squares, sums and epsilons, from where they arise to the operator that depends on their range.
//!
//! A spelled-out norm is the usual case. The cube in a GELU is not one: it ends in a Tanh, which takes an overflow well.

use super::known::{KnownValues, input_at, is_marked_at, reads_marked, writes_marked};
use super::limits::is_tiny;
use crate::analysis::property::Property;
use crate::analysis::roles;
use crate::onnx::{FlowNode, Graph, ScopeId, Through, ValueId};

/// A factor below this is there to bring a large sum back into range.
const SHRINKING: f32 = 1.0 / 64.0;

struct GuardSearch<'a> {
    known: &'a KnownValues<'a>,
    huge: &'a [bool],
    counts: &'a [bool],
    flags: &'a [bool],
    feeds_log: Vec<bool>,
    inverses: Vec<bool>,
}

pub fn find_guarded(
    known: &KnownValues,
    huge: &[bool],
    counts: &[bool],
    flags: &[bool],
) -> Vec<bool> {
    let graph = known.graph;
    let flow = known.flow;
    let search = GuardSearch {
        known,
        huge,
        counts,
        flags,
        feeds_log: roles::feeds_log(graph, flow),
        inverses: find_inverses(known),
    };

    // Forward: the values that may be far from 1.
    let tiny = known.mark(|value| known.is_tiny(value));
    let fragile = flow.mark_forward(tiny, |unit, fragile| {
        let passes_on = reads_marked(unit, fragile) && search.carries_range(unit);
        known.has_float_result(unit) && (passes_on || search.strains_range(unit))
    });
    let is_fragile = |value: ValueId| fragile[value.0] && known.is_float(value);

    // Backward: those among them that lead to a place where it matters. The model's outputs are such places.
    let mut needed = graph[ScopeId::MAIN].outputs.clone();
    for unit in &flow.units {
        if search.depends_on_range(unit) {
            needed.extend(unit.inputs());
        }
    }
    needed.retain(|value| is_fragile(*value));
    flow.mark_backward(needed, |unit, _, input| {
        is_fragile(input) && search.carries_range(unit)
    })
}

/// The values that are one over something. To multiply by one is to divide.
fn find_inverses(known: &KnownValues) -> Vec<bool> {
    known.flow.mark_forward(known.no_marks(), |unit, inverses| {
        match unit.op(known.graph) {
            "Reciprocal" => true,
            "Div" => is_marked_at(unit, 0, &known.roles.fixed),
            "Pow" => {
                let exponents = known.entries_at(unit, 1);
                exponents.is_some_and(|exponents| exponents.iter().all(|exponent| *exponent < 0.0))
            }
            "Mul" => known.has_fixed_operand(unit) && reads_marked(unit, inverses),
            _ => known.operator(unit).has(Property::Moves) && reads_marked(unit, inverses),
        }
    })
}

impl GuardSearch<'_> {
    /// Whether a unit can turn ordinary inputs into a result far from 1.
    fn strains_range(&self, unit: &FlowNode) -> bool {
        let known = self.known;
        if known.has_attribute(unit, is_tiny) {
            return true;
        }
        let operator = known.operator(unit);
        match unit.op(known.graph) {
            "Pow" => {
                let exponents = known.entries_at(unit, 1);
                exponents
                    .is_none_or(|exponents| exponents.iter().any(|exponent| exponent.abs() > 1.0))
            }
            "Mul" | "Einsum" if is_square(known.graph, unit) => true,
            "Div" => is_marked_at(unit, 1, &known.roles.fixed) && is_marked_at(unit, 1, self.huge),
            _ if operator.has(Property::Layer) => self.layer_strains_range(unit),
            _ => operator.has(Property::Grows),
        }
    }

    fn layer_strains_range(&self, layer: &FlowNode) -> bool {
        let has_weight = reads_marked(layer, &self.known.roles.fixed);
        if has_weight {
            return input_at(layer, 1).is_some_and(|weight| self.known.is_tiny(weight));
        }
        // A product of activations and a mask is a sum.
        reads_marked(layer, self.counts) || reads_marked(layer, self.flags)
    }

    /// Whether an input far from 1 gives such a result. A division by an activation ends that, as in a norm.
    fn carries_range(&self, unit: &FlowNode) -> bool {
        let known = self.known;
        let operator = known.operator(unit);
        match unit.op(known.graph) {
            "Mul" => known.has_fixed_operand(unit) || !reads_marked(unit, &self.inverses),
            "Div" => known.has_fixed_operand(unit),
            // A filter bank carries a power spectrum to its logarithm.
            _ if operator.has(Property::Layer) => writes_marked(unit, &self.feeds_log),
            _ => operator.has_any(&[
                Property::Moves,
                Property::Arithmetic,
                Property::CarriesRange,
            ]),
        }
    }

    /// Whether a unit's result is wrong if an input overflowed or was flushed to zero.
    fn depends_on_range(&self, unit: &FlowNode) -> bool {
        let known = self.known;
        let operator = known.operator(unit);
        if operator.has(Property::NeedsRange) || self.shrinks(unit) {
            return true;
        }
        if operator.has_any(&[Property::Saturates, Property::ReadsOnlyShape]) {
            return false;
        }
        if reads_marked(unit, self.huge) || !known.has_float_result(unit) {
            return true;
        }
        !self.carries_range(unit) && !operator.has(Property::Layer)
    }

    /// Whether a unit multiplies by a small constant or by a count, as a mean does after its sum.
    fn shrinks(&self, unit: &FlowNode) -> bool {
        if unit.op(self.known.graph) != "Mul" {
            return false;
        }
        let mut magnitudes = unit
            .inputs()
            .filter_map(|input| self.known.magnitude(input));
        reads_marked(unit, self.counts) || magnitudes.any(|magnitude| magnitude < SHRINKING)
    }
}

/// Whether a product's two operands are copies of one value, or are computed alike from the same inputs.
fn is_square(graph: &Graph, product: &FlowNode) -> bool {
    let (Some(left), Some(right)) = (input_at(product, 0), input_at(product, 1)) else {
        return false;
    };
    let left = graph.origin(left, Through::Casts).value;
    let right = graph.origin(right, Through::Casts).value;
    if left == right {
        return true;
    }
    let (Some(first), Some(second)) = (graph.producer(left), graph.producer(right)) else {
        return false;
    };
    first.op_type() == second.op_type()
        && first.inputs == second.inputs
        && first.outputs.len() == 1
        && !first.inputs.is_empty()
}
