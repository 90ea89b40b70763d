//! Tests of `nbits`, and of `bnb4`, which finds and replaces products in the same way.

use anyhow::{Result, bail};
use parking_lot::Mutex;
use prost::Message;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde_json::{Value, json};

use crate::digest::Digest;
use crate::kernels::moments::Moments;
use crate::onnx::builder::{GraphBuilder, op_types, seeded_values};
use crate::onnx::{DataType, ModelProto, TensorProto, map_tensors};
use crate::ops::{
    Context, Coverage, Measure, ModelRunner, OpKind, SampleRuns, SampleShare, VisitOutputs,
};
use crate::runtime::SpilledValue;
use crate::tensors::{Evaluator, MemoryStorage};

const WIDTH: usize = 64;

/// One cache, with which ops are applied.
struct TestCache {
    storage: MemoryStorage,
    pool: ThreadPool,
}

struct Applied {
    model: ModelProto,
    coverage: Coverage,
}

impl TestCache {
    fn new() -> Self {
        Self {
            storage: MemoryStorage::default(),
            pool: ThreadPoolBuilder::new().num_threads(1).build().unwrap(),
        }
    }

    /// The encoded model, with its large tensors stored as a source's are.
    fn import(&self, builder: &GraphBuilder) -> Vec<u8> {
        let evaluator = Evaluator::new(&self.storage, &self.pool);
        let store = |tensor: &mut TensorProto| {
            let stored = evaluator.store(tensor.element(), &tensor.shape(), tensor.raw_data())?;
            tensor.raw_data = stored.raw_data;
            tensor.pieces = stored.pieces;
            Ok(())
        };
        map_tensors(&builder.encode(), store).unwrap()
    }

    fn apply(
        &self,
        op: &str,
        options: Value,
        model: &[u8],
        runner: Option<&dyn ModelRunner>,
    ) -> Result<Applied> {
        let context = Context {
            runner,
            ..Context::plain(Evaluator::new(&self.storage, &self.pool))
        };
        let configured = OpKind::named(op).unwrap().configure(options)?;
        let converted = configured.op.apply(model, &context)?;
        Ok(Applied {
            model: ModelProto::decode(&converted.model[..])?,
            coverage: converted.coverage.unwrap(),
        })
    }

    fn calibrate(&self, options: Value, model: &[u8], runner: &MadeUpMoments) -> Applied {
        self.apply("nbits", options, model, Some(runner)).unwrap()
    }
}

impl Applied {
    fn initializers(&self) -> Vec<&str> {
        let tensors = &self.model.graph.as_ref().unwrap().initializer;
        tensors.iter().map(TensorProto::name).collect()
    }

    fn reasons(&self) -> Vec<&str> {
        let kept = self.coverage.kept.iter();
        kept.map(|weight| weight.reason.as_str()).collect()
    }
}

fn convert(op: &str, options: Value, builder: &GraphBuilder) -> Applied {
    let cache = TestCache::new();
    let model = cache.import(builder);
    cache.apply(op, options, &model, None).unwrap()
}

/// A model from `x` and `ids` to `y`, with a weight `w` and no nodes yet.
fn model_with_weight(dims: &[usize]) -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.input("x", DataType::Float, "*");
    builder.input("ids", DataType::Int64, "n");
    builder.output("y", DataType::Float, "*");
    builder.weight("w", dims);
    builder
}

fn one_node(op: &str, inputs: &[&str], dims: &[usize]) -> GraphBuilder {
    let mut builder = model_with_weight(dims);
    builder.node(op, inputs, &["y"]);
    builder
}

/// Two products in a row, with the weights `w` and `second`.
fn two_layers(second: &str) -> GraphBuilder {
    let mut builder = model_with_weight(&[WIDTH, WIDTH]);
    if second != "w" {
        builder.weight(second, &[WIDTH, WIDTH]);
    }
    builder.node("MatMul", &["x", "w"], &["h"]).named("first");
    builder.node("MatMul", &["h", second], &["y"]).named("last");
    builder
}

