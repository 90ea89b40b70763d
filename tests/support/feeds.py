"""Asks `qbuild samples` what a model with certain inputs would be fed."""

import numpy as np
import onnx

from support.calibration import one_step
from support.models import model_of


def model_with(inputs):
    """`inputs` is in onnx's text form, as in `float[b,3,h,w] pixels, int64[b] length`."""
    declared = onnx.parser.parse_graph(f"main ({inputs}) => () {{}}").input
    shape = onnx.helper.make_node("Shape", [declared[0].name], ["shape"])
    return model_of([shape], declared, [onnx.helper.make_tensor_value_info("shape", onnx.TensorProto.INT64, ["rank"])])


def read_feeds(folder):
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def prepare(project, inputs, data):
    project.save(model_with(inputs))
    one_step(project, op="copy", verify={"data": data})


def feeds_of(project, inputs, data):
    prepare(project, inputs, data)
    project.run("samples", "recipe.toml", "s", "-o", "feeds")
    return read_feeds(project.folder / "feeds")


def refusal_of(project, inputs, data, status=1, folder="feeds"):
    prepare(project, inputs, data)
    stderr = project.run("samples", "recipe.toml", "s", "-o", folder, status=status).stderr
    assert not list(project.folder.glob(f"{folder}/*.npz"))
    return stderr
