"""The options of `optimize`, its folding of constants, and every kind of graph that the other ops convert."""

import numpy as np
import onnx
import pytest

import test_graphs_expressions
import test_static_graphs
from support.graphs import case, matrix, normal
from support.judge import Batch, assert_close, interface, recipe, run
from support.rewrites import OPTIMIZE, assert_equivalent, notes, operators, opset_of
from test_optimize_fusions import GELU, LAYER_NORM, NUMBERS, RMS_NORM, spelled

# It has work for each rewrite.
BLOCK = spelled(
    f"""t0 = Neg(b1) t1 = Add(input, t0) h = MatMul(t1, w) x0 = Mul(h, three)
    {LAYER_NORM.replace("(x", "(x0").replace("y =", "x =")} {GELU}
    z1 = MatMul(y, w1) z2 = MatMul(z1, w2) z3 = Conv(signal, kernel)""",
    "(M input, float[1,64,5] signal) => (M z2, float[1,64,5] z3)",
    w1=matrix(64, 64),
    w2=matrix(64, 64),
    kernel=normal(64, 64, 1),
)
# What each rewrite says of it.
REMARKS = {
    "constants": "compute constants: 1 Neg",
    "norms": "1 LayerNormalization",
    "activations": "1 Gelu",
    "scales": "folded into layers: 1 Mul",
    "pointwise": "turned 1 pointwise Conv into MatMul",
    "duplicates": "stored equal weights once",
}
# Options, and the rewrites that they prevent.
RESTRICTIONS = {
    "all": ({}, ""),
    **{f"skip_{name}": ({"skip": [name]}, name) for name in REMARKS},
    "skip_all": ({"skip": list(REMARKS)}, " ".join(REMARKS)),
    "opset_20": ({"max_opset": 20}, ""),
    "opset_19": ({"max_opset": 19}, "activations"),
    "opset_11": ({"max_opset": 11}, "norms activations"),
    "exclude_root": ({"exclude": ["r"]}, "norms"),
    "exclude_last_of_pattern": ({"exclude": ["y"]}, "activations"),
    "exclude_inside_pattern": ({"exclude": ["n", "s"]}, "norms activations"),
    "exclude_gain": ({"exclude": ["gain"]}, "norms"),
    "exclude_factor": ({"exclude": ["x0"]}, "scales"),
    "exclude_layer": ({"exclude": ["h"]}, "scales"),
    "exclude_constant": ({"exclude": ["t0"]}, "constants"),
    "exclude_weights": ({"exclude": ["kernel", "w2"]}, "pointwise duplicates"),
    "only_layers": ({"only": ["z*"]}, "constants norms activations scales"),
    "only_pattern": ({"only": ["[afsty]"]}, "constants norms scales pointwise duplicates"),
}


@pytest.fixture(scope="module")
def restricted(tmp_path_factory):
    steps = {name: OPTIMIZE | options for name, (options, _) in RESTRICTIONS.items()}
    steps["again"] = OPTIMIZE | {"from": "all"}
    steps["q8"] = {"op": "nbits", "bits": 8, "from": "all"}
    return Batch(tmp_path_factory.mktemp("restricted"), {"block": BLOCK}, steps)


@pytest.mark.parametrize("step", RESTRICTIONS)
def test_options_prevent_rewrites(restricted, step):
    result = restricted.load("block", step)
    assert_equivalent(BLOCK, result)
    prevented = [name for name, remark in REMARKS.items() if remark not in notes(restricted, "block", step)]
    assert prevented == RESTRICTIONS[step][1].split()
    for name, operator in {"norms": "Sqrt", "activations": "Erf", "pointwise": "Conv"}.items():
        assert (operator in operators(result)) == (name in prevented)


def test_max_opset_caps_the_opset_and_never_lowers_it(restricted):
    assert [opset_of(restricted.load("block", f"opset_{cap}")) for cap in (20, 19, 11)] == [20, 17, 13]
    remark = "left what looks like Gelu at `f`: it needs opset 20, and the step allows 19"
    assert remark in notes(restricted, "block", "opset_19")


