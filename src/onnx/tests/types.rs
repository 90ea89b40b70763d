//! Types, as the operators' rules give them.

use crate::onnx::DataType::{Bool, Float, Float16, Int32, Int64, Uint8, Undefined};
use crate::onnx::Type;
use crate::onnx::builder::GraphBuilder;

fn assert_types(builder: &GraphBuilder, expected: &[(&str, Type)]) {
    let graph = builder.graph();
    for (name, ty) in expected {
        assert_eq!(graph[graph.value_named(name)].ty, *ty, "{name}");
    }
}

#[test]
fn types_come_from_rules_and_not_from_declarations() {
    let mut builder = GraphBuilder::new();
    builder.input("x", Float16, "2");
    builder.node("Relu", &["x"], &["same"]);
    builder.value_info("same", Float, "2");
    builder.node("Less", &["x", "same"], &["fixed"]);
    builder
        .node("Cast", &["x"], &["named"])
        .int("to", Int32 as i64);
    builder
        .node("Constant", &[], &["constant"])
        .ints("value_ints", &[1]);
    builder.node("QuantizeLinear", &["x", "x"], &["default"]);
    builder.node("SequenceConstruct", &["x"], &["list"]);
    builder.node("SequenceAt", &["list", "constant"], &["item"]);
    let expected = [
        ("same", Type::Tensor(Float16)),
        ("fixed", Type::Tensor(Bool)),
        ("named", Type::Tensor(Int32)),
        ("constant", Type::Tensor(Int64)),
        ("default", Type::Tensor(Uint8)),
        ("list", Type::Sequence(Float16)),
        ("item", Type::Tensor(Float16)),
    ];
    assert_types(&builder, &expected);
}

#[test]
fn readers_give_the_type_of_an_unknown_operator() {
    let mut builder = GraphBuilder::new();
    builder.import("vendor", 1).input("x", Float, "2");
    builder
        .node("Custom", &["x"], &["read", "unread"])
        .domain("vendor");
    builder.node("Add", &["read", "x"], &["y"]);
    assert_types(
        &builder,
        &[("read", Type::FLOAT), ("unread", Type::Unknown)],
    );
}

#[test]
fn types_pass_into_and_out_of_a_loop() {
    let mut body = GraphBuilder::new();
    body.input("round", Int64, "").input("go_on", Bool, "");
    body.input("carried", Undefined, "*");
    body.node("Neg", &["carried"], &["next"]);
    for result in ["go_on", "next", "round"] {
        body.output(result, Undefined, "*");
    }
    let mut builder = GraphBuilder::new();
    builder.input("x", Float16, "2").int("count", 3);
    builder
        .node("Loop", &["count", "", "x"], &["last", "rounds"])
        .subgraph("body", &body);
    let expected = [
        ("next", Type::Tensor(Float16)),
        ("last", Type::Tensor(Float16)),
        ("rounds", Type::Tensor(Int64)),
    ];
    assert_types(&builder, &expected);
}
