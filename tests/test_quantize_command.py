"""`qbuild quantize`, which takes the flags of `optimum-cli onnxruntime quantize`."""

import json

import onnx
import pytest
from onnx import TensorProto

from support.models import WIDTH, differing, files, layers


@pytest.fixture
def project(project):
    project.save(layers(), "in/model.onnx")
    return project


def quantize(project, *arguments, output="done", status=0):
    return project.run("quantize", "--onnx_model", "in", "-o", output, *arguments, status=status)


def config(project):
    return json.loads((project.folder / "done/ort_config.json").read_text())


def edited_config(project, top=(), **changes):
    quantize(project, "--arm64")
    edited = config(project) | dict(top)
    edited["quantization"] |= changes
    return project.write("edited.json", json.dumps(edited))


def result(project):
    return onnx.load(project.folder / "done/model_quantized.onnx").graph


def test_names_and_companions(project):
    project.save(layers(seed=1), "in/de{co}der v1.2.onnx")
    project.save(layers(), "in/nested/skipped.onnx")
    for name in ("config.json", "tokenizer.json", "README.md", "._model.onnx"):
        project.write(f"in/{name}", "{}")
    quantize(project, "--avx2")
    models = {"model_quantized.onnx", "de{co}der v1.2_quantized.onnx"}
    assert files(project.folder / "done").keys() == models | {"config.json", "tokenizer.json", "ort_config.json"}


@pytest.mark.parametrize("preset", ["--arm64", "--avx2", "--avx512", "--avx512_vnni", "--ppc64le"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_preset(project, preset, per_channel):
    quantize(project, preset, *["--per_channel"] * per_channel)
    name, element = ("QUInt8", TensorProto.UINT8) if preset == "--avx2" else ("QInt8", TensorProto.INT8)
    stated = config(project)["quantization"]
    assert (stated["weights_dtype"], stated["per_channel"], stated["is_static"]) == (name, per_channel, False)
    tensors = {tensor.name: tensor for tensor in result(project).initializer}
    assert tensors["w0_quantized"].data_type == element
    assert onnx.numpy_helper.to_array(tensors["w0_scale"]).size == (WIDTH if per_channel else 1)


@pytest.mark.parametrize("path", ["done", "done/ort_config.json"])
def test_its_own_config_gives_the_same_files_from_the_cache(project, path):
    quantize(project, "--avx2", "--per_channel")
    report = json.loads(quantize(project, "-c", path, "--json", output="again").stdout)
    assert [step["status"] for step in report["steps"]] == ["cached"]
    assert differing(files(project.folder / "again"), files(project.folder / "done")) == []


@pytest.mark.parametrize("changes", [{"nodes_to_exclude": ["layer0", "absent"]}, {"nodes_to_quantize": ["layer1"]}])
def test_config_selects_nodes(project, changes):
    quantize(project, "-c", edited_config(project, **changes))
    assert [node.op_type for node in result(project).node if "MatMul" in node.op_type] == ["MatMul", "MatMulInteger"]
    assert config(project)["quantization"].items() >= changes.items()


def test_config_asks_for_external_data(project):
    quantize(project, "-c", edited_config(project, {"use_external_data_format": True}))
    assert "model_quantized.onnx.data" in files(project.folder / "done")
    onnx.checker.check_model(project.folder / "done/model_quantized.onnx")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_static": True}, "static quantization needs sample data"),
        ({"weights_dtype": "QInt4"}, "`weights_dtype` must be QInt8 or QUInt8"),
        ({"activations_dtype": "QInt8"}, "asymmetric QUInt8 activations"),
        ({"per_channel": "yes"}, "quantization.per_channel"),
        ({"operators_to_quantize": ["Relu"]}, "`operators_to_quantize` has none of"),
    ],
)
def test_bad_config(project, changes, message):
    assert message in quantize(project, "-c", edited_config(project, **changes), output="other", status=2).stderr
    assert not (project.folder / "other").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--onnx_model in -o done --tensorrt", "TensorRT needs static quantization"),
        ("--onnx_model in -o done", "required arguments"),
        ("--onnx_model in -o done --avx2 --arm64", "cannot be used with"),
        ("--onnx_model in -o ./in/ --avx2", "must be different from the folder of the models"),
        ("--onnx_model in/model.onnx -o done --avx2", "takes a folder"),
        ("--onnx_model . -o done --avx2", "has no .onnx file"),
        ("--onnx_model in -o done -c absent.json", "absent.json"),
    ],
)
def test_refusal(project, arguments, message):
    assert message in project.run("quantize", *arguments.split(), status=2).stderr
    assert list(files(project.folder)) == ["in/model.onnx"]
