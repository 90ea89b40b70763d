"""Embedding tables and pointwise convolutions in `nbits`."""

import copy

import numpy as np
import onnx
import pytest
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from support.graphs import case, constants, matrix, nodes, normal, op_types
from support.judge import Batch, assert_close, interface, run

OPS = {"op": "nbits", "ops": ["MatMul", "Gemm", "Conv", "Gather"]}
# Each step, and the relative error that it may cause.
VARIANTS = {
    "q4": (OPS, 0.16),
    "asymmetric": (OPS | {"symmetric": False}, 0.16),
    "q8": (OPS | {"bits": 8}, 0.012),
    "q8_asymmetric": (OPS | {"bits": 8, "symmetric": False, "block_size": 16}, 0.012),
    "q4f16": ({"op": "fp16", "from": "q4"}, 0.16),
    "asymmetric_f16": ({"op": "fp16", "from": "asymmetric"}, 0.16),
    "q8f16": ({"op": "fp16", "from": "q8"}, 0.012),
}
IDS = np.array([[0, 5, 100], [7, 7, 42]])
LOOKUP = "y = Gather(table, ids)"


def lookup(body=LOOKUP, width=64, ids=IDS, result=None, element="float", **arrays):
    ids = np.asarray(ids)
    given, shape = (",".join(map(str, dims)) for dims in (ids.shape, result or [*ids.shape, width]))
    io = f"({ids.dtype}{f'[{given}]' if given else ''} ids) => ({element}[{shape}] y)"
    table = normal(101, width).astype(np.float16 if element == "float16" else np.float32)
    return case(body, io, ids=ids, **{"table": table} | arrays)


def tied(head, width, **keys):
    body = f"e = Gather(table, ids) h = Tanh(e) {head}"
    return lookup(body, width, IDS.ravel(), [6, 101], copied=normal(101, width).T.copy(), **keys)


def conv(attributes, size, result, kernel=None, channels=48, bias=", b", **keys):
    shapes = [",".join(map(str, dims)) for dims in ([2, channels, *size], [2, 64, *result])]
    weight = normal(64, *(kernel or [channels] + [1] * len(size)), scale=channels**-0.5)
    body = f"y = Conv{f'<{attributes}>' if attributes else ''}(x, w{bias})"
    return case(body, "(float[{}] x) => (float[{}] y)".format(*shapes), w=weight, **keys)


HEADS = {
    "transpose": "t = Transpose(table) y = MatMul(h, t)",
    "gemm": "y = Gemm<transB = 1>(h, table)",
    "copy": "y = MatMul(h, copied)",
}
# With blocks of 32, these widths make two blocks, three, and two and a part.
TIED = {f"tied_{name}_{width}": tied(head, width) for name, head in HEADS.items() for width in (64, 96, 75)}
TIED["tied_opset_9"] = tied(HEADS["transpose"], 75, opset=9, ir=4)
BRANCH = """y = If(c) <then_branch = t () => (float[2,3,64] p) <float[101,64] own> { p = Gather(own, ids) },
    else_branch = e () => (float[2,3,64] q) { q = Gather(table, ids) }>"""
