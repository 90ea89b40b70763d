"""`optimize` fuses norms and activations as exporters spell them, and leaves what only looks like them."""

import numpy as np
import pytest

from support.graphs import case, normal
from support.judge import Batch
from support.rewrites import OPTIMIZE, assert_equivalent, if_else, notes, operators, opset_of

NUMBERS = {
    "zero": 0.0,
    "half": 0.5,
    "minus_half": -0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "sixth": 1 / 6,
    "root": 2**0.5,
    "inverse_root": 2**-0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    # Large enough to show if it is lost.
    "eps": 0.05,
    "gain": 1 + normal(64, scale=0.3),
    "last": [-1],
    "flag": True,
}
CENTRED = "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m)"
SPREAD = "p = Pow(d, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, eps) r = Sqrt(e)"
NORMED = f"{CENTRED} {SPREAD} n = Div(d, r)"
LAYER_NORM = f"{NORMED} g = Mul(n, gain) y = Add(g, b)"
MEAN_SQUARE = "p = Pow(x, two) v = ReduceMean<axes=[-1]>(p) e = Add(v, eps)"
RMS_NORM = f"{MEAN_SQUARE} r = Sqrt(e) i = Div(one, r) n = Mul(x, i) y = Mul(gain, n)"
ERF = "a = Div(x, root) f = Erf(a) s = Add(f, one)"
GELU = f"{ERF} t = Mul(x, s) y = Mul(t, half)"
TANH = "k = Mul(c, cubic) u = Add(x, k) a = Mul(u, slope) f = Tanh(a) s = Add(f, one) t = Mul(x, half) y = Mul(t, s)"
HARD_SWISH = "a = Add(x, three) c = Clip(a, zero, six) t = Mul(x, c) y = Div(t, six)"
OPEN_WIDTH = {"io": "(float[8,width] x) => (float[8,width] y)", "x": normal(8, 64)}
FLAG = "(M x, bool flag) => (M y)"


def spelled(body, io="(M x) => (M y)", **options):
    return case(body, io, **{"opset": 13} | NUMBERS | options)


def in_type(body, name, dtype):
    numbers = {key: np.asarray(value, dtype) for key, value in NUMBERS.items()}
    return spelled(body, f"({name}[8,64] x) => ({name}[8,64] y)", b=normal(64).astype(dtype), **numbers)


