"""Codes, scales and zero points equal those of ONNX Runtime's quantizers, to the byte."""

import copy
import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from support.graphs import case, constants, matrix, nodes, normal, op_types
from support.judge import Batch, assert_close, assert_same_tensors, run, tensor_bytes


def products(weights):
    """One MatMul for each weight, side by side."""
    graph = helper.make_graph([], "products", [], [])
    for name, weight in weights.items():
        element = helper.np_dtype_to_tensor_dtype(weight.dtype)
        graph.input.append(helper.make_tensor_value_info(f"x_{name}", element, [1, weight.shape[0]]))
        graph.output.append(helper.make_tensor_value_info(f"y_{name}", element, [1, weight.shape[1]]))
        graph.node.append(helper.make_node("MatMul", [f"x_{name}", name], [f"y_{name}"], f"times_{name}"))
        graph.initializer.append(numpy_helper.from_array(weight, name))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def awkward_weights():
    # Ragged and odd heights, heights one past a pair of blocks, and odd numbers of blocks.
    heights = [1, 2, 15, 17, 33, 47, 48, 65, 96, 129, 255, 257, 513, 768]
    weights = {f"k{rows}": normal(rows, columns) for rows, columns in zip(heights, itertools.cycle([37, 1, 8, 19]))}
    zeros = normal(512, 21)
    zeros[:256, :7], zeros[256:, 3:12] = 0.0, -0.0
    signed_zeros = np.copysign(np.float32(0), normal(300, 19))
    # Every quotient is a whole or a half number, and the two extremes are equally large.
    ties = np.clip(np.round(normal(256, 17, scale=9)) / 2, -8, 8)
    ties[::16], ties[5::16, ::2], ties[5::16, 1::2] = -8, 8, 7
    byte_ties = np.clip(np.round(normal(256, 17, scale=90)) / 2, -127, 127)
    byte_ties[::16], byte_ties[5::16, ::2], byte_ties[5::16, 1::2] = -127, 127, 128
    return weights | {
        "zeros": zeros,
        "all_zero": np.zeros((40, 9), np.float32),
        "signed_zeros": signed_zeros,
        "ties": ties,
        "flipped_ties": -ties,
        "byte_ties": byte_ties,
        "positive": np.abs(normal(70, 11)) + 1,
        "negative": -np.abs(normal(70, 11)) - 1,
        "constant": np.full((64, 9), 0.3, np.float32),
        "spread": normal(128, 40) * np.logspace(-9, 4, 40, dtype=np.float32),
    }


WEIGHTS = awkward_weights()
MODELS = {
    "fp32": products(WEIGHTS),
    "extreme": products(
        {"w": normal(64, 76) * np.logspace(-38, 37, 76, dtype=np.float32), "faint": normal(33, 9) * 1e-42}
    ),
    "fp16": products({name: weight.astype(np.float16) for name, weight in WEIGHTS.items()}),
    "bf16": products({name: weight.astype(ml_dtypes.bfloat16) for name, weight in WEIGHTS.items()}),
}
BLOCKS = [16, 32, 64, 128, 256]
NBITS = {
    f"q{bits}_{block}_{symmetric}": {"op": "nbits", "bits": bits, "block_size": block, "symmetric": symmetric}
    for bits, block, symmetric in itertools.product([4, 8], BLOCKS, [True, False])
}
BNB4 = {
    f"{kind}_{block}": {"op": "bnb4", "quant_type": kind, "block_size": block}
    for kind, block in itertools.product(["nf4", "fp4"], BLOCKS)
}
DYNAMIC = {
    f"{kind}_{symmetric}_{channels}_{reduced}": {
        "op": "int8-dynamic",
        "weight_type": kind,
        "symmetric": symmetric,
        "per_channel": channels,
        "reduce_range": reduced,
    }
    for kind, symmetric in [("int8", True), ("uint8", False), ("uint8", True)]
    for channels, reduced in itertools.product([False, True], repeat=2)
}
SUFFIXES = ("_Q4", "_Q8", "_scales", "_zero_points", "_Bnb4", "_absmax", "_quantized", "_scale", "_zero_point")


