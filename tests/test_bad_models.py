"""A bad model gets a message that names the file and the cause."""

import gzip
import os
import struct

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.models import EXTERNAL, WIDTH, layers, model_of, run_in_one_gib, value, weight

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90387606\n"
RECIPE = '[vars]\nop = "nbits"\n[models]\nmodel = "in/bad.onnx"\n[steps.a]\nop = "{op}"\noutput = "a.onnx"'


@pytest.fixture
def project(project):
    project.recipe(RECIPE)
    (project.folder / "in").mkdir()
    return project


def refusal(project, content=None):
    if content is not None:
        (project.folder / "in/bad.onnx").write_bytes(content)
    done = run_in_one_gib(project)
    assert done.returncode == 1, done.stderr[:500]
    assert "in/bad.onnx" in done.stderr and "panicked" not in done.stderr, done.stderr[:500]
    assert not project.out.exists()
    return done.stderr


def field(number, content):
    length, header = len(content), [number << 3 | 2]
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + content


MISTAKES = {
    "is empty": b"",
    "Git LFS pointer": POINTER,
    "safetensors": struct.pack("<Q", 48) + b'{"w":{"dtype":"F32","shape":[1]}}'.ljust(52),
    "GGUF": b"GGUF\x03" + bytes(40),
    "HTML": b"\n<!DOCTYPE html><html><body>Not found</body></html>",
    "JSON": b'{"error": "Entry not found"}',
    "zip archive": b"PK\x03\x04" + bytes(40),
    "gzip": gzip.compress(b"model"),
    "not ONNX": bytes(4096),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_other_kind_of_file(project, cause):
    assert cause in refusal(project, MISTAKES[cause])


def test_model_cut_anywhere(project):
    whole = layers().SerializeToString()
    for length in [*range(1, 12), *range(100, len(whole), 30_000), *range(len(whole) - 10, len(whole))]:
        assert "cut short" in refusal(project, whole[:length]), length


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.remove, "is missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is cut short"),
        (lambda path: os.truncate(path, 0), "is cut short"),
        (lambda path: path.write_bytes(POINTER), "is a Git LFS pointer"),
        (lambda path: (path.unlink(), path.mkdir()), "is a folder"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "is not a regular file"),
        (lambda path: path.symlink_to(path.rename(path.parent.parent / "moved")), "is a link to"),
    ],
)
def test_bad_data_file(project, damage, cause):
    project.save(layers(), "in/bad.onnx", **EXTERNAL)
    damage(project.folder / "in/model.weights")
    assert f"in/model.weights {cause}" in refusal(project)


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("location", "../outside", "outside the model's folder"),
        ("location", "sub/../../outside", "outside the model's folder"),
        ("location", "{folder}/outside", "outside the model's folder"),
        ("location", "up/outside", "outside the model's folder"),
        ("location", "", "names no file"),
        ("offset", "-1", "its offset is `-1`"),
        ("offset", str(2**64 - 1), "cut short"),
        ("length", str(2**62), "takes 147456 bytes"),
    ],
)
def test_bad_external_reference(project, key, text, cause):
    model = onnx.load(project.save(layers(), "in/bad.onnx", **EXTERNAL), load_external_data=False)
    (project.folder / "outside").write_bytes(bytes(8 * WIDTH * WIDTH))
    (project.folder / "in/up").symlink_to("..")
    (entry,) = (entry for entry in model.graph.initializer[1].external_data if entry.key == key)
    entry.value = text.format(folder=project.folder)
    stderr = refusal(project, model.SerializeToString())
    assert cause in stderr and "`w1`" in stderr


@pytest.mark.parametrize("dims", [[WIDTH, WIDTH + 1], [], [2**40], [2**62, 4], [2**32, 2**32], [-WIDTH, -WIDTH]])
def test_dimensions_that_disagree_with_the_bytes(project, dims):
    model = layers()
    model.graph.initializer[1].dims[:] = dims
    stderr = refusal(project, model.SerializeToString())
    assert "`w1`" in stderr and str(dims) in stderr


