"""What 256 levels would ruin stays in float, and so does what overflows half precision on the samples."""

import numpy as np
import onnx
import pytest

from support.calibration import STATIC, calibrated
from support.graphs import case, constants, matrix, nodes, normal
from support.judge import assert_close, relative_error, run, run_in_true_fp16
from test_fp16 import LOWEST, MASKS, NORMS, attention, norm

STEP = {"s": STATIC | {"reduce_range": True}}
FILLS = {"lowest": LOWEST, "ten_thousand": -1e4}
ATTENTIONS = {f"{name}_{size}": attention(body, fill) for name, body in MASKS.items() for size, fill in FILLS.items()}
NORMALISERS = {name: norm(body, 1) for name, body in NORMS.items()}
OTHERS = {
    "resize_scales": case(
        "h = Conv(x, kernel) s = Mul(half, factors) y = Resize(h, , s)",
        "(float[1,4,10,10] x, float[4] half) => (float[n,c,rows,columns] y)",
        kernel=normal(4, 4, 1, 1),
        half=[0.5] * 4,
        factors=[2.0, 2.0, 3.0, 37.0],
    ),
    "index_arithmetic": case(
        """f = Cast<to=1>(ids) m = Mul(f, three) a = Add(m, one) i = Cast<to=7>(a) e = Gather(table, i)
        y = MatMul(e, w)""",
        "(int64[8] ids) => (M y)",
        ids=[0, 1, 2, 77, 150, 299, 300, 331],
        table=normal(1000, 64),
        three=3.0,
        one=1.0,
    ),
    "shape_arithmetic": case(
        """h = MatMul(x, w) s = Shape(h) f = Cast<to=1>(s) m = Mul(f, factors) i = Cast<to=7>(m)
        y = Reshape(h, i)""",
        "(M x) => (float[rows,columns] y)",
        factors=[64.0, 1 / 64],
    ),
    "always_zero": case(
        "h = MatMul(x, w) m = Mul(state, h) y = Add(m, h)", "(M x, M state) => (M y)", state=np.zeros((8, 64), "f")
    ),
    # A probability that rounds to zero has no logarithm and no inverse.
    "log_of_softmax": case("h = MatMul(x, w) s = Softmax(h) y = Log(s)"),
    "log_of_sigmoid": case("h = MatMul(x, w) s = Sigmoid(h) y = Log(s)", w=matrix(64, 64) * 3),
    "sigmoid_as_divisor": case("h = MatMul(x, w) s = Sigmoid(h) y = Div(x, s)", w=matrix(64, 64) * 3),
    "dead_relu": case("h = Gemm(x, w1, low) r = Relu(h) y = Gemm(r, w2, b)", low=np.full(64, -50, "f")),
    "clip_above_zero": case("h = MatMul(x, w1) c = Clip(h, half, two) y = MatMul(c, w2)", half=0.5, two=2.0),
    "relu_after_transpose": case(
        "h = MatMul(x, w1) t = Transpose(h) r = Relu(t) u = Transpose(r) y = MatMul(u, w2)",
    ),
    "relu_of_an_output": case("h = MatMul(x, w1) r = Relu(h) y = Relu(r)", "(M x) => (M y, M h)"),
}
CASES = ATTENTIONS | NORMALISERS | OTHERS


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return calibrated(tmp_path_factory.mktemp("protection"), CASES, STEP)


@pytest.mark.parametrize("name", CASES)
def test_the_result_computes_the_same(batch, name):
    source, result = CASES[name], batch.load(name, "s")
    onnx.checker.check_model(result, full_check=True)
    assert_close(run(source.model, source.feeds), run(result, source.feeds), 0.1)
    assert any(array.dtype == np.int8 for array in constants(result).values())


@pytest.mark.parametrize("name", NORMALISERS)
def test_an_epsilon_stays_exact(batch, name):
    assert constants(batch.load(name, "s"))["eps"] == np.float32(1e-12)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("resize_scales", {"half", "s"}),
        ("index_arithmetic", {"f", "m", "a"}),
        ("shape_arithmetic", {"f", "m"}),
        *((name, {"masked", "given"}) for name in ATTENTIONS),
    ],
)
def test_exact_values_have_no_quantizer(batch, name, values):
    quantized = {node.input[0] for node in nodes(batch.load(name, "s")) if node.op_type == "QuantizeLinear"}
    assert quantized and not quantized & values


@pytest.mark.parametrize("name", ["scaled_input", "where", "where_then_add", "float_input", "blend"])
def test_a_mask_that_hid_nothing_in_the_samples_still_works(tmp_path, name):
    source, unmasked = attention(MASKS[name], -1e4), attention(MASKS[name], -1e4, visible=8)
    feeds = unmasked.feeds | {"given": np.zeros((8, 8), "f")}
    result = calibrated(tmp_path, {"m": source}, STEP, lambda _: [feeds]).load("m", "s")
    # Masking widens the ranges after the Softmax, so the same graph is compared where it ends.
    for model in (source.model, result):
        model.graph.output.append(onnx.helper.make_tensor_value_info("weights", onnx.TensorProto.FLOAT, [8, 8]))
    assert_close(run(source.model, source.feeds)[1], run(result, source.feeds)[1], 0.1)


OVERFLOWS = {
    "product": "h = MatMul(x, large) y = MatMul(h, small)",
    "through_relu": "h = MatMul(x, large) r = Relu(h) t = Transpose(r) u = Transpose(t) y = MatMul(u, small)",
    "residual": "h = MatMul(x, large) a = Add(h, x) y = LayerNormalization(a, b)",
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_calibration_keeps_what_overflows_fp16_in_float32(tmp_path, name):
    body = f"g = MatMul(x, w1) {OVERFLOWS[name].replace('x', 'g').replace('y =', 'z =')} y = MatMul(z, w2)"
    source = case(body, x=normal(8, 64) * 200, large=matrix(64, 64) * 500, small=matrix(64, 64, seed=1) / 500)
    steps = {"blind": {"op": "fp16"}, "measured": {"op": "fp16", "calibration": STATIC["calibration"]}}
    batch, (expected,) = calibrated(tmp_path, {"m": source}, steps), run(source.model, source.feeds)
    assert not relative_error(expected, run_in_true_fp16(batch.load("m", "blind"), source.feeds)[0]) < 0.1
    result = batch.load("m", "measured")
    onnx.checker.check_model(result, full_check=True)
    assert_close([expected], run_in_true_fp16(result, source.feeds), 0.005)
    assert sum(array.dtype == np.float16 and array.size == 4096 for array in constants(result).values()) >= 2
