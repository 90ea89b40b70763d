"""How int8-static measures: its methods, its cache, and bytes that depend on nothing else."""

import hashlib

import numpy as np
import onnx
import pytest

from support.calibration import STATIC, calibrated, one_step, two_layers
from support.graphs import case, constants, normal
from support.judge import large_floats, relative_error, run
from support.models import WIDTH, layers

METHODS = ["minmax", "percentile", "entropy"]
STEP = {"op": "int8-static", "calibration": "calibration.npz"}
# A cache trusts an op's version. When a digest changes, raise that of int8-static in src/ops/mod.rs.
DIGESTS = {
    "minmax": "81c74b3a20bdb1b0aeeb7e678c5d57b0a35bce7f65715a09ee29c104c451e365",
    "percentile": "728c4a36df625353783447b900966390a1fb743cb55f3e499d3c20677bf8d094",
    "entropy": "1f8c7e2b97351a977f16baf3e258d463b5bfa8f534cc3af9d15336610cb0e1c9",
}


def built_bytes(project, *arguments):
    project.build(*arguments)
    return (project.out / "result.onnx").read_bytes()


def test_entropy_clips_heavy_tails_and_helps(tmp_path):
    rng = np.random.default_rng(0)
    source = case("h = MatMul(x, w) y = Tanh(h)", "(float[512,64] x) => (float[512,64] y)")
    feeds = [{"x": rng.standard_t(3, (512, 64)).astype(np.float32)} for _ in range(9)]
    steps = {method: STATIC | {"method": method, "reduce_range": True} for method in ("minmax", "entropy")}
    batch = calibrated(tmp_path, {"m": source}, steps, lambda _: feeds[1:])
    minmax, entropy = (batch.load("m", step) for step in steps)
    assert constants(entropy)["x_scale"] < 0.5 * constants(minmax)["x_scale"]
    (expected,) = run(source.model, feeds[0])
    errors = [relative_error(expected, run(model, feeds[0])[0]) for model in (minmax, entropy)]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize(
    "change", [{"weight_type": "uint8"}, {"per_channel": True}, {"activation_type": "int8"}, {"exclude": ["layer0"]}]
)
def test_other_options_run_no_model(project, change):
    two_layers(project)
    one_step(project, **STEP, method="percentile")
    assert "measuring" in project.build().stderr
    before = (project.out / "result.onnx").read_bytes()
    one_step(project, **STEP, method="percentile", **change)
    build = project.build()
    assert build.built == {"model:s"} and "measuring" not in build.stderr
    assert before != (project.out / "result.onnx").read_bytes() == built_bytes(project, "--cache", "fresh")


def test_another_model_is_measured_again(project):
    two_layers(project)
    one_step(project, **STEP)
    project.build()
    project.save(layers(seed=1))
    assert "measuring" in project.build().stderr


@pytest.mark.parametrize("method", METHODS)
def test_threads_and_order_of_samples_change_nothing(project, method):
    project.save(layers())
    one_step(project, **STEP, method=method)
    samples = normal(23, WIDTH) ** 3
    np.savez(project.folder / "calibration.npz", x=samples)
    serial = built_bytes(project, "-j", 1, "--cache", "serial")
    assert built_bytes(project, "-j", 4, "--cache", "parallel") == serial
    np.savez(project.folder / "calibration.npz", x=samples[::-1])
    assert built_bytes(project, "-j", 4, "--cache", "reversed") == serial


@pytest.mark.parametrize(
    ("keys", "kept"),
    [({"exclude": ["layer0"]}, {"w0"}), ({"only": ["w0"]}, {"w1"}), ({"ops": ["Add"]}, {"w0", "w1"})],
)
def test_selection(project, keys, kept):
    two_layers(project)
    one_step(project, **STEP, **keys)
    assert large_floats(onnx.load_from_string(built_bytes(project))) == kept


def test_an_infinite_sample_is_named_as_the_reason_for_float_activations(project):
    project.save(layers())
    samples = normal(8, WIDTH)
    samples[3, 5] = np.inf
    np.savez(project.folder / "calibration.npz", x=samples)
    one_step(project, **STEP)
    stderr = project.build().stderr
    assert "infinite" in stderr, stderr


def eighths(*shape):
    """Few enough bits that every sum of products is exact in float32, in any order."""
    stream = hashlib.shake_128(repr(shape).encode()).digest(int(np.prod(shape)))
    return (np.frombuffer(stream, np.int8) // 16).reshape(shape).astype(np.float32) / 8


@pytest.mark.parametrize("method", METHODS)
def test_bytes_are_the_recorded_ones(project, method):
    source = case(
        """[conv] c = Conv(x, kernel, shift) r = Relu(c) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        f = Flatten(p) [dense] g = Gemm(f, dense, bias) y = Add(g, bias)""",
        "(float[1,3,8,8] x) => (float[1,10] y)",
        kernel=eighths(4, 3, 3, 3),
        shift=eighths(4),
        dense=eighths(36, 10),
        bias=eighths(10),
    )
    project.save(source.model)
    np.savez(project.folder / "calibration.npz", x=eighths(40, 3, 8, 8))
    one_step(project, **STEP, method=method, per_channel=method != "minmax")
    assert hashlib.sha256(built_bytes(project)).hexdigest() == DIGESTS[method]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"op": "int8-static"}, "calibration"),
        (STEP | {"method": "entropie"}, "entropy"),
        (STEP | {"percentile": 0.999}, "percentage"),
        (STEP | {"ops": ["Matmul"]}, "MatMul"),
        (STEP | {"ops": []}, "at least one"),
        (STEP | {"activation_type": "int8", "weight_type": "uint8"}, "no kernels"),
        (STEP | {"calibration": "absent.npz"}, "absent.npz does not exist"),
        (STEP | {"calibration": {"inputs": {"x": "x"}}}, "needs a `file`"),
        ({"op": "int8-dynamic", "calibration": "calibration.npz"}, "calibration"),
    ],
)
def test_recipe_errors(project, keys, message):
    two_layers(project)
    one_step(project, **keys)
    assert message in " ".join(project.build(status=2).report["errors"])