/// A lookup in `w`, and an output layer that multiplies by its transpose.
fn tied_embedding() -> GraphBuilder {
    let mut builder = model_with_weight(&[100, WIDTH]);
    builder.node("Gather", &["w", "ids"], &["h"]);
    builder.node("Transpose", &["w"], &["t"]);
    builder.node("MatMul", &["h", "t"], &["y"]);
    builder
}

fn all_operators() -> Value {
    json!({"ops": ["MatMul", "Gemm", "Conv", "Gather"]})
}

#[test]
fn each_kind_of_reader_is_replaced() {
    let cases: [(&str, &[usize], &str); 5] = [
        ("MatMul", &[64, 64], "MatMulNBits"),
        (
            "MatMul",
            &[1, 64, 64],
            "MatMulNBits Shape Slice Concat Expand",
        ),
        ("Gemm", &[64, 64], "MatMulNBits Add"),
        ("Conv", &[64, 64, 1], "Transpose MatMulNBits Transpose"),
        ("Gather", &[64, 64], "GatherBlockQuantized"),
    ];
    for (op, dims, expected) in cases {
        let inputs: &[&str] = match op {
            "Gather" => &["w", "ids"],
            "Gemm" => &["x", "w", "x"],
            _ => &["x", "w"],
        };
        let result = convert("nbits", all_operators(), &one_node(op, inputs, dims));
        assert_eq!(op_types(&result.model).join(" "), expected);
        assert_eq!(result.coverage.converted, 1, "{op}");
        assert!(!result.initializers().contains(&"w"), "{op}");
    }
}

#[test]
fn both_ops_transpose_a_weight_on_the_left() {
    let builder = one_node("MatMul", &["w", "x"], &[128, 32]);
    for (op, operator) in [("nbits", "MatMulNBits"), ("bnb4", "MatMulBnb4")] {
        let graph = convert(op, json!({}), &builder).model.graph.unwrap();
        let node = graph.node.iter().find(|node| node.op_type() == operator);
        let attributes = &node.unwrap().attribute;
        assert_eq!((attributes[0].name(), attributes[0].i()), ("K", 32));
        assert_eq!((attributes[1].name(), attributes[1].i()), ("N", 128));
    }
}

#[test]
fn readers_of_one_weight_share_its_tensors() {
    let cases = [
        ("nbits", ["w_Q4", "w_scales"]),
        ("bnb4", ["w_Bnb4", "w_absmax"]),
    ];
    for (op, expected) in cases {
        let result = convert(op, json!({}), &two_layers("w"));
        assert_eq!(result.initializers(), expected);
        assert_eq!(result.coverage.converted, 1);
    }
}

#[test]
fn an_override_gives_a_shared_weight_a_second_form() {
    let options = json!({"overrides": [{"match": ["last"], "bits": 8}]});
    let result = convert("nbits", options, &two_layers("w"));
    let expected = ["w_Q4", "w_scales", "w_Q8", "w_scales_1"];
    assert_eq!(result.initializers(), expected);
    assert_eq!(result.coverage.converted, 1);
}

#[test]
fn a_lookup_shares_the_blocks_of_its_output_layer() {
    let result = convert("nbits", all_operators(), &tied_embedding());
    let expected = ["Reshape", "GatherBlockQuantized", "MatMulNBits"];
    assert_eq!(op_types(&result.model), expected);
    let expected = ["w_Transposed_Q4", "w_Transposed_scales", "h_dims"];
    assert_eq!(result.initializers(), expected);
}

