//! Follows the magnitude of each constant through the operators that keep it.

use std::collections::BTreeMap;

use super::limits::is_tiny;
use crate::analysis::operators::Operator;
use crate::analysis::property::Property;
use crate::analysis::roles;
use crate::kernels::range::Magnitude;
use crate::onnx::{Flow, FlowNode, Graph, TensorProto, Type, ValueId};

/// For each value, the magnitude that matters if a constant decides it. That is mostly the largest one.
pub fn find_magnitudes(
    graph: &Graph,
    flow: &Flow,
    constants: &BTreeMap<ValueId, Magnitude>,
) -> Vec<Option<f32>> {
    let is_floor = roles::feeds(graph, flow, is_sensitive_near_zero);
    let mut magnitudes = vec![None; is_floor.len()];
    for (value, magnitude) in constants {
        magnitudes[value.0] = Some(magnitude.largest);
        // Of a list of floors or divisors, a tiny entry is the one at risk.
        if is_floor[value.0]
            && let Some(tiny) = tiny_entry(graph, *value)
        {
            magnitudes[value.0] = Some(tiny);
        }
    }

    flow.settle(|_, unit| {
        let mut changed = Vec::new();
        let Some(magnitude) = magnitude_of_result(graph, unit, &magnitudes) else {
            return changed;
        };
        for output in &unit.writes {
            if graph[*output].ty == Type::FLOAT && magnitudes[output.0].is_none() {
                magnitudes[output.0] = Some(magnitude);
                changed.push(*output);
            }
        }
        changed
    });
    magnitudes
}

/// A root counts too, since the epsilon under it is there for the division that follows.
fn is_sensitive_near_zero(op: &str, index: usize) -> bool {
    Operator::standard(op).has(Property::InfiniteAtZero(index)) || (op == "Sqrt" && index == 0)
}

fn tiny_entry(graph: &Graph, constant: ValueId) -> Option<f32> {
    let entries = graph.constant(constant)?.small_values()?;
    entries
        .into_iter()
        .map(f32::abs)
        .find(|magnitude| is_tiny(*magnitude))
}

fn magnitude_of_result(graph: &Graph, unit: &FlowNode, magnitudes: &[Option<f32>]) -> Option<f32> {
    // A link joins several values, which may differ.
    if unit.is_link {
        return None;
    }
    let node = &graph[unit.node];
    if node.standard_op() == "ConstantOfShape" {
        return largest_finite_entry(node.attribute("value")?.t.as_ref()?);
    }
    let operator = Operator::of(node);
    let input = node.input(0)?;
    if operator.has(Property::Casts) {
        // Only float32 constants were measured, and this one may be of another type.
        return magnitudes[input.0].or_else(|| largest_finite_entry(graph.constant(input)?));
    }
    if operator.has(Property::KeepsMagnitude) {
        return magnitudes[input.0];
    }
    None
}

/// `None` unless the tensor is small.
fn largest_finite_entry(tensor: &TensorProto) -> Option<f32> {
    let finite = tensor
        .small_values()?
        .into_iter()
        .filter(|entry| entry.is_finite());
    Some(finite.map(f32::abs).fold(0.0, f32::max))
}
