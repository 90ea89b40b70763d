//! Tests of shapes and of exact integers.

use crate::onnx::builder::{GraphBuilder, NodeBuilder};
use crate::onnx::proto::DataType::{Bool, Float, Int8, Int64};
use crate::onnx::proto::TensorProto;

fn shape_of(builder: &GraphBuilder, name: &str) -> String {
    let graph = builder.graph();
    match graph.shapes().of(graph.value_named(name)) {
        Some(shape) => {
            let sizes: Vec<String> = shape.iter().map(ToString::to_string).collect();
            sizes.join(",")
        }
        None => "*".to_owned(),
    }
}

fn ints_of(builder: &GraphBuilder, name: &str) -> Option<Vec<i64>> {
    let graph = builder.graph();
    graph.shapes().ints(graph.value_named(name))
}

/// The shape of a node's output. An input is a float tensor of that shape, or after `=` a list of constant integers.
fn infer(op: &str, inputs: &[&str], attributes: impl FnOnce(NodeBuilder) -> NodeBuilder) -> String {
    let mut builder = GraphBuilder::new();
    let names = &["a", "b", "c", "d", "e"][..inputs.len()];
    for (name, input) in names.iter().zip(inputs) {
        if let Some(list) = input.strip_prefix('=') {
            let values: Vec<i64> = list.split(',').map(|word| word.parse().unwrap()).collect();
            builder.ints(name, &values);
        } else {
            builder.input(name, Float, input);
        }
    }
    attributes(builder.node(op, names, &["y"]));
    shape_of(&builder, "y")
}

#[test]
fn operators_without_attributes() {
    let cases: &[(&str, &[&str], &str)] = &[
        ("Relu", &["n,3"], "n,3"),
        ("Add", &["n,1,4", "m,1"], "n,m,4"),
        ("Add", &["n", "m"], "?"),
        ("Add", &["n", "5"], "5"),
        ("Add", &["n", "*"], "*"),
        ("Where", &["2,1", "", "n"], "2,n"),
        ("MatMul", &["n,t,4", "4,8"], "n,t,8"),
        ("MatMul", &["4", "n,4,8"], "n,8"),
        ("MatMul", &["n,4", "4"], "n"),
        ("Gemm", &["*", "4,8"], "?,8"),
        ("Reshape", &["n,t,12", "=0,0,3,-1"], "n,t,3,4"),
        ("Reshape", &["?,12", "=0,3,-1"], "?,3,4"),
        ("Reshape", &["n,12", "=-1,12"], "n,12"),
        ("Reshape", &["n,12", "=-1,6"], "?,6"),
        ("Flatten", &["n,2,3"], "n,6"),
        ("Transpose", &["n,2,3"], "3,2,n"),
        ("Squeeze", &["1,3,1"], "3"),
        ("Squeeze", &["1,n"], "*"),
        ("Unsqueeze", &["n,3", "=-1,0"], "1,n,3,1"),
        ("Slice", &["n,10", "=1", "=-1", "=1", "=3"], "n,3"),
        ("Slice", &["10", "=-1", "=-99", "=0", "=-2"], "5"),
        ("Slice", &["n", "=0", "=9223372036854775807"], "n"),
        ("Slice", &["n", "=0", "=4"], "?"),
        ("Gather", &["9,4", "n,t"], "n,t,4"),
        ("Expand", &["n,1", "=2,1,5"], "2,n,5"),
        ("Tile", &["n,2", "=1,3"], "n,6"),
        ("Pad", &["n,4", "=0,1,0,2"], "n,7"),
        ("ReduceSum", &["n,4", "=1"], "n,1"),
        ("GlobalAveragePool", &["n,8,h,w"], "n,8,1,1"),
        ("Conv", &["n,3,10,w", "8,3,3,1"], "n,8,8,w"),
        ("Mystery", &["2,3"], "*"),
    ];
    for (op, inputs, expected) in cases {
        assert_eq!(infer(op, inputs, |node| node), *expected, "{op} {inputs:?}");
    }
}

#[test]
fn operators_with_attributes() {
    let strided = infer("Conv", &["n,3,11", "8,3,3"], |node| {
        node.ints("strides", &[2]).ints("pads", &[1, 1])
    });
    assert_eq!(strided, "n,8,6");
    let transposed = infer("ConvTranspose", &["n,4,5", "4,3,4"], |node| {
        node.ints("strides", &[2]).int("group", 2)
    });
    assert_eq!(transposed, "n,6,12");
    let pooled = infer("MaxPool", &["1,2,5"], |node| {
        let node = node.ints("kernel_shape", &[2]).ints("strides", &[2]);
        node.int("ceil_mode", 1)
    });
    assert_eq!(pooled, "1,2,3");
    let joined = infer("Concat", &["?,2", "n,3"], |node| node.int("axis", -1));
    assert_eq!(joined, "n,5");
    let reduced = infer("ReduceMean", &["n,t,4"], |node| {
        node.ints("axes", &[1]).int("keepdims", 0)
    });
    assert_eq!(reduced, "n,4");
    let recurrent = infer("LSTM", &["t,n,4"], |node| {
        let node = node.int("hidden_size", 8);
        node.text("direction", "bidirectional")
    });
    assert_eq!(recurrent, "t,2,n,8");
}