# Each model, and all the operators of its result.
FUSED = {
    "layer_norm": (spelled(LAYER_NORM), "LayerNormalization"),
    "layer_norm_opset_7": (spelled(LAYER_NORM.replace("[-1]", "[1]"), opset=7, ir=3), "LayerNormalization"),
    "layer_norm_opset_18": (
        spelled(LAYER_NORM.replace("<axes=[-1]>(x)", "(x, last)").replace("<axes=[-1]>(p)", "(p, last)"), opset=18),
        "LayerNormalization",
    ),
    "layer_norm_bare": (spelled(f"{CENTRED} {SPREAD} y = Div(d, r)"), "LayerNormalization"),
    "layer_norm_bias_only": (spelled(f"{NORMED} y = Add(b, n)"), "LayerNormalization"),
    "layer_norm_open_width": (spelled(LAYER_NORM, **OPEN_WIDTH), "LayerNormalization"),
    "layer_norm_centred_twice": (
        spelled(f"{CENTRED} {SPREAD} again = Sub(x, m) y = Div(again, r)"),
        "LayerNormalization",
    ),
    "layer_norm_constant_nodes": (
        spelled(f"two = Constant() eps = Constant() gain = Constant() {LAYER_NORM}"),
        "LayerNormalization",
    ),
    "layer_norm_scalar_gain": (spelled(LAYER_NORM, gain=1.5), "Add LayerNormalization Mul"),
    "layer_norm_gain_by_row": (spelled(LAYER_NORM, gain=normal(8, 1)), "Add LayerNormalization Mul"),
    "layer_norm_read_before_gain": (spelled(LAYER_NORM, "(M x) => (M y, M n)"), "Add LayerNormalization Mul"),
    "layer_norm_centred_is_output": (spelled(LAYER_NORM, "(M x) => (M y, M d)"), "LayerNormalization ReduceMean Sub"),
    "layer_norm_in_branch": (
        spelled(if_else(f"{{ {NORMED} yes = Mul(n, gain) }}", "{ no = Neg(x) }"), FLAG),
        "If LayerNormalization Neg",
    ),
    "layer_norm_gain_in_branch": (
        spelled(f"{NORMED} {if_else('{ yes = Mul(n, gain) }', '{ no = Neg(x) }')}", FLAG),
        "If LayerNormalization Mul Neg",
    ),
    "rms_norm": (spelled(RMS_NORM), "RMSNormalization"),
    "rms_norm_reciprocal": (
        spelled(RMS_NORM.replace("Div(one, r)", "Reciprocal(r)").replace("Pow(x, two)", "Mul(x, x)")),
        "RMSNormalization",
    ),
    "rms_norm_power": (spelled(f"{MEAN_SQUARE} i = Pow(e, minus_half) y = Mul(i, x)"), "RMSNormalization"),
    "rms_norm_with_bias": (spelled(f"{MEAN_SQUARE} r = Sqrt(e) n = Div(x, r) y = Add(n, b)"), "Add RMSNormalization"),
    "rms_norm_between_casts": (
        spelled(f"x = Cast<to=1>(h) {RMS_NORM}", "(float16[8,64] h) => (M y)"),
        "Cast RMSNormalization",
    ),
    "gelu": (spelled(GELU), "Gelu"),
    "gelu_opset_9": (spelled(GELU, opset=9, ir=4), "Gelu"),
    "gelu_halved_first": (
        spelled("a = Mul(inverse_root, x) f = Erf(a) s = Add(one, f) t = Mul(half, x) y = Mul(t, s)"),
        "Gelu",
    ),
    "gelu_halved_gate": (spelled(f"{ERF} t = Div(s, two) y = Mul(x, t)"), "Gelu"),
    "gelu_of_a_sum": (spelled(f"x = Add(h, b) {GELU}", "(M h) => (M y, M x)"), "Add Gelu"),
    "gelu_gating": (spelled(f"{ERF} t = Mul(x, s) g = Mul(t, half) y = Mul(g, z)", "(M x, M z) => (M y)"), "Gelu Mul"),
    "gelu_tanh": (spelled(f"c = Pow(x, three) {TANH}"), "Gelu"),
    "gelu_tanh_of_products": (spelled(f"q = Mul(x, x) c = Mul(q, x) {TANH}"), "Gelu"),
    "gelu_in_function": (
        spelled("y = local.Act(x, root, one, half)", functions=[f"Act (x, root, one, half) => (y) {{ {GELU} }}"]),
        "Gelu",
    ),
    "gelu_in_loop": (
        spelled(
            f"""z = Loop<body=each (int64 i, bool go, M x) => (bool more, M y) {{ more = Identity(go) {GELU} }}>
                (count, , h)""",
            "(M h) => (M z)",
            count=2,
        ),
        "Gelu Identity Loop",
    ),
    "gelu_after_norm": (
        spelled(f"{LAYER_NORM.replace('(x', '(h').replace('y =', 'x =')} {GELU}", "(M h) => (M y)"),
        "Gelu LayerNormalization",
    ),
    "gelu_beside_old_nodes": (
        spelled(f"{GELU} q = Clip<min=0.1>(y) z = Softmax(q)", "(M x) => (M z)", opset=9),
        "Clip Gelu Softmax",
    ),
    "hard_swish": (spelled(HARD_SWISH, x=normal(8, 64, scale=3)), "HardSwish"),
    "hard_swish_opset_9": (
        spelled(HARD_SWISH.replace("(a, zero, six)", "<min=0.0, max=6.0>(a)"), opset=9),
        "HardSwish",
    ),
    "hard_swish_of_sigmoid": (spelled("s = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, s)"), "HardSwish"),
    "hard_swish_of_ramp": (
        spelled("a = Mul(x, sixth) s = Add(a, half) c = Clip(s, zero, one) y = Mul(c, x)"),
        "HardSwish",
    ),
}

