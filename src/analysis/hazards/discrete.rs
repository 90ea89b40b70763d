//! Finds the floats that stand for booleans or for whole numbers.

use super::known::{KnownValues, is_marked_at};
use crate::analysis::property::Property;
use crate::onnx::{DataType, FlowNode, Type, ValueId};

pub struct Discrete {
    /// Floats made from booleans and constants alone, such as `1 - mask`.
    pub flags: Vec<bool>,
    /// Floats made from whole numbers and constants alone: lengths, positions and integer sums.
    pub counts: Vec<bool>,
}

impl Discrete {
    pub fn find(known: &KnownValues) -> Self {
        Self {
            flags: find_flags(known),
            counts: find_counts(known),
        }
    }

    pub fn has(&self, value: ValueId) -> bool {
        self.flags[value.0] || self.counts[value.0]
    }
}

fn find_flags(known: &KnownValues) -> Vec<bool> {
    let graph = known.graph;
    known.flow.mark_forward(known.no_marks(), |unit, flags| {
        let op = unit.op(graph);
        let reads_boolean = unit
            .inputs()
            .any(|input| graph[input].ty == Type::Tensor(DataType::Bool));
        if op == "Cast" && reads_boolean {
            return true;
        }
        let keeps_flags = known.operator(unit).has(Property::Moves) || matches!(op, "Sub" | "Mul");
        keeps_flags && reads_only_marked_and_fixed(known, unit, flags)
    })
}

fn find_counts(known: &KnownValues) -> Vec<bool> {
    let marks = known.flow.mark_forward(known.no_marks(), |unit, counts| {
        known.has_float_result(unit) && gives_counts(known, unit, counts)
    });
    // A unit's other results, such as a zero point, were marked along with its floats.
    known.mark(|value| marks[value.0] && known.is_float(value))
}

fn gives_counts(known: &KnownValues, unit: &FlowNode, counts: &[bool]) -> bool {
    // One count among the values that a link joins is enough.
    if unit.is_link {
        return unit
            .inputs()
            .any(|input| known.is_float(input) && counts[input.0]);
    }
    let operator = known.operator(unit);
    if operator.has(Property::Casts) {
        let element = unit
            .input(0)
            .and_then(|input| known.graph[input].ty.element());
        return element.is_some_and(DataType::is_integer) || is_marked_at(unit, 0, counts);
    }
    if operator.has(Property::GivesCounts) {
        return true;
    }
    operator.has_any(&[Property::Moves, Property::Arithmetic])
        && reads_only_marked_and_fixed(known, unit, counts)
}

/// Whether a unit reads a marked value, and no float that is neither marked nor made from constants.
fn reads_only_marked_and_fixed(known: &KnownValues, unit: &FlowNode, marks: &[bool]) -> bool {
    let mut floats = unit.inputs().filter(|input| known.is_float(*input));
    unit.reads_marked(marks) && floats.all(|input| marks[input.0] || known.roles.fixed[input.0])
}
