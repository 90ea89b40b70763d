//! The activations for which one measured range would mislead.
//!
//! Each list of booleans has one entry for each value of the graph.

use std::collections::BTreeMap;

use crate::analysis::operators::{Operator, Property};
use crate::kernels::extremes::Extremes;
use crate::onnx::{Flow, FlowNode, Graph, ScopeId, Type, ValueId};

/// A part that is this many times smaller than its neighbour would keep only 4 of its 8 bits.
const UNLIKE: f32 = 16.0;

/// What follows from an input that the samples had only empty or zero, as a decoder's past is at its first step.
pub fn after_unseen_inputs(
    graph: &Graph,
    flow: &Flow,
    extremes: &BTreeMap<ValueId, Extremes>,
) -> Vec<bool> {
    let is_zero = |value: ValueId| extremes.get(&value).is_some_and(|seen| seen.reach() == 0.0);
    let mut is_unseen = vec![false; graph.value_ids().len()];
    for &input in &graph[ScopeId::MAIN].inputs {
        is_unseen[input.0] = is_zero(input);
    }
    flow.mark_forward(is_unseen, |unit, is_unseen| {
        let mut unseen = unit.inputs().filter(|input| is_unseen[input.0]);
        if Operator::of_unit(graph, unit).has(Property::Bounds) {
            return false;
        }
        unseen.any(|input| is_zero(input) || keeps_proportions(graph, unit))
    })
}

/// A Concat of unlike ranges, such as boxes beside scores, and the values that still hold both parts.
pub fn after_unlike_parts(
    graph: &Graph,
    flow: &Flow,
    extremes: &BTreeMap<ValueId, Extremes>,
) -> Vec<bool> {
    let reach = |value: ValueId| extremes.get(&value).map_or(0.0, |seen| seen.reach());
    flow.mark_forward(vec![false; graph.value_ids().len()], |unit, is_mixed| {
        if unit.op(graph) == "Concat"
            && let Some(&joined) = unit.writes.first()
            && unit
                .inputs()
                .any(|part| reach(part) > 0.0 && reach(part) * UNLIKE < reach(joined))
        {
            return true;
        }
        // The parts that a Slice or a Split takes have ranges of their own again.
        let separates = matches!(unit.op(graph), "Slice" | "Split" | "Gather");
        !separates && keeps_proportions(graph, unit) && unit.inputs().any(|input| is_mixed[input.0])
    })
}

fn keeps_proportions(graph: &Graph, unit: &FlowNode) -> bool {
    Operator::of_unit(graph, unit).has_any(&[Property::Moves, Property::Adjusts])
        && unit
            .writes
            .iter()
            .any(|output| graph[*output].ty == Type::FLOAT)
}
