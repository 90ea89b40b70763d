"""Gates on what a model is for: its words, its sound, and the user's own program."""

import json
import sys

import numpy as np
import pytest

from support.calibration import one_step, save_feeds, two_layers, verdict
from support.git import Repository, include
from support.graphs import case, normal
from support.judge import recipe, toml
from support.media import save_clip, speech
from support.models import files
from support.project import ROOT
from support.seq2seq import (
    END,
    HEAD,
    LINES,
    ROTATION,
    TABLE,
    cached_decoder,
    encoder,
    first_decoder,
    merged_decoder,
    save_export,
)

PARTS = {"encoder": "export/encoder.onnx", "decoder": "export/decoder.onnx"}
WORD_COUNT = 13
SWAP = {"op": "command", "run": ["cp", "new.onnx", "output.onnx"], "inputs": {"new.onnx": "new/{model}.onnx"}}


def swapped_parts(project, new_encoder, new_decoder, max_wer=0):
    """A step `s` hands back these two models."""
    save_export(project)
    project.save(new_encoder, "new/encoder.onnx")
    project.save(new_decoder, "new/decoder.onnx")
    project.recipe(recipe(PARTS, {"s": SWAP | {"verify": {"data": LINES, "max_wer": max_wer}}}))


def word_errors(build):
    return {step["model"]: step["verify"]["word_errors"] for step in build.report["steps"]}


def confusing(head, first, second):
    order = np.arange(64)
    order[[first, second]] = second, first
    return head[:, order]


def test_a_good_variant_passes_and_is_not_measured_again(project):
    save_export(project)
    gate = {"data": LINES, "max_wer": 0}
    project.recipe(recipe(PARTS, {"q4": {"op": "nbits", "verify": gate}, "half": {"op": "fp16", "verify": gate}}))
    errors = word_errors(project.build())
    assert errors["encoder"] == errors["decoder"]
    assert [errors["decoder"][key] for key in ("wer", "words", "samples")] == [0, WORD_COUNT, 4]
    assert all(step["verify"]["cached"] for step in project.build().report["steps"])


def test_the_whisper_recipe_with_clips(project):
    """Its encoder hears the same sentence in every clip."""
    save_export(project)
    states = TABLE[[[5, 9, 33, END]]] @ ROTATION
    io = "(float[b,80,3000] input_features) => (float[1,4,64] last_hidden_state)"
    body = "level = ReduceMean(input_features) quiet = Mul(level, tiny) last_hidden_state = Add(states, quiet)"
    project.save(case(body, io, states=states, tiny=np.float32(1e-3)).model, "export/encoder_model.onnx")
    project.save(merged_decoder(), "export/decoder_model_merged.onnx")
    project.write("export/preprocessor_config.json", json.dumps({"feature_extractor_type": "WhisperFeatureExtractor"}))
    project.write("export/config.json", "{}")
    for seed in range(4):
        save_clip(project, f"clips/{seed}.wav", speech(seed=seed))
    build = project.build("q4f16", "--set=source=export", "--set=clips=clips", recipe=ROOT / "recipes/whisper.toml")
    counts = [step["verify"]["word_errors"] for step in build.report["steps"]]
    assert [(count["errors"], count["words"]) for count in counts] == [(0, 6)] * 4


def test_word_errors_are_counted_and_shown(project):
    swapped_parts(project, encoder(), merged_decoder(confusing(HEAD, 60, 61)), max_wer=0.05)
    build = project.build("-k", "--report=report.md", status=1)
    assert word_errors(build)["decoder"]["wer"] == 1 / WORD_COUNT
    assert '"w2 w2 w60 w7 w41"' in build.stderr and '"w2 w2 w61 w7 w41"' in build.stderr
    assert "7.7% ✗" in (project.folder / "report.md").read_text() and files(project.out) == {}

    swapped_parts(project, encoder(), merged_decoder(confusing(HEAD, 60, 61)), max_wer=0.08)
    assert all(step["verify"]["cached"] for step in project.build().report["steps"])


