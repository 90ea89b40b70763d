"""int8-static where one measured range would mislead, and inside If."""

import numpy as np
import onnx
import onnxruntime
import pytest

from support.calibration import STATIC, calibrated
from support.graphs import case, matrix, normal, op_types
from support.judge import assert_close, large_floats, run

# Full-range weights saturate on some CPUs.
STEP = {"s": STATIC | {"reduce_range": True}}


def convert(folder, built, samples):
    batch = calibrated(folder, {"m": built}, STEP, lambda _: samples)
    onnx.checker.check_model(batch.path("m", "s"), full_check=True)
    return batch.load("m", "s"), batch.steps["m", "s"]["warnings"]


@pytest.mark.parametrize("after", ["y = Identity(c)", "t = Transpose(c) y = Transpose(t)", "y = Mul(c, one)"])
def test_scores_beside_boxes_keep_their_own_scale(tmp_path, after):
    built = case(
        f"h = MatMul(x, w1) a = Mul(h, size) l = MatMul(x, w2) s = Sigmoid(l) c = Concat<axis=1>(a, s) {after}",
        "(M x) => (float[8,128] y)",
        size=200.0,
        one=1.0,
    )
    result, warnings = convert(tmp_path, built, [built.feeds])
    assert_close(run(built.model, built.feeds)[0][:, 64:], run(result, built.feeds)[0][:, 64:], 0.03)
    assert not large_floats(result) and not warnings


def test_ranges_may_grow_apart_over_several_concats(tmp_path):
    built = case(
        """h = MatMul(x, w1) a = Mul(h, large) m = Mul(h, medium) l = MatMul(x, w2) s = Sigmoid(l)
        c = Concat<axis=1>(m, s) y = Concat<axis=1>(a, c)""",
        "(M x) => (float[8,192] y)",
        large=40.0,
        medium=3.0,
    )
    result, _ = convert(tmp_path, built, [built.feeds])
    assert_close(run(built.model, built.feeds)[0][:, 128:], run(result, built.feeds)[0][:, 128:], 0.1)


@pytest.mark.parametrize(
    "attention",
    [
        "Attention<q_num_heads=4, kv_num_heads=4>(q, x, x, bias)",
        "com.microsoft.MultiHeadAttention<num_heads=4>(q, x, x, , , bias)",
    ],
)
def test_a_mask_that_hid_nothing_in_the_samples_reaches_fused_attention(tmp_path, attention):
    keep = np.float32([1, 1, 1, 0, 0, 0, 0, 0]).reshape(1, 1, 1, 8).repeat(8, 2)
    built = case(
        f"i = Sub(one, keep) bias = Mul(i, fill) q = MatMul(x, w) y = {attention}",
        "(float[1,8,64] x, float[1,1,8,8] keep) => (float[1,8,64] y)",
        opset=23,
        ir=11,
        keep=keep,
        one=1.0,
        fill=-1e4,
    )
    result, _ = convert(tmp_path, built, [built.feeds | {"keep": np.ones_like(keep)}])
    assert_close(run(built.model, built.feeds), run(result, built.feeds), 0.05)


@pytest.mark.parametrize(
    ("body", "seen"),
    [
        ("h = MatMul(x, w1) c = Concat<axis=0>(state, h) y = MatMul(c, w2)", np.zeros((0, 64), np.float32)),
        ("h = MatMul(x, w1) g = MatMul(state, w2) y = Add(h, g)", np.zeros((8, 64), np.float32)),
        ("g = Gemm(state, w1, b) r = Relu(g) s = MatMul(r, w2) y = Add(x, s)", np.zeros((8, 64), np.float32)),
        ("h = MatMul(x, w1) g = MatMul(state, w2) s = Sigmoid(g) y = Mul(h, s)", np.zeros((8, 64), np.float32)),
    ],
    ids=["empty past", "zero state", "after a bias", "after a sigmoid"],
)
def test_an_input_that_the_samples_left_blank_stays_in_float(tmp_path, body, seen):
    built = case(body, "(M x, float[n,64] state) => (float[m,64] y)", state=normal(8, 64, scale=0.5, seed=9))
    result, _ = convert(tmp_path, built, [built.feeds | {"state": seen}])
    assert_close(run(built.model, built.feeds), run(result, built.feeds), 0.05)
    assert not large_floats(result)


def branch(name, tail):
    return f"""{name}() => (float[8,256] {name}y) {{ {name}e = Gather(table, ids) {name}h = MatMul({name}e, w)
        {name}r = {tail}({name}h) {name}t = Transpose(table) {name}y = MatMul({name}r, {name}t) }}"""


MERGED = case(
    f"[choice] y = If(flag) <then_branch = {branch('a', 'Relu')}, else_branch = {branch('c', 'Tanh')}>",
    "(int64[8] ids, bool flag) => (float[8,256] y)",
    ids=np.arange(8),
    flag=True,
    table=matrix(256, 64) * 8,
)
BOTH = [MERGED.feeds | {"flag": np.array(flag)} for flag in (True, False)]


def test_both_branches_of_an_if_compute_in_integers(tmp_path):
    result, warnings = convert(tmp_path, MERGED, BOTH)
    assert not large_floats(result) and not warnings
    for feeds in BOTH:
        assert_close(run(MERGED.model, feeds), run(result, feeds), 0.06)

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(result.SerializeToString(), options)
    assert op_types(onnx.load(tmp_path / "fused.onnx")).count("QLinearMatMul") >= 2


def test_a_branch_that_no_sample_takes_shares_the_weights_and_is_warned_of(tmp_path):
    result, (warning,) = convert(tmp_path, MERGED, BOTH[:1])
    assert "no calibration sample takes one branch of the If `choice`" in warning
    assert not large_floats(result)
    for feeds in BOTH:
        assert_close(run(MERGED.model, feeds), run(result, feeds), 0.06)


def choice(taken, opset=17):
    body = f"""h = MatMul(x, w1) c = If(flag) <then_branch = t() => (M a) {{ a = {taken}(h) }},
        else_branch = e() => (M d) {{ d = Identity(h) }}> y = MatMul(c, w2)"""
    return case(body, "(M x, bool flag) => (M y)", flag=True, opset=opset)


def test_the_result_of_a_half_seen_if_is_not_cut_to_one_branch_s_range(tmp_path):
    built = choice("Relu")
    result, warnings = convert(tmp_path, built, [built.feeds])
    other = built.feeds | {"flag": np.array(False)}
    assert_close(run(built.model, other), run(result, other), 0.25)
    assert len(warnings) == 1


@pytest.mark.parametrize("built", [choice("Identity"), choice("Relu", opset=10)], ids=["only moves", "not watched"])
def test_an_if_that_no_sample_could_mend_is_not_warned_of(tmp_path, built):
    assert convert(tmp_path, built, [built.feeds])[1] == []
