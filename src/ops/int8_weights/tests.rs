//! What `int8-weights` converts and writes.

use serde_json::json;

use super::Int8Weights;
use crate::onnx::DataType::{Float, Int8};
use crate::onnx::builder::GraphBuilder;
use crate::ops::shared::trial::{Trial, two_layers};

#[test]
fn a_dequantize_takes_each_weights_place_and_no_codes_are_stored() {
    let trial = Trial::of::<Int8Weights>(&two_layers(), json!({}));
    assert_eq!(
        trial.ops(),
        "DequantizeLinear DequantizeLinear MatMul Relu MatMul"
    );
    assert_eq!(trial.inputs_for("w1"), ["w1_q", "w1_scale", "w1_zp"]);
    assert_eq!(trial.element("w1_q"), Int8);
    assert!(trial.tensor("w1_q").expression.is_some());
    assert_eq!(trial.bytes_stored, 0);
    assert_eq!(trial.coverage.converted, 2);
}

#[test]
fn each_output_channel_reaches_127() {
    let cases = [
        (0, 1, [2.0, 1.0], [64, 127, 127, -127]),
        (1, 0, [1.0, 2.0], [127, 127, 127, -64]),
    ];
    for (transposes, axis, scales, codes) in cases {
        let mut builder = GraphBuilder::new();
        builder.input("x", Float, "1, 2").output("y", Float, "1, 2");
        builder.floats("w", &[2, 2], &[127.0, 127.0, 254.0, -127.0]);
        let gemm = builder.node("Gemm", &["x", "w"], &["y"]);
        gemm.int("transB", transposes);
        let trial = Trial::of::<Int8Weights>(&builder, json!({"min_elements": 1}));
        assert_eq!(trial.producer("w").int("axis"), Some(axis));
        assert_eq!(trial.tensor("w_scale").small_values().unwrap(), scales);
        let bytes = codes.map(i8::cast_unsigned).to_vec();
        assert_eq!(trial.tensor("w_q").raw_data, Some(bytes));
    }
}

#[test]
fn one_reader_that_cannot_take_the_codes_keeps_a_weight_in_float() {
    let mut other_axis = two_layers();
    let gemm = other_axis.node("Gemm", &["b", "w1"], &["z"]);
    gemm.int("transB", 1);
    other_axis.output("z", Float, "*");
    let mut other_operator = two_layers();
    other_operator.node("Abs", &["w1"], &["z"]);
    other_operator.output("z", Float, "*");
    let mut output = two_layers();
    output.output("w1", Float, "*");

    let cases = [
        (other_axis, "read along both axes"),
        (other_operator, "read by Abs"),
        (output, "a graph output"),
    ];
    for (builder, reason) in cases {
        let trial = Trial::of::<Int8Weights>(&builder, json!({}));
        assert_eq!(trial.reason("w1"), Some(reason));
        assert_eq!(trial.count("DequantizeLinear"), 1);
    }
}

#[test]
fn a_model_with_only_small_weights_keeps_its_opset() {
    let mut builder = two_layers();
    builder.opset(11);
    let trial = Trial::of::<Int8Weights>(&builder, json!({"min_elements": 20000}));
    assert_eq!(trial.reason("w1"), Some("below `min_elements`"));
    assert_eq!(trial.graph.opset("ai.onnx"), Some(11));
}
