"""`optimize` folds scales into layers, turns pointwise convolutions into MatMul, and stores equal weights once."""

import numpy as np
import onnx
import pytest

from support.graphs import case, constants, matrix, normal
from support.judge import Batch
from support.rewrites import OPTIMIZE, assert_equivalent, if_else, notes, operators

NORM = "BatchNormalization"
FLAG = {"io": "(M x, bool flag) => (M y)", "flag": True}
IDS = {"io": "(int64[8] ids) => (M y)", "ids": [3, -1, 0, 7, 7, 20, 41, 63]}


def normed(value):
    return f"{NORM}<epsilon=0.05>({value}, gain, shift, mean, variance)"


def statistics(count):
    names = ["gain", "shift", "mean"]
    vectors = {name: normal(count, seed=seed) for seed, name in enumerate(names, 1)}
    return vectors | {"variance": 0.1 + normal(count) ** 2}


def image(body, w=(6, 6, 3, 3), x=(2, 6, 6, 6), outputs="y", channels=6, inputs="", **options):
    """`k` and `c` have a value for each channel. All axes but the first are alike, so a wrong one still runs."""
    vector = [channels] + [1] * (len(w) - 2)
    arrays = {"w": normal(*w, scale=0.2), "b": normal(channels), "k": 3 + normal(*vector, scale=0.5)}
    arrays |= {"c": normal(*vector, seed=1), "two": 2.0} | statistics(channels)
    sizes = [",".join(f"{name}{axis}" for axis in range(len(x))) for name in outputs.split()]
    results = ", ".join(f"float[{size}] {name}" for size, name in zip(sizes, outputs.split(), strict=True))
    return case(body, f"(float{list(x)} x{inputs}) => ({results})", **arrays | options)


def dense(body, **options):
    return case(body, **statistics(64) | {"k": 3 + normal(64, scale=0.5), "two": 2.0} | options)


def pointwise(body, x=(2, 64, 5), **options):
    window = [1] * (len(x) - 2)
    return image(body, (64, 64, *window), x, channels=64, w1=normal(64, 64, *window, scale=0.2, seed=1), **options)


def listed(source, *names):
    """Makes these initializers the defaults of inputs."""
    for tensor in source.model.graph.initializer:
        if tensor.name in names:
            source.model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    return source


CONV_NORM = f"h = Conv<pads=[1,1,1,1]>(x, w, b) y = {normed('h')}"
SCALED = "s = Mul(x, k) a = Add(s, c)"
SAME = matrix(64, 64)

# Each model, and all the operators of its result.
REWRITTEN = {
    "conv_norm": (image(CONV_NORM), "Conv"),
    "conv_norm_opset_7": (image(CONV_NORM, opset=7, ir=3), "Conv"),
    "conv_norm_all_listed": (listed(image(CONV_NORM), "w", "b", *statistics(6)), "Conv"),
    "conv_norm_constant_nodes": (image(f"w = Constant() b = Constant() {CONV_NORM}"), "Conv"),
    "conv_1d_without_bias": (image(f"h = Conv(x, w) y = {normed('h')}", (6, 6, 3), (2, 6, 8)), "Conv"),
    "conv_grouped": (image(f"h = Conv<group=2>(x, w, b) y = {normed('h')}", (6, 3, 3, 3)), "Conv"),
    "conv_transpose": (image(f"h = ConvTranspose<strides=[2,2]>(x, w) y = {normed('h')}"), "ConvTranspose"),
    "conv_chain": (image("h = Conv(x, w, b) d = Div(h, k) s = Sub(c, d) m = Mul(two, s) y = Sub(m, c)"), "Conv"),
    "conv_chain_read_midway": (image("h = Conv(x, w) s = Mul(h, k) y = Add(s, c)", outputs="y s"), "Add Conv"),
    "conv_shared_bias": (
        image("h = Conv(x, w, b) y = Mul(h, k) z = Conv(x, w1, b)", outputs="y z", w1=normal(6, 6, 1, 1)),
        "Conv Conv",
    ),
    "between_convs": (image(f"h = Conv(x, w) n = {normed('h')} y = Conv(n, w1)", w1=normal(6, 6, 3, 3)), "Conv Conv"),
    "before_conv": (image(f"{SCALED} y = Conv<strides=[2,1]>(a, w, b)"), "Conv"),
    "before_conv_norm": (image(f"a = {normed('x')} y = Conv(a, w)"), "Conv"),
    "before_depthwise": (image(f"{SCALED} y = Conv<group=6>(a, w)", (12, 1, 3, 3)), "Conv"),
    "before_padding": (image(f"{SCALED} y = Conv<pads=[0,0,1,0]>(a, w, b)"), "Add Conv"),
    "before_auto_padding": (image(f'{SCALED} y = Conv<auto_pad="SAME_LOWER">(a, w)', k=2.0, c=-1.0), "Add Conv"),
    "before_padding_factor": (image("a = Div(x, k) y = Conv<pads=[1,1,1,1]>(a, w)"), "Conv"),
    "on_both_sides": (image(f"{SCALED} h = Conv(a, w, b) y = {normed('h')}"), "Conv"),
    "gemm_norm": (dense(f"h = Gemm<transB=1>(x, w, b) y = {normed('h')}"), "Gemm"),
    "gemm_scalar_bias": (dense("h = Gemm(x, w, two) y = Mul(h, k)"), "Gemm"),
    "matmul_norm": (dense(f"h = MatMul(x, w) y = {normed('h')}"), "Add MatMul"),
    "matmul_bias_then_factor": (dense("h = MatMul(x, w) a = Add(b, h) y = Mul(a, k)"), "Add MatMul"),
    "matmul_transposed_weight": (dense("t = Transpose(w) h = MatMul(x, t) y = Div(h, k)"), "MatMul Transpose"),
    "matmul_in_branch": (
        dense(if_else("{ h = MatMul(x, w) yes = Mul(h, k) }", "{ no = Neg(x) }"), **FLAG),
        "If MatMul Neg",
    ),
    "pointwise_1d": (pointwise("y = Conv(x, w, b)"), "Add MatMul Transpose Transpose Transpose"),
    "pointwise_2d": (pointwise("y = Conv(x, w)", (2, 64, 3, 5)), "MatMul Transpose Transpose Transpose"),
    "pointwise_norm": (pointwise(f"h = Conv(x, w) y = {normed('h')}"), "Add MatMul Transpose Transpose Transpose"),
    "pointwise_constant_node": (pointwise("w = Constant() y = Conv(x, w)"), "MatMul Transpose Transpose Transpose"),
    "pointwise_listed": (listed(pointwise("y = Conv(x, w)"), "w"), "MatMul Transpose Transpose Transpose"),
    "pointwise_pair": (pointwise("h = Conv(x, w) y = Conv(h, w1)"), "MatMul MatMul" + " Transpose" * 4),
    "pointwise_pair_read_midway": (
        pointwise("h = Conv(x, w) y = Conv(h, w1)", outputs="y h"),
        "MatMul MatMul" + " Transpose" * 5,
    ),
}

