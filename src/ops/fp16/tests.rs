//! Which values `fp16` turns to half, and which it keeps.

use serde_json::json;

use super::Fp16;
use crate::onnx::DataType::{Float, Float16, Int64};
use crate::onnx::builder::GraphBuilder;
use crate::ops::shared::trial::{Trial, broken_layer, two_layers};

#[test]
fn layers_work_in_half_between_two_casts() {
    let trial = Trial::of::<Fp16>(&two_layers(), json!({}));
    assert_eq!(trial.ops(), "Cast MatMul Relu MatMul Cast");
    assert_eq!(trial.element("x"), Float);
    assert_eq!(trial.element("y"), Float);
    assert_eq!(trial.element("y_fp16"), Float16);
    assert_eq!(trial.coverage.converted, 2);
    assert!(trial.coverage.kept.is_empty());
}

#[test]
fn large_halves_are_expressions_and_are_not_stored() {
    let trial = Trial::of::<Fp16>(&two_layers(), json!({}));
    assert_eq!(trial.element("w1"), Float16);
    assert!(trial.tensor("w1").expression.is_some());
    assert_eq!(trial.bytes_stored, 0);
}

#[test]
fn half_inputs_and_outputs_need_no_casts() {
    let trial = Trial::of::<Fp16>(&two_layers(), json!({"keep_io_types": false}));
    assert_eq!(trial.ops(), "MatMul Relu MatMul");
    assert_eq!(trial.element("x"), Float16);
    assert_eq!(trial.element("y"), Float16);
}

#[test]
fn a_node_that_the_recipe_keeps_keeps_its_weight() {
    let cases = [
        (json!({"exclude": ["second"]}), "excluded"),
        (json!({"only": ["first"]}), "not in `only`"),
        (json!({"keep_ops": ["MatMul"]}), "in `keep_ops`"),
    ];
    for (options, reason) in cases {
        let trial = Trial::of::<Fp16>(&two_layers(), options);
        assert_eq!(trial.element("w2"), Float);
        assert_eq!(trial.reason("w2"), Some(reason));
    }
}

#[test]
fn operators_that_lose_too_much_in_half_stay_float32() {
    let mut builder = two_layers();
    builder.node("ReduceLogSumExp", &["b"], &["z"]);
    builder.output("z", Float, "1, 1");
    let trial = Trial::of::<Fp16>(&builder, json!({}));
    assert_eq!(trial.inputs_for("z"), ["b_fp32"]);
    assert_eq!(trial.element("b"), Float16);
}

#[test]
fn an_unknown_operator_keeps_its_weight() {
    let mut builder = two_layers();
    builder.import("vendor", 1).weight("w3", &[64, 64]);
    builder.node("Blend", &["x", "w3"], &["z"]).domain("vendor");
    builder.output("z", Float, "*");
    let trial = Trial::of::<Fp16>(&builder, json!({}));
    assert_eq!(trial.element("w3"), Float);
    assert!(trial.reason("w3").unwrap().contains("unknown"));
}

#[test]
fn a_weight_beyond_the_range_of_half_stays_float32() {
    let trial = Trial::of::<Fp16>(&broken_layer(1e6), json!({}));
    assert_eq!(trial.ops(), "MatMul");
    assert_eq!(trial.reason("w"), Some("outside the range of fp16"));
}

#[test]
fn moving_values_between_float32_ends_adds_no_casts() {
    let mut builder = GraphBuilder::new();
    builder.input("x", Float, "2, 3").output("y", Float, "3, 2");
    builder.node("Transpose", &["x"], &["y"]);
    assert_eq!(Trial::of::<Fp16>(&builder, json!({})).ops(), "Transpose");
}

#[test]
fn a_shape_is_read_from_either_precision() {
    let mut builder = two_layers();
    builder.node("Shape", &["a"], &["size"]);
    builder.output("size", Int64, "2");
    let trial = Trial::of::<Fp16>(&builder, json!({}));
    assert_eq!(trial.inputs_for("size"), ["a"]);
    assert_eq!(trial.element("a"), Float16);
}

#[test]
fn a_small_constant_with_readers_of_both_precisions_is_copied() {
    let mut builder = GraphBuilder::new();
    builder.input("x", Float, "4").weight("c", &[4]);
    builder.node("Add", &["x", "c"], &["a"]);
    builder.node("Sub", &["a", "c"], &["y"]).named("last");
    builder.output("y", Float, "4");
    let trial = Trial::of::<Fp16>(&builder, json!({"exclude": ["last"]}));
    assert_eq!(trial.inputs_for("a"), ["x_fp16", "c_fp16"]);
    assert_eq!(trial.inputs_for("y"), ["a_fp32", "c"]);
    assert_eq!(trial.tensor("c_fp16").element(), Float16);
}

#[test]
fn an_output_that_is_listed_twice_keeps_its_name() {
    let mut builder = two_layers();
    builder.output("y", Float, "batch, 128");
    let trial = Trial::of::<Fp16>(&builder, json!({}));
    assert_eq!(trial.inputs_for("y"), ["y_fp16"]);
    assert_eq!(trial.count("Cast"), 2);
}

#[test]
fn a_broken_weight_is_refused_unless_it_is_excluded() {
    for broken in [f32::NAN, f32::INFINITY] {
        let builder = broken_layer(broken);
        let error = Trial::error_of::<Fp16>(&builder, json!({}));
        assert!(error.starts_with("weight `w`: it holds NaN"), "{error}");
        let trial = Trial::of::<Fp16>(&builder, json!({"exclude": ["w"]}));
        assert_eq!(trial.reason("w"), Some("excluded"));
    }
}

#[test]
fn a_misspelt_operator_gets_a_hint() {
    assert_eq!(
        Trial::error_of::<Fp16>(&two_layers(), json!({"keep_ops": ["Softmux"]})),
        "`keep_ops` names `Softmux`, which is no operator; did you mean `Softmax`?"
    );
}