# Each model that must stay as it is, and what the report says of it.
LEFT = {
    "norm_over_rows": (spelled(LAYER_NORM.replace("[-1]", "[0]")), "not over the last axis"),
    "norm_over_two_axes": (spelled(LAYER_NORM.replace("[-1]", "[0,1]")), "not over the last axis"),
    "norm_centred_over_rows": (spelled(LAYER_NORM.replace("[-1]", "[0]", 1)), "not over the last axis"),
    "norm_without_kept_axis": (
        spelled(RMS_NORM.replace("[-1]", "[-1], keepdims=0"), "(float[64,64] x) => (float[64,64] y)"),
        "not over the last axis",
    ),
    "norm_of_uncentred_value": (spelled(f"{CENTRED} {SPREAD} y = Div(x, r)"), "its root does not divide"),
    "norm_root_is_output": (spelled(LAYER_NORM, "(M x) => (M y, float[8,1] r)"), "its root does not divide"),
    "norm_of_unknown_width": (spelled(f"{CENTRED} {SPREAD} y = Div(d, r)", **OPEN_WIDTH), "its width is not known"),
    "norm_in_double": (in_type(LAYER_NORM, "double", np.float64), "not in float32"),
    "norm_in_fp16": (in_type(LAYER_NORM, "float16", np.float16), "found nothing"),
    "norm_of_cubes": (spelled(RMS_NORM, two=3.0, eps=9.0), "found nothing"),
    "norm_with_epsilon_vector": (spelled(RMS_NORM, eps=np.abs(normal(64))), "found nothing"),
    "gelu_other_root": (spelled(GELU, root=1.4), "its argument has other constants"),
    "gelu_other_cubic": (spelled(f"c = Pow(x, three) {TANH}", cubic=0.05), "its argument has other constants"),
    "gelu_other_factor": (spelled(GELU, half=0.6), "what follows is not half"),
    "gelu_of_another_value": (spelled(GELU.replace("Mul(x", "Mul(z"), "(M x, M z) => (M y)"), "what follows is not"),
    "gelu_gate_is_output": (spelled(GELU, "(M x) => (M y, M s)"), "or has other readers"),
    "gelu_adds_an_axis": (spelled(GELU, "(M x) => (float[1,8,64] y)", half=[[[0.5]]]), "what follows is not half"),
    "gelu_in_fp16": (in_type(GELU, "float16", np.float16), "left what looks like Gelu"),
    "hard_swish_other_slope": (spelled("s = HardSigmoid<alpha=0.2>(x) y = Mul(x, s)"), "found nothing"),
    "hard_swish_other_bound": (spelled(HARD_SWISH, zero=0.5), "found nothing"),
    "hard_sigmoid_gating": (
        spelled("s = HardSigmoid<alpha=0.16666667>(x) y = Mul(z, s)", "(M x, M z) => (M y)"),
        "found nothing",
    ),
    "opset_cannot_rise": (
        spelled(
            f"{GELU} z = Resize(y, scales)", "(M x, float[2] scales) => (float[r,c] z)", opset=10, scales=[1.0, 2.0]
        ),
        "cannot move the model from opset 10 to 20",
    ),
}

# Nothing reads `y`, as happens when outputs are cut from a model.
UNREAD = spelled(f"{GELU} z = Relu(x)", "(M x) => (M z)")
CASES = {name: source for name, (source, _) in (FUSED | LEFT).items()} | {"unread": UNREAD}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return Batch(tmp_path_factory.mktemp("fusions"), CASES, {"all": OPTIMIZE})


@pytest.mark.parametrize("name", FUSED)
def test_a_pattern_is_fused(batch, name):
    source, expected = FUSED[name]
    result = batch.load(name, "all")
    assert_equivalent(source, result)
    assert operators(result) == expected
    assert "fused 1 " in notes(batch, name)


@pytest.mark.parametrize("name", LEFT)
def test_a_near_miss_is_left(batch, name):
    source, remark = LEFT[name]
    result = batch.load(name, "all")
    assert_equivalent(source, result)
    assert (operators(result), opset_of(result)) == (operators(source.model), opset_of(source.model))
    assert remark in notes(batch, name)


@pytest.mark.parametrize(
    ("name", "opset"), [("hard_swish", 14), ("layer_norm", 17), ("gelu", 20), ("gelu_after_norm", 20), ("rms_norm", 23)]
)
def test_the_opset_rises_only_as_far_as_needed(batch, name, opset):
    assert opset_of(batch.load(name, "all")) == opset
    assert f"raised the opset from 13 to {opset}" in notes(batch, name)


def test_a_newer_opset_stays(batch):
    assert opset_of(batch.load("layer_norm_opset_18", "all")) == 18
    assert "raised" not in notes(batch, "layer_norm_opset_18")


def test_a_pattern_that_nothing_reads(batch):
    assert_equivalent(UNREAD, batch.load("unread", "all"))
