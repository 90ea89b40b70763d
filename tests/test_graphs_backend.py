"""onnx's own test of each operator: whatever passes in float32 still loads and runs after a conversion."""

import warnings
from fnmatch import fnmatchcase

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

# The cases that ONNX Runtime cannot run even in float32, by reason. `*` matches any text, and `test_` is left off.
DROPPED = {
    "it lacks the preview domains": ["adagrad*", "adam*", "*momentum", "momentum_multiple", "flexattention*"],
    "it has no kernel for these types, or its Python binding no array": [
        "cast*BFLOAT16_to_FLOAT*",
        "cast*FLOAT_to_BFLOAT16*",
        "cast*FLOAT4E2M1*",
        "cast*FLOAT8E4M3FNUZ*",
        "cast*FLOAT8E5M2*",
        "cast*FLOAT8E8M0*",
        "cast*INT[24]*",
        "cast_FLOAT8E4M3FN_to_FLOAT",
        "castlike_*FLOAT8E4M3FN*",
        "onehot_with_bfloat16_values",
        "pow_types_float32_uint*",
    ],
    "it has no kernel for the operator at this opset": [
        "dequantizelinear*",
        "quantizelinear*",
        "globallppool_*",
        "optional_get_element*_tensor",
        "optional_has_element_tensor_input",
        "optional_has_element_optional_input",
        "roialign_*",
        "swiglu*",
    ],
    "its recurrent kernels refuse layout = 1": ["gru_batchwise", "lstm_batchwise", "simple_rnn_batchwise"],
    "its Attention refuses a mask that is shorter than the keys": ["attention_4d_diff_heads_mask4d_padded_kv"],
    "its MaxUnpool refuses this pooling size": ["maxunpool_export_4d"],
}
# So is every case that needs a later opset than this, since ONNX Runtime refuses those still under development.
NEWEST_OPSET = 28
# A pattern above also matches these, which do run.
KEPT = ["flexattention*_expanded*"]


def rounded(value):
    """Inputs that half precision holds exactly, so that ties and thresholds fall the same way."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value)
        return value.astype(np.float16).astype(np.float32) if value.dtype == np.float32 else value
    return value


def matches(name, patterns):
    return any(fnmatchcase(name.removeprefix("test_"), pattern) for pattern in patterns)


def reason_to_drop(name, model):
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    if opsets.get("", 0) > NEWEST_OPSET:
        return "it refuses this opset"
    if matches(name, KEPT):
        return None
    for reason, patterns in DROPPED.items():
        if matches(name, patterns):
            return reason
    return None


@pytest.fixture(scope="module")
def candidates():
    """Each case that has a float32 input or output, and no randomness."""
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for test in collect_testcases():
            graph = test.model.graph
            has_floats = "elem_type: 1\n" in f"{graph.input}{graph.output}"
            if has_floats and not any(word in test.name for word in RANDOM):
                feeds = zip((value.name for value in graph.input), map(rounded, test.data_sets[0][0]), strict=False)
                found[test.name] = Case(test.model, dict(feeds))
    return found


def judged(source):
    onnx.checker.check_model(source.model, full_check=True)
    return run(source.model, source.feeds)


@pytest.fixture(scope="module")
def cases(candidates):
    """Each case that is not dropped, with its outputs."""
    found, faults = {}, []
    for name, source in candidates.items():
        if reason_to_drop(name, source.model):
            continue
        try:
            found[name] = source, judged(source)
        except Exception as error:
            faults.append(f"{name}: {' '.join(str(error).split())[:300]}")
    assert not faults, "\n".join(["These fail before any conversion, and DROPPED does not name them:", *faults])
    return found


def test_dropped_cases_still_fail_in_float32(candidates):
    working = []
    for name, source in candidates.items():
        reason = reason_to_drop(name, source.model)
        if reason is None:
            continue
        try:
            judged(source)
        except Exception:
            continue
        working.append(f"{name}, dropped because of ONNX Runtime: {reason}")
    assert not working, "\n".join(["These work now:", *working])


def test_every_pattern_names_a_case(candidates):
    patterns = [*KEPT, *(pattern for patterns in DROPPED.values() for pattern in patterns)]
    assert [pattern for pattern in patterns if not any(matches(name, [pattern]) for name in candidates)] == []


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
