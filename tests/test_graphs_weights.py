"""Weights wherever they are stored, and in whichever shape they are read."""

import itertools

import numpy as np
import pytest

from support.graphs import case, matrix, normal
from support.judge import STEPS, Batch, assert_converted

BLOCKWISE = "nbits bnb4"
WEIGHT_ONLY = f"{BLOCKWISE} int8-weights"


def product(left, right, on_left=False, spared_by="int8-weights", **options):
    """A MatMul of these shapes. The activation's sizes are hidden from the converter."""
    arrays = [normal(*left), normal(*right, seed=1)]
    x, w = reversed(arrays) if on_left else arrays
    dims = [
        f"[{','.join(f'{stem}{i}' for i in range(a.ndim))}]" * (a.ndim > 0)
        for stem, a in [("i", x), ("o", np.matmul(*arrays))]
    ]
    body = "y = MatMul(w, x)" if on_left else "y = MatMul(x, w)"
    return case(body, f"(float{dims[0]} x) => (float{dims[1]} y)", x=x, w=w, spared_by=spared_by, **options)


def gemm(trans_a, trans_b, alpha, beta, bias):
    attributes = f"transA={trans_a}, transB={trans_b}, alpha={alpha}, beta={beta}"
    return case(
        f"y = Gemm<{attributes}>(x, w{', c' * (bias is not None)})",
        f"(float[{'64,8' if trans_a else '8,64'}] x) => (float[8,80] y)",
        w=matrix(64, 80).T.copy() if trans_b else matrix(64, 80),
        c=normal(*bias or ()),
        spared_by="q4 bnb4",
    )


def conv(attributes, x, w, y, bias=True, op="Conv", spared_by=WEIGHT_ONLY):
    body = f"y = {op}<{attributes}>(x, w{', b' * bias})"
    return case(body, f"(float{x} x) => (float{y} y)", w=normal(*w, scale=0.1), b=normal(y[1]), spared_by=spared_by)


def lstm(attributes, directions, slots="", outputs="y", io=None, **arrays):
    return case(
        f"{outputs} = LSTM<hidden_size=32, {attributes}>(x, w, r{slots})",
        io or f"(float[5,2,64] x) => (float[5,{directions},2,32] y)",
        w=normal(directions, 128, 64, scale=0.1),
        r=normal(directions, 128, 32, scale=0.1),
        b=normal(directions, 256, scale=0.1),
        spared_by=WEIGHT_ONLY,
        **arrays,
    )


def pruned():
    weight = matrix(64, 64)
    weight[:, ::4] = weight[32:, 1::4] = 0
    return case("h = MatMul(x, w) z = MatMul(x, w1) y = Add(h, z)", w=weight, w1=np.zeros((64, 64), np.float32))


GEMM_TERMS = [
    (1.0, 1.0, None),
    (1.0, 1.0, (80,)),
    (0.5, 2.0, (8, 1)),
    (-2.0, 1.0, None),
    (1.0, 0.0, (1, 80)),
    (3.0, 0.0, (8, 80)),
]
IDS = {"io": "(int64[8] ids) => (M y)", "ids": [3, -1, 0, 7, 7, 20, 41, 63]}

