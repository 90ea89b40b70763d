"""`qbuild inspect`, against onnx's own reading and against real builds."""

import json
from collections import Counter

import numpy as np
import pytest
from onnx import helper, numpy_helper

from support.graphs import case, constants, matrix, normal, op_types
from support.models import EXTERNAL, WIDTH, layers

BRANCHES = """
w = Constant()
h = MatMul(x, w)
y = If(flag) <then_branch = yes () => (M a) <float[64,64] w1> { a = MatMul(h, w1) },
              else_branch = no () => (M c) { c = Add(h, b) }>
"""
MODELS = {
    "layers": layers(),
    "branches": case(BRANCHES, flag=True).model,
    "embedding": case(
        "e = Gather(table, ids) y = MatMul(e, w)", "(int64[8] ids) => (M y)", ids=[0] * 8, table=normal(2000, 64)
    ).model,
    "gemm": case("y = Gemm(x, w)", "(M x) => (float[8,2048] y)", w=matrix(64, 2048)).model,
    "ragged": case("y = MatMul(x, w)", "(float[8,70] x) => (float[8,999] y)", w=matrix(70, 999)).model,
    "shared": case(
        "h = MatMul(x, w) y = MatMul(h, w)", "(float[8,400] x) => (float[8,400] y)", w=matrix(400, 400)
    ).model,
    "convolution": case("y = Conv(x, w)", "(float[1,64,8,8] x) => (float[1,256,6,6] y)", w=normal(256, 64, 3, 3)).model,
}
VARIANTS = """
models.model = "model.onnx"
steps.fp16 = { op = "fp16", output = "fp16" }
steps.int8 = { op = "int8-dynamic", output = "int8" }
steps.q4 = { op = "nbits", output = "q4" }
steps.q4f16 = { op = "fp16", from = "q4", output = "q4f16" }
steps.bnb4 = { op = "bnb4", output = "bnb4" }
""".replace('" }', '.onnx" }')


def inspect(project, *paths):
    return json.loads(project.run("inspect", *paths, "--json").stdout)


def differences(project, first, second, **layout):
    project.save(first, "a.onnx")
    project.save(second, "b.onnx", **layout)
    found = inspect(project, "a.onnx", "b.onnx")["differences"]
    return {(entry["kind"], entry["name"]): (entry["first"], entry["second"]) for entry in found}


@pytest.mark.parametrize("layout", [{}, EXTERNAL | {"convert_attribute": True}], ids=["one file", "data file"])
@pytest.mark.parametrize("name", ["branches", "embedding", "shared"])
def test_facts_agree_with_onnx(project, name, layout):
    model, tensors = MODELS[name], constants(MODELS[name])
    project.save(model, **layout)
    before = sorted(project.folder.iterdir())
    facts = inspect(project, "model.onnx")
    assert sorted(project.folder.iterdir()) == before
    assert (facts["bytes"], facts["data_files"]) == (sum(path.stat().st_size for path in before), len(before) - 1)
    assert (facts["ir_version"], facts["opsets"]) == (8, {"ai.onnx": 17})
    assert [port["name"] for port in facts["inputs"]] == [port.name for port in model.graph.input]
    assert {op: tally["count"] for op, tally in facts["ops"].items() if op != "Constant"} == Counter(
        op for op in op_types(model) if op != "Constant"
    )
    sizes = {tensor["name"]: tensor["bytes"] for tensor in facts["tensors"]}
    assert sizes == {name: array.nbytes for name, array in tensors.items()}
    assert list(sizes.values()) == sorted(sizes.values(), reverse=True)
    floats = [array.nbytes for array in tensors.values() if array.dtype == np.float32]
    assert facts["types"]["float32"] == {"count": len(floats), "bytes": sum(floats)}
    assert sum(tally["bytes"] for tally in facts["ops"].values()) == sum(sizes.values())


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"branches"}))
def test_forecast_is_within_two_percent_of_a_build(project, name):
    project.save(MODELS[name])
    project.recipe(VARIANTS)
    project.build()
    sizes = {path.stem: path.stat().st_size for path in project.out.glob("*.onnx")}
    assert inspect(project, "model.onnx")["variants"] == pytest.approx(sizes, rel=0.02)


