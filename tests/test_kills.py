"""Kills, and edits to the source, at every moment of a build."""

import itertools
import os
import shutil
import signal
import time

import pytest

from support.models import EXTERNAL, aged_projects, clean_build, differing, edit_in_place, files, layers
from support.tracer import CHANGES, run_traced

RECIPE = """
[vars]
block_size = 32
external = false
chunk = "2 GB"

[models]
model = "model.onnx"

[steps.q4]
op = "nbits"
block_size = "{block_size}"
# The other weight is copied from the source when the output is written.
only = ["layer0"]

[steps.tagged]
op = "metadata"
from = "q4"
set = { author = "me" }
output = "onnx/model.onnx"
external_data = "{external}"
chunk_size = "{chunk}"
"""
GRAPH = "onnx/model.onnx"
LAYOUTS = {"single": [], "external": ["--set=external=true"], "chunked": ["--set=external=true", "--set=chunk=30kB"]}


def clear(project):
    for folder in (project.cache, project.out):
        shutil.rmtree(folder, ignore_errors=True)


def is_whole(found, build):
    return all(found.get(name) == content for name, content in build.items())


@pytest.mark.parametrize(
    ("before", "after", "stop"),
    [
        ("single", "single", signal.SIGKILL),
        ("external", "external", signal.SIGKILL),
        ("chunked", "external", signal.SIGKILL),
        ("external", "single", signal.SIGKILL),
        ("single", "external", signal.SIGINT),
    ],
)
@pytest.mark.linux
def test_kill_before_each_change_to_the_disk(project, before, after, stop):
    project.recipe(RECIPE)
    project.save(layers())
    first, second = LAYOUTS[before], [*LAYOUTS[after], "--set=block_size=16"]
    old, new = clean_build(project, *first), clean_build(project, *second)
    # A source under two seconds old costs more writes, so the count would shift while it ages.
    time.sleep(2.1)
    seen = set()
    for nth in itertools.count(1):
        clear(project)
        project.build(*first)
        run = run_traced(project, ["recipe.toml", "-j1", *second], CHANGES, nth, lambda pid: os.kill(pid, stop))
        if not run.acted:
            break
        assert run.status == -stop or (stop == signal.SIGINT and run.status == 0), run.output
        found = files(project.out)
        published = {name: content for name, content in found.items() if ".qbuild-" not in name}
        assert all(content in (old.get(name), new.get(name)) for name, content in published.items()), nth
        if GRAPH in found:
            assert is_whole(found, old) or is_whole(found, new), nth
        else:
            assert after != "single", nth
        seen.add("new" if is_whole(found, new) else "old" if is_whole(found, old) else "absent")
        seen.update(["leftover"] * (found != published))

        finished = {step for step in ("model:q4", "model:tagged") if f"built {step}" in run.output}
        seen.update(finished)
        build = project.build(*second)
        assert not build.built & finished, nth
        assert "warning" not in build.stderr, nth
        assert differing(files(project.out), new) == [], nth
        assert list(project.cache.glob("v1/tmp/*")) == [], nth
    assert run.status == 0
    assert seen >= {"old", "new", "leftover", "model:q4", "model:tagged"}


@pytest.mark.linux
def test_kill_then_going_back_restores_the_earlier_output(project):
    project.recipe(RECIPE)
    project.save(layers())
    first = LAYOUTS["external"]
    old = clean_build(project, *first)
    for nth in itertools.count(1):
        clear(project)
        project.build(*first)
        arguments = ["recipe.toml", "-j1", *first, "--set=block_size=16"]
        run = run_traced(project, arguments, ["rename", "unlink"], nth, lambda pid: os.kill(pid, signal.SIGKILL))
        assert project.build(*first).built == set()
        assert differing(files(project.out), old) == [], nth
        if not run.acted:
            break
    assert nth > 5


def truncate(path):
    os.truncate(path, path.stat().st_size // 4)


@pytest.mark.linux
@pytest.mark.parametrize("change", [edit_in_place, truncate])
@pytest.mark.parametrize(("name", "layout"), [("model.onnx", {}), ("model.weights", EXTERNAL)], ids=["single", "data"])
def test_source_changed_before_each_read(project, change, name, layout):
    project.recipe(RECIPE)
    project.save(layers(), **layout)
    source = project.folder / name
    original, expected = source.read_bytes(), clean_build(project)
    edit_in_place(source)
    edited, errors = clean_build(project), 0
    for nth in itertools.count(1):
        clear(project)
        source.write_bytes(original)
        run = run_traced(project, ["recipe.toml", "-j1"], ["read", "copy"], nth, lambda _: change(source), source)
        if not run.acted:
            break
        assert run.status in (0, 1) and "panicked" not in run.output, run.output
        if run.status == 0:
            assert files(project.out) in (expected, edited), nth
        else:
            errors += 1
            assert "changed during the build" in run.output or "cut short" in run.output, run.output
            assert files(project.out) == {}
        source.write_bytes(original)
        project.build()
        assert differing(files(project.out), expected) == [], nth
    assert errors > 3


@pytest.mark.linux
def test_aged_source_edited_during_a_step_does_not_poison_the_cache(tmp_path):
    projects, statuses = aged_projects(tmp_path, 8), set()
    expected = clean_build(projects[0])
    for nth, project in enumerate(projects, start=1):
        source = project.folder / "model.weights"
        original = source.read_bytes()
        run = run_traced(project, ["recipe.toml", "-j1"], ["rename"], 2 * nth, lambda _, s=source: edit_in_place(s))
        statuses.add(run.status)
        source.write_bytes(original)
        project.build()
        assert differing(files(project.out), expected) == [], nth
    assert 1 in statuses and statuses <= {0, 1}