CASES = {
    "constant_nodes": case("w = Constant() b = Constant() h = MatMul(x, w) y = Add(h, b)"),
    "behind_identity": case("u = Identity(w) v = Identity(u) y = MatMul(x, v)"),
    "behind_transpose": case("v = Transpose(w) y = MatMul(x, v)"),
    "behind_idle_transpose": case("v = Transpose<perm=[0,1]>(w) y = MatMul(x, v)"),
    "behind_cast": case("v = Cast<to=1>(w) y = MatMul(x, v)", w=matrix(64, 64).astype(np.float16)),
    "behind_idle_cast": case("v = Cast<to=1>(w) y = MatMul(x, v)"),
    "shared": case("h = MatMul(x, w) v = Identity(w) y = MatMul(h, v)"),
    "shared_both_ways": case("h = MatMul(x, w) v = Transpose(w) y = MatMul(h, v)", spared_by="int8-weights"),
    "shared_with_gemm": case("h = Gemm<transB=1>(x, w) y = MatMul(h, w)", spared_by="q4 bnb4 int8-weights"),
    "shared_with_reduction": case(
        "h = MatMul(x, w) m = ReduceMax<axes=[0]>(w) y = Add(h, m)", spared_by=f"{WEIGHT_ONLY} int8-dynamic"
    ),
    "shape_is_read": case(
        "h = MatMul(x, w) s = Shape<start=1>(w) y = Expand(h, s)", spared_by=f"{WEIGHT_ONLY} int8-dynamic"
    ),
    "times_itself": case("v = MatMul(w, w) y = MatMul(x, v)", spared_by=f"{WEIGHT_ONLY} int8-dynamic"),
    "tied_embedding": case(
        "e = Gather(w, ids) v = Transpose(w) y = MatMul(e, v)", spared_by=f"{WEIGHT_ONLY} int8-dynamic", **IDS
    ),
    "tied_through_gemm": case("e = Gather(w, ids) y = Gemm<transB=1>(e, w)", spared_by=WEIGHT_ONLY, **IDS),
    "table_then_layer": case("e = Gather(w, ids) h = MatMul(e, w1) y = Add(h, e)", spared_by=WEIGHT_ONLY, **IDS),
    "table_by_column": case(
        "e = Gather<axis=1>(w, ids) t = Transpose(e) y = MatMul(t, w1)", spared_by=WEIGHT_ONLY, **IDS
    ),
    "table_also_a_layer": case(
        "h = MatMul(x, w) e = Gather(w, ids) y = Add(h, e)", ids=IDS["ids"], spared_by=WEIGHT_ONLY
    ),
    "two_activations": case("h = MatMul(x, w) t = Transpose(h) s = MatMul(x, t) y = MatMul(s, h)"),
    "pruned": pruned(),
    "ragged": product((3, 101), (101, 45), spared_by=""),
    "one_row": product((3, 1), (1, 4100), spared_by=""),
    "one_column": product((64, 4100), (4100, 1), spared_by=""),
    "vector_activation": product((64,), (64, 80), spared_by=""),
    "empty_batch": product((0, 64), (64, 80), spared_by=""),
    "vector_weight": product((50, 64), (64,)),
    "batched": product((3, 5, 64), (3, 64, 40), spared_by=WEIGHT_ONLY),
    "batched_broadcast": product((5, 64), (3, 64, 40), spared_by=WEIGHT_ONLY),
    **{f"leading_ones_{len(x)}d": product(x, (1, 1, 64, 80)) for x in [(64,), (5, 64), (2, 5, 64), (2, 3, 1, 5, 64)]},
    "leading_ones_opset_9": product((5, 64), (1, 64, 80), opset=9),
    **{f"left_{len(x)}d": product((80, 64), x, on_left=True) for x in [(64,), (64, 5), (2, 64, 5), (2, 3, 64, 5)]},
    "left_empty_batch": product((80, 64), (0, 64, 5), on_left=True),
    "left_no_columns": product((80, 64), (2, 64, 0), on_left=True),
    "left_opset_9": product((80, 64), (64, 5), on_left=True, opset=9),
    "left_leading_one": product((1, 80, 64), (2, 64, 5), on_left=True, spared_by=WEIGHT_ONLY),
    "left_batched": product((2, 80, 64), (2, 64, 5), on_left=True, spared_by=WEIGHT_ONLY),
    **{
        f"gemm_{a}{b}_{index}": gemm(a, b, *terms)
        for a, b in itertools.product((0, 1), repeat=2)
        for index, terms in enumerate(GEMM_TERMS)
        if a != b or index == 2
    },
    "gemm_left": case(
        "y = Gemm<transA=1, transB=1>(w, x)", "(M x) => (float[64,8] y)", spared_by="q4 bnb4 int8-weights"
    ),
    "gemm_computed_bias": case("y = Gemm<beta=0.5>(x, w, x)", spared_by="q4 bnb4"),
    "conv_1d": conv("pads=[1,1], strides=[2]", [2, 32, 10], [48, 32, 3], [2, 48, 5]),
    "conv_2d": conv('auto_pad="SAME_UPPER"', [1, 16, 6, 6], [32, 16, 3, 3], [1, 32, 6, 6], spared_by=BLOCKWISE),
    "conv_3d": conv("dilations=[1,1,2]", [1, 8, 4, 4, 6], [24, 8, 3, 3, 3], [1, 24, 2, 2, 2], bias=False),
    "conv_depthwise": conv("group=64", [1, 64, 9, 9], [64, 1, 8, 8], [1, 64, 2, 2], spared_by=BLOCKWISE),
    "conv_transpose": conv(
        "strides=[2,2]",
        [1, 64, 3, 3],
        [64, 16, 2, 2],
        [1, 16, 6, 6],
        op="ConvTranspose",
        spared_by=f"{WEIGHT_ONLY} int8-dynamic",
    ),
    "conv_computed_operands": case(
        "y = Conv(x, k, c) z = Conv(x, w, c)",
        "(float[1,4,5,5] x, float[6,4,3,3] k, float[6] c) => (float[1,6,3,3] y, float[1,6,3,3] z)",
        w=normal(6, 4, 3, 3),
    ),
    "lstm_bare": lstm('direction="reverse"', 1),
    "lstm_every_slot": lstm(
        'direction="bidirectional", clip=3.0',
        2,
        ", b, lengths, start, start, peep",
        lengths=np.int32([5, 3]),
        start=normal(2, 2, 32),
        peep=normal(2, 96, scale=0.1),
    ),
    "lstm_last_state": lstm(
        'activations=["Sigmoid","Relu","Tanh"]', 1, ", b", '"", "", y', "(float[5,2,64] x) => (float[1,2,32] y)"
    ),
    "gru": case(
        '"", y = GRU<hidden_size=64>(x, w, r)',
        "(float[5,2,64] x) => (float[1,2,64] y)",
        w=normal(1, 192, 64, scale=0.1),
        r=normal(1, 192, 64, scale=0.1, seed=1),
        spared_by=f"{WEIGHT_ONLY} int8-dynamic",
    ),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("graphs"), CASES, STEPS)


@pytest.mark.parametrize("variant", STEPS)
@pytest.mark.parametrize("name", CASES)
def test_conversion(batch, name, variant):
    assert_converted(batch, name, CASES[name], variant)
