"""Quantizes a model with another tool, as its manual says and with no tuning, for auto.py."""

import argparse
from pathlib import Path

import onnx
from onnxruntime import quantization

from auto import Feeds, samples


class Reader:
    def __init__(self, feeds: list[Feeds]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feeds | None:
        return next(self.feeds, None)


def with_onnxruntime(source: Path, feeds: list[Feeds] | None, result: Path) -> None:
    if feeds is None:
        quantization.quantize_dynamic(source, result)
    else:
        quantization.quantize_static(source, result, Reader(feeds), activation_type=quantization.QuantType.QUInt8)


def with_nncf(source: Path, feeds: list[Feeds], result: Path) -> None:
    # Only the other Python has it.
    import nncf

    model = onnx.load(source)
    # Scales for each channel need this opset.
    if any(opset.domain == "" and opset.version < 13 for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, 13)
    operators = [node.op_type for node in model.graph.node]
    is_transformer = operators.count("MatMul") > operators.count("Conv")
    model_type = nncf.ModelType.TRANSFORMER if is_transformer else None
    onnx.save(nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=model_type), result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=["dynamic", "static", "nncf"])
    for name in ("source", "calibration", "result"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    feeds = samples(args.calibration)
    # Both tools gain from this. Its symbolic shape inference gives up on many exports.
    quantization.quant_pre_process(args.source, args.result, skip_symbolic_shape=True)
    if args.tool == "nncf":
        with_nncf(args.result, feeds, args.result)
    else:
        with_onnxruntime(args.result, feeds if args.tool == "static" else None, args.result)


if __name__ == "__main__":
    main()
