"""`int8-weights` with `expand = "load"` and with `ops`."""

import numpy as np
import onnx
import onnxruntime
import pytest

from support.graphs import case, constants, matrix, normal, op_types
from support.judge import Batch, large_floats, recipe
from support.rewrites import assert_equivalent, if_else, opset_of
from test_graphs_weights import CASES as WEIGHTS
from test_optimize import GRAPHS

LOAD = {"op": "int8-weights", "expand": "load"}
STEPS = {
    "load": LOAD,
    "tables": LOAD | {"ops": ["Gather"]},
    "sums": LOAD | {"ops": ["Add"]},
    "excluded": LOAD | {"exclude": ["*1"]},
    "run": {"op": "int8-weights", "ops": ["ConvTranspose", "Gather", "LSTM"]},
}


def uneven(shape, axis):
    """Its channels differ so much that scales along another axis would lose the small ones."""
    sizes = np.logspace(-3, 0, shape[axis], dtype=np.float32)
    return normal(*shape, scale=0.1) * np.expand_dims(sizes, [i for i in range(len(shape)) if i != axis])


def layer(body, x, y, shape, axis, **options):
    return case(body, f"(float{x} x) => (float{y} y)", w=uneven(shape, axis), **options), axis


def recurrent(op, gates):
    body = f'y = {op}<hidden_size=64, direction="bidirectional">(x, w, r)'
    return layer(body, [3, 2, 128], [3, 2, 2, 64], (2, gates * 64, 128), 1, r=normal(2, gates * 64, 64, scale=0.05))


def table(axis, y, shape):
    io = f"(int64[3] ids) => (float{y} y)"
    return case(f"y = Gather<axis={axis}>(w, ids)", io, ids=[3, -1, 40], w=uneven(shape, axis)), axis


# Each model, and the axis of `w` that must get the scales.
KINDS = {
    "matmul": layer("y = MatMul(x, w)", [4, 128], [4, 96], (128, 96), 1),
    "matmul_opset_7": layer("y = MatMul(x, w)", [4, 128], [4, 96], (128, 96), 1, opset=7, ir=3),
    "matmul_left": layer("y = MatMul(w, x)", [128, 4], [96, 4], (96, 128), 0),
    "matmul_batched": layer("y = MatMul(x, w)", [2, 4, 96], [2, 4, 64], (2, 96, 64), 1),
    "matmul_transposed": layer("t = Transpose(w) y = MatMul(x, t)", [4, 128], [4, 96], (96, 128), 0),
    "constant_node": layer("w = Constant() y = MatMul(x, w)", [4, 128], [4, 96], (128, 96), 1),
    "gemm": layer("y = Gemm(x, w)", [4, 128], [4, 96], (128, 96), 1),
    "gemm_transposed": layer("y = Gemm<transB=1>(x, w)", [4, 128], [4, 96], (96, 128), 0),
    "conv_1d": layer("y = Conv(x, w)", [1, 64, 5], [1, 64, 3], (64, 64, 3), 0),
    "conv_2d": layer("y = Conv<group=2>(x, w)", [1, 64, 4, 4], [1, 48, 2, 2], (48, 32, 3, 3), 0),
    "conv_to_one_channel": layer("y = Conv(x, w)", [1, 64, 200], [1, 1, 9], (1, 64, 192), 1),
    "conv_transpose": layer("y = ConvTranspose(x, w)", [1, 64, 2, 2], [1, 48, 3, 3], (64, 48, 2, 2), 1),
    "conv_transpose_depthwise": layer("y = ConvTranspose<group=64>(x, w)", [1, 64, 2], [1, 64, 193], (64, 1, 192), 0),
    "einsum": layer('y = Einsum<equation="ab,bc->ac">(x, w)', [4, 128], [4, 96], (128, 96), 1),
    "table": table(0, [3, 128], (96, 128)),
    "table_by_column": table(1, [128, 3], (128, 96)),
    "lstm": recurrent("LSTM", 4),
    "gru": recurrent("GRU", 3),
    "rnn": recurrent("RNN", 1),
}
OTHERS = {
    "halves": case("y = MatMul(x, w)", "(float16[8,64] x) => (float16[8,64] y)", w=matrix(64, 64).astype(np.float16)),
    "doubles": case("y = MatMul(x, w)", "(double[8,64] x) => (double[8,64] y)", w=matrix(64, 64).astype(np.float64)),
    "branches": case(
        if_else("<float[64,64] w> { yes = MatMul(x, w) }", "{ no = MatMul(x, w1) }"),
        "(M x, bool flag) => (M y)",
        flag=True,
    ),
    "tied": WEIGHTS["tied_embedding"],
    "mixed": case(
        "e = Gather(w, ids) h = MatMul(e, w1) y = Add(h, w2)", "(int64[64] ids) => (float[64,64] y)", ids=np.arange(64)
    ),
    "masked": case(
        "y = Add(x, mask)", "(float[64,64] x) => (float[64,64] y)", mask=np.triu(np.full((64, 64), -1e9, np.float32), 1)
    ),
    # Before opset 7 a Mul broadcasts only if an attribute says so.
    "ancient": case("y = MatMul(x, w)", opset=6, ir=3),
}
CASES = {name: source for name, (source, _) in KINDS.items()} | OTHERS


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("kinds"), CASES, STEPS)


