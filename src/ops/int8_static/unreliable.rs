//! The activations for which one measured range would mislead.
//!
//! Each list of booleans has one entry for each value of the graph.

use std::collections::BTreeMap;

use super::scopes::SeenScopes;
use crate::analysis::operators::{Operator, Property};
use crate::analysis::roles::Roles;
use crate::kernels::extremes::Extremes;
use crate::onnx::{Flow, Graph, ScopeId, Type, ValueId};

/// A part that is this many times smaller than its neighbour would keep only 4 of its 8 bits.
const UNLIKE: f32 = 16.0;

pub fn find(
    graph: &Graph,
    flow: &Flow,
    roles: &Roles,
    extremes: &BTreeMap<ValueId, Extremes>,
    scopes: &SeenScopes,
) -> Vec<bool> {
    let mut marks = made_from_blank_inputs(graph, flow, roles, extremes);
    for value in scopes
        .half_seen_values(graph)
        .chain(unlike_concats(graph, flow, extremes))
    {
        marks[value.0] = true;
    }
    with_followers(graph, flow, marks)
}

/// The inputs that the samples had only empty or zero, as a decoder's past is at its first step, and all that is
/// computed from them and constants alone.
fn made_from_blank_inputs(
    graph: &Graph,
    flow: &Flow,
    roles: &Roles,
    extremes: &BTreeMap<ValueId, Extremes>,
) -> Vec<bool> {
    let mut is_blank = vec![false; graph.value_ids().len()];
    for input in &graph[ScopeId::MAIN].inputs {
        is_blank[input.0] = extremes.get(input).is_some_and(|seen| seen.reach() == 0.0);
    }
    let is_activation = |value: &ValueId| graph[*value].ty == Type::FLOAT && !roles.fixed[value.0];
    flow.mark_forward(is_blank, |unit, is_blank| {
        let mut activations = unit.inputs().filter(is_activation).peekable();
        activations.peek().is_some() && activations.all(|input| is_blank[input.0])
    })
}

/// The results of Concats whose parts have unlike ranges, as boxes and scores do.
fn unlike_concats(
    graph: &Graph,
    flow: &Flow,
    extremes: &BTreeMap<ValueId, Extremes>,
) -> Vec<ValueId> {
    let reach = |value: ValueId| extremes.get(&value).map_or(0.0, |seen| seen.reach());
    let mut unlike = Vec::new();
    // For each Concat's result, the reach of its smallest part. That may lie in an earlier Concat.
    let mut smallest_parts: BTreeMap<ValueId, f32> = BTreeMap::new();
    for concat in flow.units.iter().filter(|unit| unit.op(graph) == "Concat") {
        let parts = concat
            .inputs()
            .map(|part| smallest_parts.get(&part).copied().unwrap_or(reach(part)));
        let smallest = parts.filter(|reach| *reach > 0.0).reduce(f32::min);
        if let (Some(smallest), Some(&joined)) = (smallest, concat.writes.first()) {
            smallest_parts.insert(joined, smallest);
            if smallest * UNLIKE < reach(joined) {
                unlike.push(joined);
            }
        }
    }
    unlike
}

/// Adds the floats that are only moved, shifted, scaled or limited from marked ones.
fn with_followers(graph: &Graph, flow: &Flow, marks: Vec<bool>) -> Vec<bool> {
    flow.mark_forward(marks, |unit, marks| {
        let keeps_proportions = Operator::of_unit(graph, unit)
            .has_any(&[Property::Moves, Property::Adjusts])
            || unit.op(graph) == "Relu";
        keeps_proportions
            && unit
                .inputs()
                .any(|input| marks[input.0] && graph[input].ty == Type::FLOAT)
    })
}