@pytest.mark.parametrize("head", [normal(64, 64), confusing(HEAD, 1, 3)])
def test_a_decoder_that_is_ruined_only_after_its_first_step_fails(project, head):
    swapped_parts(project, encoder(), merged_decoder(head), max_wer=0.3)
    assert "word error rate" in project.build(status=1).stderr and files(project.out) == {}


def test_a_nan_among_the_scores_fails(project):
    head = HEAD.copy()
    head[:, 50] = np.nan
    swapped_parts(project, encoder(), merged_decoder(head), max_wer=0.3)
    assert "`logits` has NaN" in project.build(status=1).stderr


def test_a_decoder_in_two_files_is_judged_whole(project):
    swapped_parts(project, encoder(), first_decoder())
    project.save(first_decoder(), "export/decoder.onnx")
    for folder in ("export", "new"):
        project.save(cached_decoder(), f"{folder}/later.onnx")
    step = SWAP | {"for": {"encoder": {"verify": {"data": LINES, "max_wer": 0}}}}
    project.recipe(recipe(PARTS | {"later": "export/later.onnx"}, {"s": step}))
    assert project.build().report["steps"][0]["verify"]["word_errors"]["words"] == WORD_COUNT
    project.save(cached_decoder(-HEAD), "new/later.onnx")
    assert "word error rate" in project.build(status=1).stderr


def test_the_parts_of_a_variant_are_judged_together(project):
    swapped_parts(project, encoder(-ROTATION), merged_decoder(), max_wer=0.3)
    assert "word error rate" in project.build("decoder:s", status=1).stderr

    (project.folder / "new/encoder.onnx").write_text("no model")
    assert "needs encoder:s too" in project.build("-k", status=1).stderr
    assert files(project.out) == {}

    project.recipe(recipe(PARTS, {"s": SWAP | {"models": ["decoder"], "verify": {"data": LINES, "max_wer": 0}}}))
    assert project.build().steps("failed") == set()


def test_a_budget_searches_again_for_another_decoder(project):
    save_export(project)
    gate = {"data": LINES, "max_wer": 0.5}
    step = {"op": "nbits", "models": ["encoder"], "budget": "verify", "calibration": LINES, "verify": gate}
    project.recipe(recipe(PARTS, {"s": step}))
    project.build()
    project.save(merged_decoder(2 * HEAD), "export/decoder.onnx")
    assert project.build().built == {"encoder:s"}


def ctc(body):
    """Its input is what it hears: a score for each of 4 tokens in each frame."""
    return case(body, "(float[b,t,4] x) => (float[b,t,4] logits)", large=np.float32(300)).model


@pytest.fixture
def frames(project):
    project.write("vocab.json", json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3}))
    save_feeds(project.folder / "frames", [{"x": np.eye(4, dtype=np.float32)[[[2, 2, 0, 2, 1, 1, 3, 0]]]}])
    return {"data": "frames", "max_wer": 0.1}


def test_ctc_drops_repeats_and_blanks(project, frames):
    project.save(ctc("logits = Identity(x)"))
    project.save(ctc("logits = Neg(x)"), "new/model.onnx")
    one_step(project, verify=frames, **SWAP)
    assert verdict(project.build(status=1))["word_errors"]["worst"]["fp32"] == "AA B"


def test_words_count_in_true_half_precision(project, frames):
    project.save(ctc("raised = Add(x, large) logits = Relu(raised)"))
    # Next to 300, half precision has steps of 0.25.
    save_feeds(project.folder / "frames", [{"x": 0.05 * np.load(project.folder / "frames/0.npz")["x"]}])
    one_step(project, op="fp16", verify=frames)
    build = project.build(status=1)
    assert verdict(build)["word_errors"]["in_true_half_precision"] and "in true half precision" in build.stderr


def test_rows_that_only_fill_a_batch_add_no_words(project, frames):
    project.save(case("logits = Identity(x)", "(float[3,t,4] x) => (float[3,t,4] logits)").model)
    one_step(project, op="fp16", verify=frames)
    assert verdict(project.build())["word_errors"]["words"] == 2


