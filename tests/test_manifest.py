"""`qbuild-manifest.json` and `qbuild check`."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from support.git import Repository, use
from support.models import EXTERNAL, RECIPE, edit_in_place, files, layers
from support.project import Project

NAME = "qbuild-manifest.json"
OUTPUTS = {"model.q4.onnx", "model.q4f16.onnx", "model.int8.onnx", "docs/notes.txt"}


@pytest.fixture
def built(project):
    project.recipe(RECIPE + '[files]\n"docs/notes.txt" = "notes.txt"\n[publish]\nmanifest = true')
    project.write("notes.txt", "Notes")
    project.save(layers(), **EXTERNAL)
    project.build("--set=external=true")
    return project


def outputs(project):
    return json.loads((project.out / NAME).read_text())["outputs"]


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def assert_lists_the_folder(project):
    listed = {name: sums for entry in outputs(project).values() for name, sums in entry["files"].items()}
    found = {name: data for name, data in files(project.out).items() if name != NAME}
    assert listed == {
        name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in found.items()
    }


def faults(project, *arguments, status):
    report = json.loads(project.run("check", project.out, "--json", *arguments, status=status).stdout)
    assert report["passed"] == (status == 0)
    return {fault["file"]: fault["fault"] for fault in report["faults"]}


def test_content(built):
    assert set(outputs(built)) == OUTPUTS
    assert_lists_the_folder(built)
    entry = outputs(built)["model.q4f16.onnx"]
    assert set(entry["files"]) == {"model.q4f16.onnx", "model.q4f16.onnx_data"}
    assert entry["source"] == {
        "file": "model.onnx",
        "sha256": sha256(built.folder / "model.onnx"),
        "data": {"model.weights": sha256(built.folder / "model.weights")},
    }
    assert [(step["step"], step["op"]) for step in entry["steps"]] == [("q4", "nbits"), ("q4f16", "fp16")]
    assert entry["steps"][0]["options"]["block_size"] == 32
    assert built.run("--version").stdout.split()[1] == entry["qbuild"]


def test_off_unless_asked_for(project):
    project.recipe(RECIPE)
    project.save(layers())
    project.build()
    assert "--manifest" in project.run("check", project.out, status=1).stderr
    project.build("--manifest", "-n")
    assert not (project.out / NAME).exists()
    assert project.build("--manifest").built == set()
    assert_lists_the_folder(project)


def test_same_bytes_from_another_folder_and_from_the_cache(built, tmp_path_factory):
    before, other = (built.out / NAME).read_bytes(), Project(tmp_path_factory.mktemp("other"))
    shutil.copytree(built.folder, other.folder / "copy", ignore=shutil.ignore_patterns("cache", "out"))
    other.build("--set=external=true", "-j1", recipe=other.folder / "copy/recipe.toml")
    assert (other.out / NAME).read_bytes() == before
    report = built.build("--set=external=true").report
    assert not any(output["written"] for output in report["outputs"])
    assert (built.out / NAME).read_bytes() == before


def test_target_keeps_the_entries_of_intact_outputs(built):
    before = outputs(built)
    (built.out / "model.int8.onnx").unlink()
    built.build("q4", "--set=block_size=64")
    after = outputs(built)
    assert set(after) == OUTPUTS - {"model.int8.onnx"}
    assert after["model.q4f16.onnx"] == before["model.q4f16.onnx"]
    assert after["model.q4.onnx"]["steps"][0]["options"]["block_size"] == 64
    assert list(after["model.q4.onnx"]["files"]) == ["model.q4.onnx"]


def test_target_by_target_equals_one_build(built):
    before = (built.out / NAME).read_bytes()
    shutil.rmtree(built.out)
    for target in ["q4f16", "int8", "q4"]:
        built.build(target, "--set=external=true")
    assert (built.out / NAME).read_bytes() == before


def test_after_a_failure_it_lists_what_was_published(built):
    built.recipe(RECIPE + '[steps.bad]\nop = "nbits"\nonly = ["absent"]\noutput = "bad.onnx"')
    built.build("--manifest", "-k", "--set=block_size=64", status=1)
    assert set(faults(built, status=0).values()) <= {"unlisted"}


def test_names_the_commit_of_an_include_and_no_path(project):
    shared = Repository(project)
    commit = shared.release("one")
    use(project, git=shared.folder)
    project.build("--manifest")
    assert [pin["commit"] for pin in outputs(project)["model.onnx"]["includes"]] == [commit]
    assert str(project.folder) not in (project.out / NAME).read_text()


def test_command_shows_its_inputs_but_no_path_or_secret(project):
    source, python = project.save(layers()), Path(sys.executable)
    project.recipe(f"""
        models.model = "step://export/model.onnx"
        steps.q4 = {{ op = "nbits", output = "q4.onnx" }}
        [steps.export]
        op = "command"
        run = ["{python.name}", "-c", "import os; os.rename('checkpoint', 'model.onnx')"]
        inputs.checkpoint = "{source}"
        outputs = ["model.onnx"]
        env.STATED = "stated-secret"
        pass_env = ["PASSED"]
    """)
    project.build("--manifest", env={"PASSED": "passed-secret", "PATH": str(python.parent)})
    text, export = (project.out / NAME).read_text(), outputs(project)["q4.onnx"]["source"]["made_by"]
    assert export["inputs"]["checkpoint"]["sha256"] == sha256(source)
    assert "STATED" in text and "-secret" not in text and str(project.folder) not in text


def test_check_finds_changed_missing_and_unlisted_files(built):
    assert faults(built, "--strict", status=0) == {}
    built.write("out/recipe/docs/extra.txt", "Extra")
    assert faults(built, status=0) == faults(built, "--strict", status=1) == {"docs/extra.txt": "unlisted"}
    edit_in_place(built.out / "model.q4.onnx_data")
    (built.out / "model.int8.onnx").unlink()
    expected = {"model.q4.onnx_data": "changed", "model.int8.onnx": "missing", "docs/extra.txt": "unlisted"}
    assert faults(built, status=1) == expected
    text = built.run("check", built.out, status=1).stdout
    assert all(f"{fault} {name}" in text for name, fault in expected.items())


def test_check_needs_only_the_folder(built, tmp_path_factory):
    other = Project(tmp_path_factory.mktemp("other"))
    shutil.copytree(built.out, other.folder / "a [copy]")
    other.write("a [copy]/extra.txt", "Extra")
    assert "unlisted extra.txt" in other.run("check", "a [copy]").stdout
    assert [path.name for path in other.folder.iterdir()] == ["a [copy]"]


def test_check_passes_with_checksums_and_generated_files(project):
    project.save(layers(), **EXTERNAL)
    project.write("config.json", "{}")
    project.recipe('include = ["std:onnx-community"]\nmodels.model = "model.onnx"\npublish.checksums = "SHA256SUMS"')
    project.build("q4", "--manifest", "--set=external_data=true")
    assert_lists_the_folder(project)
    assert faults(project, "--strict", status=0) == {}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"sha256"', '"md5"'), "is damaged"),
        (lambda text: '{"version": 2}', "needs a newer qbuild"),
        (lambda text: text.replace("docs/notes.txt", "../../notes.txt"), "outside the folder"),
    ],
    ids=["cut", "list", "field", "later", "outside"],
)
def test_damaged_manifest_fails_the_check_until_a_build_restores_it(built, damage, message):
    before = (built.out / NAME).read_text()
    (built.out / NAME).write_text(damage(before))
    assert message in built.run("check", built.out, status=1).stderr
    built.build("--set=external=true")
    assert (built.out / NAME).read_text() == before
