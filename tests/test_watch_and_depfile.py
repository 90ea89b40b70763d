"""`--watch`, and `--depfile` under real Make and Ninja."""

import json
import os
import queue
import shlex
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

import pytest

from support.git import Repository, include
from support.models import EXTERNAL, RECIPE, assert_like_clean_build, edit_in_place, files, layers
from support.project import QBUILD, ROOT

DEADLINE = 30
TOP = 'include = ["steps.toml"]\n'
GLOB = 'models."*" = "models/*.onnx"\nsteps.q4 = { op = "nbits", output = "{model}.onnx" }\n'
SEARCHING = """
include = ["std:transformers-files"]
[models]
model = "export/onnx/model.onnx"
"*" = "runs/*/model.onnx"
"deep-*" = "deep/**/*.onnx"
[files]
"list.txt" = "step://list/list.txt"
[steps.list]
op = "command"
run = ["sh", "-c", "find scripts -type f | sort > list.txt"]
inputs = { scripts = "scripts" }
outputs = ["list.txt"]
[steps.copy]
op = "copy"
output = "{model}.onnx"
"""
# Everything lies in the folder that the command reads, and in which companions are looked for.
FLAT = """
include = ["std:transformers-files"]
models.model = "model.onnx"
[steps.copy]
op = "command"
run = ["cp", "input.onnx", "output.onnx"]
inputs = { all = "." }
output = "copy.onnx"
"""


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


def lay_out_searched_folders(project):
    project.recipe(SEARCHING)
    for name in ("export/onnx/model.onnx", "runs/a/model.onnx", "deep/a.onnx", "store/v1/m.onnx", "store/v2/m.onnx"):
        project.save(layers(), name)
    for name in ("scripts/lib/a.py", "scripts/lib/old.py", "scripts/uv.lock", "export/merges.txt"):
        project.write(name, "text")
    for name in ("runs/b", "deep/x/y", "scripts/empty", "later"):
        (project.folder / name).mkdir(parents=True)
    (project.folder / "store/latest").symlink_to("v1")
    (project.folder / "deep/linked.onnx").symlink_to("../store/latest/m.onnx")
    (project.folder / "scripts/broken.py").symlink_to("../later/b.py")


# Shell commands, each of which changes what SEARCHING builds from.
CHANGES = [
    "echo a > export/onnx/vocab.txt",
    "echo a > export/special_tokens_map.json",
    "echo b > scripts/lib/b.py",
    "echo c > scripts/empty/c.py",
    "mkdir -p scripts/new/er && echo d > scripts/new/er/d.py",
    "echo more >> scripts/uv.lock",
    "echo b > later/b.py",
    "cp deep/a.onnx runs/b/model.onnx",
    "mkdir runs/c && cp deep/a.onnx runs/c/model.onnx",
    "cp deep/a.onnx deep/x/y/UP.ONNX",
    "ln -sfn v2 store/latest",
    "rm scripts/lib/old.py",
    "rm export/merges.txt",
    "rm -r runs/a",
]


def shell(project, command):
    subprocess.run(command, shell=True, cwd=project.folder, check=True)


def test_watch_sees_each_change_of_what_was_searched(project):
    lay_out_searched_folders(project)
    with Watcher(project) as watcher:
        watcher.expect("built")
        for change in CHANGES:
            shell(project, change)
            assert "error" not in watcher.expect(" changed\n"), change


def test_watch_sees_a_new_sample(project):
    project.recipe(
        'models.m = "model.onnx"\nsteps.q = { op = "int8-static", calibration = "samples", output = "q.onnx" }'
    )
    (project.folder / "samples").mkdir()
    with Watcher(project) as watcher:
        watcher.expect("has no .npz file")
        project.write("samples/1.NPZ", "")
        watcher.expect("samples/1.NPZ changed")


def test_watch_waits_for_the_first_match_of_a_glob(project):
    project.recipe(GLOB.replace("models/", "models/new/"))
    with Watcher(project) as watcher:
        watcher.expect("no file matches")
        project.save(layers(), "models/new/a.onnx")
        watcher.expect("1 built")