def test_a_second_step_computes_the_same(restricted):
    assert_equivalent(BLOCK, restricted.load("block", "again"))


def test_a_quantizer_takes_the_rewritten_layers(restricted):
    result = restricted.load("block", "q8")
    assert_equivalent(BLOCK, result, 0.03)
    assert operators(result).split().count("MatMulNBits") == 4


def test_the_target_caps_the_opset(tmp_path):
    steps = {"old": OPTIMIZE | {"target": "cpu@1.22"}, "new": OPTIMIZE | {"target": "cpu@1.23"}}
    batch = Batch(tmp_path, {"rms": spelled(RMS_NORM)}, steps)
    assert [opset_of(batch.load("rms", step)) for step in steps] == [13, 23]
    assert "it needs opset 23, and the step allows 22" in notes(batch, "rms", "old")


def test_external_data_gives_the_same_model(restricted, project):
    project.save(BLOCK.model, save_as_external_data=True, location="model.data", size_threshold=0)
    project.recipe(recipe({"model": "model.onnx"}, {"all": OPTIMIZE}))
    project.build()
    result = onnx.load(project.out / "model.all.onnx")
    assert_equivalent(BLOCK, result)
    assert operators(result) == operators(restricted.load("block", "all"))


# Each model, and all the operators of its result.
FOLDED = {
    "copies": (case("a = Identity(x) c = Cast<to=1>(a) y = Relu(c)"), "Relu"),
    "copy_is_output": (case("y = Identity(x)"), "Identity"),
    "rounding_casts": (case("a = Cast<to=10>(x) c = Cast<to=1>(a) y = Relu(c)"), "Cast Cast Relu"),
    "fixed_sizes": (
        case("s = Shape(x) n = Gather(s, last) t = Concat<axis=0>(last, n) y = Reshape(x, t)", **NUMBERS),
        "Reshape",
    ),
    "arithmetic": (case("a = Mul(b, two) c = Add(a, b1) y = Max(x, c)", two=2.0), "Max"),
    "constant_is_output": (case("y = Mul(b, two)", "(M x) => (float[64] y)", two=2.0), "Mul"),
    "would_grow": (case("t = Mul(b, column) y = MatMul(x, t)", column=normal(64, 1)), "MatMul Mul"),
    "int8_weight": (
        case("t = DequantizeLinear(q, s) y = MatMul(x, t)", q=normal(64, 64, scale=20).astype(np.int8), s=0.01),
        "DequantizeLinear MatMul",
    ),
}


def test_constants_are_folded(tmp_path):
    batch = Batch(tmp_path, {name: source for name, (source, _) in FOLDED.items()}, {"all": OPTIMIZE})
    results = {name: batch.load(name, "all") for name in FOLDED}
    assert {name: operators(results[name]) for name in FOLDED} == {name: ops for name, (_, ops) in FOLDED.items()}
    for name, (source, _) in FOLDED.items():
        assert_equivalent(source, results[name])


def test_an_optional_input_is_no_constant(tmp_path):
    source = case("t = Mul(heat, two) h = MatMul(x, w) y = Div(h, t)", heat=1.0, two=2.0)
    source.model.graph.input.append(onnx.helper.make_tensor_value_info("heat", onnx.TensorProto.FLOAT, []))
    source.feeds["heat"] = np.array(0.7, np.float32)
    assert_equivalent(source, Batch(tmp_path, {"m": source}, {"all": OPTIMIZE}).load("m", "all"))


