//! Which nodes `int8-dynamic` replaces, and in which form it stores their weights.

use serde_json::json;

use super::Int8Dynamic;
use crate::onnx::DataType::{Float, Int8, Int64, Uint8};
use crate::onnx::builder::GraphBuilder;
use crate::ops::shared::trial::{Trial, broken_layer, two_layers};

const PRODUCT: &str = "DynamicQuantizeLinear MatMulInteger Cast Mul Mul";

/// An embedding, and an output layer that reads the same table through a Transpose.
fn tied_embedding() -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.input("ids", Int64, "3").weight("table", &[128, 96]);
    builder.node("Gather", &["table", "ids"], &["rows"]);
    builder.node("Transpose", &["table"], &["head"]);
    builder.node("MatMul", &["rows", "head"], &["y"]);
    builder.output("y", Float, "3, 128");
    builder
}

fn lstm(layout: i64) -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.input("x", Float, "5, 1, 48");
    builder.weight("w", &[2, 128, 48]);
    builder.weight("r", &[2, 128, 32]);
    builder
        .node("LSTM", &["x", "w", "r"], &["y"])
        .text("direction", "bidirectional")
        .int("hidden_size", 32)
        .int("layout", layout);
    builder.output("y", Float, "*");
    builder
}

#[test]
fn products_with_weights_work_on_codes() {
    let trial = Trial::of::<Int8Dynamic>(&two_layers(), json!({}));
    assert_eq!(trial.ops(), format!("{PRODUCT} Relu {PRODUCT}"));
    assert_eq!(trial.element("w1_quantized"), Int8);
    assert!(trial.tensor("w1_scale").dims.is_empty());
    assert!(!trial.has_value("w1"));
    assert_eq!(trial.coverage.converted, 2);
}

#[test]
fn large_codes_are_expressions_and_are_not_stored() {
    let trial = Trial::of::<Int8Dynamic>(&two_layers(), json!({"per_channel": true}));
    assert!(trial.tensor("w1_quantized").expression.is_some());
    assert_eq!(trial.tensor("w1_scale").dims, [96]);
    assert_eq!(trial.bytes_stored, 0);
}

#[test]
fn an_excluded_node_keeps_its_weight() {
    let trial = Trial::of::<Int8Dynamic>(&two_layers(), json!({"exclude": ["second"]}));
    assert_eq!(trial.ops(), format!("{PRODUCT} Relu MatMul"));
    assert_eq!(trial.reason("w2"), Some("excluded"));
}

#[test]
fn shared_weights_and_activations_are_quantized_once() {
    let mut builder = two_layers();
    builder.node("MatMul", &["x", "w1"], &["z"]);
    builder.output("z", Float, "batch, 96");
    let trial = Trial::of::<Int8Dynamic>(&builder, json!({}));
    assert_eq!(
        trial.inputs_for("z_output_quantized"),
        trial.inputs_for("a_output_quantized")
    );
    assert_eq!(trial.count("DynamicQuantizeLinear"), 2);
}

#[test]
fn products_of_activations_are_quantized_only_on_request() {
    let mut builder = GraphBuilder::new();
    builder.input("a", Float, "4, 4").input("b", Float, "4, 4");
    builder.node("MatMul", &["a", "b"], &["y"]);
    builder.output("y", Float, "4, 4");
    let plain = Trial::of::<Int8Dynamic>(&builder, json!({}));
    assert_eq!(plain.ops(), "MatMul");
    let asked = Trial::of::<Int8Dynamic>(&builder, json!({"activation_matmuls": true}));
    assert_eq!(asked.ops(), format!("DynamicQuantizeLinear {PRODUCT}"));
}

#[test]
fn a_conv_gets_its_bias_added_and_makes_auto_unsigned() {
    let mut builder = GraphBuilder::new();
    builder.input("x", Float, "1, 3, 8, 8");
    builder.weight("w", &[4, 3, 3, 3]).weight("bias", &[4]);
    builder.node("Conv", &["x", "w", "bias"], &["y"]);
    builder.output("y", Float, "1, 4, 6, 6");
    let trial = Trial::of::<Int8Dynamic>(&builder, json!({"weight_type": "auto"}));
    assert_eq!(
        trial.ops(),
        "DynamicQuantizeLinear ConvInteger Cast Mul Mul Reshape Add"
    );
    assert_eq!(trial.element("w_quantized"), Uint8);
    let shape = trial.tensor("y_bias_reshape_shape").small_values();
    assert_eq!(shape.unwrap(), [1.0, -1.0, 1.0, 1.0]);
}

#[test]
fn a_tied_output_layer_shares_the_codes_of_its_embedding() {
    let options = json!({"activation_matmuls": true});
    let trial = Trial::of::<Int8Dynamic>(&tied_embedding(), options);
    assert_eq!(trial.ops(), "Gather Transpose MatMulInteger Cast Mul Mul");
    assert_eq!(trial.inputs_for("head_quantized"), ["table_quantized"]);
    assert_eq!(trial.element("table_quantized"), Uint8);

    let trial = Trial::of::<Int8Dynamic>(&tied_embedding(), json!({}));
    assert_eq!(trial.count("MatMul"), 1);
    assert_eq!(trial.count("DequantizeLinear"), 2);
    assert!(!trial.has_value("table"));
}

#[test]
fn a_filter_bank_before_a_logarithm_stays_in_float() {
    let mut builder = GraphBuilder::new();
    builder.input("x", Float, "64, 10");
    builder.weight("bank", &[64, 64]);
    builder.node("MatMul", &["bank", "x"], &["energy"]);
    builder.node("Log", &["energy"], &["y"]);
    builder.output("y", Float, "64, 10");
    let trial = Trial::of::<Int8Dynamic>(&builder, json!({}));
    assert_eq!(trial.ops(), "MatMul Log");
    let reason = trial.reason("bank");
    assert_eq!(reason, Some("a filter bank before a logarithm"));
}

#[test]
fn an_lstm_has_transposed_codes_and_scales_for_each_direction() {
    let trial = Trial::of::<Int8Dynamic>(&lstm(0), json!({}));
    assert_eq!(trial.ops(), "DynamicQuantizeLSTM");
    assert_eq!(trial.tensor("w_quantized").dims, [2, 48, 128]);
    assert_eq!(trial.tensor("w_scale").dims, [2]);
    assert!(trial.producer("y").attribute("layout").is_none());

    let trial = Trial::of::<Int8Dynamic>(&lstm(0), json!({"per_channel": true}));
    assert_eq!(trial.tensor("r_scale").dims, [2, 128]);
}

#[test]
fn an_lstm_with_the_batch_first_stays_in_float() {
    let trial = Trial::of::<Int8Dynamic>(&lstm(1), json!({}));
    assert_eq!(trial.ops(), "LSTM");
    assert!(trial.reason("w").unwrap().contains("default layout"));
}

#[test]
fn a_broken_weight_is_named() {
    let error = Trial::error_of::<Int8Dynamic>(&broken_layer(f32::NAN), json!({}));
    assert!(error.starts_with("weight `w`: it holds NaN"), "{error}");
}
