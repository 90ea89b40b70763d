"""Converts many models in one run, and has onnx and ONNX Runtime judge the results."""

import copy
import json
import subprocess

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

from support.graphs import constants
from support.project import QBUILD, Project

onnxruntime.set_default_logger_severity(4)

# Each step, and the relative error that it may cause in a few layers.
VARIANTS = {
    "q4": ({"op": "nbits"}, 0.25),
    "q8_gemm": ({"op": "nbits", "bits": 8, "symmetric": False, "ops": ["MatMul", "Gemm"]}, 0.03),
    "bnb4": ({"op": "bnb4"}, 0.25),
    "fp16": ({"op": "fp16"}, 0.005),
    "fp16_io": ({"op": "fp16", "keep_io_types": False}, 0.005),
    "q4f16": ({"op": "fp16", "from": "q4"}, 0.25),
    # Full-range int8 weights saturate a little on CPUs without VNNI.
    "int8": ({"op": "int8-dynamic"}, 0.1),
    "uint8": ({"op": "int8-dynamic", "weight_type": "uint8"}, 0.06),
    "int8_channels": ({"op": "int8-dynamic", "per_channel": True, "reduce_range": True}, 0.06),
    "int8_activations": ({"op": "int8-dynamic", "activation_matmuls": True}, 0.1),
    "weights": ({"op": "int8-weights"}, 0.03),
}
STEPS = {name: step for name, (step, _) in VARIANTS.items()}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def recipe(sources, steps):
    """Publishes every step as MODEL.STEP.onnx."""
    lines = [f"{name} = {toml({'output': f'{{model}}.{name}.onnx'} | step)}" for name, step in steps.items()]
    return "\n".join(["version = 1", f"models = {toml(sources)}", "[steps]", *lines, ""])


class Batch:
    """One run of every step on every model. A step that fails spoils only the tests that ask for its result."""

    def __init__(self, folder, models, steps):
        self.project = project = Project(folder)
        sources = {name: project.save(getattr(m, "model", m), f"{name}.onnx").name for name, m in models.items()}
        project.recipe(recipe(sources, steps))
        command = [QBUILD, "recipe.toml", "--json", "--keep-going"]
        done = subprocess.run(command, cwd=folder, env=project.env, capture_output=True, text=True, timeout=300)
        assert done.returncode in (0, 1) and "panicked" not in done.stderr, done.stderr
        self.stderr = done.stderr
        self.steps = {(step["model"], step["step"]): step for step in json.loads(done.stdout)["steps"]}

    def path(self, model, step):
        assert self.steps[model, step]["status"] in ("built", "cached"), self.failure(model, step)
        return self.project.out / f"{model}.{step}.onnx"

    def failure(self, model, step):
        entry = self.steps[model, step]
        return entry["reason"] if entry["status"] == "failed" else self.stderr

    def load(self, model, step):
        return onnx.load(self.path(model, step))

    def weights(self, model, step):
        return self.steps[model, step]["weights"]


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    # Some kernels write to their inputs.
    return session.run(None, copy.deepcopy(feeds))


def run_in_true_fp16(model, feeds):
    """ONNX Runtime's CPU provider widens most halves, and so hides what a GPU would do."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def relative_error(expected, actual):
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(expected, actual, tolerance):
    if isinstance(expected, dict):
        assert_close(np.array(list(expected.values())), np.array([actual[key] for key in expected]), tolerance)
    elif isinstance(expected, list):
        for pair in zip(expected, actual, strict=True):
            assert_close(*pair, tolerance)
    elif expected is None or expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
    else:
        assert actual.shape == expected.shape
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        error = relative_error(expected[finite], actual[finite])
        assert error <= tolerance, f"relative error {error:.3g}"


def interface(model, halved=False):
    """What a caller must feed and gets back, in order."""
    stored = {tensor.name for tensor in model.graph.initializer}
    sides = [value for value in model.graph.input if value.name not in stored], model.graph.output
    return [[(value.name, describe(value.type, halved)) for value in side] for side in sides]


def describe(declared, halved):
    element = declared.tensor_type.elem_type
    if not element:
        return str(declared)
    shape = [dim.dim_param or dim.dim_value for dim in declared.tensor_type.shape.dim]
    return onnx.TensorProto.FLOAT16 if halved and element == onnx.TensorProto.FLOAT else element, shape


def feeds_for(model, feeds):
    halves = {value.name for value in model.graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    return {name: value.astype(np.float16) if name in halves else value for name, value in feeds.items()}


def large_floats(model):
    floats = {name: array for name, array in constants(model).items() if array.dtype == np.float32}
    return {name for name, array in floats.items() if array.size >= 4096 and not name.endswith(("_scale", "_scales"))}


def assert_faithful(case, result, variant, slack=1):
    """The result is valid, is called as the source was, and computes nearly the same."""
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(case.model, halved=variant == "fp16_io")
    actual = run(result, feeds_for(result, case.feeds))
    assert_close(run(case.model, case.feeds), actual, VARIANTS[variant][1] * slack)


def assert_converted(batch, name, case, variant):
    """The result is faithful, and a large weight stays in float32 only where the case allows and the report says."""
    result = batch.load(name, variant)
    assert_faithful(case, result, variant)
    left = large_floats(result)
    assert not left or {STEPS[variant]["op"], variant, "all"} & set(case.spared_by), batch.weights(name, variant)
    assert len(batch.weights(name, variant)["kept"]) >= len(left)


def tensor_bytes(model):
    return {name: (str(array.dtype), array.shape, array.tobytes()) for name, array in constants(model).items()}


def assert_same_tensors(reference, result, suffixes):
    """The tensors named with these suffixes are the same ones, to the byte."""
    expected, actual = (
        {name: entry for name, entry in tensor_bytes(model).items() if name.endswith(suffixes)}
        for model in (reference, result)
    )
    assert expected
    assert {name: entry[:2] for name, entry in actual.items()} == {name: entry[:2] for name, entry in expected.items()}
    different = [name for name in expected if actual[name] != expected[name]]
    assert not different
