"""Judges the results of `optimize`, which must compute what their source does but for rounding."""

import onnx

from support.graphs import op_types
from support.judge import assert_close, interface, run

OPTIMIZE = {"op": "optimize"}


def assert_equivalent(source, result, tolerance=1e-5):
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(source.model)
    assert_close(run(source.model, source.feeds), run(result, source.feeds), tolerance)


def operators(model):
    """Those of all scopes but Constant, sorted, with spaces between them."""
    return " ".join(sorted(op for op in op_types(model) if op != "Constant"))


def opset_of(model):
    return {entry.domain: entry.version for entry in model.opset_import}[""]


def notes(batch, model, step="all"):
    return "\n".join(batch.steps[model, step]["notes"])


def if_else(then, otherwise, kind="M"):
    """An If on `flag` that gives `y`. The branches must give `yes` and `no`."""
    branches = f"then_branch=a () => ({kind} yes) {then}, else_branch=c () => ({kind} no) {otherwise}"
    return f"y = If<{branches}>(flag)"
