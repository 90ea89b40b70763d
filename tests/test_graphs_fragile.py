"""Layers that are mathematics rather than learned stay in float, and other forms that exporters write."""

import numpy as np
import onnx
import pytest

from support.calibration import STATIC, calibrated
from support.graphs import case, constants, normal
from support.judge import STEPS, Batch, assert_close, assert_faithful, run

QUANTIZERS = {name: STEPS[name] for name in ("q4", "bnb4", "uint8", "weights")} | {"static": STATIC}
BANK = np.maximum(0, 1 - np.abs(np.arange(256)[:, None] - np.linspace(4, 252, 64)) / 4).astype(np.float32)
POWER = normal(8, 256) ** 2 * np.logspace(2, -4, 256, dtype=np.float32)


def log_mel(body, x=POWER, **arrays):
    body += " e = Add(m, eps) l = Log(e) y = MatMul(l, w)"
    return case(body, "(float[8,256] x) => (M y)", x=x, eps=1e-10, **arrays)


def angles(body, kept):
    io = f"(M x, float[8,{len(kept)}] p) => (M y)"
    body += " s = Sin(a) h = MatMul(x, w) y = Add(h, s)"
    return case(body, io, p=normal(8, len(kept), scale=500), kept=kept)


CASES = {
    "bank_on_the_right": log_mel("m = MatMul(x, kept)", kept=BANK),
    "bank_on_the_left": log_mel("t = Transpose(x) u = MatMul(kept, t) m = Transpose(u)", kept=BANK.T.copy()),
    "bank_in_a_gemm": log_mel("m = Gemm<transB=1>(x, kept)", kept=BANK.T.copy()),
    "bank_in_an_einsum": log_mel('m = Einsum<equation="tf,fm->tm">(x, kept)', kept=BANK),
    "fourier_basis": log_mel(
        "f = MatMul(x, kept) p = Mul(f, f) m = MatMul(p, bank)",
        x=np.cos(np.arange(2048, dtype=np.float32)).reshape(8, 256),
        kept=np.cos(np.outer(np.arange(256), np.arange(256)) * np.pi / 256).astype(np.float32),
        bank=BANK,
    ),
    "frequencies": angles("a = MatMul(p, kept)", np.logspace(0, -4, 64, dtype=np.float32)[None]),
    "fourier_features": angles("a = MatMul(p, kept)", normal(3, 64)),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return calibrated(tmp_path_factory.mktemp("fragile"), CASES, QUANTIZERS)


@pytest.mark.parametrize("step", QUANTIZERS)
@pytest.mark.parametrize("name", CASES)
def test_the_fragile_weight_stays_and_the_learned_one_does_not(batch, name, step):
    source, result = CASES[name], batch.load(name, step)
    stored = constants(result)
    np.testing.assert_array_equal(stored["kept"], constants(source.model)["kept"])
    assert "w" not in stored
    assert_close(run(source.model, source.feeds), run(result, source.feeds), 0.15)


def test_a_learned_layer_before_a_logarithm_is_quantized(tmp_path):
    built = case("h = MatMul(x, w) a = Add(h, ten) y = Log(a)", ten=10.0)
    assert "w" not in constants(Batch(tmp_path, {"m": built}, {"q4": STEPS["q4"]}).load("m", "q4"))


@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
@pytest.mark.parametrize("scale", [2.0, 1.5, 0.5])
def test_the_resize_mode_of_tensorflow_survives_opset_13(tmp_path, rounding, scale):
    modes = f'mode="nearest", nearest_mode="{rounding}", coordinate_transformation_mode="tf_half_pixel_for_nn"'
    built = case(
        f"h = MatMul(x, w) y = Resize<{modes}>(h, roi, scales)",
        "(M x) => (float[a,b] y)",
        opset=11,
        ir=6,
        roi=np.float32([]),
        scales=[scale, scale],
    )
    result = Batch(tmp_path, {"m": built}, {"weights": STEPS["weights"]}).load("m", "weights")
    assert result.opset_import[0].version == 13
    assert_faithful(built, result, "weights")


def test_long_names_do_not_make_a_result_larger_than_its_source(tmp_path):
    body = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(6))
    built = case(body, "(M h0) => (M h6)")
    graph = built.model.graph
    long = {
        name: f"{name};{'model/block/dense;' * 150}" for i in range(6) for name in (f"w{i}", f"h{i}")[: 1 + (i > 0)]
    }
    for tensor in graph.initializer:
        tensor.name = long[tensor.name]
    for node in graph.node:
        node.name = f"node {long[node.input[1]]}"
        node.input[:], node.output[:] = ([long.get(name, name) for name in side] for side in (node.input, node.output))
    batch = calibrated(tmp_path, {"m": built}, QUANTIZERS | {"fp16": STEPS["fp16"]})
    for step in [*QUANTIZERS, "fp16"]:
        assert batch.path("m", step).stat().st_size < built.model.ByteSize(), step
        onnx.checker.check_model(batch.path("m", step), full_check=True)
        assert_close(run(built.model, built.feeds), run(batch.path("m", step), built.feeds), 0.3)


def test_a_backslash_in_the_name_of_a_data_file_is_named_as_the_cause(project):
    path = project.save(case("y = MatMul(x, w)").model, save_as_external_data=True, location="weights_model.bin")
    path.write_bytes(path.read_bytes().replace(b"weights_model", b"weights\\model"))
    project.recipe('models.model = "model.onnx"\nsteps.q4 = { op = "nbits", output = "q4.onnx" }')
    assert "with a backslash" in project.run("recipe.toml", status=1).stderr
