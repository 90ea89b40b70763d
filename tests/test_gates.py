"""A gate measures a result against its fp32 model, and decides whether it is published."""

import re
import shutil

import numpy as np
import pytest

from support.calibration import one_step, two_layers, verdict
from support.graphs import case, matrix, normal
from support.judge import relative_error, run
from support.models import WIDTH, files, layers

DATA = {"data": "held_out.npz"}
LIMITS = ["min_cosine", "max_relative_error", "max_abs_diff", "max_kl", "min_top1_agreement", "max_accuracy_drop"]


def outputs(model, samples):
    return np.concatenate([run(model, {"x": row[None]})[0] for row in samples]).astype(np.float64)


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def labelled(project):
    """Labels on which the fp32 model is right three times in four."""
    model, samples = two_layers(project, count=40)
    before = outputs(model, samples)
    labels = np.where(np.arange(40) % 4, before.argmax(axis=1), before.argmin(axis=1))
    np.savez(project.folder / "held_out.npz", x=samples, y=labels, one_hot=np.eye(WIDTH)[labels])
    return samples, before, labels


@pytest.mark.parametrize("limit", LIMITS)
def test_each_limit_holds_the_figure_that_numpy_gives(project, limit):
    samples, before, labels = labelled(project)
    one_step(project, op="nbits", verify=DATA | {"labels": "y"})
    assert "measuring" in project.build().stderr
    after = outputs(project.out / "result.onnx", samples)
    old, new = log_softmax(before), log_softmax(after)
    figure = {
        "min_cosine": np.vdot(before, after) / np.linalg.norm(before) / np.linalg.norm(after),
        "max_relative_error": relative_error(before, after),
        "max_abs_diff": np.abs(before - after).max(),
        "max_kl": (np.exp(old) * (old - new)).sum(axis=1).mean(),
        "min_top1_agreement": np.mean(before.argmax(axis=1) == after.argmax(axis=1)),
        "max_accuracy_drop": 0.75 - np.mean(after.argmax(axis=1) == labels),
    }[limit]
    margin = -1e-4 if limit.startswith("min") else 1e-4
    for required, status in [(float(figure + margin), 0), (float(figure - margin), 1)]:
        one_step(project, op="nbits", verify=DATA | {"labels": "y", limit: required})
        build = project.build(status=status)
        (check,) = verdict(build)["checks"]
        assert (check["limit"], check["required"], check["passed"]) == (limit, required, status == 0)
        assert check["measured"] == pytest.approx(figure, rel=1e-4)
        assert verdict(build)["cached"] and "measuring" not in build.stderr
    shown = re.search(rf"is ([\d.]+), and `{limit}` requires ([\d.]+)", " ".join(build.stderr.split()))
    assert [float(number) for number in shown.groups()] == pytest.approx([figure, required], rel=1e-4)


@pytest.mark.parametrize("labels", ["y", "one_hot"])
def test_labels_give_the_accuracy(project, labels):
    labelled(project)
    one_step(project, op="copy", verify=DATA | {"labels": labels, "max_accuracy_drop": 0, "min_cosine": 1})
    found = verdict(project.build())
    assert (found["accuracy_before"], found["accuracy_after"], found["samples"]) == (0.75, 0.75, 40)


@pytest.mark.parametrize(("labels", "message"), [(np.full(8, WIDTH), "192"), (np.zeros((8, 3)), "3 labels")])
def test_labels_that_cannot_be_classes_are_refused(project, labels, message):
    # Both models would be always wrong, and any limit on the drop would pass.
    _, samples = two_layers(project)
    np.savez(project.folder / "held_out.npz", x=samples, y=labels)
    one_step(project, op="nbits", verify=DATA | {"labels": "y", "max_accuracy_drop": 0})
    assert message in project.build(status=1).report["errors"][0]


def test_a_later_step_is_compared_with_the_fp32_model(project):
    two_layers(project)
    project.recipe("""
        models.model = "model.onnx"
        vars.gate = { data = "held_out.npz" }
        steps.q4.op = "nbits"
        steps.half = { op = "fp16", from = "q4", keep_io_types = false, output = "m.onnx", verify = "{gate}" }
    """)
    (half,) = (step for step in project.build().report["steps"] if step["step"] == "half")
    assert 0.05 < half["verify"]["outputs"][0]["relative_error"] < 0.25


def test_limits_apply_to_every_output_or_to_those_named(project):
    project.save(case("same = Neg(x) y = MatMul(x, w)", "(M x) => (M same, M y)").model)
    np.savez(project.folder / "held_out.npz", x=normal(2, 8, 64))
    one_step(project, op="nbits", verify=DATA | {"max_abs_diff": 0})
    checks = verdict(project.build(status=1))["checks"]
    assert {check["output"]: check["passed"] for check in checks} == {"same": True, "y": False}
    one_step(project, op="nbits", verify=DATA | {"max_abs_diff": 0, "outputs": ["same"]})
    project.build()
    one_step(project, op="nbits", verify=DATA | {"max_abs_diff": 0, "outputs": ["sane"]})
    assert "`same`" in project.build(status=1).report["errors"][0]


