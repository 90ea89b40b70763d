"""`auto` finds a file that is good enough, says how, and keeps to its choice.

Which candidate is quickest depends on the machine. So a test of the winner names a target that is not timed.
"""

import re
import tomllib

import numpy as np
import onnx
import pytest

from support.calibration import one_step, save_feeds, verdict
from support.graphs import case, constants, matrix, normal, op_types
from support.judge import large_floats, relative_error, run
from support.models import files
from support.networks import convolutional, feeds_like, fragile, perceptron, transformer

AUTO = {"op": "auto", "calibration": "samples"}


def prepare(project, source, count=32):
    project.save(source.model)
    save_feeds(project.folder / "samples", feeds_like(source, count))
    save_feeds(project.folder / "held_out", feeds_like(source, 8, seed=1))


def search(project, **keys):
    """The step's entry in the report."""
    one_step(project, **AUTO | keys)
    (step,) = project.build().report["steps"]
    return step


def result(project):
    return onnx.load(project.out / "result.onnx")


def error(project, source):
    (feeds,) = feeds_like(source, 1, seed=2)
    return relative_error(run(source.model, feeds)[0], run(result(project), feeds)[0])


def chosen(step):
    (trial,) = [trial for trial in step["trials"] if trial["verdict"] == "chosen"]
    return trial


def chosen_steps(step):
    return list(tomllib.loads(step["weights"]["choice"])["steps"].values())


@pytest.mark.parametrize(
    ("network", "keys"),
    [
        (transformer, {}),
        (transformer, {"target": "wasm"}),
        (transformer, {"target": "webgpu@1.31", "prefer": "size", "verify": {"data": "held_out", "min_cosine": 0.9}}),
        (convolutional, {}),
        (convolutional, {"target": "tensorrt"}),
        (convolutional, {"target": "qnn"}),
        (fragile, {"target": "wasm", "exclude": ["first"]}),
    ],
)
def test_the_printed_steps_give_the_same_bytes(project, network, keys):
    prepare(project, network())
    step = search(project, **keys)
    found = (project.out / "result.onnx").read_bytes()
    assert chosen(step)["bytes"] == len(found)
    assert step["weights"]["choice"].strip() in project.run("recipe.toml").stdout

    project.write("plain.toml", 'models = { model = "model.onnx" }\n' + step["weights"]["choice"])
    assert "auto" not in {entry["op"] for entry in chosen_steps(step)}
    project.run("plain.toml", "--cache", "other-cache")
    assert (project.folder / "out/plain/result.onnx").read_bytes() == found


def test_the_choice_is_cached_with_its_account(project):
    prepare(project, convolutional())
    first = search(project)
    assert all(trial["time"] > 0 for trial in first["trials"] if trial["verdict"] == "chosen")
    (project.out / "result.onnx").unlink()
    again = search(project)
    assert again["status"] == "cached"
    assert (again["trials"], again["weights"]) == (first["trials"], first["weights"])


def test_the_gates_limits_steer_the_search_and_its_data_does_not(project):
    source = transformer()
    prepare(project, source)
    loose = search(project, target="wasm", verify={"data": "held_out", "max_relative_error": 0.1})
    assert "MatMulInteger" in op_types(result(project))

    save_feeds(project.folder / "held_out", feeds_like(source, 8, seed=5))
    assert search(project, target="wasm", verify={"data": "held_out", "max_relative_error": 0.1})["status"] == "cached"

    strict = search(project, target="wasm", verify={"data": "held_out", "max_relative_error": 0.008})
    assert strict["verify"]["passed"] and chosen(strict)["error"]["limit"] == 0.008
    assert error(project, source) < 0.008 < chosen(loose)["error"]["measured"]


def test_candidates_are_judged_on_samples_that_they_were_not_fitted_to(project):
    source = perceptron()
    project.save(source.model)
    feeds = feeds_like(source)
    # Ranges from the even samples clip the odd ones.
    for index, feed in enumerate(feeds):
        feed["x"] *= 1 if index % 2 else 0.05
    stacked = np.stack([feed["x"] for feed in feeds])
    np.savez(project.folder / "samples.npz", x=stacked)
    step = search(project, target="qnn", calibration="samples.npz")
    assert step["trials"][0]["error"]["measured"] > 0.5
    assert chosen(step)["candidate"].endswith("on all samples") and error(project, source) < 0.05
    assert any("the best that it found" in warning for warning in step["warnings"])


def test_a_wild_sample_that_ruins_the_winner_brings_the_safe_choice(project):
    source = perceptron()
    project.save(source.model)
    samples = np.stack([feed["x"] for feed in feeds_like(source, 80)])
    samples[71] *= 300
    np.savez(project.folder / "samples.npz", x=samples)
    step = search(project, target="tensorrt", calibration="samples.npz")
    assert any("unlike the rest" in warning for warning in step["warnings"])
    assert error(project, source) < 0.05