def test_watch_waits_for_the_first_match_of_a_glob_beside_a_git_include(project):
    Repository(project).release("one")
    project.recipe(include() + 'models."*" = "models/*.onnx"')
    with Watcher(project) as watcher:
        watcher.expect("no file matches")
        project.save(layers(), "models/a.onnx")
        watcher.expect("1 built")


def test_watch_waits_for_the_model_that_a_git_include_names(project):
    theirs = 'models.a = "{source}/a.onnx"\nfiles.a = "{source}/a.txt"\nsteps.c = { op = "copy", output = "a.onnx" }'
    Repository(project).commit({"base.toml": theirs}, "v1")
    project.recipe(include() + 'vars.source = "export"')
    project.write("export/a.txt", "")
    with Watcher(project) as watcher:
        watcher.expect("a.onnx does not exist")
        project.save(layers(), "export/a.onnx")
        watcher.expect("1 built")


def test_watch_sees_recipes_arrive_in_a_folder(project):
    with Watcher(project, "recipes/") as watcher:
        watcher.expect("error:")
        project.write("recipes/a.toml", GLOB.replace("models/", "../"))
        watcher.expect("out/a")
        project.write("recipes/B.TOML", GLOB.replace("models/", "../"))
        watcher.expect("out/B")


def change_during_the_build(project, change):
    """Writes a recipe whose command makes this change, once."""
    script = f"(cd {shlex.quote(str(project.folder))} && if mkdir .done; then {change}; fi); cp input.onnx output.onnx"
    project.save(layers(), "models/a.onnx")
    project.write("uv.lock", "text")
    project.recipe(f"""
        models."*" = "models/*.onnx"
        [steps.c]
        op = "command"
        run = ["sh", "-c", {json.dumps(script)}]
        inputs.lock = "uv.lock"
        output = "{{model}}.onnx"
    """)


DURING_A_BUILD = ["cp models/a.onnx models/b.onnx", "echo more >> uv.lock"]


@pytest.mark.parametrize("change", DURING_A_BUILD)
def test_watch_sees_a_change_during_the_build(project, change):
    change_during_the_build(project, change)
    with Watcher(project) as watcher:
        watcher.expect(f"{change.split()[-1]} changed")


def test_watch_is_not_woken_by_its_own_files_in_an_input_folder(project):
    project.recipe(FLAT)
    with Watcher(project, "recipe.toml", "--manifest", "--depfile=build.d", "--report=report.md") as watcher:
        watcher.expect("built")
        time.sleep(1.2)
    assert not list(watcher.lines.queue)


def test_watch_is_not_woken_by_its_own_files(project):
    with Watcher(project, ".", "-o", ".", "--manifest", "--depfile=build.d", "--report=report.md") as watcher:
        watcher.expect("built")
        time.sleep(1.2)
    assert not list(watcher.lines.queue)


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


@pytest.mark.integration
def test_second_make_does_nothing(project):
    assert make(project) and not make(project)
    with tarfile.open(project.folder / "models.tar") as archive:
        assert {"./model.q4.onnx", "./model.q4f16.onnx", "./model.int8.onnx"} <= set(archive.getnames())


@pytest.mark.integration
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


@pytest.mark.integration
def test_make_survives_a_deleted_include(project):
    make(project)
    (project.folder / "steps.toml").replace(project.folder / "recipe.toml")
    assert make(project) and not make(project)


@pytest.mark.integration
def test_make_sees_a_new_match_of_a_glob(project):
    project.recipe(GLOB)
    project.save(layers(), "models/a.onnx")
    make(project)
    age(project)
    project.save(layers(seed=1), "models/b.onnx")
    assert make(project) and (project.folder / "out/make/b.onnx").exists()


