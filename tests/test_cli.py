"""Targets, flags, reports and exit statuses of `qbuild RECIPE`."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from support.models import RECIPE, STEPS, clean_build, differing, files, layers
from support.project import QBUILD

BROKEN = RECIPE.replace('"nbits"', '"nbits"\nexclude = ["absent"]')


@pytest.fixture
def project(project):
    project.recipe(RECIPE)
    project.save(layers())
    return project


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in folder.rglob("*")}


def table(done):
    return [re.split(r"\s{2,}", line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("targets", "built", "published"),
    [
        (["q4"], {"model:q4", "other:q4"}, ["model.q4.onnx", "other.q4.onnx"]),
        (["other:q4f16"], {"other:q4", "other:q4f16"}, ["other.q4f16.onnx"]),
        (["model:quantized", "other:q4"], {"model:quantized", "other:q4"}, ["other.q4.onnx"]),
    ],
)
def test_targets(project, targets, built, published):
    project.save(layers(seed=1), "other.onnx")
    project.recipe(RECIPE.replace("[models]", '[models]\nother = "other.onnx"'))
    assert project.build(*targets).built == built
    assert list(files(project.out)) == published


def test_target_needs_only_its_own_model(project):
    project.recipe(RECIPE.replace("[models]", '[models]\nother = "absent.onnx"'))
    assert project.build("model:q4").built == {"model:q4"}


def test_unknown_target(project):
    stderr = project.run("recipe.toml", "model:int9", status=2).stderr
    assert "unknown target `model:int9`" in stderr and "did you mean `model:int8`?" in stderr


def test_a_flag_before_a_command(project):
    assert "a command comes first" in project.run("-q", "lock", "recipe.toml", status=2).stderr


def test_dry_run_writes_nothing(project):
    before = snapshot(project.folder)
    assert project.build("-n").steps("skipped") == STEPS
    assert snapshot(project.folder) == before

    project.build()
    (project.out / "model.int8.onnx").unlink()
    project.write("out/recipe/.qbuild-0123456789ab.tmp", "left by a killed build")
    before = snapshot(project.folder)
    done = project.run("recipe.toml", "--dry-run", "--set=block_size=64")
    assert snapshot(project.folder) == before
    assert sorted(done.stderr.splitlines()) == [
        "would build model:q4 (block_size changed from 32 to 64)",
        "would build model:q4f16 (its input comes from q4, which would run)",
    ]
    assert table(done)[1][::3] == ["out/recipe/model.int8.onnx", "would be written"]


def test_explain(project):
    def reasons(*arguments):
        stderr = project.run("recipe.toml", "--explain", *arguments).stderr
        return dict(re.findall(r"model:(\w+)(?: in \S+ s)? \((.*)\)", stderr))

    assert set(reasons().values()) == {"it was never built with this cache"}
    assert reasons("--set=block_size=64", "--set=author=you") == {
        "q4": "block_size changed from 32 to 64",
        "q4f16": "its input model changed",
        "quantized": "nothing changed",
        "int8": 'set.author changed from "me" to "you"',
    }
    assert reasons("q4") == {"q4": "block_size changed from 64 to 32, and the cache has that result"}
    assert reasons("q4", "-B") == {"q4": "--force was given"}


def test_force_builds_everything_to_the_same_bytes(project):
    project.build()
    before = files(project.out)
    assert project.build("-B").built == STEPS
    assert differing(files(project.out), before) == []


def test_thread_count_changes_no_byte(project):
    project.save(layers(count=9))
    assert differing(clean_build(project, "-j1"), clean_build(project, "-j7")) == []


def test_failure_stops_the_build(project):
    project.recipe(BROKEN)
    build = project.build("-j1", status=1)
    assert (build.steps("failed"), build.steps("skipped")) == ({"model:q4"}, STEPS - {"model:q4"})
    assert "error: model:q4 failed: `exclude` pattern `absent` matches no node or weight" in build.stderr
    assert len(build.report["errors"]) == 1


def test_keep_going_publishes_what_does_not_depend_on_the_failure(project):
    project.recipe(BROKEN)
    build = project.build("-j1", "-k", status=1)
    assert (build.built, build.steps("skipped")) == ({"model:quantized", "model:int8"}, {"model:q4f16"})
    assert list(files(project.out)) == ["model.int8.onnx"]


def test_keep_going_past_an_unreadable_model(project):
    project.write("empty.onnx", "")
    project.recipe(RECIPE.replace("[models]", '[models]\nother = "empty.onnx"'))
    assert project.build("-k", status=1).built == STEPS


def test_quiet_prints_only_errors(project):
    done = project.run("recipe.toml", "-q")
    assert (done.stdout, done.stderr, len(files(project.out))) == ("", "", 3)
    project.recipe(BROKEN)
    done = project.run("recipe.toml", "-q", status=1)
    assert done.stdout == "" and done.stderr.startswith("error: model:q4 failed")


def test_json_lists_every_file_with_its_size(project):
    outputs = project.build("--set=external=true").report["outputs"]
    sizes = {f"out/recipe/{name}": len(content) for name, content in files(project.out).items()}
    assert {output["path"]: output["bytes"] for output in outputs} == sizes


def test_json_is_one_document_for_a_bad_recipe_too(project):
    report = project.build(recipe="absent.toml", status=2).report
    assert (report["steps"], report["outputs"]) == ([], [])
    assert "cannot read the recipe absent.toml" in report["errors"][0]


def test_closing_table(project):
    project.build("int8")
    project.build("q4f16")
    header, *rows, tally = table(project.run("recipe.toml", "--set=author=you"))
    assert header == ["output", "size", "of fp32", "status"]
    assert [row[3] for row in rows] == ["cached, copied", "cached", "built"]
    source = (project.folder / "model.onnx").stat().st_size
    for name, size, share, _ in rows:
        actual = (project.folder / name).stat().st_size
        assert (size, share) == (f"{actual / 1000:.1f} kB", f"{actual / source:.1%}")
    assert re.fullmatch(r"4 steps in \S+ s: 1 built, 3 cached", tally[0])


def test_bars_only_on_a_terminal(project):
    assert "\x1b" not in project.run("recipe.toml").stderr
    ours, theirs = pty.openpty()
    environment = project.env | {"TERM": "xterm"}
    process = subprocess.Popen([QBUILD, "recipe.toml", "-B"], cwd=project.folder, env=environment, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert "─".encode() in shown


def test_folders(project):
    project.write("recipes/other.toml", RECIPE.replace('"model.onnx"', '"../model.onnx"'))
    project.run("recipes/other.toml", env={"QBUILD_CACHE": "one"})
    project.run("recipes/other.toml", "--cache", "two", "-o", "there", env={"QBUILD_CACHE": "unused"})
    folders = {str(path.relative_to(project.folder)) for path in project.folder.glob("*/*") if path.is_dir()}
    assert folders == {"one/v1", "two/v1", "out/other", "there/.cache"}
    assert len(files(project.folder / "there")) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Usage:"),
        (["recipe.toml", "-j0"], "invalid value '0'"),
        (["recipe.toml", "--set", "source"], "expected NAME=VALUE"),
        (["recipe.toml", "--dryrun"], "--dry-run"),
        (["recipe.toml", "-o", "model.onnx"], "the output folder model.onnx is a file"),
        (["model.onnx"], "a recipe is a TOML file"),
        (["cache", "gc", "--max-size", "much"], "invalid value 'much'"),
    ],
)
def test_bad_usage(project, arguments, message):
    assert message in project.run(*arguments, status=2).stderr


def test_a_recipe_from_stdin_cannot_be_locked(project):
    assert "a recipe from stdin has none" in project.run("-", "--locked", status=2).stderr
