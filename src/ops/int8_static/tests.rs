//! What `int8-static` marks and writes, given the ranges that calibration would have measured.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Int8Static;
use super::quantize::quantize;
use super::ranges::ActivationRanges;
use crate::kernels::extremes::Extremes;
use crate::kernels::histogram;
use crate::onnx::DataType::{Bool, Float, Int8, Int32, Int64, Uint8};
use crate::onnx::builder::GraphBuilder;
use crate::ops::op::Op;
use crate::ops::shared::folding::FoldFor;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::selection::Selection;
use crate::ops::shared::trial::{Trial, configured, two_layers};

/// The name of an activation, and values that it took.
type Sampled<'a> = (&'a str, &'a [f32]);

const SIGNED: &[f32] = &[-1.0, 1.55];
const POSITIVE: &[f32] = &[2.55];
const LAYER_VALUES: &[Sampled] = &[("x", SIGNED), ("a", SIGNED), ("b", POSITIVE), ("y", SIGNED)];

fn quantized(builder: &GraphBuilder, options: Value, samples: &[Sampled]) -> Trial {
    let options: Int8Static = configured(options);
    let trial = Trial::run(builder, |model, context| {
        let purpose = FoldFor::Quantizing(&|node| options.takes_weights_of(node));
        let selection = Selection::new(&options.exclude, &options.only);
        Pass::run(model, context, selection, purpose, |pass| {
            let mut extremes = BTreeMap::new();
            let mut histograms = BTreeMap::new();
            for (name, values) in samples {
                let value = pass.graph.value_named(name);
                let mut seen = Extremes::default();
                seen.add(values);
                extremes.insert(value, seen);
                if !seen.has_non_finite {
                    let mut counts = vec![0; histogram::BINS];
                    histogram::add(&mut counts, seen.reach(), values);
                    histograms.insert(value, counts);
                }
            }
            let ranges = ActivationRanges::choose(pass, &options, extremes, &histograms);
            quantize(pass, &options, ranges)
        })
    });
    trial.unwrap()
}

/// The activations that pass through a QuantizeLinear, under their names in the input.
fn marked(trial: &Trial) -> Vec<&str> {
    let names = trial.graph.value_ids();
    let names = names.map(|value| &trial.graph[value].name);
    let mut marked: Vec<&str> = names
        .filter_map(|name| name.strip_suffix("_QuantizeLinear_Output"))
        .collect();
    marked.sort_unstable();
    marked
}

fn scale(trial: &Trial, name: &str) -> f32 {
    trial.tensor(name).small_values().unwrap()[0]
}

fn gemm_with_bias(bias: f32) -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.input("x", Float, "1, 2").output("y", Float, "1, 2");
    builder.floats("w", &[2, 2], &[1.27; 4]);
    builder.floats("bias", &[2], &[bias, 1.0]);
    builder.node("Gemm", &["x", "w", "bias"], &["y"]);
    builder
}

#[test]
fn layers_read_codes_and_no_large_codes_are_stored() {
    let trial = quantized(&two_layers(), json!({}), LAYER_VALUES);
    assert_eq!(marked(&trial), ["b", "x", "y"]);
    assert_eq!(
        trial.inputs_for("b"),
        ["x_DequantizeLinear_Output", "w1_DequantizeLinear_Output"]
    );
    assert_eq!(trial.producer("y").op_type(), "DequantizeLinear");
    assert_eq!(trial.element("w1_quantized"), Int8);
    assert!(trial.tensor("w1_quantized").expression.is_some());
    assert_eq!(trial.bytes_stored, 0);
    assert_eq!(trial.coverage.converted, 2);
}

#[test]
fn an_activations_codes_span_its_range() {
    for (name, element, zero_point) in [("uint8", Uint8, 100), ("int8", Int8, -28)] {
        let options = json!({"activation_type": name});
        let trial = quantized(&two_layers(), options, LAYER_VALUES);
        assert!((scale(&trial, "x_scale") - 0.01).abs() < 1e-8);
        let tensor = trial.tensor("x_zero_point");
        assert_eq!(tensor.element(), element);
        assert_eq!(tensor.raw_data, Some(vec![zero_point as u8]));
    }
}

#[test]
fn a_percentile_clips_rare_values() {
    let mut values = vec![1.0; 999];
    values.push(100.0);
    let samples = [("x", &values[..]), ("y", SIGNED)];
    let options = json!({"method": "percentile", "percentile": 99.0});
    let clipped = quantized(&gemm_with_bias(1.0), options, &samples);
    assert!((255.0 * scale(&clipped, "x_scale") - 1.0).abs() < 0.05);
    let whole = quantized(&gemm_with_bias(1.0), json!({}), &samples);
    assert!((255.0 * scale(&whole, "x_scale") - 100.0).abs() < 0.05);
}

#[test]
fn a_relu_is_folded_only_if_nothing_else_reads_its_input() {
    let mut builder = two_layers();
    let trial = quantized(&builder, json!({}), LAYER_VALUES);
    assert_eq!(trial.count("Relu"), 0);

    builder.output("a", Float, "batch, 96");
    let trial = quantized(&builder, json!({}), LAYER_VALUES);
    assert_eq!(trial.count("Relu"), 1);
    assert_eq!(marked(&trial), ["a", "b", "x", "y"]);
}

