//! What `int8-static` says of its result.

use anyhow::Result;

use super::marks::QdqMarks;
use super::operands::channel_axis;
use crate::analysis::operators::{Operator, Property};
use crate::onnx::{Node, Slot, Type};
use crate::ops::remarks::tally;
use crate::ops::shared::crushed;
use crate::ops::shared::folding::ConstantValues;
use crate::ops::shared::pass::Pass;

pub fn warn_of_crushed_channels(pass: &mut Pass, marks: &QdqMarks) -> Result<()> {
    let graph = &pass.graph;
    let mut weights = Vec::new();
    for constant in &marks.constants {
        if let Slot::Input(layer, 1) = constant.slot
            && let Some(axis) = channel_axis(&graph[layer], constant.form.weight.shape(graph).len())
        {
            weights.push((constant.form, axis));
        }
    }
    crushed::warn(pass, weights, "set `per_channel = true`")
}

/// An accelerator hands these to another processor, or runs them more slowly.
pub fn note_float_nodes(pass: &mut Pass, marks: &QdqMarks) {
    let graph = &pass.graph;
    let constants = ConstantValues::independent_of_inputs(graph);
    let computes_floats = |node: &Node| {
        let mut outputs = node.outputs.iter().flatten();
        !Operator::of(node).has(Property::Moves)
            && outputs
                .any(|output| graph[*output].ty == Type::FLOAT && !constants.contains(*output))
    };
    let nodes = Vec::from_iter(
        graph
            .node_ids()
            .filter(|node| graph.is_current(*node) && computes_floats(&graph[*node])),
    );
    let in_float = nodes.iter().filter(|node| !marks.reads_codes(**node));
    let operators = Vec::from_iter(in_float.map(|node| graph[*node].op_type()));
    let mut note = format!(
        "{} of {} nodes that compute stay in float",
        operators.len(),
        nodes.len()
    );
    if !operators.is_empty() {
        note += &format!(": {}", tally(operators));
    }
    pass.notes.push(note);
}