def test_an_output_that_becomes_infinite_fails(project):
    project.save(case("y = MatMul(x, w)", w=matrix(64, 64) * 1000).model)
    np.savez(project.folder / "held_out.npz", x=normal(2, 8, 64) * 1000)
    one_step(project, op="fp16", keep_io_types=False, verify=DATA | {"min_cosine": 0})
    assert "infinite" in project.build(status=1).report["errors"][0]


def test_outputs_that_are_all_nan_pass_no_limit(project):
    project.save(case("h = MatMul(x, w) n = Abs(h) m = Neg(n) y = Log(m)").model)
    np.savez(project.folder / "held_out.npz", x=normal(2, 8, 64))
    one_step(project, op="nbits", verify=DATA | {"min_cosine": 0.999})
    assert "NaN" in project.build(status=1).report["errors"][0]


@pytest.mark.parametrize("gate", [True, {}])
def test_without_data_a_gate_loads_the_model(project, gate):
    project.save(layers())
    one_step(project, op="nbits", verify=gate)
    assert verdict(project.build())["passed"]
    before = files(project.out)
    project.save(case("h = MatMul(x, w) y = vendor.Mystery(h)").model)
    assert "does not load" in project.build(status=1).report["errors"][0]
    assert files(project.out) == before


CHAIN = """
    vars = { block = 16, limit = 0.5 }
    models.model = "model.onnx"
    steps.other = { op = "metadata", set.block = "{block}", output = "other.onnx" }
    steps.after = { op = "fp16", from = "q4", output = "after.onnx" }
    [steps.q4]
    op = "nbits"
    block_size = "{block}"
    output = "q4.onnx"
    external_data = true
    verify = { data = "held_out.npz", min_cosine = "{limit}" }
"""
STRICT = ["--set", "block=64", "--set", "limit=0.99999"]


@pytest.mark.parametrize("flags", [[], ["-k"]])
def test_a_failed_gate_keeps_the_previous_output(project, flags):
    two_layers(project)
    project.recipe(CHAIN)
    project.build()
    before = files(project.out)
    # The second run finds the result and its figures in the cache.
    for _ in range(2):
        build = project.build(*STRICT, *flags, status=1)
        assert build.steps("failed") == {"model:q4"} and "requires 0.99999" in build.stderr
        after = files(project.out)
        assert after.keys() == before.keys()
        changed = {name for name in before if before[name] != after[name]}
        assert changed == {"other.onnx"} if flags else changed <= {"other.onnx"}


@pytest.mark.parametrize("arguments", [[], ["-k"], ["after"]])
def test_a_failed_gate_publishes_nothing_made_from_its_result(project, arguments):
    two_layers(project)
    project.recipe(CHAIN)
    build = project.build(*STRICT, *arguments, status=1)
    assert files(project.out).keys() <= {"other.onnx"}
    assert all(output["step"] == "other" for output in build.report["outputs"])


def test_a_dry_run_measures_nothing(project):
    two_layers(project)
    one_step(project, op="int8-static", calibration="calibration.npz", verify=DATA | {"min_cosine": 1})
    build = project.build("--dry-run")
    assert build.steps("skipped") == {"model:s"} and "measuring" not in build.stderr
    assert not project.cache.exists()


@pytest.mark.parametrize("data", ["calibration.npz", "copy.npz", "compressed.npz", "held_out.npz"])
def test_measuring_on_the_calibration_data_warns(project, data):
    two_layers(project)
    shutil.copy(project.folder / "calibration.npz", project.folder / "copy.npz")
    np.savez_compressed(project.folder / "compressed.npz", y=np.zeros(8), **np.load(project.folder / "copy.npz"))
    one_step(project, op="int8-static", calibration="calibration.npz", verify={"data": data})
    assert ("same data" in project.build().stderr) == (data != "held_out.npz")


def test_other_tokens_with_the_same_mask_do_not_warn(project):
    body = "e = Gather(w, ids) f = Cast<to=1>(mask) u = Transpose(f) y = Mul(e, u)"
    project.save(case(body, "(int64[1,8] ids, int64[1,8] mask) => (float[1,8,64] y)").model)
    one_step(project, op="int8-static", calibration="calibration.npz", verify=DATA)
    for name, seed in [("calibration", 1), ("held_out", 2)]:
        ids = np.random.default_rng(seed).integers(0, 64, (5, 8), np.int32)
        np.savez(project.folder / f"{name}.npz", ids=ids, mask=np.ones((5, 8), np.int64))
    assert "same data" not in project.build().stderr


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"min_cosine": 0.9}, "needs `data`"),
        (DATA | {"min_cosin": 0.9}, "min_cosine"),
        (DATA | {"min_cosine": 99}, "from 0 to 1"),
        (DATA | {"max_kl": -1}, "not negative"),
        (DATA | {"max_kl": float("nan")}, "number"),
        (DATA | {"max_kl": "small"}, "expected"),
        (DATA | {"max_accuracy_drop": 0.01}, "needs `labels`"),
        ({"data": "absent.npz"}, "does not exist"),
        ({"data": {"file": "held_out.npz", "input": {}}}, "inputs"),
        ("held_out.npz", "table"),
    ],
)
def test_recipe_errors(project, gate, message):
    two_layers(project)
    one_step(project, op="nbits", verify=gate)
    build = project.build(status=2)
    assert message in build.report["errors"][0] and "recipe.toml" in build.stderr
    assert not files(project.out)
