"""Every kind of graph that the other ops convert also goes through int8-static, calibrated on its own feed."""

import onnx
import pytest

import test_graphs_opsets
import test_graphs_random
import test_graphs_scopes
import test_graphs_types
import test_graphs_weights
from support.calibration import STATIC, calibrated
from support.judge import assert_close, interface, run

TABLES = {
    "opsets": test_graphs_opsets.CASES,
    "random": test_graphs_random.CASES,
    "scopes": test_graphs_scopes.CASES,
    "types": test_graphs_types.CASES,
    "weights": test_graphs_weights.CASES,
}
# Seven-bit weights cannot saturate, so the tolerance holds on every CPU.
STEPS = {
    "tensors": STATIC | {"reduce_range": True},
    "channels": STATIC | {"reduce_range": True, "per_channel": True, "activation_type": "int8"},
}
# These cannot be written in the opset that the step needs.
REFUSED = {
    "opsets_resize_computed_10": ("tensors", "channels"),
    "opsets_resize_both_ways_10": ("tensors", "channels"),
}


CASES = {f"{table}_{name}": c for table, cases in TABLES.items() for name, c in cases.items()}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    return calibrated(tmp_path_factory.mktemp("graphs"), CASES, STEPS)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", CASES)
def test_conversion(batch, name, step):
    if step in REFUSED.get(name, ()):
        assert "export it with opset" in batch.steps[name, step]["reason"]
        return
    source, result = CASES[name], batch.load(name, step)
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(source.model)
    # Most outputs of a Softmax over a thousand values are below one step of its fixed range, as in the reference.
    assert_close(run(source.model, source.feeds), run(result, source.feeds), 0.5 if "softmax_default" in name else 0.15)