LOOKUPS = {
    "plain": lookup(),
    "odd": lookup(width=75),
    "narrowest": lookup(width=16),
    "half": lookup(element="float16"),
    "negative": lookup(ids=[-1, -101, 3]),
    "scalar": lookup(ids=4),
    "scalar_odd": lookup(ids=-2, width=75),
    "int32": lookup(ids=IDS.astype(np.int32)),
    "no_ids": lookup(ids=np.zeros(0, np.int64), width=75),
    "axis_from_the_end": lookup("y = Gather<axis = -2>(table, ids)"),
    "transposed": lookup("t = Transpose(table) y = Gather(t, ids)", table=normal(64, 101)),
    "constant": lookup(f"table = Constant() {LOOKUP}"),
    "read_twice": lookup("a = Gather(table, ids) r = Neg(ids) c = Gather(table, r) y = Add(a, c)"),
    "opset_7": lookup(width=75, opset=7, ir=3),
    "opset_11": lookup("e = Gather(table, ids) y = ReduceMean<axes = [1]>(e)", result=[2, 1, 64], opset=11, ir=6),
    **{
        f"branch_{taken}": case(
            BRANCH,
            "(int64[2,3] ids, bool c) => (float[2,3,64] y)",
            ids=IDS,
            c=taken,
            table=normal(101, 64),
            own=normal(101, 64, seed=1),
        )
        for taken in (True, False)
    },
}
CONVS = {
    "conv_1d": conv("", [9], [9]),
    "conv_2d": conv("kernel_shape = [1, 1], pads = [0, 0, 0, 0], group = 1", [5, 4], [5, 4]),
    "conv_3d": conv("", [2, 3, 4], [2, 3, 4]),
    "no_bias": conv("", [5, 4], [5, 4], bias=""),
    "empty_bias": conv("", [9], [9], bias=', ""'),
    "fewest_channels": conv("", [9], [9], channels=16),
    "strides": conv("strides = [2, 3]", [7, 8], [4, 3]),
    "dilations": conv("dilations = [2, 3]", [5, 4], [5, 4]),
    **{
        f"pad_{mode}": conv(f'auto_pad = "{mode}", strides = [2, 3]', [8, 7], [4, 3])
        for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")
    },
    "conv_opset_7": conv("strides = [2]", [9], [5], opset=7, ir=3),
    "conv_opset_10": conv("strides = [2]", [9], [5], opset=10, ir=5),
}
CONVERTED = LOOKUPS | TIED | CONVS
LEFT = {
    "wide_kernel": (conv("", [9], [7], kernel=[48, 3]), "pointwise"),
    "groups": (conv("group = 2", [9], [9], kernel=[128, 1], channels=256), "pointwise"),
    "padded": (conv("pads = [1, 0]", [9], [10], channels=128), "pointwise"),
    "few_channels": (
        case("y = Conv(x, w)", "(float[1,15,4] x) => (float[1,512,4] y)", w=normal(512, 15, 1)),
        "too few",
    ),
    "short_rows": (lookup(width=15, table=normal(512, 15)), "too short"),
    "columns": (lookup("y = Gather<axis = 1>(table, ids)", result=[64, 2, 3], table=normal(64, 101)), "rows"),
    "cube": (lookup(result=[2, 3, 2, 32], table=normal(101, 2, 32)), "rows"),
}
UNTIED = {
    "near_copy": lookup(
        "e = Gather(table, ids) y = MatMul(e, copied)",
        result=[2, 3, 101],
        copied=np.where(np.arange(64 * 101).reshape(64, 101) == 64 * 101 - 1, 9, normal(101, 64).T),
    )
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    cases = CONVERTED | UNTIED | {name: source for name, (source, _) in LEFT.items()}
    steps = {name: step for name, (step, _) in VARIANTS.items()}
    steps["other_bits"] = OPS | {"overrides": [{"match": ["y"], "bits": 8}], "models": list(TIED)}
    return Batch(tmp_path_factory.mktemp("weights"), cases, steps)


def assert_like(source, result, tolerance):
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(source.model)
    assert_close(run(source.model, source.feeds), run(result, source.feeds), tolerance)


def codes(model):
    return [name for name in constants(model) if name.endswith(("_Q4", "_Q8"))]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", CONVERTED)
def test_the_weight_is_converted_and_stored_once(batch, name, variant):
    source, result = CONVERTED[name], batch.load(name, variant)
    assert_like(source, result, VARIANTS[variant][1])
    assert not {"Gather", "Conv", "MatMul", "Gemm"} & set(op_types(result))
    assert len(codes(result)) == (2 if name.startswith("branch") else 1)
    assert not {"table", "copied", "own", "w"} & constants(result).keys()


@pytest.mark.parametrize("name", TIED)
def test_a_table_and_a_layer_with_other_bits_are_stored_apart(batch, name):
    result = batch.load(name, "other_bits")
    assert_like(TIED[name], result, 0.16)
    assert sorted(name[-2:] for name in codes(result)) == ["Q4", "Q8"]


def test_a_copy_that_differs_in_its_last_value_is_not_shared(batch):
    result = batch.load("near_copy", "q8")
    assert_like(UNTIED["near_copy"], result, 0.012)
    assert len(codes(result)) == 2


@pytest.mark.parametrize("name", LEFT)
def test_what_does_not_fit_is_left_and_reported(batch, name):
    source, reason = LEFT[name]
    assert_like(source, batch.load(name, "q4"), 0)
    (kept,) = batch.weights(name, "q4")["kept"]
    assert reason in kept["reason"]


def awkward_table(height, width, element):
    """Has rows of zeros, of one sign and of one value, and values halfway between two codes."""
    table = normal(height, width)
    table[0], table[1], table[2], table[3] = 0, abs(table[1]), -abs(table[2]), 0.3
    table[4] = np.resize(np.arange(-16, 16) / 2, width)
    return table.astype(element)


TABLES = {
    f"{element}_{height}x{width}": lookup(
        width=width, ids=[0, 4], element=element, table=awkward_table(height, width, kind), opset=21, ir=10
    )
    for element, kind in [("float", np.float32), ("float16", np.float16)]
    for height, width in [(100, 64), (33, 75), (7, 17), (2051, 529)]
}
FORMATS = {f"{symmetric}_{size}": (symmetric, size) for symmetric in (True, False) for size in (16, 128)}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    steps = {name: OPS | {"symmetric": symmetric, "block_size": size} for name, (symmetric, size) in FORMATS.items()}
    return Batch(tmp_path_factory.mktemp("tables"), TABLES, steps)


def stored(model):
    return {tensor.name: (tensor.data_type, tensor.dims, tensor.raw_data) for tensor in model.graph.initializer}


def outline(model):
    return [(node.op_type, node.input, {a.name: a.i for a in node.attribute}) for node in nodes(model)]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", TABLES)
def test_a_table_has_the_bytes_of_onnx_runtimes_tool(tables, name, form):
    symmetric, size = FORMATS[form]
    quantizer = MatMulNBitsQuantizer(
        copy.deepcopy(TABLES[name].model), block_size=size, is_symmetric=symmetric, op_types_to_quantize=("Gather",)
    )
    with np.errstate(all="ignore"):
        quantizer.process()
    reference, result = quantizer.model.model, tables.load(name, form)
    assert outline(result) == outline(reference)
    expected, actual = stored(reference), stored(result)
    assert actual.keys() == expected.keys()
    assert not [key for key in expected if actual[key] != expected[key]]


def test_tables_and_convolutions_are_only_converted_on_request(tmp_path):
    body = "e = Gather(table, ids) c = Conv(e, w) y = MatMul(c, w1)"
    source = lookup(body, ids=np.arange(64)[None], w=matrix(64, 64)[..., None])
    steps = {"default": {"op": "nbits"}, **{op: OPS | {"ops": [op]} for op in ("Gather", "Conv")}}
    batch = Batch(tmp_path, {"m": source}, steps)
    floats = {step: constants(batch.load("m", step)).keys() & {"table", "w", "w1"} for step in steps}
    assert floats == {"default": {"table", "w"}, "Gather": {"w", "w1"}, "Conv": {"table", "w1"}}


BOTH_OPS = ["MatMul", "Gather"]
# The step's keys, and how many weights have codes and how many lookups stay in float, for a tied table and another.
SHARING = {
    "unset": ({}, (1, 1), (1, 1)),
    "unset_with_lookups": ({"ops": BOTH_OPS}, (1, 0), (2, 0)),
    "on": ({"share_tables": True}, (1, 0), (1, 1)),
    "on_with_lookups": ({"share_tables": True, "ops": BOTH_OPS}, (1, 0), (2, 0)),
    "on_with_other_bits": ({"share_tables": True, "overrides": [{"match": ["y"], "bits": 8}]}, (1, 1), (1, 1)),
    "off": ({"share_tables": False}, (1, 1), (1, 1)),
    "off_with_lookups": ({"share_tables": False, "ops": BOTH_OPS}, (2, 0), (2, 0)),
}
SHARERS = {name: TIED[name] for name in ("tied_copy_64", "tied_copy_75")} | UNTIED


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    steps = {name: {"op": "nbits"} | keys for name, (keys, *_) in SHARING.items()}
    return Batch(tmp_path_factory.mktemp("sharing"), SHARERS | {"one_tensor": TIED["tied_opset_9"]}, steps)


@pytest.mark.parametrize("step", SHARING)
@pytest.mark.parametrize("name", SHARERS)
def test_share_tables_says_whether_a_lookup_reads_the_blocks_of_a_layer(sharing, name, step):
    result = sharing.load(name, step)
    assert_like(SHARERS[name], result, 0.2)
    assert (len(codes(result)), op_types(result).count("Gather")) == SHARING[step][1 if name in TIED else 2]


@pytest.mark.parametrize(("step", "count"), [("unset", 0), ("off", 0), ("on", 1), ("off_with_lookups", 2)])
def test_a_tensor_that_both_read_is_converted_for_both_or_neither(sharing, step, count):
    result = sharing.load("one_tensor", step)
    assert_like(TIED["tied_opset_9"], result, 0.2)
    assert len(codes(result)) == count and ("table" in constants(result)) == (count == 0)


def test_a_table_that_no_layer_shares_is_reported(sharing):
    assert "no output layer shares it" in str(sharing.weights("near_copy", "on")["kept"])
