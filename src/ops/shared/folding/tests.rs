use super::plan::FoldPlan;
use crate::onnx::builder::GraphBuilder;
use crate::onnx::{DataType, Graph, TensorProto};
use crate::tensors::{Evaluator, MemoryStorage};

/// A layer whose weight `v` the test has yet to compute from the stored `w`, which counts from zero.
fn layer(shape: &[usize]) -> GraphBuilder {
    let values: Vec<f32> = (0..shape.iter().product())
        .map(|n: usize| n as f32)
        .collect();
    let mut builder = GraphBuilder::new();
    builder.input("x", DataType::Float, "*");
    builder.floats("w", shape, &values);
    builder.node("MatMul", &["x", "v"], &["y"]);
    builder.output("y", DataType::Float, "*");
    builder
}

fn fold_only_weight(graph: &Graph, tensors: Evaluator) -> TensorProto {
    let plan = FoldPlan::of(graph);
    assert_eq!(plan.groups.len(), 1);
    assert_eq!(plan.groups[0].folds.len(), 1);
    let bound = &plan.groups[0].folds[0].bound;
    let stored = bound.stored.iter();
    let stored: Vec<&TensorProto> = stored.filter_map(|value| graph.constant(*value)).collect();
    tensors.fold(&bound.formula, &stored).unwrap()
}

fn with_evaluator<T>(work: impl FnOnce(Evaluator, &MemoryStorage) -> T) -> T {
    let storage = MemoryStorage::default();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build();
    work(Evaluator::new(&storage, &pool.unwrap()), &storage)
}

fn folded_values(builder: &GraphBuilder) -> Vec<f32> {
    with_evaluator(|tensors, _| {
        let tensor = fold_only_weight(&builder.graph(), tensors);
        tensors.read_floats(&tensor).unwrap()
    })
}

fn has_folds(builder: &GraphBuilder) -> bool {
    !FoldPlan::of(&builder.graph()).groups.is_empty()
}

#[test]
fn a_slice_may_run_backwards_from_beyond_the_end() {
    let mut builder = layer(&[16, 40]);
    builder.ints("start", &[i64::MAX]).ints("end", &[i64::MIN]);
    builder.ints("axis", &[-1]).ints("step", &[-2]);
    builder.node("Slice", &["w", "start", "end", "axis", "step"], &["v"]);
    let values = folded_values(&builder);
    assert_eq!(values.len(), 16 * 20);
    assert_eq!(values[18..22], [3.0, 1.0, 79.0, 77.0]);
}

#[test]
fn a_weight_norm_gives_rows_of_unit_length() {
    let mut builder = layer(&[16, 16]);
    builder.node("ReduceL2", &["w"], &["n"]).ints("axes", &[1]);
    builder.node("Div", &["w", "n"], &["v"]);
    for row in folded_values(&builder).chunks(16) {
        let squares: f32 = row.iter().map(|value| value * value).sum();
        assert!((squares - 1.0).abs() < 1e-6);
    }
}

#[test]
fn fake_quantization_rounds_ties_to_even_and_saturates() {
    let mut builder = layer(&[16, 16]);
    builder.floats("scale", &[], &[2.0]);
    builder.initializer("zero", TensorProto::inline(DataType::Int8, &[], vec![100]));
    builder.node("QuantizeLinear", &["w", "scale", "zero"], &["q"]);
    builder.node("DequantizeLinear", &["q", "scale", "zero"], &["v"]);
    let values = folded_values(&builder);
    assert_eq!(values[..6], [0.0, 0.0, 2.0, 4.0, 4.0, 4.0]);
    assert_eq!(values[255], 54.0);
}

#[test]
fn shared_operands_keep_a_formula_as_small_as_its_nodes() {
    let mut builder = layer(&[16, 16]);
    let mut last = "w".to_owned();
    for level in 0..100 {
        let next = format!("level{level}");
        builder.node("Max", &[&last, &last], &[&next]);
        last = next;
    }
    builder.node("Identity", &[&last], &["v"]);
    assert_eq!(folded_values(&builder)[255], 255.0);
}

#[test]
fn endless_chains_and_huge_results_are_left_alone() {
    let mut chain = layer(&[16, 16]);
    let mut last = "w".to_owned();
    for level in 0..5000 {
        let next = format!("level{level}");
        chain.node("Neg", &[&last], &[&next]);
        last = next;
    }
    chain.node("Identity", &[&last], &["v"]);
    assert!(!has_folds(&chain));

    let mut stretched = layer(&[16, 16]);
    stretched.ints("shape", &[1 << 20, 16, 16]);
    stretched.node("Expand", &["w", "shape"], &["v"]);
    assert!(!has_folds(&stretched));
}

#[test]
fn malformed_nodes_are_left_alone() {
    let cases: &[(&str, &[&str], &[i64])] = &[
        ("Reshape", &["w", "p"], &[17, 64]),
        ("Reshape", &["w", "p"], &[i64::MAX, i64::MAX]),
        ("Reshape", &["w"], &[]),
        ("Unsqueeze", &["w", "p"], &[0, 0]),
        ("Squeeze", &["w", "p"], &[0]),
        ("Gather", &["w", "p"], &[0, 1, 2, 3, 4, 5, 6, 7, 32]),
        ("Slice", &["w", "p", "p", "p", "p"], &[0]),
        ("Slice", &["w", "p", "p", "p", "p"], &[i64::MIN]),
        ("Split", &["w", "p"], &[31]),
        ("Concat", &["w", "w"], &[]),
        ("ReduceSum", &["w", "p"], &[2]),
        ("Add", &["w", "p"], &[1, 2, 3]),
        ("Mul", &["w"], &[]),
        ("Pow", &["w", "p"], &[]),
        ("Clip", &["w", "w"], &[]),
        ("Expand", &["w", "p"], &[-1, 3]),
    ];
    for (op, inputs, parameter) in cases {
        let mut builder = layer(&[32, 32]);
        builder.ints("p", parameter).node(op, inputs, &["v"]);
        assert!(!has_folds(&builder), "{op} with {parameter:?}");
    }
}

#[test]
fn a_fold_is_evaluated_once_and_reads_only_its_own_stretch() {
    with_evaluator(|tensors, storage| {
        let bytes = DataType::Float.encode(&vec![1.0; 4 * 64 * 64]);
        let stack = tensors.store(DataType::Float, &[4, 64, 64], &bytes);
        let mut builder = layer(&[1]);
        builder.initializer("stack", stack.unwrap()).int("layer", 2);
        builder.node("Gather", &["stack", "layer"], &["v"]);
        let graph = builder.graph();

        let first = fold_only_weight(&graph, tensors);
        assert_eq!(storage.take_bytes_read(), 4 * 64 * 64);
        assert_eq!(fold_only_weight(&graph, tensors), first);
        assert_eq!(storage.take_bytes_read(), 0);
    });
}