class BuildTool:
    """Make or Ninja, with one rule that runs qbuild."""

    def __init__(self, project, name):
        self.project, self.name, self.printed = project, name, ""

    def write_rule(self, arguments="", target="stamp", ninja_top="", ninja_keys=""):
        command = f"{QBUILD} recipe.toml -q {arguments} --depfile build.d"
        if target == "stamp":
            command += " --depfile-target stamp && touch stamp"
        self.project.write("Makefile", f"{target}:\n\t{command}\n-include build.d\n")
        rule = f"rule qbuild\n  command = {command}\n  depfile = build.d\n  {ninja_keys}\n"
        self.project.write("build.ninja", f"{ninja_top}\n{rule}build {target}: qbuild\n")

    def runs_qbuild(self):
        # Ninja is one of the Python packages.
        program = "make" if self.name == "make" else Path(sys.executable).with_name("ninja")
        done = subprocess.run(
            [program], cwd=self.project.folder, env=self.project.env, capture_output=True, text=True, timeout=DEADLINE
        )
        self.printed = done.stdout + done.stderr
        assert done.returncode == 0, self.printed
        # The file system's clock must tick before the next change.
        time.sleep(0.02)
        return not ("is up to date" in done.stdout or "no work to do" in done.stdout)

    def settles_after_one_run(self):
        return self.runs_qbuild() and not self.runs_qbuild()


@pytest.fixture(params=[pytest.param("make", marks=pytest.mark.integration), "ninja"])
def tool(request, project):
    project.env["LC_ALL"] = "C"
    tool = BuildTool(project, request.param)
    tool.write_rule()
    return tool


def test_tool_sees_each_change_of_what_was_searched(project, tool):
    lay_out_searched_folders(project)
    assert tool.settles_after_one_run()
    for change in CHANGES:
        shell(project, change)
        assert tool.settles_after_one_run(), change


@pytest.mark.parametrize("change", DURING_A_BUILD)
def test_tool_sees_a_change_during_the_build(project, tool, change):
    change_during_the_build(project, change)
    assert tool.runs_qbuild()
    assert tool.settles_after_one_run()


@pytest.mark.parametrize("target", ["stamp", "out/recipe/copy.onnx"])
def test_tool_settles_with_all_its_files_in_a_searched_folder(project, tool, target):
    project.recipe(FLAT)
    tool.write_rule(target=target)
    assert tool.settles_after_one_run()
    project.save(layers(seed=1))
    assert tool.settles_after_one_run()


def test_tool_follows_a_git_include(project, tool):
    shared = Repository(project)
    shared.link("link.txt", "base.toml")
    theirs = 'include = ["std:transformers-files"]\nfiles.a = "link.txt"\nmodels.a = "{source}/a.onnx"'
    shared.commit({"base.toml": theirs}, "v1")
    project.recipe(include() + 'vars.source = "export"')
    project.save(layers(), "export/a.onnx")
    tool.write_rule(ninja_keys="restat = 1")
    assert tool.settles_after_one_run()
    project.write("export/vocab.txt", "")
    assert tool.settles_after_one_run() and (project.out / "vocab.txt").exists()
    shared.commit({"base.toml": theirs + "\n# Changed."}, "v1")
    assert not tool.runs_qbuild()
    project.run("lock", "--update", "recipe.toml")
    assert tool.settles_after_one_run() and "Changed" in (project.out / "a").read_text()
    shutil.rmtree(project.cache)
    assert not tool.runs_qbuild()


def test_ninja_is_told_of_the_folder_that_it_cannot_watch(project):
    project.recipe(FLAT)
    ninja = BuildTool(project, "ninja")
    ninja.write_rule()
    assert ninja.runs_qbuild() and "set `builddir`" in ninja.printed


@pytest.mark.parametrize("target", ["stamp", "out/recipe/copy.onnx"])
def test_tool_sees_a_new_file_beside_its_own(project, tool, target):
    project.recipe(FLAT)
    arguments = "" if target == "stamp" else f"--depfile-target {target}"
    tool.write_rule(arguments, target, ninja_top="builddir = .ninja", ninja_keys="restat = 1")
    assert tool.settles_after_one_run()
    project.write("vocab.txt", "text")
    assert tool.settles_after_one_run()
    assert (project.out / "vocab.txt").exists()


