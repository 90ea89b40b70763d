//! What holds for every op that converts weights.

use serde_json::json;

use super::bnb4::Bnb4;
use super::fp16::Fp16;
use super::int8_dynamic::Int8Dynamic;
use super::int8_weights::Int8Weights;
use super::nbits::NBits;
use super::shared::trial::Trial;
use crate::onnx::builder::GraphBuilder;
use crate::onnx::{DataType, STEPS_WALKED};

/// A chain of `link` nodes from `start`, each value of which is read by a `reader`.
fn chain(start: &str, link: &str, reader: &str, length: usize) -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.input("x0", DataType::Float, "64, 64");
    builder.weight("w", &[64, 64]);
    builder.node("Identity", &[start], &["c0"]);
    for index in 0..length {
        let [from, to] = [index, index + 1].map(|index| format!("c{index}"));
        let [input, output] = [index, index + 1].map(|index| format!("x{index}"));
        builder.node(link, &[&from], &[&to]);
        builder.node(reader, &[&input, &to], &[&output]);
    }
    builder.output(&format!("x{length}"), DataType::Float, "64, 64");
    builder
}

fn steps_walked_by_all_ops(builder: &GraphBuilder) -> usize {
    STEPS_WALKED.set(0);
    let options = json!({ "exclude": ["x1"] });
    Trial::of::<NBits>(builder, options.clone());
    Trial::of::<Bnb4>(builder, options.clone());
    Trial::of::<Fp16>(builder, options.clone());
    Trial::of::<Int8Dynamic>(builder, options.clone());
    Trial::of::<Int8Weights>(builder, options);
    STEPS_WALKED.get()
}

#[test]
fn work_on_a_chain_is_linear_in_its_length() {
    for start in ["w", "x0"] {
        for (link, reader) in [
            ("Identity", "MatMul"),
            ("Transpose", "MatMul"),
            ("Identity", "Mul"),
        ] {
            let [short, long] = [50, 200]
                .map(|length| steps_walked_by_all_ops(&chain(start, link, reader, length)));
            assert!(long < 5 * short, "{start} {link} {reader}: {short}, {long}");
        }
    }
}
