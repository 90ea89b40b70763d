"""`exclude`, `only` and `keep_ops`, and the report of what was converted."""

import numpy as np
import pytest

from support.graphs import case, constants, matrix, op_types
from support.judge import STEPS, Batch, assert_faithful, large_floats

SOURCE = case(
    """["/enc/0/MatMul"] h = MatMul(x, w1) ["/enc/1/MatMul"] g = MatMul(h, w2) v = Identity(w3)
    y = If<then_branch=yes () => (M t) { ["head[0]"] t = MatMul(g, v) }, else_branch=no () => (M e) {
        e = Neg(g) }>(f)""",
    "(M x, bool f) => (M y)",
    f=True,
)
OPS = ["q4", "bnb4", "fp16", "int8", "weights"]
# The keys of a step, and the weights that they leave alone.
SELECTIONS = {
    "all": ({}, set()),
    "node": ({"exclude": ["/enc/1/MatMul"]}, {"w2"}),
    "glob_over_slashes": ({"exclude": ["/enc*"]}, {"w1", "w2"}),
    "weight": ({"exclude": ["w1"]}, {"w1"}),
    "weight_behind_identity": ({"exclude": ["w3"]}, {"w3"}),
    "literal_brackets": ({"exclude": ["head[0]"]}, {"w3"}),
    "only_node": ({"only": ["head*"]}, {"w1", "w2"}),
    "only_weights": ({"only": ["w[13]"]}, {"w2"}),
    "both": ({"only": ["/enc/*"], "exclude": ["w1"]}, {"w1", "w3"}),
    "nothing_left": ({"exclude": ["*"]}, {"w1", "w2", "w3"}),
}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    steps = {f"{op}_{name}": STEPS[op] | keys for op in OPS for name, (keys, _) in SELECTIONS.items()}
    steps |= {
        f"{op}_bad_{key}": STEPS[op] | {key: ["w1", "/enc/2/MatMul"]} for op in OPS for key in ("exclude", "only")
    }
    return Batch(tmp_path_factory.mktemp("selection"), {"m": SOURCE}, steps)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("selection", SELECTIONS)
def test_unselected_weights_keep_their_bits_and_are_reported(batch, op, selection):
    spared = SELECTIONS[selection][1]
    result, report = batch.load("m", f"{op}_{selection}"), batch.weights("m", f"{op}_{selection}")
    assert_faithful(SOURCE, result, op)
    assert large_floats(result) == spared
    for name in spared:
        np.testing.assert_array_equal(constants(result)[name], constants(SOURCE.model)[name])
    assert report["converted"] == 3 - len(spared)
    assert report["float32_bytes"] == 16384 * len(spared)
    assert {(kept["name"], kept["bytes"]) for kept in report["kept"]} == {(name, 16384) for name in spared}
    assert {kept["reason"] for kept in report["kept"]} <= {"excluded", "not in `only`"}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("key", ["exclude", "only"])
def test_a_pattern_that_matches_nothing_fails_the_step(batch, op, key):
    step = batch.steps["m", f"{op}_bad_{key}"]
    assert step["status"] == "failed"
    assert f"`{key}` pattern `/enc/2/MatMul`" in step["reason"]


def test_the_report_says_why_each_large_weight_stayed_largest_first(tmp_path):
    source = case(
        "e = Gather(table, ids) g = Gemm(e, w1) h = MatMul(g, w2) m = MatMul(h, w3) s = Add(m, w3) y = MatMul(s, many)",
        "(int64[64] ids) => (float[3,64,64] y)",
        ids=list(range(64)),
        table=matrix(100, 64),
        many=matrix(3, 64, 64),
    )
    report = Batch(tmp_path, {"m": source}, {"q4": STEPS["q4"]}).weights("m", "q4")
    assert report["converted"] == 2
    assert [(kept["name"], kept["reason"]) for kept in report["kept"]] == [
        ("many", "a batch of matrices"),
        ("table", "read by Gather"),
        ("w1", "read by Gemm"),
        ("w3", "also read in float"),
    ]


def test_keep_ops_and_ops_choose_by_operator(tmp_path):
    source = case("h = MatMul(x, w1) y = Gemm(h, w2, b)")
    steps = {
        "fp16": {"op": "fp16", "keep_ops": ["Gemm"]},
        "int8": {"op": "int8-dynamic", "ops": ["MatMul"]},
        "q4": {"op": "nbits"},
    }
    batch = Batch(tmp_path, {"m": source}, steps)
    for name in steps:
        result = batch.load("m", name)
        assert_faithful(source, result, name)
        assert large_floats(result) == {"w2"}
        assert "Gemm" in op_types(result)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_named(tmp_path, bad):
    weight = matrix(64, 64)
    weight[37, 21] = bad
    batch = Batch(tmp_path, {"m": case("y = MatMul(x, broken)", broken=weight)}, {op: STEPS[op] for op in OPS})
    for op in OPS:
        assert batch.steps["m", op]["status"] == "failed", op
        assert "`broken`" in batch.steps["m", op]["reason"]