#[test]
fn a_weight_that_does_not_fit_is_left_with_its_reason() {
    let cases: [(&str, &[usize], &str); 7] = [
        ("MatMul", &[2, 64, 64], "a batch of matrices"),
        ("MatMul", &[1 << 16], "a vector"),
        ("Conv", &[64, 64, 3], "not a pointwise convolution"),
        (
            "Conv",
            &[512, 8, 1],
            "too few input channels to fill a block",
        ),
        (
            "Gather",
            &[512, 8],
            "its rows are too short to fill a block",
        ),
        ("Gather", &[16, 16, 16], "not a lookup of a matrix's rows"),
        ("Gather", &[1 << 16], "a list of single values"),
    ];
    for (op, dims, reason) in cases {
        let inputs = if op == "Gather" {
            ["w", "ids"]
        } else {
            ["x", "w"]
        };
        let result = convert("nbits", all_operators(), &one_node(op, &inputs, dims));
        assert_eq!(op_types(&result.model), [op]);
        assert_eq!(result.reasons(), [reason]);
    }
}

#[test]
fn both_ops_leave_excluded_and_tied_weights() {
    for op in ["nbits", "bnb4"] {
        let result = convert(op, json!({"exclude": ["v"]}), &two_layers("v"));
        assert_eq!(op_types(&result.model)[1], "MatMul");
        assert_eq!(result.reasons(), ["excluded"]);
        let result = convert(op, json!({}), &tied_embedding());
        assert_eq!(result.reasons(), ["tied to an embedding"]);
    }
}

#[test]
fn rounding_to_nearest_stores_no_weight() {
    let cases = [
        ("nbits", one_node("MatMul", &["x", "w"], &[512, 320])),
        ("nbits", one_node("Gather", &["w", "ids"], &[512, 320])),
        ("bnb4", one_node("MatMul", &["x", "w"], &[512, 320])),
    ];
    for (op, builder) in cases {
        let options = match op {
            "nbits" => all_operators(),
            _ => json!({}),
        };
        let cache = TestCache::new();
        let model = cache.import(&builder);
        let source_bytes = cache.storage.bytes_stored();
        let result = cache.apply(op, options, &model, None).unwrap();
        assert_eq!(cache.storage.bytes_stored(), source_bytes);
        let tensors = result.model.graph.unwrap().initializer;
        assert_eq!(tensors.len(), 2);
        assert!(tensors.iter().all(|tensor| tensor.expression.is_some()));
    }
}

/// Answers each question with the moments of the same rows, and notes what it was asked.
struct MadeUpMoments {
    rows: Vec<f32>,
    questions: Mutex<Vec<String>>,
}

impl MadeUpMoments {
    fn of_rows(count: usize) -> Self {
        Self {
            rows: seeded_values("rows", count * WIDTH),
            questions: Mutex::default(),
        }
    }

    fn take_questions(&self) -> Vec<String> {
        std::mem::take(&mut self.questions.lock())
    }
}

impl ModelRunner for MadeUpMoments {
    fn question_key(&self, question: &str) -> Result<Digest> {
        Ok(Digest::of_json(&(question, self.rows.len()))?)
    }

    fn remember(&self, questions: &[String], _: Measure) -> Result<Vec<Vec<u8>>> {
        self.questions.lock().extend_from_slice(questions);
        let mut answers = Vec::new();
        for question in questions {
            let mut moments = Moments::new(WIDTH, question.starts_with("moments 1 true"));
            moments.add(&self.rows);
            answers.push(moments.into_bytes());
        }
        Ok(answers)
    }

    fn run(&self, _: &[u8], _: SampleRuns, _: VisitOutputs) -> Result<()> {
        bail!("the moments are known, so no model should run")
    }

    fn starting_from(&self, _: &[u8], _: SampleShare) -> Box<dyn ModelRunner + '_> {
        unreachable!("`nbits` applies no other op")
    }

    fn new_spilled_value(&self) -> Result<SpilledValue> {
        bail!("the moments are known, so no model should run")
    }

    fn published_bytes(&self, _: &[u8]) -> Result<u64> {
        bail!("the step has no budget")
    }

    fn passes_gate(&self, _: &[u8]) -> Result<bool> {
        bail!("the step has no budget")
    }
}

