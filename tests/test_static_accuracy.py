"""`smooth` and `bias_correction` lower the error where they should, and keep the function of any graph."""

import numpy as np
import onnx
import pytest

from support.calibration import STATIC, calibrated
from support.graphs import case, constants, matrix, normal, op_types
from support.judge import assert_close, interface, relative_error, run

# Unsigned weights do not saturate on CPUs without VNNI.
PLAIN = STATIC | {"placement": "cpu", "weight_type": "uint8"}
DYNAMIC = {"op": "int8-dynamic", "weight_type": "uint8"}
STEPS = {
    "plain": PLAIN,
    "smooth": PLAIN | {"smooth": True},
    "corrected": PLAIN | {"bias_correction": True},
    "dynamic": DYNAMIC,
    "dynamic_smooth": DYNAMIC | {"smooth": True, "calibration": STATIC["calibration"]},
}
TABLE = "(M x) => (M y)"
IMAGE = "(float[1,8,8,8] x) => (float[1,c,rows,columns] y)"
LOUD = np.where(np.arange(64) % 32 == 5, 60, 1).astype(np.float32)
UNEVEN = np.geomspace(1, 100, 8, dtype=np.float32).reshape(8, 1, 1, 1)
OPERANDS = {
    "loud": LOUD,
    "quiet": matrix(64, 64) / LOUD[:, None],
    "quiet2": matrix(64, 64, seed=1) / LOUD[:, None],
    "quiet_rows": (matrix(64, 64) / LOUD[:, None]).T.copy(),
    "loud_rows": (matrix(64, 64, seed=2) * LOUD).T.copy(),
    "loud_columns": matrix(64, 64, seed=2) * LOUD,
    "half_dead": LOUD * (np.arange(64) % 2).astype(np.float32),
    "pruned": matrix(64, 64) * (np.arange(64) > 9)[:, None].astype(np.float32),
    "expand": normal(8, 8, 1, 1, scale=0.3) * UNEVEN,
    "depthwise": normal(8, 1, 3, 3, scale=0.3) / UNEVEN,
    "doubling": normal(16, 1, 3, 3, scale=0.3) / UNEVEN.repeat(2, axis=0),
    "grouped": normal(8, 4, 3, 3, scale=0.2),
    "project": normal(8, 8, 1, 1, scale=0.3, seed=1),
    "spread": normal(8, 6, 2, 2, scale=0.3) / UNEVEN,
    "spread_depthwise": normal(8, 1, 2, 2, scale=0.3),
    "shift": normal(8, scale=0.2),
    "row": normal(1, 64, scale=0.2),
    "zero": 0.0,
    "six": 6.0,
    "trips": 2,
}


def build(io, body, **keys):
    return case(body, io, **OPERANDS | keys)


def varied(source, seed):
    return {name: normal(*value.shape, seed=seed) for name, value in source.feeds.items()}


def samples(source):
    return [source.feeds, *(varied(source, seed) for seed in range(10, 26))]


NORM = "n = LayerNormalization(x, loud, b)"
EXPAND = "e = Conv(x, expand, shift) r = Relu(e)"
OUTLIERS = {
    "norm": build(TABLE, f"{NORM} y = MatMul(n, quiet)"),
    "two_readers": build(TABLE, f"{NORM} p = MatMul(n, quiet) q = MatMul(n, quiet2) y = Add(p, q)"),
    "no_constant_before": build(TABLE, "m = Mul(x, loud) a = Abs(m) y = MatMul(a, quiet)"),
}
DEPTHWISE = {"depthwise": build(IMAGE, f"{EXPAND} d = Conv<group=8>(r, depthwise) y = Conv(d, project)")}


def lopsided(*shape):
    """A weight whose small values all round down, beside the one that sets its scale."""
    weight = np.full(shape, 0.4 / 255, np.float32)
    weight.flat[0] = 1
    return weight