def test_tool_settles_with_the_outputs_and_the_cache_in_an_input_folder(project, tool):
    lay_out_searched_folders(project)
    tool.write_rule("--out scripts/out --cache scripts/cache", ninja_keys="restat = 1")
    assert tool.settles_after_one_run()
    project.write("scripts/new.py", "text")
    assert tool.settles_after_one_run()


def test_outputs_that_a_glob_matches_are_no_change(project, tool):
    project.recipe(GLOB.replace("models/", "**/"))
    assert tool.settles_after_one_run()


@pytest.mark.integration
def test_make_settles_after_an_unrelated_file_when_the_output_is_the_target(project):
    project.recipe(FLAT)
    make = BuildTool(project, "make")
    make.write_rule(target="out/recipe/copy.onnx")
    make.runs_qbuild()
    project.write(".unrelated", "text")
    assert make.settles_after_one_run()


def test_the_lock_file_that_a_build_writes_is_no_change(project, tool):
    project.write("shared/steps.toml", "vars.author = 'you'")
    shell(project, "cd shared && git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm steps")
    project.recipe('include = [{ git = "shared", path = "steps.toml" }, "steps.toml"]')
    with Watcher(project) as watcher:
        watcher.expect("4 built")
        time.sleep(1.2)
    assert not list(watcher.lines.queue)

    (project.folder / "recipe.lock").unlink()
    shutil.rmtree(project.cache)
    tool.write_rule(ninja_keys="restat = 1")
    assert tool.settles_after_one_run()
    (project.folder / "recipe.lock").touch()
    assert tool.settles_after_one_run()


ODD_NAMES = ["my model", "a#b", "a$b$(c)", "a:b", "modèle", "a (1)", "a[1]", "it's", "1%", "a=b;c|d", "a*", "a\\b\nc"]


def test_tool_reads_odd_paths(project, tool):
    project.save(layers(), "a1/model.onnx")  # What `a[1]` matches as a pattern.
    sources = [project.save(layers(), f"{name}/model.onnx") for name in ODD_NAMES]
    sources += [project.write(f"notes/{name}", "text") for name in ODD_NAMES]
    lines = [f"m{index} = {json.dumps(f'{name}/model.onnx')}" for index, name in enumerate(ODD_NAMES)]
    project.recipe(
        '[steps.c]\nop = "command"\nrun = ["cp", "input.onnx", "output.onnx"]\ninputs.notes = "notes"\n'
        'output = "{model}.onnx"\n[models]\n' + "\n".join(lines)
    )
    assert tool.settles_after_one_run()
    for source in sources:
        source.touch()
        assert tool.settles_after_one_run(), source
    (project.folder / "notes/1%").unlink()
    assert tool.settles_after_one_run()


def test_tool_takes_brackets_in_an_output_that_is_the_target(project, tool):
    project.recipe(GLOB)
    project.save(layers(), "models/a[1].onnx")
    tool.write_rule(target="out/recipe/a[1].onnx")
    assert tool.settles_after_one_run()
    project.save(layers(seed=1), "models/a[1].onnx")
    assert tool.settles_after_one_run()


def test_tool_follows_dots_after_a_link(project, tool):
    source = project.save(layers(), "far/model.onnx")
    (project.folder / "far/away").mkdir()
    (project.folder / "links").mkdir()
    (project.folder / "links/away").symlink_to("../far/away")
    project.recipe(TOP + 'vars.source = "links/away/../model.onnx"')
    assert tool.settles_after_one_run()
    source.touch()
    assert tool.settles_after_one_run()


def test_depfile_never_replaces_a_file_of_an_input_folder(project):
    project.recipe(FLAT)
    notes = project.write("notes.d", "mine")
    assert "notes.d" in project.run("recipe.toml", "--depfile=notes.d", status=2).stderr
    assert notes.read_text() == "mine"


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
