"""`--watch`, and `--depfile` under real Make."""

import os
import queue
import subprocess
import tarfile
import threading
import time

import pytest

from support.models import EXTERNAL, RECIPE, assert_like_clean_build, edit_in_place, files, layers
from support.project import QBUILD, ROOT

DEADLINE = 30
TOP = 'include = ["steps.toml"]\n'
GLOB = 'models."*" = "models/*.onnx"\nsteps.q4 = { op = "nbits", output = "{model}.onnx" }\n'


@pytest.fixture
def project(project):
    project.recipe(TOP)
    project.write("steps.toml", RECIPE)
    project.save(layers(), **EXTERNAL)
    return project


class Watcher:
    def __init__(self, project, *arguments):
        self.lines, command = queue.Queue(), [QBUILD, *(arguments or ["recipe.toml"]), "--watch"]
        self.process = subprocess.Popen(
            command, cwd=project.folder, env=project.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self.reader = threading.Thread(target=lambda: [self.lines.put(line) for line in self.process.stdout])
        self.reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.reader.join()
        self.process.communicate()

    def expect(self, text):
        """Waits for the end of a build that printed this."""
        shown = line = ""
        while not (text in shown and line.startswith("watching")):
            try:
                line = self.lines.get(timeout=DEADLINE)
            except queue.Empty:
                pytest.fail(f"no build printed {text!r}:\n{shown}")
            shown += line
        return shown


def test_watch_follows_everything_that_was_read(project):
    with Watcher(project) as watcher:
        watcher.expect("4 built")
        project.recipe(TOP + "vars.author = 'you'")
        assert "recipe.toml changed" in watcher.expect("1 built")
        # Editors save by renaming another file.
        project.write("saved", RECIPE.replace("32", "64")).replace(project.folder / "steps.toml")
        assert "steps.toml changed" in watcher.expect("2 built")
        edit_in_place(project.folder / "model.weights")
        assert "model.weights changed" in watcher.expect("4 built")
        project.save(layers(seed=1))
        assert "model.onnx changed" in watcher.expect("4 built")
    assert_like_clean_build(project)


def test_watch_recovers_from_each_failure(project):
    project.recipe("include = [")
    project.write("steps.toml", RECIPE.replace("nbits", "nbitz"))
    for name in ("model.onnx", "model.weights"):
        (project.folder / name).rename(project.folder / f"{name}.away")
    with Watcher(project) as watcher:
        watcher.expect("error:")
        project.recipe(TOP)
        watcher.expect("nbitz")
        project.write("steps.toml", RECIPE)
        watcher.expect("model.onnx")
        (project.folder / "model.onnx.away").rename(project.folder / "model.onnx")
        watcher.expect("model.weights")
        (project.folder / "model.weights.away").rename(project.folder / "model.weights")
        watcher.expect("4 built")


def test_watch_sees_a_missing_include_arrive(project):
    (project.folder / "steps.toml").unlink()
    with Watcher(project) as watcher:
        watcher.expect("steps.toml")
        project.write("steps.toml", RECIPE)
        watcher.expect("4 built")


def test_watch_sees_a_new_match_of_a_glob(project):
    project.recipe(GLOB)
    project.save(layers(), "models/a.onnx")
    with Watcher(project) as watcher:
        watcher.expect("1 built")
        project.save(layers(seed=1), "models/b.onnx")
        watcher.expect("1 built, 1 cached")


def test_watch_is_not_woken_by_its_own_files(project):
    with Watcher(project, ".", "-o", ".", "--manifest", "--depfile=build.d", "--report=report.md") as watcher:
        watcher.expect("built")
        # Files written just before the start may earn one more build. A loop would give several in this time.
        time.sleep(1.2)
    assert sum(line.startswith("watching") for line in watcher.lines.queue) <= 1


def make(project, recipe="recipe.toml"):
    """Whether Make ran qbuild."""
    command = ["make", "-f", ROOT / "examples/Makefile", f"QBUILD={QBUILD}", f"RECIPE={recipe}"]
    done = subprocess.run(
        command, cwd=project.folder, env=project.env, capture_output=True, text=True, timeout=DEADLINE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return "--depfile" in done.stdout


def age(project):
    """Gives all files one time in the past, so that whatever is written next is newer on any file system."""
    for path in project.folder.rglob("*"):
        os.utime(path, (1e9, 1e9))


def test_second_make_does_nothing(project):
    assert make(project) and not make(project)
    with tarfile.open(project.folder / "models.tar") as archive:
        assert {"./model.q4.onnx", "./model.q4f16.onnx", "./model.int8.onnx"} <= set(archive.getnames())


@pytest.mark.parametrize("name", ["recipe.toml", "steps.toml", "model.onnx", "model.weights", "LICENSE"])
def test_make_reruns_once_for_a_touched_file(project, name):
    project.recipe(TOP + 'files.LICENSE = "LICENSE"')
    project.write("LICENSE", "text")
    # The depfile of a run that is all cached must be as complete.
    project.build()
    make(project)
    age(project)
    assert not make(project)
    (project.folder / name).touch()
    assert make(project) and not make(project)


def test_make_survives_a_deleted_include(project):
    make(project)
    (project.folder / "steps.toml").replace(project.folder / "recipe.toml")
    assert make(project) and not make(project)


def test_make_sees_a_new_match_of_a_glob(project):
    project.recipe(GLOB)
    project.save(layers(), "models/a.onnx")
    make(project)
    age(project)
    project.save(layers(seed=1), "models/b.onnx")
    assert make(project) and (project.folder / "out/make/b.onnx").exists()


@pytest.mark.parametrize("name", ["my model", "a#b", "a$b$(c)", "a:b", "modèle", "a (1)", "a[1]", "it's"])
def test_make_reads_odd_paths(project, name):
    project.save(layers(), "a1/model.onnx")  # What `a[1]` matches as a pattern.
    source = project.save(layers(), f"{name}/model.onnx")
    project.recipe(f'{TOP}vars.source = "{name}/model.onnx"')
    make(project)
    age(project)
    assert not make(project)
    source.touch()
    assert make(project)


def test_default_target_is_all_outputs(project):
    outputs = project.build("--depfile=deps/build.d", "--set=external=true").report["outputs"]
    targets, needs = (project.folder / "deps/build.d").read_text().split("\n\n")[0].split(":")
    assert targets.split() == [output["path"] for output in outputs]
    assert set(needs.split()) - {"\\"} == {"recipe.toml", "steps.toml", "model.onnx", "model.weights"}


@pytest.mark.parametrize("name", ["recipe.toml", "steps.toml", "./model.onnx", "model.weights"])
def test_depfile_never_replaces_what_was_read(project, name):
    before = (project.folder / name).read_bytes()
    done = subprocess.run(
        [QBUILD, "recipe.toml", "--depfile", name], cwd=project.folder, capture_output=True, text=True
    )
    assert (project.folder / name).read_bytes() == before
    assert done.returncode in (1, 2) and name.removeprefix("./") in done.stderr


def test_depfile_needs_a_target(project):
    assert "--depfile-target" in project.run("recipe.toml", "quantized", "--depfile=build.d", status=2).stderr
    assert not (project.folder / "build.d").exists()


def test_dry_run_writes_no_depfile(project):
    before = files(project.folder)
    subprocess.run([QBUILD, "recipe.toml", "-n", "--depfile=build.d"], cwd=project.folder, capture_output=True)
    assert files(project.folder) == before