# Each model that must stay as it is, and what the report says of it.
NOT_FOLDED, NOTHING = f"left what looks like a {NORM} to fold at `y`", "found nothing"
LEFT = {
    "conv_is_output": (image(CONV_NORM, outputs="y h"), NOT_FOLDED),
    "conv_has_second_reader": (image(f"{CONV_NORM} z = Relu(h)", outputs="y z"), NOT_FOLDED),
    "shared_kernel": (image(f"{CONV_NORM} z = Conv(x, w)", outputs="y z"), NOT_FOLDED),
    "computed_bias": (image(CONV_NORM, inputs=", float[6] b"), NOT_FOLDED),
    "grouped_conv_transpose": (image(f"h = ConvTranspose<group=2>(x, w) y = {normed('h')}", (6, 3, 3, 3)), NOT_FOLDED),
    "norm_of_another_axis": (
        dense(f"h = MatMul(x, w) y = {normed('h')}", io="(float[2,64,64] x) => (float[2,64,64] y)"),
        NOT_FOLDED,
    ),
    "factor_by_column": (image("h = Conv<pads=[1,1,1,1]>(x, w) y = Mul(h, b)"), NOTHING),
    "factor_adds_an_axis": (
        dense("h = MatMul(x, w) y = Mul(h, k)", io="(M x) => (float[1,8,64] y)", k=[[[2.0]]]),
        NOTHING,
    ),
    "factor_is_an_option": (listed(dense("h = MatMul(x, w) y = Mul(h, k)"), "k"), NOTHING),
    "factor_in_branch": (
        dense(f"h = MatMul(x, w) {if_else('{ yes = Mul(h, k) }', '{ no = Neg(x) }')}", **FLAG),
        NOTHING,
    ),
    "layer_is_divisor": (dense("h = MatMul(x, w) y = Div(k, h)"), NOTHING),
    "infinite_mask": (dense("h = Gemm(x, w) y = Add(h, k)", k=[0.0, -np.inf] * 32), NOTHING),
    "plain_bias": (dense("h = MatMul(x, w) y = Add(h, b)"), NOTHING),
    "gemm_with_beta": (dense("h = Gemm<beta=0.5>(x, w, b) y = Add(h, k)"), NOTHING),
    "gemm_bias_by_row": (dense("h = Gemm(x, w, b) y = Mul(h, k)", b=normal(8, 1)), NOTHING),
    "doubles": (
        case("h = MatMul(x, w) y = Mul(h, k)", "(double[8,64] x) => (double[8,64] y)", w=np.eye(64), k=np.float64(3)),
        NOTHING,
    ),
    "before_groups": (image(f"{SCALED} y = Conv<group=2>(a, w)", (6, 3, 3, 3)), NOTHING),
    "before_second_reader": (image(f"{SCALED} y = Conv(a, w)", outputs="y a"), NOTHING),
    "before_stretches_channels": (image("a = Mul(x, k) y = Conv(a, w)", x=(2, 1, 6, 6)), NOTHING),
    "before_padding_zero_factor": (image(f"{SCALED} y = Conv<pads=[1,1,1,1]>(a, w)", k=0.0), NOTHING),
    "pointwise_strided": (pointwise("y = Conv<strides=[2]>(x, w)"), NOTHING),
    "pointwise_padded": (pointwise("y = Conv<pads=[0,1]>(x, w)"), NOTHING),
    "pointwise_grouped": (pointwise("y = Conv<group=2>(x, w)", (2, 128, 5)), NOTHING),
    "pointwise_small": (image("y = Conv(x, w)", (6, 6, 1, 1)), NOTHING),
    "pointwise_shared": (pointwise("h = Conv(x, w) y = Conv(h, w)"), "at `h` and 1 more: its kernel has other readers"),
    "pointwise_among_images": (
        pointwise("h = Conv(x, w) y = Conv(h, w2)", (1, 64, 4, 4), w2=normal(2, 64, 3, 3)),
        "the runtime keeps it in one layout",
    ),
    "nearly_equal": (case("h = MatMul(x, w) y = MatMul(h, w1)", w=SAME, w1=np.vstack([SAME[:-1], SAME[:1]])), NOTHING),
    "equal_but_an_option": (listed(case("h = MatMul(x, w) y = MatMul(h, w1)", w=SAME, w1=SAME), "w1"), NOTHING),
    "equal_in_other_shapes": (
        case("h = MatMul(x, w) y = MatMul(h, w1)", "(M x) => (float[1,8,64] y)", w=SAME, w1=SAME[None]),
        NOTHING,
    ),
    "untied_table": (case("e = Gather(w, ids) y = MatMul(e, w1)", **IDS), NOTHING),
}

