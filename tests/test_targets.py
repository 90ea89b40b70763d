"""The `target` table, held against the runtimes in both versions of transformers.js."""

import numpy as np
import onnx
import pytest

from support.calibration import one_step
from support.forms import FORMS
from support.graphs import case, matrix, normal, scopes
from support.judge import Batch, relative_error, run
from support.web import BACKENDS

every_backend = pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.target)


def expected_values(built):
    """From the newest runtime's CPU provider, at an opset and an IR version that it loads."""
    model = onnx.ModelProto()
    model.CopyFrom(built.model)
    model.opset_import[0].version = min(model.opset_import[0].version, 21)
    model.ir_version = min(model.ir_version, 10)
    return run(model, built.feeds)[0].ravel()


def fault_in(result, expected, tolerance):
    if isinstance(result, str):
        return "cannot load"
    is_right = result.shape == expected.shape and relative_error(expected, result) < tolerance
    return None if is_right else "gives wrong values"


def fault_said(step):
    said = " ".join([step["reason"], *step["warnings"]])
    return next((fault for fault in ("cannot load", "gives wrong values") if fault in said), None)


@pytest.mark.integration
@every_backend
def test_the_table_says_what_the_runtime_does(tmp_path, backend):
    batch = Batch(tmp_path, FORMS, {"s": {"op": "copy", "target": backend.target}})
    results = backend.run({name: (tmp_path / f"{name}.onnx", built.feeds) for name, built in FORMS.items()})
    seen = {name: fault_in(results[name], expected_values(built), 0.02) for name, built in FORMS.items()}
    assert {name: fault_said(batch.steps[name, "s"]) for name in FORMS} == seen


def lookup(width):
    io = f"(int64[4] ids) => (float[4,{width}] y)"
    return case("y = Gather(table, ids)", io, ids=[3, 0, 99, 5], table=normal(128, width))


BRANCHES = case(
    """y = If(flag) <then_branch = t() => (M a) <float[64,64] w> { a = MatMul(x, w) },
    else_branch = e() => (M c) <float[64,64] w> { w2 = Constant() h = MatMul(x, w) c = MatMul(h, w2) }>""",
    "(M x, bool flag) => (M y)",
    flag=False,
)
FUNCTION = case(
    "y = local.Shift(x)",
    functions=[f"Shift(a) => (c) {{ k = Constant<value=float[8,64] {{{', '.join(['1.5'] * 512)}}}>() c = Add(a, k) }}"],
)
IMAGES = case(
    """h = Conv<kernel_shape=[1,1], dilations=[1,1], strides=[1,1], pads=[0,0,0,0]>(x, k)
    r = Resize<mode="linear">(h, , , sizes) p = GlobalAveragePool(r) y = Add(r, p)""",
    "(float[1,4,16,1024] x) => (float[1,4,16,1500] y)",
    x=1 + normal(1, 4, 16, 1024),
    k=matrix(4, 4).reshape(4, 4, 1, 1),
    sizes=[1, 4, 16, 1500],
)


@pytest.mark.integration
@every_backend
def test_what_qbuild_makes_for_a_target_runs_there(tmp_path, backend):
    tables = {"op": "nbits", "ops": ["Gather"], "target": backend.target, "models": ["whole", "odd"]}
    steps = {
        "table": tables,
        "asymmetric": tables | {"symmetric": False},
        "fp16": {"op": "fp16", "target": backend.target, "models": ["images"]},
        "external": {"op": "copy", "external_data": True, "models": ["branches", "function"]},
    }
    models = {"whole": lookup(64), "odd": lookup(96), "images": IMAGES, "branches": BRANCHES, "function": FUNCTION}
    batch = Batch(tmp_path, models, steps)
    made = [key for key, step in batch.steps.items() if not fault_said(step)]
    assert {("images", "fp16"), ("branches", "external")} <= set(made)
    # That build has no operator for a table in blocks.
    assert len(made) == (3 if backend.target == "wasm@1.31" else 7), batch.stderr

    results = backend.run({key: (batch.path(*key), models[key[0]].feeds) for key in made})
    for (model, step), result in results.items():
        tolerance = 0.15 if model in ("whole", "odd") else 0.005
        assert fault_in(result, expected_values(models[model]), tolerance) is None, (model, step, result)


def test_a_subgraph_s_external_tensors_move_to_the_main_graph(tmp_path):
    batch = Batch(tmp_path, {"m": BRANCHES}, {"s": {"op": "copy", "external_data": True}})
    onnx.checker.check_model(batch.path("m", "s"), full_check=True)
    main, *branches = scopes(batch.load("m", "s").graph)
    assert len(main.initializer) == 3 and not any(branch.initializer for branch in branches)
    for flag in (True, False):
        feeds = BRANCHES.feeds | {"flag": np.array(flag)}
        np.testing.assert_array_equal(run(batch.path("m", "s"), feeds), run(BRANCHES.model, feeds))


@pytest.mark.parametrize(
    ("target", "status", "message"),
    [
        ("cpu@1.24", 0, None),
        ("cpu", 0, 'or say that a later one will do: `target = "cpu@1.24"`'),
        ("cpu@1.23", 1, "ONNX Runtime before 1.24 on cpu cannot load ConvInteger with int8 weights"),
        ("tensorrt", 1, "cannot load dynamic int8"),
        ("webgl", 2, "webgpu"),
        ("cpu@1.9", 2, "from 1.21 on"),
    ],
)
def test_a_target_fails_or_warns(project, target, status, message):
    project.save(FORMS["conv_int8"].model)
    one_step(project, op="copy", target=target)
    stderr = project.run("recipe.toml", status=status).stderr
    assert message in stderr if message else "warning" not in stderr
    assert (project.out / "result.onnx").exists() == (status == 0)


def test_the_consumer_warns_from_the_same_table(project):
    project.save(FORMS["conv_int8"].model)
    project.recipe("""
        models.model = "model.onnx"
        publish.consumer = "transformers.js"
        steps.s = { op = "copy", output = "onnx/model_int8.onnx" }
    """)
    (warning,) = project.build().report["steps"][0]["warnings"]
    assert warning.startswith("transformers.js 3 on cpu or wasm or webgpu cannot load ConvInteger with int8 weights")