def test_a_layer_that_cannot_be_rounded_stays_in_float_and_the_rest_do_not(project):
    source = fragile()
    prepare(project, source)
    step = search(project, target="wasm")
    assert step["trials"][0]["verdict"] == "too far from fp32"
    assert large_floats(result(project)) == {"w2"}
    assert op_types(result(project)).count("MatMulInteger") == 2
    assert error(project, source) < 0.05


def test_outliers_are_smoothed_so_that_every_product_is_in_integers(project):
    source = transformer()
    prepare(project, source)
    step = search(project, target="wasm")
    assert "smooth" in chosen(step)["candidate"]
    assert op_types(result(project)).count("MatMulInteger") == 2
    assert error(project, source) < 0.05


def test_size_takes_four_bits_only_where_they_are_good_enough(project):
    prepare(project, perceptron())
    sizes = {}
    for limit in (0.3, 0.02):
        step = search(project, target="cuda", prefer="size", verify={"data": "held_out", "max_relative_error": limit})
        sizes[limit] = chosen(step)["bytes"]
        assert op_types(result(project)).count("MatMulNBits") == (3 if limit == 0.3 else 0)
    assert sizes[0.3] < 0.7 * sizes[0.02]


def test_when_nothing_is_good_enough_it_says_so(project):
    source = perceptron()
    prepare(project, source)
    step = search(project, verify={"data": "held_out", "max_relative_error": 1e-5})
    assert error(project, source) < 1e-5
    assert any("nothing smaller was good enough" in warning for warning in step["warnings"])


def test_a_gate_can_still_fail(project):
    source = perceptron()
    prepare(project, source)
    save_feeds(project.folder / "held_out", [{"x": 100 * feed["x"]} for feed in feeds_like(source, 4)])
    one_step(project, **AUTO, target="qnn", verify={"data": "held_out", "max_relative_error": 0.05})
    assert not verdict(project.build(status=1))["passed"]
    assert not (project.out / "result.onnx").exists()


def test_scores_far_from_zero_are_judged_by_their_differences(project):
    scores = "z = MatMul(u, w3) y = Add(z, offset)"
    source = perceptron(scores, "float[8,128] y", w3=8 * matrix(128, 128), offset=1000.0)
    source.model.graph.output[0].name = source.model.graph.node[-1].output[0] = "logits"
    prepare(project, source)
    assert chosen(search(project, target="wasm"))["error"]["figure"] == "kl"


def test_what_a_model_picks_is_judged_by_the_scores_behind_it(project):
    """Near ties swap places at the smallest error, so by its indices no candidate would do."""
    source = perceptron("z = MatMul(u, w3) best, y = TopK(z, count)", "int64[8,100] y", count=np.array([100]))
    prepare(project, source)
    step = search(project, target="wasm")
    assert not large_floats(result(project)) and not step["warnings"]
    assert [output.name for output in result(project).graph.output] == ["y"]


def test_a_voice_is_judged_by_its_sound(project):
    """The least error in the pitch moves the phase, so that the waveforms are unrelated."""
    body = """h = MatMul(x, w) a = Abs(h) mean = ReduceMean(a) phase = Mul(time, mean) tone = Sin(phase)
        hiss = RandomNormalLike<scale=0.02>(tone) audio = Add(tone, hiss)"""
    time = np.arange(16000, dtype=np.float32)[None]
    prepare(project, case(body, "(float[1,128] x) => (float[1,16000] audio)", w=matrix(128, 128), time=time), 16)
    step = search(project, target="wasm")
    assert chosen(step)["error"]["figure"] == "spectral_distance"
    assert not large_floats(result(project)) - {"time"}


def with_a_loud_input(tail, outputs, **arrays):
    """One input is huge and has no weight, so that unsmoothed integers lose all the others."""
    weight = matrix(128, 128)
    weight[0] = 0
    body = f"l = Add(x, loud) h = MatMul(l, w) {tail}"
    return case(body, f"(float[8,128] x) => ({outputs})", w=weight, loud=np.float32([3000] + 127 * [0]), **arrays)


@pytest.mark.parametrize(
    ("tail", "outputs"),
    [
        ("y = SequenceConstruct(h)", "seq(float[8,128]) y"),
        ("y = Cast<to=8>(h)", "string[8,128] y"),
        ("present_score = Identity(h)", "float[8,128] present_score"),
        ("d = Cast<to=11>(h) y = ArgMax<axis=1>(d)", "int64[8,1] y"),
        ("y = ArgMax<axis=1>(h)", "int64[8,1] y"),
        ("far = Add(h, offset) y = ArgMax<axis=0>(far)", "int64[1,128] y"),
    ],
)
def test_damage_shows_in_any_kind_of_output(project, tail, outputs):
    source = with_a_loud_input(tail, outputs, offset=100.0)
    prepare(project, source)
    search(project, target="wasm")
    models = source.model, result(project)
    expected, actual = (np.float64(run(model, source.feeds)[0]) for model in models)
    assert np.isclose(expected, actual, atol=0.1).mean() > 0.85