FREE = case(
    "s = Shape(x) r = Reshape(z, s) y = Add(x, r)",
    "(float[batch,time] x, float[batch,time] z) => (float[batch,time] y)",
    x=normal(2, 6),
    z=normal(2, 6, seed=1),
)
# Exporters give a dimension the name that their user chose, even where that makes it equal to another.
MISNAMED = case(
    "y = MaxPool<kernel_shape=[2], strides=[2]>(x)",
    "(float[batch,3,time] x) => (float[batch,3,time] y)",
    x=normal(2, 3, 6),
)
UNNAMED = case("y = Relu(x)", "(float[?,6] x) => (float[?,6] y)", x=normal(2, 6))
SIZES = {
    "both": {"dims": {"batch": 2, "time": 6}},
    "time": {"dims": {"time": 6}},
    "shapes": {"shapes": {"x": [2, 6]}},
    "mistyped_dim": {"dims": {"bacth": 2}},
    "mistyped_input": {"shapes": {"xx": [2, 6]}},
    "wrong_rank": {"shapes": {"x": [2]}},
    "conflict": {"dims": {"time": 5}, "shapes": {"x": [2, 6]}},
    "mistyped_node": {"exclude": ["nothing"]},
}


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    models = {"free": FREE, "misnamed": MISNAMED, "unnamed": UNNAMED}
    return Batch(tmp_path_factory.mktemp("sized"), models, {name: OPTIMIZE | step for name, step in SIZES.items()})


@pytest.mark.parametrize(
    ("name", "source", "step", "shapes", "expected"),
    [
        ("free", FREE, "both", [[2, 6]] * 3, "Add Reshape"),
        ("free", FREE, "time", [["batch", 6]] * 3, "Add Reshape Shape"),
        ("free", FREE, "shapes", [[2, 6], ["batch", "time"], [2, 6]], "Add Reshape"),
        ("unnamed", UNNAMED, "shapes", [[2, 6]] * 2, "Relu"),
        ("misnamed", MISNAMED, "both", [[2, 3, 6], [2, 3, 3]], "MaxPool"),
        ("misnamed", MISNAMED, "time", [["batch", 3, 6], ["batch", 3, 3]], "MaxPool"),
    ],
    ids=["all_dims", "one_dim", "one_input", "unnamed", "misnamed_all_dims", "misnamed_one_dim"],
)
def test_sizes_are_fixed(sized, name, source, step, shapes, expected):
    result = sized.load(name, step)
    onnx.checker.check_model(result, full_check=True)
    assert [shape for side in interface(result) for _, (_, shape) in side] == shapes
    assert operators(result) == expected
    assert_close(run(source.model, source.feeds), run(result, source.feeds), 0)
    assert f"the input `x` has the shape [{', '.join(map(str, shapes[0]))}]" in notes(sized, name, step)


@pytest.mark.parametrize(
    ("name", "step", "message"),
    [
        ("free", "mistyped_dim", "`dims` names `bacth`, which no input has; did you mean `batch`?"),
        ("unnamed", "time", "`dims` names `time`, but no input has a named dimension; use `shapes`"),
        ("free", "mistyped_input", "`shapes` names `xx`, which is no input"),
        ("free", "wrong_rank", "`shapes` gives `x` the shape [2], but the model takes [batch, time]"),
        ("free", "conflict", "`shapes` gives `x` the shape [2, 6], but the model takes [batch, 5]"),
        ("free", "mistyped_node", "`exclude` pattern `nothing` matches no node or weight"),
    ],
)
def test_options_that_do_not_fit_the_model(sized, name, step, message):
    assert sized.steps[name, step]["status"] == "failed"
    assert message in sized.failure(name, step)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"batch": -1}}, "a size cannot be negative"),
        ({"shapes": {"x": [1, 2**31]}}, "or above 2,147,483,647"),
        ({"skip": ["norm"]}, "`norms`"),
        ({"max_opset": "17"}, "bad `max_opset`"),
    ],
)
def test_bad_options(project, options, message):
    project.save(FREE.model)
    project.recipe(recipe({"model": "model.onnx"}, {"all": OPTIMIZE | options}))
    assert message in project.run("recipe.toml", status=2).stderr


GRAPHS = test_static_graphs.CASES | {f"expressions_{name}": c for name, c in test_graphs_expressions.CASES.items()}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("graphs"), GRAPHS, {"all": OPTIMIZE})


@pytest.mark.parametrize("name", GRAPHS)
def test_every_kind_of_graph(graphs, name):
    source = GRAPHS[name]
    # Rounding to halves can magnify a difference in the last bit.
    assert_equivalent(source, graphs.load(name, "all"), 1e-3)
