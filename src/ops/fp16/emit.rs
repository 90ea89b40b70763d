//! Carries out a plan: retypes values, and adds one twin for each that is read in the other precision.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};

use super::plan::{HalfPlan, takes_any_precision};
use crate::onnx::{DataType, Graph, Node, STANDARD, ScopeId, Slot, TensorProto, Type, ValueId};
use crate::ops::shared::pass::Pass;
use crate::tensors::Function;

pub fn emit(pass: &mut Pass, plan: HalfPlan) -> Result<()> {
    // Once values are retyped, they look like those that the model had in half all along.
    let mismatches = mismatched_slots(&pass.graph, &plan);
    retype_values(pass, &plan)?;

    let read_by_name = scopes_read_by_name(&pass.graph);
    let mut twins = HashMap::new();
    let mut renamed_outputs = HashSet::new();
    for (slot, value) in mismatches {
        let wants_half = plan.half_slots.contains(slot);
        // What was widened from half needs no Cast back.
        if wants_half
            && matches!(slot, Slot::Input(..))
            && let Some(half) = widened_from(&pass.graph, value)
        {
            pass.graph.redirect(slot, half);
            continue;
        }
        let twin = match twins.get(&value) {
            Some(twin) => *twin,
            None => add_twin(pass, &plan, value)?,
        };
        twins.insert(value, twin);
        pass.graph.redirect(slot, twin);
        keep_declared_shape(&mut pass.graph, slot, value);

        // An output keeps its name, and the value before the Cast is named after its own type.
        let keeps_name = matches!(slot, Slot::Output(scope, _)
            if read_by_name.contains(&scope) && pass.graph[value].scope == scope);
        if keeps_name && !renamed_outputs.contains(&value) {
            let suffix = if wants_half { "_fp32" } else { "_fp16" };
            pass.graph.hand_over_name(value, twin, suffix);
            renamed_outputs.insert(value);
        }
    }
    Ok(())
}

/// ONNX Runtime infers wrong shapes for some of its own operators, as it gives a fused attention's present the
/// length of its past. Only the declared output corrects that, so the value before the Cast needs it too.
fn keep_declared_shape(graph: &mut Graph, slot: Slot, value: ValueId) {
    let producer = graph.producer(value);
    if let Slot::Output(scope, position) = slot
        && producer.is_some_and(|node| node.domain() != STANDARD && node.scope == scope)
    {
        graph.declare_like_output(value, scope, position);
    }
}

/// The scopes whose outputs are found by name: the main graph, and the bodies of BeamSearch and the like.
fn scopes_read_by_name(graph: &Graph) -> HashSet<ScopeId> {
    let mut scopes = HashSet::from([ScopeId::MAIN]);
    for node in graph.node_ids() {
        if graph[node].domain() != STANDARD {
            scopes.extend(&graph[node].bodies);
        }
    }
    scopes
}

/// The places that want a value in another precision than it will have.
fn mismatched_slots(graph: &Graph, plan: &HalfPlan) -> Vec<(Slot, ValueId)> {
    let mut slots = graph.slots();
    slots.retain(|&(slot, value)| {
        graph[value].ty == Type::FLOAT
            && plan.half_slots.contains(slot) != plan.is_half[value.0]
            && !takes_any_precision(graph, slot)
    });
    slots.shrink_to_fit();
    slots
}

fn retype_values(pass: &mut Pass, plan: &HalfPlan) -> Result<()> {
    // A subgraph's input may be fed in half and have a default that is kept.
    let mut is_retyped = plan.is_half.clone();
    for &(constant, reason) in &plan.kept {
        pass.leave(constant, reason);
        is_retyped[constant.0] = false;
    }
    for value in pass.graph.value_ids() {
        if !is_retyped[value.0] {
            continue;
        }
        pass.graph[value].ty = Type::Tensor(DataType::Float16);
        if let Some(half) = half_tensor(pass, value)? {
            if half.element_count() > 1 {
                pass.count_converted(value);
            }
            pass.graph.replace_constant(value, half);
        } else if let Some(producer) = pass.graph[value].producer {
            set_result_type_to_half(&mut pass.graph[producer]);
        }
    }
    Ok(())
}

/// A constant in half precision, or `None` for any other value. No large tensor is read for this.
fn half_tensor(pass: &Pass, value: ValueId) -> Result<Option<TensorProto>> {
    let Some(tensor) = pass.graph.constant(value) else {
        return Ok(None);
    };
    let mut results = pass
        .tensors
        .derive(&Function::Float16, &[tensor])
        .with_context(|| format!("weight `{}`", pass.graph[value].name))?;
    Ok(results.pop())
}

/// Most results follow the type of the inputs. These two have theirs in an attribute.
fn set_result_type_to_half(node: &mut Node) {
    match node.standard_op() {
        "Cast" => node.set_int("to", DataType::Float16 as i64),
        "ConstantOfShape" => {
            let fill = fill_value(node).unwrap_or(0.0);
            let bytes = DataType::Float16.encode(&[fill]);
            node.set_tensor("value", TensorProto::inline(DataType::Float16, &[1], bytes));
        }
        _ => {}
    }
}

fn fill_value(constant_of_shape: &Node) -> Option<f32> {
    let tensor = constant_of_shape.attribute("value")?.t.as_ref()?;
    tensor.small_values()?.first().copied()
}

/// The half value of which `value` is a Cast.
fn widened_from(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let producer = graph.producer(value)?;
    if producer.standard_op() != "Cast" {
        return None;
    }
    let input = producer.input(0);
    input.filter(|input| graph[*input].ty == Type::Tensor(DataType::Float16))
}

/// The value in the other precision: a second copy of a small constant, and otherwise a Cast.
fn add_twin(pass: &mut Pass, plan: &HalfPlan, value: ValueId) -> Result<ValueId> {
    if plan.is_half[value.0] {
        return Ok(add_cast(&mut pass.graph, value, DataType::Float, "_fp32"));
    }
    if plan.is_copied[value.0]
        && let Some(half) = half_tensor(pass, value)?
    {
        return Ok(pass.graph.derive_initializer(value, "_fp16", half));
    }
    Ok(add_cast(&mut pass.graph, value, DataType::Float16, "_fp16"))
}

fn add_cast(graph: &mut Graph, value: ValueId, element: DataType, suffix: &str) -> ValueId {
    let name = format!("{}{suffix}", graph[value].name);
    let cast = Node::cast(value, element).named(format!("{name}_cast"));
    graph.emit(graph[value].scope, cast, &name, element)
}
