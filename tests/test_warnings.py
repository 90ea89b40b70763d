"""What a build says unasked about a bad result, and that it says nothing about a good one."""

import numpy as np
import pytest

from support.calibration import STATIC, calibrated
from support.graphs import case, matrix, normal
from support.judge import STEPS, Batch

MLP = case("h = MatMul(x, w1) r = Relu(h) g = MatMul(r, w2) s = Relu(g) y = MatMul(s, w3)")
CONVS = case(
    "h = Conv<pads=[3,3]>(x, k1) r = Relu(h) y = Conv<pads=[3,3]>(r, k2)",
    "(float[1,32,8000] x) => (float[1,32,8000] y)",
    k1=normal(32, 32, 7, scale=1 / 15),
    k2=normal(32, 32, 7, scale=1 / 15, seed=1),
)
SPREAD = np.where(np.arange(64) % 16 == 0, 300, 1).astype(np.float32)


def warnings_of(batch, step):
    batch.path("m", step)
    return batch.steps["m", step]["warnings"]


def test_a_good_result_has_no_warning(tmp_path):
    steps = {name: STEPS[name] for name in ("q4", "bnb4", "fp16", "q4f16", "uint8", "weights")}
    measured = {name: step | {"verify": {"data": "samples/m"}} for name, step in steps.items()}
    batch = calibrated(tmp_path, {"m": MLP}, measured | {"static": STATIC | {"reduce_range": True}})
    assert "warning" not in batch.stderr
    assert [step["warnings"] for step in batch.steps.values()] == [[]] * 7


def test_a_variant_that_converts_next_to_nothing(tmp_path):
    batch = Batch(tmp_path, {"m": CONVS}, {"q4": STEPS["q4"]})
    (warning,) = warnings_of(batch, "q4")
    assert "100% of its source's size" in warning and "`k1` stay in float" in warning
    assert warning in batch.stderr
    again = batch.project.build()
    assert not again.built and again.report["steps"][0]["warnings"] == [warning]


def test_integer_convolutions_are_known_to_be_slow(tmp_path):
    batch = Batch(tmp_path, {"m": CONVS}, {name: STEPS[name] for name in ("int8", "uint8")})
    for step in ("int8", "uint8"):
        (warning,) = warnings_of(batch, step)
        assert "ConvInteger" in warning and "`int8-static`" in warning


def test_a_small_convolution_before_many_layers_is_not(tmp_path):
    body = "c = Conv(x, k) h = MatMul(c, w1) g = MatMul(h, w2) y = MatMul(g, w3)"
    built = case(body, "(float[1,8,64] x) => (float[1,8,64] y)", k=normal(8, 8, 1))
    assert warnings_of(Batch(tmp_path, {"m": built}, {"int8": STEPS["int8"]}), "int8") == []


@pytest.mark.parametrize("step", [{"op": "int8-dynamic"}, STATIC], ids=["dynamic", "static"])
def test_one_scale_that_crushes_most_channels(tmp_path, step):
    built = case("y = MatMul(x, w)", w=matrix(64, 64) * SPREAD)
    batch = calibrated(tmp_path, {"m": built}, {"whole": step, "channels": step | {"per_channel": True}})
    assert "crushes most channels of the weight `w`" in warnings_of(batch, "whole")[0]
    assert not any("crushes" in warning for warning in warnings_of(batch, "channels"))


def test_pruned_channels_are_not_crushed(tmp_path):
    built = case("y = MatMul(x, w)", w=matrix(64, 64) * (SPREAD > 1))
    assert warnings_of(Batch(tmp_path, {"m": built}, {"int8": STEPS["int8"]}), "int8") == []


def test_a_step_with_samples_finds_its_result_ruined(tmp_path):
    # One huge activation takes the whole range, and its weights are zero.
    x, w = normal(8, 64), matrix(64, 64)
    x[0, 0], w[0] = 3000, 0
    batch = calibrated(tmp_path, {"m": case("y = MatMul(x, w)", x=x, w=w)}, {"s": STATIC})
    (warning,) = warnings_of(batch, "s")
    assert "it looks ruined: on its own samples, `y` has a relative error of" in warning and '`op = "auto"`' in warning
