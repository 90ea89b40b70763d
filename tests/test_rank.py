"""`qbuild rank` finds the node that a step damages most."""

import json
import tomllib

import numpy as np
import pytest

from support.calibration import one_step, save_feeds, verdict
from support.graphs import case, matrix, normal
from support.networks import feeds_like, perceptron, transformer

GATE = {"data": "data.npz"}
STEPS = {
    "nbits": {"op": "nbits", "bits": 8},
    "int8-dynamic": {"op": "int8-dynamic", "weight_type": "uint8"},
    "int8-weights": {"op": "int8-weights"},
    "int8-static": {"op": "int8-static", "calibration": "data.npz", "weight_type": "uint8"},
}


def plant(project, name="bad"):
    """The middle layer has huge weights in rows whose input is always zero."""
    first, middle = matrix(64, 64), matrix(64, 64, seed=1)
    first[:, ::16], middle[::16] = 0, 40
    body = "[first] h = MatMul(x, w1) t = Tanh(h) g = MatMul(t, w2) u = Tanh(g) [last] y = MatMul(u, w3)"
    model = case(body, w1=first, w2=middle).model
    model.graph.node[2].name = name
    project.save(model)
    np.savez(project.folder / "data.npz", x=normal(4, 8, 64))


def ranking(project, *arguments):
    (found,) = json.loads(project.run("rank", "recipe.toml", "s", "--json", *arguments).stdout)["rankings"]
    return found["nodes"]


def printed_lines(project, target="s"):
    text = project.run("rank", "recipe.toml", target, "--top", 1).stdout
    return text[text.index("# To keep") :]


def error(project):
    return verdict(project.build())["outputs"][0]["relative_error"]


@pytest.mark.parametrize("op", STEPS)
def test_the_planted_node_comes_first(project, op):
    plant(project)
    one_step(project, **STEPS[op], verify=GATE)
    nodes = ranking(project)
    assert nodes[0]["node"] == "bad" and {node["node"] for node in nodes} == {"first", "bad", "last"}
    assert nodes[0]["relative_error"] > 5 * nodes[1]["relative_error"]
    assert not project.out.exists()
    one_step(project, **STEPS[op], verify=GATE, only=["bad"])
    assert error(project) == pytest.approx(nodes[0]["relative_error"])


@pytest.mark.parametrize(
    ("op", "name"),
    [*((op, "/block.0/MatMul") for op in STEPS), *(("nbits", name) for name in ["", "*", 'a[0]{b,c}\\"?', "{model}"])],
)
def test_the_printed_lines_work_in_the_recipe(project, op, name):
    plant(project, name)
    path = one_step(project, **STEPS[op], verify=GATE)
    before = error(project)
    path.write_text(path.read_text() + printed_lines(project))
    assert 0 < error(project) < before / 5


def uneven_columns():
    middle = matrix(128, 128)
    middle[:, 0] *= 30
    return perceptron(w2=middle)


@pytest.mark.parametrize(("op", "network"), [("int8-static", transformer), ("int8-dynamic", uneven_columns)])
def test_the_suggested_options_give_the_promised_error(project, op, network):
    source = network()
    project.save(source.model)
    save_feeds(project.folder / "samples", feeds_like(source, 8))
    keys = {"op": op, "verify": {"data": "samples"}} | ({"calibration": "samples"} if op == "int8-static" else {})
    path = one_step(project, **keys)
    (found,) = json.loads(project.run("rank", "recipe.toml", "s", "--json").stdout)["rankings"]
    assert error(project) == pytest.approx(found["relative_error"])
    promised = found["options"][-1]["relative_error"]

    text = project.run("rank", "recipe.toml", "s").stdout
    path.write_text(path.read_text() + text[text.index("# These options") : text.index("# To keep")])
    assert error(project) == pytest.approx(promised) and promised < 0.9 * found["relative_error"]


def test_options_that_need_samples_are_tried_on_the_rankings_own(project):
    source = transformer()
    project.save(source.model)
    save_feeds(project.folder / "samples", feeds_like(source, 8))
    one_step(project, op="int8-dynamic", verify={"data": "samples"})
    text = project.run("rank", "recipe.toml", "s").stdout
    assert "\nsmooth = " in text and "need `calibration`" in text


def test_an_auto_step_is_not_ranked(project):
    plant(project)
    one_step(project, op="auto", verify=GATE)
    assert "ranks its layers itself" in project.run("rank", "recipe.toml", "s", status=2).stderr


def test_the_lines_keep_earlier_exclusions_and_name_the_model(project):
    plant(project)
    project.recipe("""
        models = { "a.b" = "model.onnx", other = "model.onnx" }
        steps.s = { op = "nbits", exclude = ["fir*"], verify.data = "data.npz" }
    """)
    assert tomllib.loads(printed_lines(project, "a.b:s")) == {"for": {"a.b": {"exclude": ["fir*", "bad"]}}}


def test_a_second_ranking_runs_no_model_unless_the_samples_differ(project):
    plant(project)
    one_step(project, op="nbits", verify=GATE)
    first = ranking(project)
    assert "measuring" not in project.run("rank", "recipe.toml", "s").stderr
    assert ranking(project, "--samples", 1) != first == ranking(project)


def test_data_from_the_command_line(project):
    plant(project)
    np.savez(project.folder / "other.npz", window=normal(2, 8, 64))
    one_step(project, op="nbits")
    assert "--data" in project.run("rank", "recipe.toml", "s", status=2).stderr
    assert ranking(project, "--data", "other.npz", "--input", "x=window")[0]["node"] == "bad"


def test_a_step_is_ranked_on_the_result_before_it(project):
    plant(project)
    project.recipe("""
        models.model = "model.onnx"
        steps.tagged = { op = "metadata", set.a = 1 }
        steps.s = { op = "nbits", from = "tagged", verify.data = "data.npz" }
    """)
    assert ranking(project)[0]["node"] == "bad"
    assert "converts no weights" in project.run("rank", "recipe.toml", "tagged", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [(["-n"], "no dry run"), (["--samples", 0], "--samples"), (["--data", "x"], "not exist")]
)
def test_usage_errors(project, arguments, message):
    plant(project)
    one_step(project, op="nbits", verify=GATE)
    assert message in project.run("rank", "recipe.toml", "s", *arguments, status=2).stderr
