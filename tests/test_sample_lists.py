"""A list of sample forms acts as all their samples, one form after the other."""

import hashlib
import json
import tomllib

import numpy as np
import pytest
from jsonschema import Draft7Validator

from support.calibration import one_step, save_feeds, verdict
from support.decoders import TEMPLATE, WORDS, counter, fused, save_decoder, tokenizer
from support.feeds import read_feeds
from support.graphs import case, normal
from support.models import files

ROWS = normal(16, 64)
BOTH = ["first.npz", {"file": "second.npz", "inputs": {"x": "other"}}]
GPTQ = {"op": "nbits", "method": "gptq"}
GENERATED = {"generate": True, "length": 8, "samples": 3}


@pytest.fixture
def project(project):
    project.save(case("[one] h = MatMul(x, w) [two] y = MatMul(h, w1)", "(float[n,64] x) => (float[n,64] y)").model)
    np.savez(project.folder / "first.npz", x=ROWS[:6], classes=np.arange(6))
    np.savez(project.folder / "second.npz", other=ROWS[6:], classes=np.arange(6, 16))
    np.savez(project.folder / "whole.npz", x=ROWS, classes=np.arange(16))
    np.savez(project.folder / "lone.npz", x=normal(1, 64))
    return project


def exported(project, *arguments):
    project.run("samples", "recipe.toml", "s", "-o", "feeds", *arguments)
    return read_feeds(project.folder / "feeds")


def test_forms_of_all_kinds_follow_each_other(project):
    save_decoder(project, counter("plain"))
    project.write("text.txt", " ".join(WORDS[10:18]))
    project.write("lines.txt", "w5 w6\nw7\n")
    forms = [{"text": "text.txt", "tokenizer": "tokenizer.json", "length": 4}, GENERATED, {"lines": "lines.txt"}]
    alone = []
    for form in forms:
        one_step(project, **GPTQ, calibration=form)
        alone += exported(project)
    save_feeds(project.folder / "arrays", alone[:1])
    one_step(project, **GPTQ, calibration=[*forms, "arrays"])
    assert len(alone) == 7
    np.testing.assert_equal(exported(project), [*alone, alone[0]])


@pytest.mark.parametrize("step", [GPTQ | {"method": "sequential"}, {"op": "int8-static"}], ids=["nbits", "static"])
def test_a_list_calibrates_and_judges_as_one_file_does(project, step):
    results = []
    for data in (BOTH, "whole.npz"):
        one_step(project, **step, calibration=data, verify={"data": data, "labels": "classes"})
        figures = verdict(project.build())
        results.append((files(project.out), figures["samples"], figures["outputs"], figures["accuracy_after"]))
    assert results[0] == results[1]


@pytest.mark.parametrize(("limit", "expected"), [(1, [0]), (5, [0, 1, 2, 6, 7]), (14, range(14)), (99, range(16))])
def test_the_forms_share_a_limit(project, limit, expected):
    one_step(project, **GPTQ, calibration=BOTH)
    np.testing.assert_array_equal(
        [feed["x"][0] for feed in exported(project, "--samples", limit)], ROWS[list(expected)]
    )


def test_every_form_and_their_order_are_in_the_cache_key(project):
    one_step(project, **GPTQ, calibration="first.npz")
    project.build()
    one_step(project, **GPTQ, calibration=["first.npz"])
    assert not project.build().built
    for forms in (BOTH, BOTH[::-1], [*BOTH, "first.npz"]):
        one_step(project, **GPTQ, calibration=forms)
        assert project.build().built
    assert not project.build().built
    np.savez(project.folder / "second.npz", other=ROWS[7:])
    assert project.build().built


@pytest.mark.parametrize(("held_out", "warns"), [(["lone.npz", BOTH[1]], True), (["lone.npz"], False)])
def test_a_gate_on_any_calibration_form_warns(project, held_out, warns):
    one_step(project, **GPTQ, calibration=BOTH, verify={"data": held_out})
    assert ("same data" in project.build().stderr) == warns