#[test]
fn moments_are_asked_for_as_released_caches_hold_them() {
    let mut strided = model_with_weight(&[WIDTH, WIDTH, 1, 1]);
    let conv = strided.node("Conv", &["x", "w"], &["y"]);
    conv.ints("strides", &[1, 2]);
    let cases = [
        (one_node("MatMul", &["x", "w"], &[WIDTH, 8]), "Right"),
        (one_node("MatMul", &["w", "x"], &[WIDTH, WIDTH]), "Left"),
        (strided, "Kernel([1, 2])"),
    ];
    for (builder, side) in cases {
        let cache = TestCache::new();
        let runner = MadeUpMoments::of_rows(WIDTH);
        let options = json!({"method": "imatrix", "ops": ["MatMul", "Conv"]});
        cache.calibrate(options, &cache.import(&builder), &runner);
        let x = builder.graph().value_named("x").0;
        let expected = format!(
            r#"moments 1 false [(Input {{ activation: ValueId({x}), scope: ScopeId(0), side: {side} }}, "x")]"#
        );
        assert_eq!(runner.take_questions(), [expected]);
    }
}

#[test]
fn excluding_one_weight_reads_and_asks_nothing_for_the_other() {
    for method in ["imatrix", "gptq"] {
        let cache = TestCache::new();
        let model = cache.import(&two_layers("v"));
        let runner = MadeUpMoments::of_rows(WIDTH);
        cache.calibrate(json!({"method": method}), &model, &runner);
        assert_eq!(runner.take_questions().len(), 2);
        assert!(cache.storage.take_bytes_read() > 0);

        let options = json!({"method": method, "exclude": ["v"]});
        let recalled = cache.calibrate(options.clone(), &model, &runner);
        assert!(runner.take_questions().is_empty());
        assert_eq!(cache.storage.take_bytes_read(), 0);

        let clean = TestCache::new();
        let model = clean.import(&two_layers("v"));
        assert!(recalled.model == clean.calibrate(options, &model, &runner).model);
    }
}

#[test]
fn a_weight_is_quantized_again_for_another_format_method_or_sample() {
    let cache = TestCache::new();
    let model = cache.import(&two_layers("v"));
    let count_questions = |options: Value, rows: usize| {
        let runner = MadeUpMoments::of_rows(rows);
        cache.calibrate(options, &model, &runner);
        runner.take_questions().len()
    };
    assert_eq!(count_questions(json!({"method": "gptq"}), 64), 2);
    let one_override = json!({"method": "gptq", "overrides": [{"match": ["v"], "bits": 8}]});
    assert_eq!(count_questions(one_override, 64), 1);
    assert_eq!(count_questions(json!({"method": "imatrix"}), 64), 2);
    assert_eq!(count_questions(json!({"method": "gptq"}), 65), 2);
}

#[test]
fn a_cached_weight_gives_the_same_warning() {
    for (rows, trouble) in [(0, "no finite input"), (3, "fewer rows")] {
        let cache = TestCache::new();
        let model = cache.import(&two_layers("v"));
        let runner = MadeUpMoments::of_rows(rows);
        let first = cache.calibrate(json!({"method": "gptq"}), &model, &runner);
        let expected = format!("for `w` and 1 more, calibration saw {trouble}");
        assert!(first.coverage.warnings[0].starts_with(&expected));
        runner.take_questions();

        let second = cache.calibrate(json!({"method": "gptq"}), &model, &runner);
        assert!(runner.take_questions().is_empty());
        assert_eq!(second.coverage.warnings, first.coverage.warnings);
        assert!(second.model == first.model);
    }
}

#[test]
fn weights_of_different_heights_cannot_share_an_input() {
    let mut builder = one_node("MatMul", &["x", "w"], &[WIDTH, 8]);
    builder.weight("v", &[32, 8]);
    builder.node("MatMul", &["x", "v"], &["z"]);
    builder.output("z", DataType::Float, "*");
    let cache = TestCache::new();
    let model = cache.import(&builder);
    let runner = MadeUpMoments::of_rows(WIDTH);
    let result = cache.apply("nbits", json!({"method": "gptq"}), &model, Some(&runner));
    let message = result.err().unwrap().to_string();
    assert!(message.starts_with("weights `w` and `v` multiply the same value"));
}
