//! What a model's outputs are, as far as its graph tells: which figures say whether they still do their job.

use std::collections::BTreeSet;

use super::operators::{Operator, Property};
use super::roles::{self, Roles};
use crate::onnx::{Flow, FlowNode, Graph, ScopeId, Type, ValueId};

#[derive(Default)]
pub struct OutputRoles {
    /// Those that are probabilities, or come straight from a product with a weight, as logits do.
    pub scores: Vec<String>,
    /// Those that are judged by the values behind them. Some hold no plain numbers. The others are picked or ordered
    /// by learned values, so that the least error can change them altogether.
    pub replaced: Vec<String>,
    /// The inner values that are judged in their place.
    pub stand_ins: Vec<String>,
    /// Those that hold no plain numbers, and have no stand-ins either.
    pub opaque: Vec<String>,
}

impl OutputRoles {
    /// `without_numbers` names the outputs that are strings, sequences or maps.
    pub fn of(graph: &Graph, without_numbers: &[String]) -> Self {
        let flow = Flow::of(graph);
        let roles = Roles::of(graph, &flow);
        let mut is_decided = vec![false; graph.value_ids().len()];
        for decision in last_decisions(graph, &flow, &roles) {
            for output in &decision.writes {
                is_decided[output.0] = true;
            }
        }
        let is_decided = flow.mark_forward(is_decided, |unit, marks| unit.reads_marked(marks));

        let mut found = Self::default();
        let mut judged = BTreeSet::new();
        let outputs = &graph[ScopeId::MAIN].outputs;
        for output in outputs {
            let name = graph[*output].name.clone();
            let has_numbers = !without_numbers.contains(&name);
            if has_numbers && !is_decided[output.0] {
                judged.insert(*output);
                continue;
            }
            match values_behind(*output, graph, &flow, &roles, &is_decided) {
                Some(values) if !values.is_empty() => {
                    judged.extend(values);
                    found.replaced.push(name);
                }
                None if !has_numbers => found.opaque.push(name),
                _ => {}
            }
        }
        for value in judged {
            if is_score(graph, &flow, &roles, value) {
                found.scores.push(graph[value].name.clone());
            }
            if !outputs.contains(&value) {
                found.stand_ins.push(graph[value].name.clone());
            }
        }
        found
    }
}

/// The nearest learned floats of the main graph that no decision has touched. `None` if a layer comes after those.
fn values_behind(
    output: ValueId,
    graph: &Graph,
    flow: &Flow,
    roles: &Roles,
    is_decided: &[bool],
) -> Option<Vec<ValueId>> {
    let mut found = Vec::new();
    let mut seen = BTreeSet::new();
    let mut pending = vec![output];
    while let Some(value) = pending.pop() {
        let is_float = graph[value].ty == Type::FLOAT && !is_decided[value.0];
        if !seen.insert(value) || (is_float && !roles.learned[value.0]) {
            continue;
        }
        if is_float && graph[value].scope == ScopeId::MAIN {
            found.push(value);
        } else if let Some(unit) = flow.writer(value).map(|writer| &flow.units[writer]) {
            if roles::is_layer(graph, unit) {
                return None;
            }
            if !Operator::of_unit(graph, unit).has(Property::ReadsOnlyShape) {
                pending.extend(unit.inputs());
            }
        }
    }
    Some(found)
}

/// The nodes that pick by learned values, with no layer after them.
fn last_decisions<'a>(graph: &Graph, flow: &'a Flow, roles: &Roles) -> Vec<&'a FlowNode> {
    let layers = flow
        .units
        .iter()
        .filter(|unit| roles::is_layer(graph, unit));
    let leads_to_layer = flow.mark_backward(layers.flat_map(FlowNode::inputs), |_, _, _| true);
    let selections = flow
        .units
        .iter()
        .filter(|unit| matches!(unit.op(graph), "NonZero" | "Compress"));
    let is_float = |value: ValueId| graph[value].ty == Type::FLOAT;
    let conditions = selections
        .flat_map(FlowNode::inputs)
        .filter(|input| !is_float(*input));
    let selects = flow.mark_backward(conditions, |_, _, input| !is_float(input));

    let is_decision = |unit: &&FlowNode| {
        let picks = match unit.op(graph) {
            "TopK" | "NonMaxSuppression" => true,
            // The relative error of other values says too little of which is the largest.
            "ArgMax" => picks_a_class(graph, flow, roles, unit),
            _ => {
                Operator::of_unit(graph, unit).has(Property::Compares)
                    && unit.writes_marked(&selects)
            }
        };
        picks && unit.reads_marked(&roles.learned) && !unit.writes_marked(&leads_to_layer)
    };
    flow.units.iter().filter(is_decision).collect()
}

/// Whether an ArgMax reads scores along their last axis, where a KL divergence can judge them.
fn picks_a_class(graph: &Graph, flow: &Flow, roles: &Roles, arg_max: &FlowNode) -> bool {
    let axis = graph[arg_max.node].int("axis").unwrap_or(0);
    let is_last_axis = |scores: ValueId| {
        let has_rank = |shape: &[_]| shape.len() as i64 == axis + 1;
        axis == -1 || graph.shapes().of(scores).is_some_and(has_rank)
    };
    arg_max
        .inputs()
        .any(|input| is_score(graph, flow, roles, input) && is_last_axis(input))
}

fn is_score(graph: &Graph, flow: &Flow, roles: &Roles, mut value: ValueId) -> bool {
    // A loop could lead back to where this started.
    for _ in 0..flow.units.len() {
        let Some(unit) = flow.writer(value).map(|writer| &flow.units[writer]) else {
            break;
        };
        let operator = Operator::of_unit(graph, unit);
        let op = unit.op(graph);
        let is_last_axis = graph[unit.node].int("axis").is_none_or(|axis| axis == -1)
            || unit.inputs().any(|input| {
                matches!(
                    graph.producer(input).map(|node| node.standard_op()),
                    Some("Flatten" | "Gemm")
                )
            });
        if operator.has(Property::TakesScores) {
            return is_last_axis;
        }
        if matches!(op, "Gemm" | "MatMul") {
            return unit.reads_marked(&roles.fixed);
        }
        let computed = Vec::from_iter(
            unit.inputs()
                .filter(|input| !roles.fixed[input.0] && graph[*input].ty == graph[value].ty),
        );
        let keeps_classes = matches!(
            op,
            "Identity" | "Reshape" | "Flatten" | "Squeeze" | "Unsqueeze" | "Add" | "Mul" | "Div"
        );
        match computed[..] {
            [input] if keeps_classes => value = input,
            [input, _] if unit.is_link => value = input,
            _ => break,
        }
    }
    false
}