SQUARE = "(float[1,32,4,4] x) => (float[1,32,rows,columns] y)"
SHIFTED = {
    "gemm": case("a = Abs(x) y = Gemm(a, w, b)", w=lopsided(64, 64)),
    "gemm_transposed": case("a = Abs(x) y = Gemm<transB=1>(a, w)", "(M x) => (float[8,48] y)", w=lopsided(48, 64)),
    "matmul_add": case("a = Abs(x) h = MatMul(a, w) y = Add(b, h)", w=lopsided(64, 64)),
    "conv": case("a = Abs(x) y = Conv(a, w)", SQUARE, w=lopsided(32, 32, 3, 3)),
    "conv_transpose": case("a = Abs(x) y = ConvTranspose<strides=[2,2]>(a, w)", SQUARE, w=lopsided(32, 32, 2, 2)),
}
NEEDY = OUTLIERS | DEPTHWISE | SHIFTED


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    steps = STEPS | {"ort": PLAIN | {"placement": "ort", "activation_type": "uint16"}}
    steps["ort_corrected"] = steps["ort"] | {"bias_correction": True}
    return calibrated(tmp_path_factory.mktemp("accuracy"), NEEDY, steps, samples)


def error(batch, name, step):
    """On samples that calibration did not see."""
    source, result = NEEDY[name], batch.load(name, step)
    onnx.checker.check_model(result, full_check=True)
    feeds = [varied(source, seed) for seed in range(30, 34)]
    return relative_error(*([run(model, feed) for feed in feeds] for model in (source.model, result)))


@pytest.mark.parametrize(("plain", "smooth"), [("plain", "smooth"), ("dynamic", "dynamic_smooth")])
@pytest.mark.parametrize("name", OUTLIERS)
def test_smoothing_tames_outlier_channels(batch, name, plain, smooth):
    assert error(batch, name, smooth) < error(batch, name, plain) / 4


def test_smoothing_evens_out_depthwise_channels(batch):
    assert error(batch, "depthwise", "smooth") < error(batch, "depthwise", "plain") / 3


@pytest.mark.parametrize("name", OUTLIERS | DEPTHWISE)
def test_smoothing_adds_a_node_only_where_no_constant_takes_the_factors(batch, name):
    added = op_types(batch.load(name, "smooth")).count("Mul") - op_types(NEEDY[name].model).count("Mul")
    assert added == (name == "no_constant_before")


@pytest.mark.parametrize("name", SHIFTED)
def test_bias_correction_takes_back_the_mean_error(batch, name):
    assert error(batch, name, "ort_corrected") < error(batch, name, "ort") / 3


def test_smoothing_spares_an_excluded_node(tmp_path):
    source = build(TABLE, "[norm] n = LayerNormalization(x, loud, b) y = MatMul(n, quiet)")
    step = STEPS["smooth"] | {"exclude": ["norm"]}
    result = calibrated(tmp_path, {"m": source}, {"s": step}, samples).load("m", "s")
    np.testing.assert_array_equal(constants(result)["loud"], LOUD)
    assert_close(run(source.model, source.feeds), run(result, source.feeds), 0.05)


