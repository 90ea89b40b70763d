//! Computes what does not depend on the inputs, so that patterns and quantizers see plain constants.

use std::collections::HashMap;

use anyhow::Result;

use super::editor::Editor;
use crate::onnx::{DataType, Graph, NodeId, Slot, TensorProto, Through, ValueId};
use crate::ops::shared::folding::fold_constants;

pub fn fold(editor: &mut Editor) -> Result<()> {
    let nodes_before = computing_nodes(&editor.graph);
    skip_copies(editor);
    fold_integers(editor);
    editor.graph.clear_dead_nodes()?;

    let may_change = Vec::from_iter(editor.graph.node_ids().map(|node| editor.may_change(node)));
    fold_constants(&mut editor.graph, editor.tensors, &may_change)?;
    editor.graph.clear_dead_nodes()?;

    let graph = &editor.graph;
    let mut folded = nodes_before;
    folded.retain(|(node, _)| graph[*node].outputs.is_empty());
    let operators = Vec::from_iter(folded.into_iter().map(|(_, operator)| operator));
    editor.report(
        "removed nodes that only copy, or compute constants: {}",
        &operators,
    );
    Ok(())
}

fn computing_nodes(graph: &Graph) -> Vec<(NodeId, String)> {
    let nodes = graph
        .node_ids()
        .filter(|node| graph[*node].standard_op() != "Constant");
    nodes
        .map(|node| (node, graph[node].op_type().to_owned()))
        .collect()
}

/// The inputs of nodes that may change, whose producers may too.
fn changeable_inputs(editor: &Editor) -> Vec<(Slot, ValueId)> {
    let mut slots = editor.graph.slots();
    slots.retain(|&(slot, value)| {
        let producer = editor.graph[value].producer;
        matches!(slot, Slot::Input(reader, _) if editor.may_change(reader))
            && producer.is_some_and(|producer| editor.may_change(producer))
    });
    slots
}

/// Has nodes read past each Identity, and each Cast to the same type.
fn skip_copies(editor: &mut Editor) {
    let graph = &editor.graph;
    let mut shortcuts = Vec::new();
    for (slot, value) in changeable_inputs(editor) {
        // An Identity is how some sequences and optionals get their type.
        if graph[value].ty.element().is_some() {
            shortcuts.push((slot, graph.origin(value, Through::ExactCopies).value));
        }
    }
    for (slot, origin) in shortcuts {
        editor.graph.redirect(slot, origin);
    }
}

/// Sizes and indices that follow from fixed shapes.
fn fold_integers(editor: &mut Editor) {
    let shapes = editor.graph.shapes();
    let mut folded = HashMap::new();
    for (slot, value) in changeable_inputs(editor) {
        let graph = &mut editor.graph;
        if !graph[value].is_constant()
            && let Some(element @ (DataType::Int64 | DataType::Int32 | DataType::Bool)) =
                graph[value].ty.element()
            && let (Some(sizes), Some(numbers)) = (shapes.fixed(value), shapes.ints(value))
        {
            let constant = *folded.entry(value).or_insert_with(|| {
                let sizes = Vec::from_iter(sizes.iter().map(|size| *size as usize));
                let tensor = TensorProto::from_integers(element, &sizes, &numbers);
                graph.derive_initializer(value, "_folded", tensor)
            });
            graph.redirect(slot, constant);
        }
    }
}