#[test]
fn nonsense_is_unknown_and_no_panic() {
    const HUGE: &str = "=9223372036854775807,-9223372036854775808";
    assert_eq!(infer("Reshape", &["4", HUGE], |node| node), "*");
    assert_eq!(infer("Unsqueeze", &["4", HUGE], |node| node), "*");
    assert_eq!(infer("Tile", &["4,4", HUGE], |node| node), "?,?");
    assert_eq!(infer("Pad", &["4", "=-9,0"], |node| node), "*");
    let no_step = ["4", "=0", "=4", "=0", "=0"];
    assert_eq!(infer("Slice", &no_step, |node| node), "?");
    let no_stride = infer("Conv", &["1,1,4", "1,1,2"], |node| {
        node.ints("strides", &[0])
    });
    assert_eq!(no_stride, "1,1,?");
}

#[test]
fn an_if_keeps_what_its_branches_share() {
    let branch = |op| {
        let mut branch = GraphBuilder::new();
        branch.node(op, &["x"], &[op]);
        branch.output(op, Float, "7,7,7");
        branch
    };
    let mut builder = GraphBuilder::new();
    builder.input("flag", Bool, "").input("x", Float, "2,n,3");
    builder
        .node("If", &["flag"], &["y"])
        .subgraph("else_branch", &branch("Relu"))
        .subgraph("then_branch", &branch("Transpose"));
    builder.value_info("y", Float, "9");
    assert_eq!(shape_of(&builder, "y"), "?,n,?");
}

/// What PyTorch writes for `x.view(x.size(0), x.size(1) // 4, 4)`.
fn exported_view() -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.input("x", Float, "n,12");
    builder.int("one", 1).int("four", 4);
    builder.ints("first", &[0]).ints("second", &[1]);
    builder.ints("last", &[4]);
    builder.node("Relu", &["x"], &["positive"]);
    builder.node("Shape", &["positive"], &["shape"]);
    builder.node("Slice", &["shape", "first", "second"], &["batch"]);
    builder.node("Gather", &["shape", "one"], &["width"]);
    builder.node("Div", &["width", "four"], &["quarter"]);
    builder.node("Unsqueeze", &["quarter", "first"], &["heads"]);
    builder
        .node("Concat", &["batch", "heads", "last"], &["target"])
        .int("axis", 0);
    builder.node("Reshape", &["positive", "target"], &["y"]);
    builder
}

#[test]
fn sizes_pass_through_integer_arithmetic() {
    let builder = exported_view();
    assert_eq!(shape_of(&builder, "y"), "n,3,4");
    assert_eq!(ints_of(&builder, "heads"), Some(vec![3]));
    assert_eq!(ints_of(&builder, "target"), None);

    let graph = builder.graph();
    let shapes = graph.shapes();
    assert_eq!(shapes.of(graph.value_named("y")).map(<[_]>::len), Some(3));
    assert_eq!(shapes.fixed(graph.value_named("y")), None);
    assert_eq!(shapes.fixed(graph.value_named("target")), Some(vec![3]));
}

#[test]
fn an_overridable_default_is_not_believed() {
    let mut builder = exported_view();
    builder.input("four", Int64, "");
    assert_eq!(ints_of(&builder, "four"), None);
    assert_eq!(shape_of(&builder, "y"), "n,?,4");
    // This IR version lists every initializer as an input.
    builder.ir_version(3);
    assert_eq!(ints_of(&builder, "heads"), Some(vec![3]));
}

#[test]
fn integers_are_exact_or_unknown() {
    let mut builder = GraphBuilder::new();
    builder.ints("large", &[(1 << 60) + 1]).ints("zero", &[0]);
    builder.node("Add", &["large", "large"], &["sum"]);
    builder.node("Mul", &["large", "large"], &["overflow"]);
    builder.node("Div", &["large", "zero"], &["undefined"]);
    builder
        .node("Cast", &["large"], &["wrapped"])
        .int("to", Int8 as i64);
    assert_eq!(ints_of(&builder, "sum"), Some(vec![(1 << 61) + 2]));
    for name in ["overflow", "undefined", "wrapped"] {
        assert_eq!(ints_of(&builder, name), None, "{name}");
    }
}

/// PyTorch turns its own order of pads into ONNX's with these nodes.
#[test]
fn integers_pass_through_a_matrix() {
    let mut builder = GraphBuilder::new();
    builder.ints("given", &[1, 2]).ints("missing", &[2]);
    builder.ints("pairs", &[-1, 2]).ints("minus_one", &[-1]);
    builder.ints("lowest", &[i64::MIN + 1]).ints("zero", &[0]);
    builder
        .node("ConstantOfShape", &["missing"], &["zeros"])
        .tensor("value", TensorProto::from_ints(&[0]));
    builder
        .node("Concat", &["given", "zeros"], &["all"])
        .int("axis", 0);
    builder.node("Reshape", &["all", "pairs"], &["matrix"]);
    let backwards = ["matrix", "minus_one", "lowest", "zero", "minus_one"];
    builder.node("Slice", &backwards, &["reversed"]);
    builder.node("Transpose", &["reversed"], &["sides"]);
    builder.node("Reshape", &["sides", "minus_one"], &["pads"]);
    assert_eq!(ints_of(&builder, "pads"), Some(vec![0, 1, 0, 2]));
}

#[test]
fn integers_are_followed_far_but_only_while_they_are_few() {
    let mut builder = GraphBuilder::new();
    builder.ints("v0", &[5]).ints("many", &[1 << 40]);
    for index in 0..2000 {
        let (input, output) = (format!("v{index}"), format!("v{}", index + 1));
        builder.node("Identity", &[&input], &[&output]);
    }
    builder.node("Expand", &["v0", "many"], &["huge"]);
    let graph = builder.graph();
    assert_eq!(
        graph.shapes().ints(graph.value_named("v100")),
        Some(vec![5])
    );
    assert_eq!(graph.shapes().ints(graph.value_named("huge")), None);
    let last = graph.value_named("v2000");
    assert_eq!(graph.shapes().ints(last), Some(vec![5]));
}