TWO = "(M x) => (M y, M n)"
GEMMS = "h = Gemm<transB=1>(x, loud_rows, b1) r = Relu(h) y = Gemm<transB=1>(r, quiet_rows, b2)"
CONDITION = "s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)"
AWKWARD = {
    "shared_weight": build(TABLE, f"{NORM} p = MatMul(n, quiet) q = MatMul(x, quiet) y = Add(p, q)"),
    "shared_earlier_weight": build(TWO, "h = MatMul(x, loud_columns) y = MatMul(h, quiet) n = MatMul(y, loud_columns)"),
    "shared_by_identity": build(TWO, "m = Mul(x, loud) y = MatMul(m, quiet) i = Identity(quiet) n = MatMul(x, i)"),
    "shared_gain": build(TWO, "m = Mul(x, loud) y = MatMul(m, quiet) n = Mul(y, loud)"),
    "shared_bias": build(TABLE, "h = Gemm(x, loud_columns, b) y = Gemm(h, quiet, b)"),
    "input_is_an_output": build(TWO, f"{NORM} y = MatMul(n, quiet)"),
    "earlier_value_is_an_output": build(TWO, "n = MatMul(x, loud_columns) r = Relu(n) y = MatMul(r, quiet)"),
    "residual": build(TABLE, f"{NORM} h = MatMul(n, quiet) y = Add(h, n)"),
    "shape_reader": build(TABLE, f"{NORM} s = Shape(n) h = MatMul(n, quiet) y = Reshape(h, s)"),
    "transposed_gemms": build(TABLE, GEMMS),
    "transposed_weight": build(TABLE, f"{NORM} t = Transpose(quiet_rows) y = MatMul(n, t)"),
    "scaled_gemm": build(TABLE, "h = Gemm<alpha=0.5, beta=2.0>(x, loud_columns, b) y = Gemm(h, quiet, row)"),
    "transposed_input": build(TABLE, f"{NORM} t = Transpose(n) y = Gemm<transA=1>(t, quiet, b2)"),
    "constant_nodes": build(TABLE, f"loud = Constant() quiet = Constant() {NORM} y = MatMul(n, quiet)"),
    "dead_channels": build(TABLE, "m = Mul(x, half_dead) y = Gemm(m, pruned, b)"),
    "opset_9": build(TABLE, GEMMS, opset=9, ir=3),
    "listed_initializers": build(TABLE, GEMMS, opset=13, ir=3),
    "branches": build(
        TABLE,
        f"""{NORM} {CONDITION} y = If(c) <then_branch = yes () => (M p) {{ p = Gemm(n, quiet, b1) }},
        else_branch = no () => (M q) {{ m = Mul(x, loud) q = Gemm(m, quiet2) }}>""",
    ),
    "loop": build(
        TABLE,
        f"""{NORM} h = MatMul(n, quiet) y = Loop(trips, "", h) <body = step (int64 i, bool c, M a) => (bool d, M z) {{
        d = Identity(c) p = MatMul(n, quiet2) z = Add(a, p) }}>""",
    ),
    "depthwise_multiplier": build(IMAGE, f"{EXPAND} y = Conv<group=8>(r, doubling)"),
    "groups": build(IMAGE, f"{EXPAND} g = Conv<group=2>(r, grouped, shift) y = Conv(g, project)"),
    "pool": build(IMAGE, f"{EXPAND} p = MaxPool<kernel_shape=[2,2]>(r) y = Conv<group=8>(p, depthwise)"),
    "relu6": build(IMAGE, "e = Conv(x, expand) r = Clip(e, zero, six) y = Conv<group=8>(r, depthwise)"),
    "conv_transposes": build(IMAGE, f"{EXPAND} y = ConvTranspose<strides=[2,2]>(r, spread)"),
    "conv_transpose_groups": build(IMAGE, f"{EXPAND} y = ConvTranspose<group=8>(r, spread_depthwise)"),
}
# With 16 bits, rounding is too small to hide a factor in the wrong place.
WIDE = STATIC | {"activation_type": "int16", "weight_type": "int16", "smooth": True, "bias_correction": True}
WIDE_STEPS = {
    "cpu": WIDE,
    "qnn": WIDE | {"placement": "qnn"},
    "tensorrt": WIDE | {"placement": "tensorrt", "symmetric": True, "per_channel": True, "quantize_bias": False},
}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    steps = WIDE_STEPS | {"dynamic": STEPS["dynamic_smooth"], "unsmoothed": DYNAMIC}
    return calibrated(tmp_path_factory.mktemp("awkward"), AWKWARD, steps, lambda source: samples(source)[:5])


@pytest.mark.parametrize("step", WIDE_STEPS)
@pytest.mark.parametrize("name", AWKWARD)
def test_the_function_stays(awkward, name, step):
    source, result = AWKWARD[name], awkward.load(name, step)
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(source.model)
    assert "DequantizeLinear" in op_types(result)
    for feeds in samples(source)[:5]:
        assert_close(run(source.model, feeds), run(result, feeds), 0.004)


@pytest.mark.parametrize("name", AWKWARD)
def test_smoothing_does_not_harm_dynamic_int8(awkward, name):
    source, result = AWKWARD[name], awkward.load(name, "dynamic")
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(source.model)
    expected, plain = run(source.model, source.feeds), run(awkward.load(name, "unsmoothed"), source.feeds)
    assert_close(expected, run(result, source.feeds), 1.2 * max(map(relative_error, expected, plain)))
