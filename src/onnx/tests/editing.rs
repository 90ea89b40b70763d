//! Edits of a graph, and what is written after them.

use crate::onnx::DataType::{Float, Float16};
use crate::onnx::builder::{GraphBuilder, op_types};
use crate::onnx::proto::{GraphProto, NodeProto, ValueInfoProto};
use crate::onnx::{Graph, Node, ScopeId, Slot, TensorProto};

fn two_layers() -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.input("x", Float, "n,2");
    builder.weight("first", &[2, 2]).weight("second", &[2, 2]);
    builder
        .node("MatMul", &["x", "first"], &["hidden"])
        .named("layer");
    builder
        .node("MatMul", &["hidden", "second"], &["y"])
        .named("layer");
    builder.output("y", Float, "n,2");
    builder
}

/// Replaces the first layer by another operator with another weight.
fn convert_first(graph: &mut Graph) {
    let weight = graph.value_named("first");
    let packed = graph.derive_initializer(weight, "_packed", TensorProto::from_ints(&[1]));
    let node = Node::microsoft("Packed", [graph.value_named("x"), packed]);
    graph.add_node(node, [graph.value_named("hidden")]);
}

fn written(graph: Graph) -> GraphProto {
    graph.into_model().unwrap().graph.unwrap()
}

fn input_names(graph: &GraphProto) -> Vec<&str> {
    graph.input.iter().map(ValueInfoProto::name).collect()
}

#[test]
fn a_replacement_takes_the_place_of_the_original() {
    let mut graph = two_layers().graph();
    convert_first(&mut graph);
    let model = graph.into_model().unwrap();
    assert_eq!(op_types(&model), ["Packed", "MatMul"]);
    assert_eq!(model.opset_import[1].domain(), "com.microsoft");
    let initializers = model.graph.unwrap().initializer;
    let names: Vec<&str> = initializers.iter().map(TensorProto::name).collect();
    assert_eq!(names, ["first_packed", "second"]);
}

#[test]
fn uses_leave_out_replaced_nodes() {
    let mut graph = two_layers().graph();
    let before = graph.uses();
    convert_first(&mut graph);
    let after = graph.uses();
    let reader = Slot::Input(graph.node_producing("hidden"), 0);
    assert_eq!(after.of(graph.value_named("x")), [reader]);
    assert_eq!(
        after.of(graph.value_named("y")),
        [Slot::Output(ScopeId::MAIN, 0)]
    );
    assert_eq!(after.of(graph.value_named("first")), []);
    assert_eq!(before.of(graph.value_named("first")).len(), 1);
    assert_eq!(before.of(graph.value_named("first_packed")), []);
}

#[test]
fn what_the_file_did_not_use_stays_and_what_an_edit_left_goes() {
    let mut builder = two_layers();
    builder.node("Relu", &["x"], &["unread"]);
    let mut graph = builder.graph();
    let input = graph.value_named("x");
    graph.emit(ScopeId::MAIN, Node::new("Neg", [input]), "left_over", Float);
    assert_eq!(
        op_types(&graph.into_model().unwrap()),
        ["MatMul", "MatMul", "Relu"]
    );
}

#[test]
fn nodes_of_one_name_are_told_apart() {
    let main = written(two_layers().graph());
    let names: Vec<&str> = main.node.iter().map(NodeProto::name).collect();
    assert_eq!(names, ["layer", "layer_1"]);
}

#[test]
fn changing_a_node_leaves_its_twin_alone() {
    let mut graph = two_layers().graph();
    let first = graph.node_producing("hidden");
    graph[first].set_int("marked", 1);
    assert_eq!(graph[first].int("marked"), Some(1));
    assert_eq!(graph[graph.node_producing("y")].int("marked"), None);
}

#[test]
fn a_listed_initializer_stays_an_input_only_while_it_can_be_fed() {
    let mut builder = two_layers();
    builder
        .input("first", Float, "2,2")
        .input("second", Float, "2,2");
    let mut graph = builder.graph();
    convert_first(&mut graph);
    assert_eq!(input_names(&written(graph)), ["x", "second"]);
    assert_eq!(input_names(&written(builder.ir_version(3).graph())), ["x"]);
}

#[test]
fn declarations_follow_names_and_types() {
    let mut builder = two_layers();
    builder.value_info("hidden", Float16, "n,2");
    let mut graph = builder.graph();
    let hidden = graph.value_named("hidden");
    let heir = graph.add_value(ScopeId::MAIN, "heir", Float);
    graph.hand_over_name(hidden, heir, "_old");
    let expected = GraphBuilder::new()
        .value_info("hidden_old", Float, "n,2")
        .model();
    assert_eq!(
        written(graph).value_info,
        expected.graph.unwrap().value_info
    );
}

#[test]
fn a_part_takes_known_values_as_inputs() {
    let graph = two_layers().graph();
    let hidden = graph.value_named("hidden");
    let (part, read) = graph.part(&[hidden], &[graph.value_named("y")]).unwrap();
    assert_eq!(read, [hidden]);
    let main = written(part);
    assert_eq!(input_names(&main), ["x", "hidden"]);
    assert_eq!((main.node.len(), main.initializer.len()), (1, 1));
}

#[test]
fn a_long_chain_in_reverse_is_put_in_order() {
    const LENGTH: usize = 10_000;
    let mut builder = GraphBuilder::new();
    builder.input("v0", Float, "3");
    for index in (0..LENGTH).rev() {
        builder.node(
            "Relu",
            &[&format!("v{index}")],
            &[&format!("v{}", index + 1)],
        );
    }
    let graph = builder.graph();
    let last = graph.value_named(&format!("v{LENGTH}"));
    assert_eq!(graph.shapes().fixed(last), Some(vec![3]));
    let nodes = written(graph).node;
    assert_eq!(nodes.len(), LENGTH);
    assert!(nodes.is_sorted_by(|earlier, later| earlier.output == later.input));
}
