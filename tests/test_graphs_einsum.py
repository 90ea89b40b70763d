"""An Einsum with a weight is quantized as the MatMul that it is."""

import pytest

from support.calibration import STATIC, calibrated
from support.graphs import case, normal, op_types
from support.judge import STEPS, Batch, assert_close, assert_faithful, large_floats, run

SIZES = {
    "a": 2,
    "b": 3,
    "c": 64,
    "d": 4,
    "e": 16,
    "f": 64,
}
QUANTIZERS = ["q4", "bnb4", "int8", "weights"]
# In each, the weight is the operand after the star.
LAYERS = [
    "abc,*cf->abf",
    "abc,*fc->abf",
    "abc,*cde->abde",
    "abde,*def->abf",
    "abde,*edf->abf",
    "adbe,*def->abf",
    "abc,*dec->adbe",
    "*fc,acb->afb",
    "c,*cf->f",
    "...c,*cde->...de",
    "...de,*def->...f",
    "bc,*cf",
    "...c, *fc",
]
OTHERS = ["adc,*dcf->adf", "abc,*cf->af", "abc,*cf->abcf", "...cb,*cf->...bf"]


def einsum(equation):
    def shape(term):
        return [SIZES[letter] for letter in term.strip(" *").replace("...", "ab")]

    operands = equation.split("->")[0].split(",")
    (weight,), (activation,) = ([term for term in operands if ("*" in term) == side] for side in (True, False))
    inputs = ", ".join("k" if "*" in term else "x" for term in operands)
    body = f'[layer] y = Einsum<equation="{equation.replace("*", "")}">({inputs})'
    io, k = f"(float{shape(activation)} x) => (float RESULT y)", normal(*shape(weight), scale=1 / 8)
    draft = case(body, io.replace("RESULT", "[]"), k=k)
    return case(body, io.replace("RESULT", str(list(run(draft.model, draft.feeds)[0].shape))), k=k)


CASES = {f"m{index}": einsum(equation) for index, equation in enumerate(LAYERS + OTHERS)}
NAMES = dict(zip(LAYERS + OTHERS, CASES, strict=True))


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    steps = {name: STEPS[name] for name in QUANTIZERS} | {
        "static": STATIC | {"reduce_range": True},
        "excluded": {"op": "nbits", "exclude": ["layer"]},
        "only": {"op": "nbits", "only": ["layer"]},
        "only_weight": {"op": "nbits", "only": ["k"]},
    }
    return calibrated(tmp_path_factory.mktemp("einsum"), CASES, steps)


@pytest.mark.parametrize("equation", LAYERS)
def test_a_layer_is_quantized(batch, equation):
    name = NAMES[equation]
    source = CASES[name]
    for variant in QUANTIZERS:
        assert_faithful(source, batch.load(name, variant), variant)
    assert_close(run(source.model, source.feeds), run(batch.load(name, "static"), source.feeds), 0.05)
    for variant in [*QUANTIZERS, "static", "only", "only_weight"]:
        assert not large_floats(batch.load(name, variant)), variant
    assert op_types(batch.load(name, "excluded")) == ["Einsum"]


@pytest.mark.parametrize("equation", OTHERS)
def test_what_is_no_product_of_matrices_stays(batch, equation):
    assert op_types(batch.load(NAMES[equation], "q4")) == ["Einsum"]
    assert [kept["reason"] for kept in batch.weights(NAMES[equation], "q4")["kept"]] == ["read by Einsum"]


@pytest.mark.parametrize(
    ("equation", "declared", "fed", "kernel"),
    [("bhd,hdo->bo", "n,h,8", (8, 1, 8), (8, 8, 96)), ("bi,io->bo", "n,1", (8, 1), (64, 96))],
)
def test_an_activation_may_broadcast_along_a_summed_axis(tmp_path, equation, declared, fed, kernel):
    body, io = f'y = Einsum<equation="{equation}">(x, k)', f"(float[{declared}] x) => (float[n,96] y)"
    built = case(body, io, x=normal(*fed), k=normal(*kernel))
    assert_faithful(built, Batch(tmp_path, {"m": built}, {"q4": STEPS["q4"]}).load("m", "q4"), "q4")
