"""int8-static chooses the codes, scales and zero points that `quantize_static` does."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationMethod, QuantType

from support.calibration import STATIC, calibrated, quantized_operands, reference
from support.graphs import case, constants, matrix, normal, op_types
from support.judge import assert_close, interface, run

IMAGE = "(float[1,4,8,8] x) => (float[n,c,rows,columns] y)"
TABLE = "(M x) => (float[rows,columns] y)"
OPERANDS = {
    "kernel": normal(6, 4, 3, 3, scale=0.2),
    "depthwise": normal(4, 1, 3, 3, scale=0.3),
    "spread": normal(4, 6, 3, 3, scale=0.2),
    "shift": normal(6, scale=0.2),
    "scale": 1 + normal(6, seed=1) / 9,
    "mean": normal(6, scale=0.1, seed=2),
    "variance": 1 + normal(6, seed=3) ** 2,
    "gain": 1 + normal(64) / 9,
    "tall": matrix(48, 64),
    "short": normal(48, scale=0.2),
    "faint": matrix(64, 64) * 1e-3,
    "loud": normal(64, scale=3000),
    "rows": [[True], [False]] * 4,
    "margins": [0, 1, 0, 2],
    "picks": [3, 0, 5],
    "square": [16, 32],
    "zero": 0.0,
    "eighth": 0.125,
    "six": 6.0,
}
CONV = "h = Conv(x, kernel, shift)"
GRAPHS = {
    "conv": (IMAGE, "y = Conv(x, kernel, shift)"),
    "conv_depthwise": (IMAGE, "y = Conv<group=4>(x, depthwise)"),
    "conv_transpose": (IMAGE, "y = ConvTranspose(x, spread, shift)"),
    "batch_norm": (IMAGE, f"{CONV} y = BatchNormalization(h, scale, shift2, mean, variance)"),
    "instance_norm": (IMAGE, f"{CONV} y = InstanceNormalization(h, scale, shift2)"),
    "max_pool": (IMAGE, f"{CONV} r = Relu(h) y = MaxPool<kernel_shape=[2,2]>(r)"),
    "average_pool": (IMAGE, f"{CONV} y = AveragePool<kernel_shape=[2,2]>(h)"),
    "global_pool": (IMAGE, f"{CONV} y = GlobalAveragePool(h)"),
    "gemm": (TABLE, "y = Gemm(x, w, b)"),
    "gemm_transposed": (TABLE, "y = Gemm<transB=1>(x, tall, short)"),
    "matmul_add": (TABLE, "h = MatMul(x, w) y = Add(h, b)"),
    "attention": (
        TABLE,
        """q = MatMul(x, w1) k = MatMul(x, w2) v = MatMul(x, w3) t = Transpose(k) s = MatMul(q, t)
        m = Mul(s, eighth) p = Softmax(m) y = MatMul(p, v)""",
    ),
    "layer_norm": (TABLE, "h = MatMul(x, w) y = LayerNormalization(h, gain, b)"),
    "relu": (TABLE, "h = Gemm(x, w1, b) r = Relu(h) y = MatMul(r, w2)"),
    "clip": (TABLE, "h = Gemm(x, w1, b) r = Clip(h, zero, six) y = MatMul(r, w2)"),
    "relu_with_two_readers": (TABLE, "h = MatMul(x, w) r = Relu(h) y = Add(r, h)"),
    "unlisted": (TABLE, "h = MatMul(x, w1) t = Tanh(h) y = MatMul(t, w2)"),
    "elementwise": (TABLE, "h = MatMul(x, w) s = Sigmoid(h) m = Mul(h, s) l = LeakyRelu(m) y = Concat<axis=1>(l, s)"),
    "softmax": (TABLE, "h = MatMul(x, w) y = Softmax(h)"),
    "reshape": (TABLE, "h = MatMul(x, w) y = Reshape(h, square)"),
    "gather": (TABLE, "h = MatMul(x, w) y = Gather(h, picks)"),
    "embedding": ("(int64[3] picks) => (float[3,64] y)", "e = Gather(w1, picks) y = MatMul(e, w2)"),
    "embedding_gemm": ("(int64[3] picks) => (float[3,64] y)", "e = Gather(w1, picks) y = Gemm(e, w2, b)"),
    "split": (TABLE, "h = MatMul(x, w) p, q = Split<axis=1>(h) y = Add(p, q)"),
    "pad": (TABLE, "h = MatMul(x, w) y = Pad(h, margins)"),
    "pad_with_six": (TABLE, "h = MatMul(x, w) y = Pad(h, margins, six)"),
    "where": (TABLE, "h = MatMul(x, w1) g = MatMul(x, w2) y = Where(rows, h, g)"),
    "bias_widens_the_scale": (TABLE, "y = Gemm(x, faint, loud)"),
    "shared_bias": (TABLE, "h = Gemm(x, w1, b) y = Gemm(h, w2, b)"),
    "shared_weight": (TABLE, "h = Gemm(x, w, b1) y = Gemm(h, w, b2)"),
}
# The keys of a step, and the same for the reference.
SETTINGS = {
    "default": ({}, {}),
    "signed": ({"activation_type": "int8"}, {"activation_type": QuantType.QInt8}),
    "unsigned": ({"weight_type": "uint8"}, {"weight_type": QuantType.QUInt8}),
    "channels": ({"per_channel": True}, {"per_channel": True}),
}
# Constants that qbuild leaves in float, which loses nothing: a fill value, and the bias of a layer that reads a table.
EXACT = {"pad_with_six": ("Pad_y", "input 2"), "embedding_gemm": ("Gemm_y", "input 2")}
# The reference lets this bias overflow with uint8 weights, and per channel it rounds the needed scale to float32.
UNLIKE = {("bias_widens_the_scale", "unsigned"), ("bias_widens_the_scale", "channels")}


def named(io, body, opset=17):
    source = case(body, io, opset=opset, shift2=normal(6, scale=0.2, seed=9), **OPERANDS)
    for node in source.model.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    return source


def samples(source):
    def vary(value, seed):
        return normal(*value.shape, seed=seed) if value.dtype.kind == "f" else value

    others = [{name: vary(value, seed) for name, value in source.feeds.items()} for seed in (5, 6)]
    return [source.feeds, *others]


CASES = {name: named(*graph) for name, graph in GRAPHS.items()}
OLD = {f"{name}_11": named(*GRAPHS[name], opset=11) for name in ("conv", "gemm_transposed", "softmax", "split")}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    steps = {name: STATIC | keys for name, (keys, _) in SETTINGS.items()}
    return calibrated(tmp_path_factory.mktemp("static"), CASES | OLD, steps, samples)


def assert_same_numbers(expected, actual, exact=None):
    expected, actual = quantized_operands(expected), quantized_operands(actual)
    assert actual.keys() == expected.keys()
    differences = [
        f"{node} {side}: {str(actual[node][side])[-90:]}, expected {str(numbers)[-90:]}"
        for node, sides in expected.items()
        for side, numbers in sides.items()
        if actual[node][side] != ([] if (node, side) == exact else numbers)
    ]
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", CASES)
def test_numbers_equal_the_reference(batch, tmp_path, name, setting):
    source, result = CASES[name], batch.load(name, setting)
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(source.model)
    assert_close(run(source.model, source.feeds), run(result, source.feeds), 0.2)
    path = batch.project.folder / f"{name}.onnx"
    if (name, setting) not in UNLIKE:
        expected = reference(path, samples(source), tmp_path / "r.onnx", **SETTINGS[setting][1])
        assert_same_numbers(expected, result, EXACT.get(name))


@pytest.mark.parametrize("name", OLD)
def test_per_channel_raises_an_old_opset(batch, name):
    source, result = OLD[name], batch.load(name, "channels")
    onnx.checker.check_model(result, full_check=True)
    assert [entry.version for entry in result.opset_import] == [13]
    assert [entry.version for entry in batch.load(name, "default").opset_import] == [11]
    modern = batch.load(name.removesuffix("_11"), "channels")
    assert_close(run(modern, source.feeds), run(result, source.feeds), 1e-6)


@pytest.mark.parametrize(("name", "stays"), [("relu", False), ("clip", False), ("relu_with_two_readers", True)])
def test_a_clamp_folds_into_the_range(batch, name, stays):
    assert bool({"Relu", "Clip"} & set(op_types(batch.load(name, "default")))) == stays


def test_a_large_bias_widens_the_weight_scale(batch):
    stored = constants(batch.load("bias_widens_the_scale", "default"))
    assert np.abs(stored["faint_quantized"]).max() < 100
    assert np.abs(stored["loud_quantized"]).max() > 2e9


def test_percentile_is_close_to_the_reference(tmp_path):
    source, rng = CASES["relu"], np.random.default_rng(0)
    feeds = [{"x": rng.laplace(size=(8, 64)).astype(np.float32)} for _ in range(300)]
    steps = {"minmax": STATIC, "high": STATIC | {"method": "percentile"}}
    steps["low"] = steps["high"] | {"percentile": 99.0}
    batch = calibrated(tmp_path, {"m": source}, steps, lambda _: feeds)
    minmax, high, low = (constants(batch.load("m", step)) for step in steps)
    method = CalibrationMethod.Percentile
    expected = constants(reference(tmp_path / "m.onnx", feeds, tmp_path / "r.onnx", calibrate_method=method))
    for name in ("x_scale", "r_scale", "y_scale"):
        assert high[name] == pytest.approx(expected[name], rel=0.01)
        assert high[name] < minmax[name]
    limit = np.percentile(np.abs([feed["x"] for feed in feeds]), 99)
    assert low["x_scale"] == pytest.approx(2 * limit / 255, rel=0.01)
