//! Carries out a plan: retypes values, and adds one Cast for each that is read in the other precision.

use std::collections::HashMap;

use super::narrow::Constants;
use super::plan::Plan;
use crate::onnx::{DataType, Graph, Node, ScopeId, Slot, TensorProto, Type, ValueId};
use crate::ops::shared::pass::{LARGE_ELEMENTS, Pass};

pub fn apply(pass: &mut Pass, plan: &Plan, mut constants: Constants) {
    let slots: Vec<(Slot, ValueId)> = pass
        .graph
        .slots()
        .into_iter()
        .filter(|(_, v)| pass.graph[*v].ty == Type::FLOAT)
        .collect();
    for value in pass.graph.value_ids() {
        if let Some(reason) = plan.reasons.get(&value) {
            pass.leave(value, reason);
        } else if plan.half_values.contains(&value) {
            let half = constants
                .get_mut(&value)
                .and_then(|narrowed| narrowed.half.take());
            if half
                .as_ref()
                .is_some_and(|tensor| tensor.element_count() > 1)
            {
                pass.count_converted(value);
            }
            make_half(&mut pass.graph, value, half);
        }
    }

    let graph = &mut pass.graph;
    let mut twins: HashMap<ValueId, ValueId> = HashMap::new();
    let mut renamed = Vec::new();
    for (slot, value) in slots {
        let wants_half = plan.half_slots.contains(&slot);
        if plan.indifferent.contains(&slot) || wants_half == plan.half_values.contains(&value) {
            continue;
        }
        // What was widened from half needs no Cast back.
        let narrow = graph
            .producer(value)
            .filter(|node| node.standard_op() == "Cast")
            .and_then(|cast| cast.input(0));
        if let Some(narrow) = narrow.filter(|narrow| {
            wants_half
                && graph[*narrow].ty == Type::Tensor(DataType::Float16)
                && matches!(slot, Slot::Input(..))
        }) {
            graph.redirect(slot, narrow);
            continue;
        }
        let twin = *twins.entry(value).or_insert_with(|| {
            let half = constants
                .get_mut(&value)
                .and_then(|narrowed| narrowed.half.take());
            add_twin(
                graph,
                value,
                if wants_half {
                    DataType::Float16
                } else {
                    DataType::Float
                },
                half,
            )
        });
        graph.redirect(slot, twin);
        if matches!(slot, Slot::Output(ScopeId::MAIN, _)) && !renamed.contains(&value) {
            // The output keeps its name, and the value before the Cast is named after its own type.
            let element = if wants_half { "fp32" } else { "fp16" };
            graph.hand_over_name(value, twin, &format!("_{element}"));
            renamed.push(value);
        }
    }
}

fn make_half(graph: &mut Graph, value: ValueId, tensor: Option<TensorProto>) {
    graph[value].ty = Type::Tensor(DataType::Float16);
    if let Some(tensor) = tensor {
        graph.replace_constant(value, tensor);
    }
    let Some(producer) = graph[value].producer else {
        return;
    };
    let node = &mut graph[producer];
    match node.standard_op() {
        "Cast" => node.set_int("to", DataType::Float16 as i64),
        "ConstantOfShape" => {
            let fill = node
                .attribute("value")
                .and_then(|value| value.t.as_ref()?.small_values()?.first().copied());
            node.set_tensor(
                "value",
                TensorProto {
                    dims: vec![1],
                    ..TensorProto::scalar(DataType::Float16, fill.unwrap_or(0.0))
                },
            );
        }
        _ => {}
    }
}

/// The value in the other precision: a second copy of a small constant, and otherwise a Cast.
fn add_twin(
    graph: &mut Graph,
    value: ValueId,
    element: DataType,
    half: Option<TensorProto>,
) -> ValueId {
    let suffix = if element == DataType::Float16 {
        "_fp16"
    } else {
        "_fp32"
    };
    match half
        .filter(|tensor| tensor.element_count() < LARGE_ELEMENTS && !graph.is_overridable(value))
    {
        Some(tensor) => graph.derive_initializer(value, suffix, tensor),
        None => {
            let name = format!("{}{suffix}", graph[value].name);
            graph.emit(
                graph[value].scope,
                Node::cast(value, element).named(format!("{name}_cast")),
                &name,
                element,
            )
        }
    }
}
