"""The shipped recipe on a real export from the hub."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from support.judge import assert_close, assert_same_tensors, interface, run, run_in_true_fp16
from support.project import ROOT, Project

IDS = np.array([[101, 1996, 4937, 2938, 2006, 1996, 13523, 102], [101, 7592, 2088, 102, 0, 0, 0, 0]])
FEEDS = {"input_ids": IDS, "attention_mask": (IDS > 0).astype(np.int64), "token_type_ids": np.zeros_like(IDS)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("minilm"))
    project.build("--out", "out", recipe=ROOT / "recipes/minilm.toml")
    return project.folder / "out/onnx"


def test_q4_tensors_equal_onnx_runtimes(folder):
    quantizer = MatMulNBitsQuantizer(onnx.load(folder / "model.onnx"), block_size=32, is_symmetric=True)
    quantizer.process()
    assert_same_tensors(quantizer.model.model, onnx.load(folder / "model_q4.onnx"), ("_Q4", "_scales"))


@pytest.mark.parametrize(("name", "weight_type"), [("int8", QuantType.QInt8), ("uint8", QuantType.QUInt8)])
def test_dynamic_tensors_equal_onnx_runtimes(folder, tmp_path, name, weight_type):
    reference, result = tmp_path / "reference.onnx", folder / f"model_{name}.onnx"
    quantize_dynamic(folder / "model.onnx", reference, weight_type=weight_type)
    assert_same_tensors(onnx.load(reference), onnx.load(result), ("_quantized", "_scale", "_zero_point"))
    assert_close(run(reference, FEEDS), run(result, FEEDS), 1e-5)


def test_fp16_agrees_with_fp32_at_half_the_size(folder):
    source, result = folder / "model.onnx", folder / "model_fp16.onnx"
    onnx.checker.check_model(result, full_check=True)
    assert interface(onnx.load(result)) == interface(onnx.load(source))
    expected = run(source, FEEDS)
    assert_close(expected, run(result, FEEDS), 0.005)
    assert_close(expected, run_in_true_fp16(onnx.load(result), FEEDS), 0.01)
    assert result.stat().st_size < 0.505 * source.stat().st_size


def test_q4f16_agrees_with_q4_and_fp32(folder):
    onnx.checker.check_model(folder / "model_q4f16.onnx", full_check=True)
    actual = run(folder / "model_q4f16.onnx", FEEDS)
    assert_close(run(folder / "model_q4.onnx", FEEDS), actual, 0.01)
    assert_close(run(folder / "model.onnx", FEEDS), actual, 0.35)
