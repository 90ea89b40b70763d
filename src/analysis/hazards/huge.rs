//! Follows huge constants and masks forward, up to an operator that bounds its result.

use super::known::{KnownValues, input_at, is_marked_at, reads_marked};
use super::limits::{is_huge, is_tiny};
use crate::analysis::property::Property;
use crate::onnx::{FlowNode, ValueId};

/// The values that may be too large for half precision. Each of `masks` comes after the unit that adds it.
pub fn find_huge(known: &KnownValues, masks: &[(usize, ValueId)]) -> Vec<bool> {
    let mut huge = known.mark(|value| known.magnitude(value).is_some_and(is_huge));
    for (adder, _) in masks {
        for masked in &known.flow.units[*adder].writes {
            huge[masked.0] = true;
        }
    }
    known.flow.mark_forward(huge, |unit, huge| {
        known.has_float_result(unit) && gives_huge(known, unit, huge)
    })
}

fn gives_huge(known: &KnownValues, unit: &FlowNode, huge: &[bool]) -> bool {
    match unit.op(known.graph) {
        "Clip" => {
            let is_ordinary = |index| input_at(unit, index).is_some_and(|limit| !huge[limit.0]);
            let is_limited = is_ordinary(1) && is_ordinary(2);
            is_marked_at(unit, 0, huge) && !is_limited
        }
        "Min" => may_pick_huge(known, unit, huge, |limit| limit > 0.0),
        "Max" => may_pick_huge(known, unit, huge, |limit| limit < 0.0),
        // A huge divisor brings a huge value back.
        "Div" if is_marked_at(unit, 1, huge) => false,
        "Div" => {
            let divisors = known.entries_at(unit, 1).unwrap_or_default();
            is_marked_at(unit, 0, huge) || divisors.iter().any(|divisor| is_tiny(divisor.abs()))
        }
        // So does a tiny factor.
        "Mul" if unit.inputs().any(|input| known.is_tiny(input)) => false,
        // The second input gives only a type.
        "CastLike" => is_marked_at(unit, 0, huge),
        "Pad" if known.has_attribute(unit, is_huge) => true,
        _ => reads_marked(unit, huge) && !known.operator(unit).has(Property::Bounds),
    }
}

/// Whether a Min or a Max has a huge input other than a constant on the side that it never picks.
fn may_pick_huge(
    known: &KnownValues,
    unit: &FlowNode,
    huge: &[bool],
    is_never_picked: fn(f32) -> bool,
) -> bool {
    for (index, input) in unit.indexed_inputs() {
        if !huge[input.0] {
            continue;
        }
        let entries = known.entries_at(unit, index);
        let is_idle_limit = entries.is_some_and(|entries| entries.into_iter().all(is_never_picked));
        if !is_idle_limit {
            return true;
        }
    }
    false
}
