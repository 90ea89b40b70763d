"""onnx's own test of each operator: whatever passes in float32 still loads and runs after a conversion."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from support.graphs import Case, op_types
from support.judge import STEPS, Batch, assert_close, feeds_for, interface, run

TOLERANCES = {"fp16": 0.02, "fp16_io": 0.02, "int8_activations": 0.1}
RANDOM = ("bernoulli", "random", "training_dropout")
# These must load and run, but their values are beyond the format.
BEYOND = {
    # An output holds the lowest float32, or a product above the largest half.
    "fp16": ("qk_matmul_bias_3d_mask_causal", "qk_matmul_bias_4d_mask_causal"),
    "fp16_io": ("qk_matmul_bias_3d_mask_causal", "qk_matmul_bias_4d_mask_causal", "prod_default_axes_keepdims_example"),
    # One masked value is a thousand times the others.
    "int8_activations": ("mask_poison_expanded",),
}


def rounded(value):
    """Inputs that half precision holds exactly, so that ties and thresholds fall the same way."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value)
        return value.astype(np.float16).astype(np.float32) if value.dtype == np.float32 else value
    return value


@pytest.fixture(scope="module")
def cases():
    """Each case that the judges accept and that has no randomness, with its outputs."""
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for test in collect_testcases():
            feeds = dict(
                zip((v.name for v in test.model.graph.input), map(rounded, test.data_sets[0][0]), strict=False)
            )
            has_floats = "elem_type: 1\n" in f"{test.model.graph.input}{test.model.graph.output}"
            if not has_floats or any(word in test.name for word in RANDOM):
                continue
            try:
                onnx.checker.check_model(test.model, full_check=True)
                found[test.name] = Case(test.model, feeds), run(test.model, feeds)
            except Exception:
                continue
    return found


@pytest.mark.parametrize("variant", TOLERANCES)
def test_every_operator(cases, tmp_path, variant):
    if variant == "int8_activations":
        cases = {name: pair for name, pair in cases.items() if {"MatMul", "Gemm"} & set(op_types(pair[0].model))}
    assert len(cases) > 20
    batch = Batch(tmp_path, {name: source for name, (source, _) in cases.items()}, {variant: STEPS[variant]})
    faults = []
    for name, (source, expected) in cases.items():
        try:
            result = batch.load(name, variant)
            onnx.checker.check_model(result, full_check=True)
            assert interface(result) == interface(source.model, halved=variant == "fp16_io")
            actual = run(result, feeds_for(result, source.feeds))
            if not name.endswith(BEYOND[variant]):
                assert_close(expected, actual, TOLERANCES[variant])
        except Exception as error:
            faults.append(f"{name}: {' '.join(str(error).split())[:300]}")
    assert not faults, "\n".join(faults)
