//! What a model's outputs are, as far as its graph tells: which figures say whether they still do their job.

use super::operators::{Operator, Property};
use super::roles::{self, Roles};
use crate::onnx::{Flow, FlowNode, Graph, ScopeId, Type, ValueId};

pub struct OutputRoles {
    /// Those that are probabilities, or come straight from a product with a weight, as logits do.
    pub scores: Vec<String>,
    /// Those that are picked or ordered by learned values. The least error can change these altogether.
    pub decided: Vec<String>,
    /// The inner values by which they are picked, and from which.
    pub deciding: Vec<String>,
}

impl OutputRoles {
    pub fn of(graph: &Graph) -> Self {
        let flow = Flow::of(graph);
        let roles = Roles::of(graph, &flow);
        let decisions = last_decisions(graph, &flow, &roles);
        let mut is_decided = vec![false; graph.value_ids().len()];
        for output in decisions.iter().flat_map(|unit| &unit.writes) {
            is_decided[output.0] = true;
        }
        let is_decided = flow.mark_forward(is_decided, |unit, marks| {
            unit.inputs().any(|input| marks[input.0])
        });

        // These go into a decision, or into a node that applies one.
        let mut deciding = Vec::new();
        for unit in flow
            .units
            .iter()
            .filter(|unit| unit.writes.iter().any(|output| is_decided[output.0]))
        {
            deciding.extend(unit.inputs().filter(|input| {
                let value = &graph[*input];
                !is_decided[input.0]
                    && roles.learned[input.0]
                    && value.ty == Type::FLOAT
                    && value.scope == ScopeId::MAIN
            }));
        }
        deciding.sort();
        deciding.dedup();
        let outputs = &graph[ScopeId::MAIN].outputs;
        let names = |values: &[ValueId], keeps: &dyn Fn(ValueId) -> bool| {
            let kept = values.iter().filter(|value| keeps(**value));
            Vec::from_iter(kept.map(|value| graph[*value].name.clone()))
        };
        Self {
            scores: names(&[&outputs[..], &deciding].concat(), &|value| {
                is_score(graph, &flow, &roles, value)
            }),
            decided: names(outputs, &|value| {
                is_decided[value.0] && !deciding.is_empty()
            }),
            deciding: names(&deciding, &|value| !outputs.contains(&value)),
        }
    }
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
        let picks = matches!(
            unit.op(graph),
            "ArgMax" | "ArgMin" | "TopK" | "NonMaxSuppression"
        ) || (Operator::of_unit(graph, unit).has(Property::Compares)
            && unit.writes.iter().any(|output| selects[output.0]));
        picks
            && unit.inputs().any(|input| roles.learned[input.0])
            && !unit.writes.iter().any(|output| leads_to_layer[output.0])
    };
    flow.units.iter().filter(is_decision).collect()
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
            return unit.inputs().any(|input| roles.fixed[input.0]);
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
