//! Turns a Conv with a kernel of one into a MatMul, for which runtimes have quick integer and 4-bit kernels.

use anyhow::Result;

use super::editor::Editor;
use crate::onnx::{DataType, Graph, Node, Slot, ValueId};
use crate::ops::shared::layers::{Layer, Layout};
use crate::ops::shared::pass::LARGE_ELEMENTS;

pub fn rewrite(editor: &mut Editor) -> Result<()> {
    let graph = &editor.graph;
    let mut convs = Layer::all(graph);
    convs.retain(|layer| graph[layer.node].standard_op() == "Conv");
    let (pointwise, spatial): (Vec<Layer>, Vec<Layer>) = convs
        .into_iter()
        .partition(|conv| is_pointwise(graph, conv));
    let uses = graph.uses();

    let mut rewritten = Vec::new();
    for conv in pointwise {
        let graph = &editor.graph;
        let Layout::ChannelsFirst { spatial_axes } = conv.layout else {
            continue;
        };
        if !editor.may_change(conv.node)
            || conv.weight.tensor(graph).element_count() < LARGE_ELEMENTS
        {
            continue;
        }
        let obstacle =
            if spatial_axes > 1 && spatial.iter().any(|other| other.layout == conv.layout) {
                Some("the runtime keeps it in one layout with the other convolutions of images")
            } else if graph[conv.node].input(1) != Some(conv.weight.source)
                || !conv.owns_weight(graph, &uses)
            {
                Some("its kernel has other readers")
            } else {
                None
            };
        match obstacle {
            Some(reason) => editor.near_miss("a MatMul", conv.node, reason),
            None => {
                replace(&mut editor.graph, &conv, spatial_axes);
                rewritten.push("pointwise Conv");
            }
        }
    }
    if !rewritten.is_empty() {
        cancel_transposes(editor);
        editor.graph.clear_dead_nodes()?;
    }
    editor.report("turned {} into MatMul", &rewritten);
    Ok(())
}

fn is_pointwise(graph: &Graph, conv: &Layer) -> bool {
    let node = &graph[conv.node];
    let all_are = |attribute, expected| {
        node.ints(attribute)
            .unwrap_or_default()
            .iter()
            .all(|number| *number == expected)
    };
    let window = &conv.weight.tensor(graph).dims[2..];
    window.iter().all(|size| *size == 1)
        && node.int("group").unwrap_or(1) == 1
        && all_are("pads", 0)
        && all_are("strides", 1)
}

/// The MatMul takes the Conv's name, and the kernel keeps its own, so that patterns in later steps still match.
fn replace(graph: &mut Graph, conv: &Layer, spatial_axes: usize) {
    let original = graph[conv.node].clone();
    let kernel = conv.weight.tensor(graph);
    let matrix = kernel.reshaped(&kernel.shape()[..2]);
    graph.replace_constant(conv.weight.source, matrix);
    graph.forget_shape(conv.weight.source);

    let last_axis = spatial_axes as i64 + 1;
    let channels_last = Vec::from_iter([0].into_iter().chain(2..=last_axis).chain([1]));
    let channels_first = Vec::from_iter([0, last_axis].into_iter().chain(1..last_axis));
    let output_name = graph[conv.output].name.clone();
    let emit = |graph: &mut Graph, node: Node, suffix: &str| {
        graph.emit(
            original.scope,
            node,
            &format!("{output_name}_{suffix}"),
            DataType::Float,
        )
    };

    let rows = emit(graph, Node::transpose(conv.input, &channels_last), "rows");
    // Ops see through this Transpose, so no transposed copy of the weight is ever stored.
    let weight = emit(
        graph,
        Node::transpose(conv.weight.source, &[1, 0]),
        "weight",
    );
    let mut product = emit(graph, Node::new("MatMul", [rows, weight]), "product");
    if let Some(matmul) = graph[product].producer {
        graph.hand_over_node_name(conv.node, matmul);
    }
    if let Some(bias) = original.input(2) {
        product = emit(graph, Node::new("Add", [product, bias]), "sum");
    }
    graph.add_node(Node::transpose(product, &channels_first), [conv.output]);
}

/// Has nodes read past two Transposes that undo each other, as those of neighbouring layers now do.
fn cancel_transposes(editor: &mut Editor) {
    for (slot, value) in editor.graph.slots() {
        if let Slot::Input(reader, _) = slot
            && editor.may_change(reader)
            && let Some(original) = before_two_transposes(&editor.graph, value)
        {
            editor.graph.redirect(slot, original);
        }
    }
}

fn before_two_transposes(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let second = graph.producer_of_kind(value, "Transpose")?;
    let first = graph.producer_of_kind(second.input(0)?, "Transpose")?;
    let (earlier, later) = (first.ints("perm")?, second.ints("perm")?);
    let returns = |(axis, from): (usize, &i64)| earlier.get(*from as usize) == Some(&(axis as i64));
    if !later.iter().enumerate().all(returns) {
        return None;
    }
    first.input(0)
}