def codes(model):
    return {name for name, array in constants(model).items() if array.dtype == np.int8 and array.ndim > 1}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_weight_shrinks_to_a_quarter(batch, name):
    source, axis = KINDS[name]
    result = batch.load(name, "load")
    assert_equivalent(source, result, 0.03)
    assert not large_floats(result)
    assert 0.25 < batch.path(name, "load").stat().st_size / source.model.ByteSize() < 0.28
    assert opset_of(result) == opset_of(source.model)

    # Each channel, however small, is within half of a step of its own.
    weight, stored = constants(source.model)["w"], constants(result)
    others = tuple(other for other in range(weight.ndim) if other != axis)
    errors = np.abs(stored["w_q"] * stored["w_scale"] - weight).max(others)
    assert (errors <= np.abs(weight).max(others) / 253).all()


@pytest.mark.parametrize("name", [*KINDS, "branches", "tied"])
def test_the_runtime_expands_the_weights_at_load(batch, name, tmp_path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    onnxruntime.InferenceSession(batch.path(name, "load"), options, providers=["CPUExecutionProvider"])
    assert codes(batch.load(name, "load"))
    loaded = onnx.load(options.optimized_model_filepath)
    assert not {"Cast", "Mul", "DequantizeLinear"} & set(op_types(loaded))
    assert not codes(loaded)


@pytest.mark.parametrize(
    ("name", "step", "converted"),
    [
        ("halves", "load", "w"),
        ("doubles", "load", ""),
        ("branches", "load", "w w1"),
        ("tied", "load", "w"),
        ("mixed", "load", "w w1"),
        ("mixed", "tables", "w"),
        ("mixed", "sums", "w2"),
        ("mixed", "excluded", "w"),
        ("masked", "sums", ""),
    ],
)
def test_which_weights_are_converted(batch, name, step, converted):
    result = batch.load(name, step)
    assert_equivalent(CASES[name], result, 0.03)
    assert codes(result) == {f"{weight}_q" for weight in converted.split()}


@pytest.mark.parametrize(("name", "count"), [("conv_transpose", 1), ("table", 1), ("lstm", 2), ("mixed", 1)])
def test_ops_with_expansion_at_each_run(batch, name, count):
    result = batch.load(name, "run")
    assert_equivalent(CASES[name], result, 0.03)
    assert op_types(result).count("DequantizeLinear") == count


def test_an_opset_that_does_not_broadcast_is_refused(batch):
    assert batch.steps["ancient", "load"]["status"] == "failed"
    assert "export it with opset" in batch.failure("ancient", "load")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ops": ["Matmul"]}, "`Matmul` is no operator; did you mean `MatMul`?"),
        ({"ops": []}, "expected at least one operator"),
        ({"expand": "never"}, "bad `expand`"),
    ],
)
def test_bad_options(project, options, message):
    project.save(CASES["matmul"].model)
    project.recipe(recipe({"model": "model.onnx"}, {"load": LOAD | options}))
    assert message in project.run("recipe.toml", status=2).stderr


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("graphs"), GRAPHS, {"load": LOAD})


@pytest.mark.parametrize("name", GRAPHS)
def test_every_kind_of_graph(graphs, name):
    result = graphs.load(name, "load")
    assert_equivalent(GRAPHS[name], result, 0.06)
    assert len(graphs.weights(name, "load")["kept"]) >= len(large_floats(result))
