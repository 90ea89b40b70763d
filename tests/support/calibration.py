"""Sample data for the steps that run a model."""

import json

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

from support.graphs import constants, nodes, normal
from support.judge import Batch, toml
from support.models import WIDTH, layers

STATIC = {"op": "int8-static", "calibration": "samples/{model}"}


def save_feeds(folder, feeds):
    folder.mkdir(parents=True, exist_ok=True)
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index}.npz", **feed)


def calibrated(folder, cases, steps, samples=lambda case: [case.feeds]):
    """A batch whose steps find each case's samples in samples/MODEL."""
    for name, source in cases.items():
        save_feeds(folder / "samples" / name, samples(source))
    return Batch(folder, cases, steps)


def one_step(project, **keys):
    """Writes a recipe that turns model.onnx into result.onnx, in a step called `s`."""
    lines = [f"{key} = {toml(value)}" for key, value in ({"output": "result.onnx"} | keys).items()]
    return project.recipe("\n".join(['models = {model = "model.onnx"}', "[steps.s]", *lines, ""]))


def two_layers(project, count=8):
    """Saves a model, with calibration.npz and held_out.npz. Returns the model and the held-out samples."""
    model, held_out = layers(), normal(count, WIDTH, seed=2)
    project.save(model)
    np.savez(project.folder / "calibration.npz", x=normal(count, WIDTH, seed=1))
    np.savez(project.folder / "held_out.npz", x=held_out)
    return model, held_out


def verdict(build):
    (step,) = build.report["steps"]
    assert "verify" in step, json.dumps(step)
    return step["verify"]


class Reader(CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def reference(source, feeds, target, **options):
    defaults = {"quant_format": QuantFormat.QDQ, "activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}
    quantize_static(source, target, Reader(feeds), **defaults | options)
    return onnx.load(target)


def quantized_operands(model):
    """Each operator with the codes, scale and zero point of its inputs and outputs, whatever these are called."""
    stored, producers = constants(model), {name: node for node in nodes(model) for name in node.output}
    quantizers = {node.input[0]: node for node in nodes(model) if node.op_type == "QuantizeLinear"}

    def numbers(node):
        arrays = [stored[name] for name in node.input if name in stored] if node else []
        return [(str(array.dtype), array.ravel().tolist()) for array in arrays]

    def before(name):
        node = producers.get(name)
        return numbers(node) if node and node.op_type == "DequantizeLinear" else []

    operators = [node for node in nodes(model) if not node.op_type.lower().endswith("quantizelinear")]
    return {
        node.name: {f"input {index}": before(name) for index, name in enumerate(node.input)}
        | {f"output {index}": numbers(quantizers.get(name)) for index, name in enumerate(node.output)}
        for node in operators
    }


def calibrated_cases(folder, cases, steps):
    """`cases` has each name's source, and the feeds that calibrate it."""
    samples = {id(source): feeds for source, feeds in cases.values()}
    sources = {name: source for name, (source, _) in cases.items()}
    return calibrated(folder, sources, steps, lambda source: samples[id(source)])