def test_a_model_that_hears_nothing_cannot_pass(project, frames):
    project.save(ctc("logits = Sub(x, x)"))
    one_step(project, op="fp16", verify=frames)
    assert "finds no word" in project.build(status=1).stderr


def voice(pitch=1.0, seconds=1.0, gain=1.0):
    """A tone at its input's pitch, with a random phase, length and hiss."""
    body = """luck = RandomUniform<shape = [1]>() extra = Mul(luck, spread) end = Add(length, extra)
        count = Squeeze(end) time = Range(zero, count, step) turns = Mul(time, x) phase = Add(turns, extra)
        tone = Sin(phase) hiss = RandomNormalLike<scale = 0.02>(tone) sum = Add(tone, hiss) loud = Mul(sum, gain)
        audio = Unsqueeze(loud, axis) durations = Identity(end)"""
    numbers = {"spread": 800 * pitch, "length": 16000 * seconds * pitch, "zero": 0, "step": pitch, "gain": gain}
    arrays = {name: np.float32(number) for name, number in numbers.items()}
    return case(body, "(float[1] x) => (float[1] durations, float[1,t] audio)", axis=[0], **arrays).model


@pytest.mark.parametrize(
    ("changes", "status"),
    [({}, 0), ({"gain": -1}, 0), ({"pitch": 1.5}, 1), ({"seconds": 2}, 1), ({"gain": 0}, 1), ({"gain": np.nan}, 1)],
)
def test_a_voice_is_judged_by_its_sound(project, changes, status):
    project.save(voice())
    project.save(voice(**changes), "new/model.onnx")
    save_feeds(project.folder / "notes", [{"x": np.float32([pitch])} for pitch in (0.1, 0.2, 0.5)])
    one_step(project, verify={"data": "notes", "max_spectral_distance": 1}, **SWAP)
    build = project.build(status=status)
    sound = verdict(build)["spectral_distance"]
    assert sound["output"] == "audio" and sound["noise"] > 0 and sound["samples"] == 3
    assert ("spectral distance of `audio`" in build.stderr) == (status == 1)
    assert verdict(project.build("--force", status=status))["spectral_distance"] == sound


def test_every_named_waveform_is_judged(project):
    io = "(float[1,4096] x) => (float[1,4096] left, float[1,4096] right)"
    source = case("left = Identity(x) right = Neg(x)", io)
    project.save(source.model)
    project.save(case("left = Identity(x) right = Sqrt(x)", io).model, "new/model.onnx")
    save_feeds(project.folder / "notes", [source.feeds])
    for outputs, complaint in [(["left", "right"], "of `right` cannot be measured"), (["left", "rihgt"], "`right`?")]:
        one_step(project, verify={"data": "notes", "max_spectral_distance": 1, "outputs": outputs}, **SWAP)
        assert complaint in project.build(status=1).stderr


def test_a_spectral_gate_needs_a_waveform(project):
    two_layers(project)
    one_step(project, op="fp16", verify={"data": "held_out.npz", "max_spectral_distance": 1})
    assert "needs a waveform" in project.build(status=1).stderr


JUDGE = """
import json, os, sys
import numpy, onnxruntime
open(os.environ["LOG"], "a").write("ran\\n")
feeds = dict(numpy.load("data/held_out.npz"))
before, after = (onnxruntime.InferenceSession(name).run(None, feeds)[0] for name in ("fp32.onnx", "result.onnx"))
error = float(numpy.linalg.norm(after - before) / numpy.linalg.norm(before))
print("measuring")
print(json.dumps({"error": round(error, 1), "note": "<b>|"}, indent=2))
sys.exit(0 if 0 < error < float(sys.argv[1]) else "too far off")
"""


def program(project, limit):
    two_layers(project)
    project.write("judge.py", JUDGE)
    inputs = {"judge.py": "judge.py", "data/held_out.npz": "held_out.npz"}
    env = {"LOG": str(project.folder / "log")}
    return {"run": [sys.executable, "judge.py", str(limit)], "inputs": inputs, "env": env}