#[test]
fn a_clip_stays_if_codes_reach_beyond_its_bounds() {
    for (low, clips) in [(0.0, 0), (0.5, 1)] {
        let mut builder = gemm_with_bias(1.0);
        builder.floats("low", &[], &[low]);
        builder.node("Add", &["y", "x"], &["sum"]);
        builder.node("Clip", &["sum", "low"], &["z"]);
        builder.output("z", Float, "1, 2");
        let samples = [
            ("x", SIGNED),
            ("y", SIGNED),
            ("sum", SIGNED),
            ("z", POSITIVE),
        ];
        let trial = quantized(&builder, json!({}), &samples);
        assert_eq!(trial.count("Clip"), clips);
    }
}

#[test]
fn moved_values_keep_their_scale_and_gathered_ones_have_the_tables() {
    let mut builder = GraphBuilder::new();
    builder.input("ids", Int64, "3").weight("table", &[8, 4]);
    builder.node("Gather", &["table", "ids"], &["rows"]);
    builder.node("Transpose", &["rows"], &["y"]);
    builder.output("y", Float, "4, 3");
    let trial = quantized(&builder, json!({}), &[("rows", SIGNED), ("y", SIGNED)]);
    assert_eq!(marked(&trial), ["rows", "y"]);
    let inputs = trial.inputs_for("y");
    assert_eq!(inputs[1..], ["table_scale", "table_zero_point"]);
}

#[test]
fn a_bias_has_the_product_of_both_scales() {
    let samples = [("x", SIGNED), ("y", SIGNED)];
    let trial = quantized(&gemm_with_bias(2.0), json!({}), &samples);
    let product = scale(&trial, "x_scale") * scale(&trial, "w_scale");
    assert_eq!(scale(&trial, "bias_quantized_scale"), product);
    let codes = trial.tensor("bias_quantized");
    assert_eq!(codes.element(), Int32);
    assert_eq!(codes.small_values().unwrap(), [20000.0, 10000.0]);
}

#[test]
fn a_huge_bias_widens_the_scale_of_its_channel_alone() {
    let samples = [("x", SIGNED), ("y", SIGNED)];
    let options = json!({"per_channel": true});
    let trial = quantized(&gemm_with_bias(1e7), options, &samples);
    let scales = trial.tensor("w_scale").small_values().unwrap();
    assert!(scales[0] > 0.4 && (scales[1] - 0.01).abs() < 1e-8);
    let code = trial.tensor("bias_quantized").small_values().unwrap()[0];
    assert!(code > 2.1e9 && code < i32::MAX as f32);
}

#[test]
fn a_constant_that_is_a_bias_and_an_operand_is_stored_in_both_forms() {
    let mut builder = gemm_with_bias(2.0);
    builder.node("Add", &["y", "bias"], &["z"]);
    builder.output("z", Float, "1, 2");
    let samples = [("x", SIGNED), ("y", SIGNED), ("z", SIGNED)];
    let trial = quantized(&builder, json!({}), &samples);
    assert_eq!(trial.element("bias_quantized"), Int32);
    assert_eq!(trial.element("bias_quantized_1"), Uint8);
    assert_eq!(trial.coverage.converted, 1);
}

#[test]
fn a_mask_stays_in_float_even_if_it_hid_nothing() {
    let mut builder = two_layers();
    builder.input("mask", Float, "batch, 128");
    builder.node("Add", &["y", "mask"], &["masked"]);
    builder.node("Softmax", &["masked"], &["z"]);
    builder.output("z", Float, "batch, 128");
    let mut samples = LAYER_VALUES.to_vec();
    samples.extend([("mask", POSITIVE), ("masked", SIGNED), ("z", POSITIVE)]);
    let trial = quantized(&builder, json!({}), &samples);
    assert_eq!(marked(&trial), ["b", "x", "y"]);
}

#[test]
fn an_activation_that_was_not_finite_stays_in_float_with_a_warning() {
    let mut samples = LAYER_VALUES.to_vec();
    samples[3] = ("y", &[1.0, f32::INFINITY]);
    let trial = quantized(&two_layers(), json!({}), &samples);
    assert_eq!(marked(&trial), ["b", "x"]);
    assert!(trial.coverage.warnings[0].starts_with("`y` is infinite or NaN"));
}

#[test]
fn excluded_nodes_and_those_in_loops_keep_their_weights() {
    let mut body = GraphBuilder::new();
    body.input("round", Int64, "").input("go", Bool, "");
    body.node("Not", &["go"], &["again"]);
    body.node("MatMul", &["x", "w3"], &["inner"]);
    body.output("again", Bool, "").output("inner", Float, "*");
    let mut builder = two_layers();
    builder.input("flag", Bool, "").weight("w3", &[128, 64]);
    builder
        .node("Loop", &["", "flag"], &["z"])
        .subgraph("body", &body);
    builder.output("z", Float, "*");
    let trial = quantized(&builder, json!({"exclude": ["second"]}), LAYER_VALUES);
    assert_eq!(marked(&trial), ["b", "x"]);
    assert_eq!(trial.reason("w2"), Some("excluded"));
    assert!(trial.reason("w3").unwrap().starts_with("in a loop"));
}

#[test]
fn the_default_operators_come_from_the_table() {
    let defaults = serde_json::to_value(Int8Static::default()).unwrap();
    assert_eq!(defaults["ops"].as_array().unwrap().len(), 33);
    let mut options: Int8Static = serde_json::from_value(json!({"ops": ["Cunv"]})).unwrap();
    assert_eq!(
        options.normalize().unwrap_err().message,
        "`Cunv` cannot be quantized; did you mean `Conv`?"
    );
}