def by_onnx_runtime(model, step, folder):
    model = copy.deepcopy(model)
    if step["op"] == "int8-dynamic":
        quantize_dynamic(
            model,
            folder / "reference.onnx",
            weight_type=QuantType.QInt8 if step["weight_type"] == "int8" else QuantType.QUInt8,
            per_channel=step["per_channel"],
            reduce_range=step["reduce_range"],
            extra_options={"WeightSymmetric": step["symmetric"], "DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        return onnx.load(folder / "reference.onnx")
    if step["op"] == "bnb4":
        quantizer = MatMulBnb4Quantizer(model, ["fp4", "nf4"].index(step["quant_type"]), step["block_size"])
    else:
        options = {"block_size": step["block_size"], "accuracy_level": step.get("accuracy_level")}
        quantizer = MatMulNBitsQuantizer(model, bits=step["bits"], is_symmetric=step["symmetric"], **options)
    quantizer.process()
    return quantizer.model.model


def outline(model):
    return {node.name: (node.op_type, node.input, {a.name: a.i for a in node.attribute}) for node in nodes(model)}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    levels = {f"level{level}": NBITS["q4_32_True"] | {"accuracy_level": level} for level in (0, 4)}
    steps = NBITS | BNB4 | DYNAMIC | levels
    return Batch(tmp_path_factory.mktemp("parity"), MODELS, steps), steps


@pytest.mark.parametrize(
    ("model", "step"),
    [
        *itertools.product(MODELS, NBITS),
        *itertools.product(["fp32", "fp16", "extreme"], BNB4),
        ("fp32", "level0"),
        ("fp32", "level4"),
    ],
)
def test_blockwise_weights_and_nodes(batch, tmp_path, model, step):
    results, steps = batch
    reference, result = by_onnx_runtime(MODELS[model], steps[step], tmp_path), results.load(model, step)
    assert_same_tensors(reference, result, SUFFIXES)
    assert outline(result) == outline(reference)


@pytest.mark.parametrize("model", ["fp32", "extreme"])
@pytest.mark.parametrize("step", DYNAMIC)
def test_dynamic_matmul_weights_and_nodes(batch, tmp_path, model, step):
    reference, result = by_onnx_runtime(MODELS[model], DYNAMIC[step], tmp_path), batch[0].load(model, step)
    assert_same_tensors(reference, result, SUFFIXES)
    assert outline(result) == outline(reference)


def test_weights_of_many_pieces(tmp_path):
    model = products({"square": normal(2083, 2111), "wide": normal(35, 40001), "tall": normal(70001, 17)})
    names = ["q4_32_False", "q8_128_True", "nf4_64", "uint8_False_False_False"]
    steps = {name: (NBITS | BNB4 | DYNAMIC)[name] for name in names}
    batch = Batch(tmp_path, {"m": model}, steps)
    for name, step in steps.items():
        assert_same_tensors(by_onnx_runtime(model, step, tmp_path), batch.load("m", name), SUFFIXES)


def test_a_transposed_weight_of_many_pieces(tmp_path):
    weight = normal(2083, 2111)
    turned = case("v = Transpose(w) y = MatMul(x, v)", "(float[1,2083] x) => (float[1,2111] y)", w=weight.T.copy())
    names = ["q4_32_False", "fp4_16", "int8_True_True_False"]
    steps = {name: (NBITS | BNB4 | DYNAMIC)[name] for name in names}
    batch = Batch(tmp_path, {"m": turned}, steps)
    for name, step in steps.items():
        reference = by_onnx_runtime(products({"w_Transposed": weight}), step, tmp_path)
        assert_same_tensors(reference, batch.load("m", name), SUFFIXES)


def recurrent(direction, count):
    return case(
        f'[cell] y = LSTM<hidden_size=12, direction="{direction}">(x, w, r, b)',
        f"(float[5,2,21] x) => (float[5,{count},2,12] y)",
        w=normal(count, 48, 21, scale=0.2) * np.float32([1, 3])[:count, None, None],
        r=normal(count, 48, 12, scale=0.2),
        b=normal(count, 96),
    )


IDS = np.int32([[3, 1, 4, 1, 5]])
LAYERS = {
    "gemm": case("[one] h = Gemm(x, w1, b) [two] y = Gemm<transB=1>(h, w2, b)"),
    "conv": case(
        "[conv] y = Conv<group=2>(x, w, b)",
        "(float[1,6,5,5] x) => (float[1,8,3,3] y)",
        w=normal(8, 3, 3, 3),
        b=normal(8),
    ),
    "gather": case(
        "[pick] e = Gather(w1, ids) [mix] y = MatMul(e, w2)", "(int32[1,5] ids) => (float[1,5,64] y)", ids=IDS
    ),
    "lstm_forward": recurrent("forward", 1),
    "lstm_both": recurrent("bidirectional", 2),
    "attention": case(
        "[attend] y = com.microsoft.Attention<num_heads=4>(x, w, b)",
        "(float[1,5,64] x) => (float[1,5,64] y)",
        w=matrix(64, 192),
        b=normal(192),
    ),
    "embed_layer_norm": case(
        "[embed] y, n = com.microsoft.EmbedLayerNormalization<epsilon=1e-5>(ids, kinds, w1, w2, w3, b1, b2, keep)",
        "(int32[1,5] ids, int32[1,5] kinds, int32[1,5] keep) => (float[1,5,64] y, int32[1] n)",
        ids=IDS,
        kinds=IDS % 2,
        keep=np.ones_like(IDS),
    ),
}


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("layers"), LAYERS, DYNAMIC)


@pytest.mark.parametrize("step", DYNAMIC)
@pytest.mark.parametrize("name", LAYERS)
def test_dynamic_layers(layers, tmp_path, name, step):
    source, options = LAYERS[name], DYNAMIC[step]
    if name.startswith("lstm") and options["per_channel"]:
        # ONNX Runtime cannot run what its own quantizer writes for asymmetric channels.
        options = options | {"symmetric": True}
    reference, result = by_onnx_runtime(source.model, options, tmp_path), layers.load(name, step)
    assert_same_tensors(reference, result, SUFFIXES)
    assert sorted(op_types(result)) == sorted(op_types(reference))
    assert_close(run(reference, source.feeds), run(result, source.feeds), 1e-6)


def test_int8_weights_follow_their_formula(tmp_path):
    weights = WEIGHTS | {"large": normal(2083, 2111)}
    layered = case(
        "y = Conv(x, kernel) z = Gemm<transB=1>(a, turned)",
        "(float[1,5,3,3] x, float[1,33] a) => (float[1,7,1,1] y, float[1,9] z)",
        kernel=normal(7, 5, 3, 3),
        turned=normal(9, 33),
    )
    models = {"columns": products(weights), "rows": layered.model}
    batch = Batch(tmp_path, models, {"all": {"op": "int8-weights", "min_elements": 1}, "big": {"op": "int8-weights"}})
    for model, axis in [("columns", 1), ("rows", 0)]:
        actual = tensor_bytes(batch.load(model, "all"))
        for name, weight in constants(models[model]).items():
            others = tuple(index for index in range(weight.ndim) if index != axis)
            scale = (np.abs(weight).max(others, keepdims=True) / np.float32(127)).clip(min=np.float32(1e-12))
            codes = np.rint(weight / scale).astype(np.int8)
            assert actual[f"{name}_q"] == ("int8", weight.shape, codes.tobytes()), name
            assert actual[f"{name}_scale"] == ("float32", (scale.size,), scale.tobytes()), name
            assert actual[f"{name}_zp"] == ("int8", (scale.size,), bytes(scale.size)), name
    quantized = {name[:-2] for name in constants(batch.load("columns", "big")) if name.endswith("_q")}
    assert quantized == {name for name, weight in weights.items() if weight.size >= 4096}


def test_fp16_rounds_as_numpy_does(tmp_path):
    halves = np.arange(0x7400, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    edges = np.stack([halves[1:], ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(1e9))])
    weights = WEIGHTS | {"edges": np.concatenate([edges, -edges]), "large": normal(2083, 1111), "spread": normal(9, 9)}
    actual = tensor_bytes(Batch(tmp_path, {"m": products(weights)}, {"fp16": {"op": "fp16"}}).load("m", "fp16"))
    different = [name for name, weight in weights.items() if actual[name][2] != weight.astype(np.float16).tobytes()]
    assert not different


def test_metadata_is_spelled_as_python_does(tmp_path):
    values = [
        *[0, -7, 2**63 - 1, True, False, "", "plain", "naïve 层", "two\nlines"],
        *[1.0, -0.0, 0.1, 1e-4, 1e-5, 1.5e-7, 1e15, 1e16, 1.2345678901234568e17, 1e100, 5e-324],
        *[[], [1, 2.0, True], ["a", "it's", 'say "so"', "'\"", "\\\t\n", "é\u00a0\u200b\u00ad"], [[1], [2, [3]]]],
        *[{"a": 1, "b": ["c"]}, {"z": 1, "a": 2}, float("inf"), float("nan")],
    ]
    model = case("y = Relu(x)").model
    helper.set_model_props(model, {"old": "stays", "key": "replaced"})
    steps = {f"s{index}": {"op": "metadata", "set": {"key": value}} for index, value in enumerate(values)}
    batch = Batch(tmp_path, {"m": model}, steps | {"clear": {"op": "metadata", "clear": True, "set": {"only": 1}}})

    def entries(step):
        return sorted((entry.key, entry.value) for entry in batch.load("m", step).metadata_props)

    assert entries("clear") == [("only", "1")]
    wrong = {
        str(v): entries(s)
        for s, v in zip(steps, values, strict=True)
        if entries(s) != [("key", str(v)), ("old", "stays")]
    }
    assert not wrong