def test_the_manifest_names_every_form(project):
    save_decoder(project, fused())
    project.write("chat_template.jinja", TEMPLATE)
    project.write("lines.txt", "w5 w6\n")
    path = one_step(project, **GPTQ, calibration=[GENERATED | {"seed": 77}, {"lines": "lines.txt"}])
    path.write_text(path.read_text() + "[publish]\nmanifest = true\n")
    project.build()
    project.run("check", project.out)
    (step,) = json.loads((project.out / "qbuild-manifest.json").read_text())["outputs"]["result.onnx"]["steps"]
    generated, lines = map(json.dumps, step["calibration"])
    assert '"seed": 77' in generated
    for entry, name in [(generated, "tokenizer.json"), (generated, "chat_template.jinja"), (lines, "lines.txt")]:
        assert hashlib.sha256((project.folder / name).read_bytes()).hexdigest() in entry


def test_the_lock_file_pins_what_every_form_reads(project, hub):
    beside = {"tokenizer.json": tokenizer().encode(), "chat_template.jinja": TEMPLATE.encode()}
    hub.push(beside | {"onnx/model.onnx": fused().SerializeToString(), "lines.txt": b"w5 w6\n"})
    path = one_step(project, **GPTQ, calibration=[GENERATED | {"samples": 4}, {"lines": "hf://owner/repo/lines.txt"}])
    path.write_text(path.read_text().replace('"model.onnx"', '"hf://owner/repo/onnx/model.onnx"'))
    project.run("lock", "recipe.toml")
    (pin,) = tomllib.loads((project.folder / "recipe.lock").read_text())["hub"]
    assert pin["sha256"].keys() == {*beside, "onnx/model.onnx", "lines.txt"}
    assert project.build("--locked").built


def test_rank_measures_on_a_list(project):
    rankings = []
    for data in (BOTH, "whole.npz"):
        one_step(project, op="nbits", verify={"data": data})
        done = project.run("rank", "recipe.toml", "s", "--json", "--samples", 16)
        rankings.append(json.loads(done.stdout)["rankings"][0]["nodes"])
    assert len(rankings[0]) == 2 and rankings[0] == rankings[1]


def test_a_search_takes_a_list_with_a_form_of_one_sample(project):
    """It keeps every other sample for judging."""
    one_step(project, op="auto", target="wasm", calibration=["lone.npz", *BOTH])
    (step,) = project.build().report["steps"]
    assert "chosen" in [trial["verdict"] for trial in step["trials"]]


def test_a_search_on_generated_text(project):
    save_decoder(project, fused())
    one_step(project, op="auto", target="wasm", calibration=GENERATED | {"samples": 4})
    (step,) = project.build().report["steps"]
    assert "chosen" in [trial["verdict"] for trial in step["trials"]]


def test_labels_are_written_for_every_form(project):
    one_step(project, op="copy", verify={"data": BOTH, "labels": "classes"})
    feeds = exported(project)
    assert [feed["labels"].item() for feed in feeds] == list(range(16))


@pytest.mark.parametrize(
    ("forms", "status", "messages"),
    [
        ([], 2, ["at least one entry"]),
        ([["first.npz"]], 2, ["expected"]),
        (["first.npz", 3], 2, ["expected"]),
        (["first.npz", {}], 2, ["needs a `file`", "`generate`"]),
        (["first.npz", "absent.npz"], 2, ["absent.npz"]),
        (["first.npz", "second.npz"], 1, ["second.npz", "no array `x`"]),
    ],
)
def test_mistakes_are_explained(project, forms, status, messages):
    for keys in ({"calibration": forms}, {"calibration": "whole.npz", "verify": {"data": forms}}):
        one_step(project, **GPTQ, **keys)
        stderr = project.run("recipe.toml", status=status).stderr
        assert all(message in stderr for message in messages), stderr
        assert not files(project.out)


def test_every_form_needs_the_labels(project):
    one_step(project, op="copy", verify={"data": ["first.npz", "lone.npz"], "labels": "classes"})
    assert "lone.npz" in project.run("recipe.toml", status=1).stderr


def test_the_schema_knows_lists_and_generated_text(project):
    validator = Draft7Validator(json.loads(project.run("schema").stdout))

    def is_valid(data):
        recipe = one_step(project, **GPTQ, calibration=data, verify={"data": data})
        return validator.is_valid(tomllib.loads(recipe.read_text()))

    assert all(map(is_valid, [BOTH, GENERATED, [GENERATED | {"seed": 3, "tokenizer": "t.json"}, "first.npz"]]))
    assert not any(map(is_valid, [[], [BOTH], {"generate": False}, GENERATED | {"seed": -1}]))