OWN_WEIGHT = "<float[64,64] {0}> {{ {1} = MatMul(x, {0}) }}"
MERGED = {
    "equal": case("h = MatMul(x, w) y = MatMul(h, w1)", w=SAME, w1=SAME),
    "equal_constant_node": case("h = MatMul(x, w) w1 = Constant() y = MatMul(h, w1)", w=SAME, w1=SAME),
    "equal_in_branches": case(if_else(OWN_WEIGHT.format("w", "yes"), OWN_WEIGHT.format("w", "no")), **FLAG),
    "equal_in_branch_and_after": case(
        f"{if_else(OWN_WEIGHT.format('w', 'yes'), '{ no = Neg(x) }')} w1 = Constant() z = MatMul(y, w1)",
        "(M x, bool flag) => (M z)",
        flag=True,
        w=SAME,
        w1=SAME,
    ),
    "tied_table": case("e = Gather(w, ids) y = MatMul(e, w1)", w=SAME, w1=SAME.T.copy(), **IDS),
    "tied_tables": case("e = Gather(w, ids) f = Gather(w1, ids) y = Add(e, f)", w=SAME, w1=SAME.T.copy(), **IDS),
}

# Nothing reads `y`, as happens when outputs are cut from a model.
UNREAD = image(f"{CONV_NORM} z = Relu(x)", outputs="z")
# Before opset 7 an Add broadcasts only if an attribute says so.
ANCIENT = pointwise("y = Conv(x, w, b)", opset=6, ir=3)
CASES = {name: source for name, (source, _) in (REWRITTEN | LEFT).items()} | MERGED
CASES |= {"unread": UNREAD, "ancient": ANCIENT}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("layers"), CASES, {"all": OPTIMIZE})


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_layer_is_rewritten(batch, name):
    source, expected = REWRITTEN[name]
    result = batch.load(name, "all")
    assert_equivalent(source, result)
    assert operators(result) == expected
    assert ("pointwise Conv into MatMul" if "pointwise" in name else "folded into layers") in notes(batch, name)


@pytest.mark.parametrize("name", LEFT)
def test_a_near_miss_is_left(batch, name):
    source, remark = LEFT[name]
    result = batch.load(name, "all")
    assert_equivalent(source, result)
    assert operators(result) == operators(source.model)
    assert result.graph.input == source.model.graph.input
    assert remark in notes(batch, name)


@pytest.mark.parametrize("name", MERGED)
def test_equal_weights_are_stored_once(batch, name):
    result = batch.load(name, "all")
    assert_equivalent(MERGED[name], result)
    assert [array.size for array in constants(result).values()] == [4096]
    assert batch.path(name, "all").stat().st_size < 18_000
    assert "stored equal weights once, which saves 16.4 kB" in notes(batch, name)


def test_a_layer_that_nothing_reads(batch):
    assert_equivalent(UNREAD, batch.load("unread", "all"))


def test_layers_stay_in_an_opset_that_does_not_broadcast(batch):
    result = batch.load("ancient", "all")
    assert_equivalent(ANCIENT, result)
    assert operators(result) == "Conv"
    assert "opset 7" in notes(batch, "ancient")
