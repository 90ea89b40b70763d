"""The same work with ONNX Runtime's Python tools, by their fastest route to files that load.

python_tools.py parakeet SOURCE OUT
python_tools.py nbits|fp16|int8-dynamic|int8-weights|bnb4|metadata MODEL RESULT
python_tools.py int8-static MODEL RESULT SAMPLES.npz
"""

import logging
import math
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

RECIPE = Path(__file__).parents[1] / "recipes/parakeet.toml"


class Samples:
    def __init__(self, path: Path) -> None:
        arrays = dict(np.load(path))
        self.feeds = (
            dict(zip(arrays, (row[None] for row in rows), strict=True)) for rows in zip(*arrays.values(), strict=True)
        )

    def get_next(self) -> object:
        return next(self.feeds, None)


def four_bits(source: Path) -> onnx.ModelProto:
    quantizer = MatMulNBitsQuantizer(onnx.load(source), bits=4, block_size=32, is_symmetric=True)
    quantizer.process()
    model: onnx.ModelProto = quantizer.model.model
    return model


def halved(model: onnx.ModelProto) -> onnx.ModelProto:
    result: onnx.ModelProto = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    return result


def weights_only(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime has no tool for this, so it is plain numpy, for MatMul weights."""
    graph = model.graph
    operands = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in operands and len(tensor.dims) == 2]:
        name, values = tensor.name, onnx.numpy_helper.to_array(tensor)
        scales = np.abs(values).max(axis=0).clip(min=1e-10) / 127
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.rint(values / scales).astype(np.int8), f"{name}.codes"))
        graph.initializer.append(onnx.numpy_helper.from_array(scales, f"{name}.scales"))
        graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", [tensor.name, f"{name}.scales"], [name]))
    return model


def parakeet(source: Path, out: Path) -> None:
    metadata = {key: str(value) for key, value in tomllib.loads(RECIPE.read_text())["vars"]["metadata"].items()}
    out.mkdir(parents=True)
    shutil.copy(source / "tokens.txt", out)

    def write(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
        if name.startswith("encoder"):
            onnx.helper.set_model_props(model, metadata)
        onnx.save(model, out / name)
        return model

    for part in ("encoder", "decoder", "joiner"):
        path, int8 = source / f"{part}.onnx", out / f"{part}.int8.onnx"
        write(halved(write(four_bits(path), f"{part}.q4.onnx")), f"{part}.q4f16.onnx")
        write(halved(onnx.load(path)), f"{part}.fp16.onnx")
        weight_type = quantization.QuantType["QUInt8" if part == "encoder" else "QInt8"]
        quantization.quantize_dynamic(path, int8, weight_type=weight_type)
        if part == "encoder":
            write(onnx.load(int8), int8.name)


def main(job: str, source: Path, result: Path, *samples: Path) -> None:
    logging.disable()
    result.parent.mkdir(exist_ok=True)
    match job:
        case "parakeet":
            parakeet(source, result)
        case "nbits":
            onnx.save(four_bits(source), result)
        case "fp16":
            onnx.save(halved(onnx.load(source)), result)
        case "int8-dynamic":
            quantization.quantize_dynamic(source, result)
        case "int8-weights":
            onnx.save(weights_only(onnx.load(source)), result)
        case "bnb4":
            quantizer = MatMulBnb4Quantizer(onnx.load(source), quant_type=MatMulBnb4Quantizer.NF4, block_size=64)
            quantizer.process()
            onnx.save(quantizer.model.model, result)
        case "metadata":
            model = onnx.load(source)
            onnx.helper.set_model_props(model, {"comment": "timed"})
            is_large = sum(math.prod(tensor.dims) for tensor in model.graph.initializer) * 4 > 2**31
            onnx.save(model, result, save_as_external_data=is_large)
        case _:
            quantization.quantize_static(
                source, result, Samples(*samples), activation_type=quantization.QuantType.QUInt8
            )


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