def test_an_output_that_cannot_be_compared_gets_the_safe_choice_and_a_warning(project):
    tail = "d = Cast<to=11>(x) h = MatMul(d, wide) y = SequenceConstruct(h)"
    prepare(project, case(tail, "(M x) => (seq(double[8,64]) y)", wide=np.float64(matrix(64, 64))))
    (warning,) = search(project)["warnings"]
    assert "cannot compare the output `y`" in warning


def test_nan_from_the_fp32_model_fails_the_step(project):
    prepare(project, perceptron("z = MatMul(u, w3) y = Sqrt(z)"))
    one_step(project, **AUTO)
    assert "NaN" in project.run("recipe.toml", status=1).stderr


def test_qnn_refuses_a_model_that_it_cannot_quantize(project):
    prepare(project, perceptron())
    project.recipe("""
        models.model = "model.onnx"
        steps.half = { op = "fp16" }
        steps.s = { op = "auto", from = "half", target = "qnn", calibration = "samples", output = "result.onnx" }
    """)
    assert "start from a model in fp32" in project.run("recipe.toml", status=1).stderr


def test_the_printed_steps_fit_a_recipe_with_other_models_and_steps(project):
    project.save(convolutional().model)
    opening = """models = { a = "model.onnx", b = "model.onnx" }
        steps.s-a = { op = "copy" }
        [steps.tagged]
        op = "metadata"
        from = "s"
        set.key = 1
        output = "{model}.onnx"
    """
    project.recipe(opening + '[steps.s]\nop = "auto"\n')
    steps = project.build().report["steps"]
    choices = "\n".join(step["weights"]["choice"] for step in steps if step["op"] == "auto")
    lines = re.findall(r"# In \[steps.tagged\], put: (.*\n)", choices)
    project.write("plain.toml", opening + "".join(lines) + choices)
    project.run("plain.toml")
    assert files(project.folder / "out/plain") == files(project.out) != {}


@pytest.mark.parametrize(("keys", "in_float"), [({"exclude": ["mid*"]}, {"w2"}), ({"only": ["w2"]}, {"w1", "w3"})])
def test_the_selection_holds_in_every_step(project, keys, in_float):
    source = perceptron()
    prepare(project, source)
    search(project, target="wasm", **keys)
    assert large_floats(result(project)) == in_float
    for name in in_float:
        np.testing.assert_array_equal(constants(result(project))[name], constants(source.model)[name])


@pytest.mark.parametrize(("count", "warning"), [(1, "too few to set any aside"), (8, "uncertain"), (16, None)])
def test_few_samples_get_a_warning(project, count, warning):
    prepare(project, convolutional(), count)
    warnings = search(project)["warnings"]
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_without_samples_no_model_is_run(project):
    source = convolutional()
    project.save(source.model)
    one_step(project, op="auto")
    (step,) = project.build("--offline", env={"ORT_DYLIB_PATH": "absent"}).report["steps"]
    assert [entry["op"] for entry in chosen_steps(step)] == ["optimize", "int8-weights"]
    assert any("ran no model" in note for note in step["notes"])
    assert not large_floats(result(project)) and error(project, source) < 0.03


@pytest.mark.parametrize("keys", [{"op": "auto"}, AUTO])
def test_only_the_very_smallest_weights_are_spared(project, keys):
    body = "e = Gather(table, ids) h = MatMul(e, small) y = MatMul(h, large)"
    weights = {"table": normal(200, 80), "small": matrix(80, 64), "large": matrix(64, 8000)}
    prepare(project, case(body, "(int64[4] ids) => (float[4,8000] y)", ids=np.arange(4), **weights))
    one_step(project, **keys, target="webgpu")
    project.build()
    stored = constants(result(project))
    assert {name for name, array in stored.items() if array.size in (80 * 64, 200 * 80) and array.itemsize > 1} == {
        "small"
    }


def test_a_model_without_weights_is_copied(project):
    source = case("y = Relu(x)")
    prepare(project, source)
    assert [entry["op"] for entry in chosen_steps(search(project))] == ["copy"]
    assert error(project, source) == 0


def test_qnn_needs_samples_of_one_shape(project):
    project.save(convolutional().model)
    one_step(project, op="auto", target="qnn")
    assert "give the step `calibration`" in project.run("recipe.toml", status=1).stderr
    save_feeds(project.folder / "samples", [{"x": normal(batch, 16, 8, 8)} for batch in (1, 2)])
    one_step(project, **AUTO, target="qnn")
    assert "fixed shape for the input `x`" in project.run("recipe.toml", status=1).stderr


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [({"prefer": "fast"}, 2, "speed"), ({"per_channel": True}, 2, "per_channel"), ({"exclude": ["nil"]}, 1, "`nil`")],
)
def test_bad_options(project, keys, status, message):
    prepare(project, perceptron(), 4)
    one_step(project, **AUTO | keys)
    assert message in project.run("recipe.toml", status=status).stderr