def runs(project):
    log = project.folder / "log"
    return log.read_text().count("ran") if log.exists() else 0


def test_a_programs_pass_is_cached_and_its_json_reported(project):
    one_step(project, op="nbits", verify=program(project, 0.5))
    project.build("--dry-run")
    assert runs(project) == 0
    assert verdict(project.build())["run"] == {"passed": True, "report": {"error": 0.1, "note": "<b>|"}}
    again = project.run("recipe.toml", "--report=report.html")
    assert runs(project) == 1 and '"error":0.1' in again.stdout
    assert "&lt;b&gt;|" in (project.folder / "report.html").read_text()

    project.write("judge.py", JUDGE + "# changed")
    build = project.build()
    assert runs(project) == 2 and not build.built and not verdict(build)["cached"]
    one_step(project, op="nbits", block_size=64, verify=program(project, 0.5))
    project.build()
    assert runs(project) == 3


def test_a_programs_failure_publishes_nothing_and_is_asked_again(project):
    one_step(project, op="nbits", verify=program(project, 0.001))
    for count in (1, 2):
        build = project.build(status=1)
        assert "too far off" in build.stderr and runs(project) == count and files(project.out) == {}
        assert not verdict(build)["passed"] and verdict(build)["run"]["report"]["error"] == 0.1


def test_a_program_runs_only_once_the_limits_are_met(project):
    one_step(project, op="nbits", verify=program(project, 0.5) | {"data": "held_out.npz", "min_cosine": 0.99999})
    assert "min_cosine" in project.build(status=1).stderr and runs(project) == 0


def test_a_program_that_cannot_run_is_no_pass(project):
    two_layers(project)
    one_step(project, op="nbits", verify={"run": ["no-such-judge"]})
    assert "cannot run `no-such-judge`" in project.build(status=1).stderr
    one_step(project, op="nbits", verify={"run": ["true"], "inputs": {"a": "absent.txt"}})
    assert "absent.txt does not exist" in project.build("-k", status=2).stderr
    one_step(project, op="nbits", verify={"run": ["true"], "inputs": {"fp32.onnx": "model.onnx"}})
    assert "fp32.onnx" in project.build(status=2).stderr and files(project.out) == {}


def test_an_includes_condition_does_not_win_over_the_including_file(project):
    two_layers(project)
    project.write("base.toml", "vars.on = true\nwhen.on.steps.s = { verify = false, block_size = 64 }")
    one_step(project, op="nbits", verify={"run": ["false"]})
    project.recipe('include = ["base.toml"]\n' + (project.folder / "recipe.toml").read_text())
    build = project.build(status=1)
    assert "`false` ended" in build.stderr
    size = build.report["steps"][0]["bytes"]
    assert project.build("--set=on=false", status=1).report["steps"][0]["bytes"] > size


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("steps.s.verify.run = RUN", ""),
        ("vars.judge = RUN", 'steps.s.verify.run = "{judge}"'),
        ("vars.gate.run = RUN", 'steps.s.verify = "{gate}"'),
        ("steps.s.for.model.verify.run = RUN", ""),
        ('steps.s.verify.env.A = "b"', "steps.s.verify.run = RUN"),
        ("vars.on = true\nwhen.on.steps.s.verify.run = RUN", ""),
    ],
)
def test_a_program_from_git_needs_consent(project, theirs, ours):
    two_layers(project)
    touch = toml(["touch", str(project.folder / "touched")])
    Repository(project).commit({"base.toml": theirs.replace("RUN", touch)}, "v1")
    own = 'models.model = "model.onnx"\nsteps.s.op = "fp16"\nsteps.s.output = "s.onnx"\n'
    project.recipe(include() + own + ours.replace("RUN", touch))
    assert "--allow-commands" in project.build(status=2).stderr and not (project.folder / "touched").exists()
    project.build("--allow-commands")
    assert (project.folder / "touched").exists()
