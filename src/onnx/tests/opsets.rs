//! Moving models to newer opsets.

use crate::onnx::DataType::Float;
use crate::onnx::builder::{GraphBuilder, op_types};
use crate::onnx::{Graph, Node, Opset};

/// A model from `x` to `y`, with no nodes yet.
fn model_at(opset: i64, shape: &str) -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.opset(opset).ir_version(4);
    builder.input("x", Float, shape).output("y", Float, "*");
    builder
}

fn moved(builder: &GraphBuilder, target: i64) -> Graph {
    let mut graph = builder.graph();
    graph.require_opset(Opset::new(target).unwrap()).unwrap();
    graph
}

fn refusal(builder: &GraphBuilder) -> String {
    format!(
        "{:#}",
        builder.graph().require_opset(Opset::NEWEST).unwrap_err()
    )
}

fn last_node(graph: &Graph) -> &Node {
    &graph[graph.node_producing("y")]
}

fn input_ints(graph: &Graph, input: usize) -> Option<Vec<i64>> {
    graph.shapes().ints(last_node(graph).input(input)?)
}

#[test]
fn versions_rise_and_never_fall() {
    let mut builder = model_at(12, "2");
    builder.node("Relu", &["x"], &["y"]);
    for (target, opset, ir_version) in [(11, 12, 4), (13, 13, 7), (18, 18, 8), (21, 21, 10)] {
        let model = moved(&builder, target).into_model().unwrap();
        assert_eq!(model.opset_import[0].version(), opset);
        assert_eq!(model.ir_version(), ir_version);
    }
    assert!(Opset::new(10).is_err() && Opset::new(99).is_err());
}

#[test]
fn attributes_become_inputs() {
    let mut slice = model_at(9, "4");
    slice
        .node("Slice", &["x"], &["y"])
        .ints("starts", &[1])
        .ints("ends", &[3]);
    assert_eq!(input_ints(&moved(&slice, 11), 2), Some(vec![3]));

    let mut clip = model_at(9, "4");
    clip.node("Clip", &["x"], &["y"]).float("max", 6.0);
    let graph = moved(&clip, 11);
    assert_eq!(last_node(&graph).input(1), None);
    let highest = graph.constant(last_node(&graph).input(2).unwrap()).unwrap();
    assert_eq!(highest.small_values(), Some(vec![6.0]));

    let mut mean = model_at(11, "4,4");
    mean.node("ReduceMean", &["x"], &["y"]).ints("axes", &[-1]);
    assert_eq!(input_ints(&moved(&mean, 17), 1), None);
    assert_eq!(input_ints(&moved(&mean, 18), 1), Some(vec![-1]));

    let mut transform = model_at(17, "1,8,8,1");
    transform.node("DFT", &["x"], &["y"]);
    assert_eq!(input_ints(&moved(&transform, 20), 2), Some(vec![1]));
}

#[test]
fn old_defaults_are_spelled_out() {
    let mut split = model_at(11, "4");
    split.node("Split", &["x"], &["y", "z"]);
    assert_eq!(last_node(&moved(&split, 18)).int("num_outputs"), Some(2));

    let mut align = model_at(10, "1,1,4,4");
    align.node("RoiAlign", &["x", "x", "x"], &["y"]);
    let graph = moved(&align, 16);
    let mode = last_node(&graph).text("coordinate_transformation_mode");
    assert_eq!(mode.unwrap(), b"output_half_pixel");

    let mut sample = model_at(16, "1,1,4,2");
    sample
        .node("GridSample", &["x", "x"], &["y"])
        .text("mode", "bicubic");
    assert_eq!(
        last_node(&moved(&sample, 20)).text("mode").unwrap(),
        b"cubic"
    );

    let mut sized = model_at(11, "4");
    sized.floats("empty", &[0], &[]).ints("sizes", &[8]);
    sized.node("Resize", &["x", "empty", "empty", "sizes"], &["y"]);
    assert_eq!(last_node(&moved(&sized, 18)).input(2), None);

    let mut shrink = model_at(10, "4");
    shrink.floats("scales", &[1], &[0.5]);
    shrink.node("Resize", &["x", "scales"], &["y"]);
    let graph = moved(&shrink, 11);
    assert_eq!(last_node(&graph).text("nearest_mode").unwrap(), b"ceil");
    assert_eq!(
        last_node(&graph).input(2),
        Some(graph.value_named("scales"))
    );
}

#[test]
fn an_old_softmax_is_flattened_unless_its_axis_is_known_to_be_last() {
    let flattened = ["Flatten", "Softmax", "Shape", "Reshape"];
    let cases: &[(&str, i64, &[&str])] = &[
        ("n,4", 13, &flattened),
        ("n,4", 14, &["Softmax"]),
        ("n,4,4", 14, &flattened),
        ("*", 14, &flattened),
    ];
    for (shape, target, expected) in cases {
        let mut builder = model_at(11, shape);
        builder.node("Softmax", &["x"], &["y"]);
        assert_eq!(
            op_types(&moved(&builder, *target).into_model().unwrap()),
            *expected
        );
    }
}

#[test]
fn a_replaced_node_stays_replaced() {
    let mut builder = model_at(11, "2,2,2");
    builder.node("Softmax", &["x"], &["y"]);
    let mut graph = builder.graph();
    graph.add_node(
        Node::new("Relu", [graph.value_named("x")]),
        [graph.value_named("y")],
    );
    graph.require_opset(Opset::V13).unwrap();
    assert_eq!(op_types(&graph.into_model().unwrap()), ["Relu"]);
}

#[test]
fn a_group_norm_gets_a_scale_for_each_channel() {
    for (shape, expected) in [("n,6,4", Some(vec![6])), ("n,channels,4", None)] {
        let mut builder = model_at(18, shape);
        builder.weight("scale", &[2]).weight("bias", &[2]);
        builder
            .node("GroupNormalization", &["x", "scale", "bias"], &["y"])
            .int("num_groups", 2);
        let graph = moved(&builder, 21);
        let scale = last_node(&graph).input(1).unwrap();
        assert_eq!(graph.shapes().of(scale).map(<[_]>::len), Some(1));
        assert_eq!(graph.shapes().fixed(scale), expected);
    }
}

#[test]
fn a_refusal_names_the_node() {
    let mut training = model_at(13, "1,1");
    training
        .node("BatchNormalization", &["x"; 5], &["y", "mean"])
        .named("norm");
    assert_eq!(
        refusal(&training),
        "cannot move the model from opset 13 to 23; export it with opset 23 or newer: \
         BatchNormalization node `norm`: opset 14 changed the statistics that it returns in training"
    );
    let mut resize = model_at(10, "4");
    resize.node("Resize", &["x", "x"], &["y"]);
    assert!(refusal(&resize).contains("Resize node `y`: its scales are computed"));
    assert!(refusal(resize.opset(6)).starts_with("cannot move the model from opset 6"));
}