def test_text_has_every_section_and_top_limits_them(project):
    model = layers(count=5)
    model.producer_name = "exporter"
    helper.set_model_props(model, {"licence": "MIT"})
    project.save(model)
    text = project.run("inspect", "model.onnx", "--top", "2").stdout
    rows = [line.split() for line in text.splitlines() if line]
    assert "IR 8, ai.onnx 17, made by exporter" in text and f"float32[batch, {WIDTH}]" in text
    assert ["licence", "MIT"] in rows and ["and", "3", "more"] in rows
    assert {"x", "y", "float32", "MatMul", "w1", "q4f16"} <= {row[0] for row in rows} and "w2" not in text


def test_control_characters_do_not_reach_the_terminal(project):
    model, odd = layers(), "a\x1b[2J\rb\x07\x9b\nforged"
    model.graph.initializer[0].name = model.graph.node[0].input[1] = model.producer_name = odd
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = odd
    helper.set_model_props(model, {odd: odd})
    project.save(model)
    project.save(layers(), "plain.onnx")
    for others in ([], ["plain.onnx"]):
        text = project.run("inspect", "model.onnx", *others).stdout
        assert "forged" in text and "\nforged" not in text and text.replace("\n", "").isprintable()
    assert inspect(project, "model.onnx")["metadata"] == {odd: odd}


@pytest.mark.parametrize(
    "content",
    [b"", b"plain text\n", layers().SerializeToString()[:100_000], None],
    ids=["empty", "text", "cut short", "absent"],
)
def test_bad_file(project, content):
    project.save(layers())
    if content is not None:
        (project.folder / "bad.onnx").write_bytes(content)
    for paths in (["bad.onnx"], ["model.onnx", "bad.onnx"]):
        done = project.run("inspect", *paths, status=1)
        assert done.stdout == "" and done.stderr.startswith("error:") and "bad.onnx" in done.stderr


def test_data_file_cut_short_or_absent(project):
    project.save(layers(), **EXTERNAL)
    data = project.write("model.weights", "short")
    assert "model.weights" in project.run("inspect", "model.onnx", status=1).stderr
    data.unlink()
    assert "model.weights" in project.run("inspect", "model.onnx", status=1).stderr


def test_identical_models(project):
    assert differences(project, MODELS["branches"], MODELS["branches"]) == {}
    assert "They have the same" in project.run("inspect", "a.onnx", "b.onnx").stdout


def test_how_values_are_stored_is_no_difference_in_them(project):
    typed = layers()
    tensor = typed.graph.initializer[0]
    tensor.float_data.extend(numpy_helper.to_array(tensor).ravel())
    tensor.ClearField("raw_data")
    assert differences(project, typed, layers(), **EXTERNAL).keys() == {("model", "bytes"), ("model", "data files")}


@pytest.mark.parametrize("place", [0, -1])
def test_one_changed_value(project, place):
    changed = type(MODELS["shared"]).FromString(MODELS["shared"].SerializeToString())
    values = constants(changed)["w"].copy()
    values[place, place] = np.nextafter(values[place, place], 1)
    changed.graph.initializer[0].raw_data = values.tobytes()
    assert differences(project, MODELS["shared"], changed) == {("tensor", "w"): ("float32[400, 400]", "other values")}
    assert "other values" in project.run("inspect", "a.onnx", "b.onnx").stdout


def test_other_structure(project):
    other = layers(count=3)
    other.opset_import[0].version = 18
    other.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    helper.set_model_props(other, {"author": "me"})
    found = differences(project, layers(), other)
    assert found["opset", "ai.onnx"] == ("17", "18") and found["metadata", "author"] == (None, "me")
    assert found["tensor", "w2"] == (None, f"float32[{WIDTH}, {WIDTH}]")
    assert {("input", "x"), ("operator", "MatMul")} <= found.keys()
    assert not {("output", "y"), ("tensor", "w0")} & found.keys()
