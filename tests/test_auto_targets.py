"""What `auto` makes for each target is valid, small, near fp32, and of forms that the target runs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from support.calibration import calibrated
from support.graphs import constants, nodes, op_types
from support.judge import interface, relative_error, run
from support.networks import convolutional, feeds_like, perceptron, transformer
from support.web import BACKENDS

NETWORKS = {"perceptron": perceptron(), "transformer": transformer(), "convolutional": convolutional()}
TARGETS = ["cpu", "wasm", "webgpu", "cuda", "tensorrt", "qnn"]
STEPS = {
    f"{target}_{preference}": {"op": "auto", "calibration": "samples/{model}", "target": target, "prefer": preference}
    for target in TARGETS
    for preference in ("speed", "size")
}
# The default limit, and a little for other inputs.
TOLERANCE = 0.14


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return calibrated(tmp_path_factory.mktemp("auto"), NETWORKS, STEPS, lambda source: feeds_like(source, 16))


def test_every_result_is_valid_small_and_near(batch):
    for name, source in NETWORKS.items():
        for step in STEPS:
            result = batch.load(name, step)
            onnx.checker.check_model(result, full_check=True)
            assert batch.steps[name, step]["warnings"] == [], (name, step)
            assert result.ByteSize() < 0.35 * source.model.ByteSize(), (name, step)
            error = relative_error(run(source.model, source.feeds)[0], run(result, source.feeds)[0])
            assert 0 < error < TOLERANCE, (name, step)
            if not step.startswith("qnn"):
                assert interface(result) == interface(source.model), (name, step)


def test_no_integer_product_for_a_cpu_can_saturate(batch):
    """Without VNNI, two products of a byte and a weight are added in 16 bits."""
    for name in NETWORKS:
        for step in ("cpu_speed", "wasm_speed"):
            result = batch.load(name, step)
            stored = constants(result)
            readers = [node for node in nodes(result) if node.op_type in ("MatMulInteger", "DequantizeLinear")]
            weights = [stored[value] for node in readers for value in node.input[:2] if value in stored]
            codes = [array for array in weights if array.dtype == np.int8 and array.ndim > 1]
            assert codes or step == "cpu_speed"
            assert all(np.abs(array.astype(int)).max() <= 64 for array in codes), (name, step)


def test_tensorrt_gets_symmetric_int8_layers_with_float_biases(batch):
    for name in NETWORKS:
        result = batch.load(name, "tensorrt_speed")
        stored = constants(result)
        assert {node.domain for node in nodes(result)} == {""}
        zero_points = [stored[node.input[2]] for node in nodes(result) if node.op_type.endswith("uantizeLinear")]
        assert all(zero.dtype == np.int8 and not zero.any() for zero in zero_points)
        restored = {node.output[0] for node in nodes(result) if node.op_type == "DequantizeLinear"}
        layers = [node for node in nodes(result) if node.op_type in ("Conv", "Gemm", "MatMul")]
        assert layers and all(set(layer.input[:2]) <= restored for layer in layers), name
        assert not any(set(layer.input[2:]) & restored for layer in layers)


def test_qnn_gets_fixed_shapes_and_wide_activations(batch):
    result = batch.load("convolutional", "qnn_speed")
    assert interface(result) == [[("x", (TensorProto.FLOAT, [1, 16, 8, 8]))], [("y", (TensorProto.FLOAT, [1, 64]))]]
    stored = constants(result)
    assert {str(stored[node.input[2]].dtype) for node in nodes(result) if node.op_type == "QuantizeLinear"} == {
        "uint16"
    }
    assert "BatchNormalization" not in op_types(result)


@pytest.mark.integration
def test_webgpu_and_wasm_results_agree_with_fp32_in_onnxruntime_web(batch):
    for backend in BACKENDS:
        steps = [step for step in STEPS if step.startswith(backend.device)]
        jobs = {(name, step): (batch.path(name, step), NETWORKS[name].feeds) for name in NETWORKS for step in steps}
        results = backend.run(jobs)
        assert len(results) == 2 * len(NETWORKS)
        for (name, step), actual in results.items():
            assert not isinstance(actual, str), (backend.target, name, step, actual)
            expected = run(NETWORKS[name].model, NETWORKS[name].feeds)[0].ravel()
            assert relative_error(expected, actual) < TOLERANCE, (backend.target, name, step)
