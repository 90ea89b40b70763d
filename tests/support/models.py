"""Small models, a recipe over them, and ways to compare the folders that builds leave."""

import os
import resource
import shutil
import subprocess
import sys
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from support.project import QBUILD, Project

WIDTH = 192  # Even at four bits, a weight is too large to stay inside the cached graph.
RECORD = ".cache/huggingface/qbuild"
EXTERNAL = {"save_as_external_data": True, "location": "model.weights"}

RECIPE = """
[vars]
source = "model.onnx"
block_size = 32
author = "me"
external = false
chunk = "2 GB"

[models]
model = "{source}"

[steps.q4]
op = "nbits"
block_size = "{block_size}"
output = "{model}.q4.onnx"
external_data = "{external}"
chunk_size = "{chunk}"

[steps.q4f16]
op = "fp16"
from = "q4"
output = "{model}.q4f16.onnx"
external_data = "{external}"

[steps.quantized]
op = "int8-dynamic"

[steps.int8]
op = "metadata"
from = "quantized"
set = { author = "{author}" }
output = "{model}.int8.onnx"
external_data = "{external}"
"""
STEPS = {"model:q4", "model:q4f16", "model:quantized", "model:int8"}


def value(name, shape, element=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, shape)


def weight(name, *shape, seed=0):
    return numpy_helper.from_array(np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32), name)


def model_of(nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(nodes, "graph", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def layers(seed=0, count=2):
    """x, through the MatMuls layer0, layer1... with the weights w0, w1..., to y."""
    names = ["x", *(f"h{i}" for i in range(1, count)), "y"]
    nodes = [helper.make_node("MatMul", [names[i], f"w{i}"], [names[i + 1]], f"layer{i}") for i in range(count)]
    weights = [weight(f"w{i}", WIDTH, WIDTH, seed=[seed, i]) for i in range(count)]
    return model_of(nodes, [value("x", ["batch", WIDTH])], [value("y", ["batch", WIDTH])], weights)


def files(folder):
    """The content of every file under a folder, by relative name, without an output folder's own record."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.parent.match(RECORD)]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def differing(left, right):
    """Names only, because a failed comparison of the bytes themselves is unreadable."""
    return sorted(name for name in left.keys() | right.keys() if left.get(name) != right.get(name))


def clean_build(project, *arguments):
    """What the same command writes with no cache and no earlier output."""
    folder = project.folder / "clean"
    project.run("recipe.toml", "--cache", folder / "cache", "-o", folder / "out", *arguments)
    result = files(folder / "out")
    shutil.rmtree(folder)
    return result


def assert_like_clean_build(project, *arguments):
    assert differing(files(project.out), clean_build(project, *arguments)) == []


def blobs(project):
    return sorted(project.cache.glob("v1/blobs/*/*"))


def records(project):
    shelves = ["actions", "sources", "outputs", "history"]
    return sorted(path for shelf in shelves for path in project.cache.glob(f"v1/{shelf}/*"))


def edit_in_place(path):
    """Changes some weights in the middle of a file, and keeps its size, inode and modification time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size * 3 // 4)
        old = file.read(64)
        # However these bytes align, they are finite floats.
        file.write((b"\x3e" if old[:2] != b"\x3e\x3e" else b"\x3d") * len(old))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def aged_projects(root, count):
    """Projects whose sources are old enough for qbuild to trust their stamps. One wait serves them all."""
    projects = [Project(root / str(index)) for index in range(count)]
    for project in projects:
        project.recipe(RECIPE)
        project.save(layers(), **EXTERNAL)
    time.sleep(2.1)
    return projects


def run_in_one_gib(project):
    """Builds with little memory, so that a refusal which comes after the allocation shows as a crash."""

    def limit():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # Only Linux counts mapped memory against this limit. Elsewhere the tests check the refusal alone.
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    options = {"cwd": project.folder, "env": project.env, "capture_output": True, "text": True, "timeout": 60}
    return subprocess.run([QBUILD, "recipe.toml", "-j1"], preexec_fn=limit, **options)