@pytest.mark.parametrize("op", ["nbits", "int8-dynamic", "int8-weights", "bnb4"])
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_weight_that_is_not_finite(project, op, number):
    model = layers()
    values = numpy_helper.to_array(model.graph.initializer[1]).copy()
    values[-1, -1] = number
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(values, "w1"))
    project.save(model, "in/bad.onnx")
    stderr = project.build(f"--set=op={op}", status=1).stderr
    assert "`w1`" in stderr and "NaN" in stderr and "model:a failed" in stderr
    assert not project.out.exists()


def relu(source, target):
    return helper.make_node("Relu", [source], [target])


def with_nodes(nodes):
    return model_of(nodes, [value("x", [1])], [value("y", [1])])


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([relu("b", "a"), relu("a", "b"), relu("a", "y")], "cycle"),
        ([relu("y", "y")], "cycle"),
        ([relu("absent", "y")], "it reads `absent`, which nothing produces"),
        ([relu("x", "a")], "nothing produces the graph output `y`"),
        ([relu("x", "y"), relu("x", "y")], "`y` is defined twice"),
    ],
)
def test_bad_graph(project, nodes, cause):
    assert cause in refusal(project, with_nodes(nodes).SerializeToString())


def test_unknown_field_is_refused_not_dropped(project):
    assert "unknown field 15" in refusal(project, layers().SerializeToString() + field(15, b"news"))


def test_subgraphs_nested_too_deep(project):
    graph = b""
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    assert "limit of 100 messages" in refusal(project, field(7, graph))


def test_too_many_nodes(project):
    assert "more than 10000000 nodes" in refusal(project, field(7, field(1, b"") * 10_000_001))


def test_declared_size_beyond_the_file(project):
    assert "cut short" in refusal(project, b"\x3a" + b"\xff" * 8 + b"\x7f")


def test_graph_too_large(project):
    # A doc_string of 2 GiB, in a sparse file.
    path = project.folder / "in/bad.onnx"
    path.write_bytes(b"\x32\x80\x80\x80\x80\x08")
    os.truncate(path, 6 + (1 << 31))
    assert "more than 1 GiB" in refusal(project)


def calling(bodies):
    """A model that calls f0, where each body is the nodes of one function from x to y."""
    model = with_nodes([call(0, "x", "y")])
    model.opset_import.append(helper.make_opsetid("local", 1))
    for index, nodes in enumerate(bodies):
        model.functions.append(helper.make_function("local", f"f{index}", ["x"], ["y"], nodes, model.opset_import))
    return model.SerializeToString()


def call(index, source, target):
    return helper.make_node(f"f{index}", [source], [target], domain="local")


def test_functions_that_call_each_other(project):
    assert "cycle" in refusal(project, calling([[call(1, "x", "y")], [call(0, "x", "y")]]))


@pytest.mark.parametrize("with_constant", [False, True])
def test_functions_that_multiply(project, with_constant):
    doubling = [[call(index + 1, "x", "half"), call(index + 1, "half", "y")] for index in range(40)]
    constant = [helper.make_node("Constant", [], ["c"], value=weight("c", 2000))] * with_constant
    assert "its functions expand to more than" in refusal(project, calling([*doubling, [*constant, relu("x", "y")]]))


def test_long_chain_of_nodes_in_reverse_order_is_fine(project):
    names = ["x", *map(str, range(30_000)), "y"]
    project.save(with_nodes([relu(*names[i : i + 2]) for i in reversed(range(len(names) - 1))]), "in/bad.onnx")
    project.build()
    onnx.checker.check_model(project.out / "a.onnx")


def test_names_cannot_steer_the_terminal(project):
    model = layers()
    model.graph.initializer.append(TensorProto(name="\x1b[2J", data_type=TensorProto.FLOAT, dims=[1]))
    stderr = refusal(project, model.SerializeToString())
    assert "[2J" in stderr and "\x1b" not in stderr
