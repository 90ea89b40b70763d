"""Names that are not UTF-8, extensions in capitals, link loops and pipes, wherever qbuild lists files."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from support.models import layers
from support.project import QBUILD, Project

# macOS refuses such a name, and takes names that differ only in case for one. Tests of either need Linux.
LATIN = os.fsdecode(b"caf\xe9")
SHOWN = "caf\\xE9"
GLOB = 'models."*" = "export/*.onnx"\nsteps.q4 = { op = "nbits", output = "{model}.q4.onnx" }'
STATIC = """
models.m = "export/a.onnx"
steps.q = { op = "int8-static", calibration = "samples", output = "q.onnx" }
"""
LISTING = """
files."list.txt" = "step://list/list.txt"
[steps.list]
op = "command"
run = ["sh", "-c", "find in -type f | sort > list.txt"]
inputs.in = "in"
outputs = ["list.txt"]
"""
QUANTIZE = ["quantize", "--onnx_model", "export", "--avx2", "-o", "quantized"]


@pytest.fixture
def project(project):
    project.save(layers(), "export/a.onnx")
    return project


def names_in(folder):
    return {name for name in os.listdir(folder) if not name.startswith(".")}


def save_sample(project, name, scale=1):
    [graph_input] = layers().graph.input
    shape = [dim.dim_value or 1 for dim in graph_input.type.tensor_type.shape.dim]
    path = project.write(f"samples/{name}", "")
    with path.open("wb") as file:
        np.savez(file, **{graph_input.name: np.full(shape, scale, np.float32)})


@pytest.mark.linux
def test_an_unrelated_name_that_is_not_utf8_is_passed_over(project):
    save_sample(project, "1.npz")
    project.write("recipes/glob.toml", GLOB.replace("export", "../export"))
    project.write("recipes/static.toml", STATIC.replace('"export', '"../export').replace('"samples', '"../samples'))
    for folder in ("export", "samples", "recipes"):
        project.write(f"{folder}/{LATIN}.txt", "text")
    assert len(project.build(recipe="recipes").built) == 2
    project.run(*QUANTIZE)
    assert "a.onnx" in project.run("init", "export", "-o", "-").stdout


@pytest.mark.linux
@pytest.mark.parametrize("arguments", [["recipe.toml"], QUANTIZE, ["init", "export"], ["init", f"export/{LATIN}.onnx"]])
def test_a_model_whose_name_is_not_utf8_is_refused_by_name(project, arguments):
    project.recipe(GLOB)
    project.save(layers(), f"export/{LATIN}.onnx")
    assert f"{SHOWN}.onnx` is not UTF-8" in project.run(*arguments, status=2).stderr


@pytest.mark.linux
@pytest.mark.parametrize("name", [f"{LATIN}.txt", f"{LATIN}/a.txt"])
def test_an_input_whose_name_is_not_utf8_is_refused_by_name(project, name):
    project.recipe(LISTING)
    project.write(f"in/{name}", "text")
    assert SHOWN in project.run("recipe.toml", status=2).stderr


@pytest.mark.linux
def test_a_commands_output_whose_name_is_not_utf8_is_refused_by_name(project):
    project.recipe(r"""
        files.a = "step://make/made/a"
        [steps.make]
        op = "command"
        run = ["sh", "-c", 'mkdir made; touch made/a made/$(printf "caf\351")']
        outputs = ["made"]
    """)
    assert SHOWN in project.run("recipe.toml", status=1).stderr


@pytest.mark.parametrize("name", [pytest.param(f"{LATIN}.npz", marks=pytest.mark.linux), "2.NPZ"])
def test_a_sample_counts_under_any_name(project, name):
    project.recipe(STATIC)
    save_sample(project, "1.npz")
    project.build("--manifest")
    before = (project.out / "q.onnx").read_bytes()
    save_sample(project, name, scale=9)
    project.build("--manifest")
    assert (project.out / "q.onnx").read_bytes() != before


@pytest.mark.linux
def test_check_shows_a_name_that_is_not_utf8(project):
    project.recipe(GLOB)
    project.build("--manifest")
    (project.out / f"{LATIN}.txt").touch()
    assert f"unlisted {SHOWN}.txt" in project.run("check", project.out).stdout
    report = json.loads(project.run("check", project.out, "--strict", "--json", status=1).stdout)
    assert report["faults"] == [{"file": f"{SHOWN}.txt", "fault": "unlisted"}]


@pytest.mark.linux
def test_the_folders_of_a_build_need_not_be_utf8(project):
    inner = Project(project.folder / LATIN)
    inner.env["UNRELATED"] = LATIN
    inner.save(layers(), "export/a.onnx")
    inner.write("in/a.txt", "text")
    save_sample(inner, "1.npz")
    recipe = f"{LATIN}.toml"
    inner.write(recipe, STATIC.replace('m = "export/a', '"*" = "export/*') + LISTING)
    cache = ["--cache", f"cache-{LATIN}"]
    arguments = ["-o", f"out-{LATIN}", "--manifest", "--depfile", f"{LATIN}.d", "--depfile-target=stamp", *cache]
    assert len(inner.build(*arguments, "--report=report.html", recipe=recipe).built) == 2
    assert not inner.build(*arguments, recipe=recipe).built
    assert not project.build(*cache[:1], inner.folder / cache[1], recipe=inner.folder / recipe).built
    inner.run("check", f"out-{LATIN}", "--strict", "--json")
    inner.run("cache", "info", "--json", *cache)
    inner.run("graph", recipe, *cache)
    inner.run("inspect", "export/a.onnx", "--json")
    inner.run("init", "export")
    inner.run(*QUANTIZE, "--json")


def test_link_loops_in_an_input_end_and_other_links_are_followed(project):
    project.recipe(LISTING)
    project.write("in/v1/a.txt", "text")
    for name, target in {"self": ".", "again": ".", "v1/up": "..", "root": "/", "latest": "v1", "knot": "knot"}.items():
        (project.folder / "in" / name).symlink_to(target)
    os.mkfifo(project.folder / "in/pipe")
    (project.folder / "in/zeros").symlink_to("/dev/zero")
    project.build()
    assert (project.out / "list.txt").read_text().split() == ["in/latest/a.txt", "in/v1/a.txt"]


def test_link_loops_end_in_globs_and_in_check(project):
    project.recipe(GLOB.replace("*.onnx", "**/*.onnx"))
    for name in ("one", "two"):
        (project.folder / "export" / name).symlink_to(".")
    assert project.build("--manifest").built == {"a:q4"}
    for name in ("one", "two"):
        (project.out / name).symlink_to(".")
    project.run("check", project.out, "--strict")


@pytest.mark.parametrize(
    ("pipe", "arguments"),
    [
        ("export/b.onnx", ["recipe.toml"]),
        ("export/b.onnx", QUANTIZE),
        ("export/b.onnx", ["init", "export/b.onnx"]),
        ("recipe.lock", ["recipe.toml"]),
        ("pipe.toml", ["pipe.toml"]),
    ],
)
def test_a_pipe_in_a_files_place_is_refused(project, pipe, arguments):
    project.recipe(GLOB)
    os.mkfifo(project.folder / pipe)
    assert "not a regular file" in project.run(*arguments, status=2).stderr


def test_a_recipe_may_come_through_a_shells_pipe(project):
    recipe = GLOB.replace("export", str(project.folder / "export"))
    subprocess.run([QBUILD, "/dev/stdin", "-o", "piped"], input=recipe, text=True, cwd=project.folder, check=True)
    assert names_in(project.folder / "piped") == {"a.q4.onnx"}


def test_a_model_is_one_in_any_letter_case(project):
    project.save(layers(), "export/UP.ONNX")
    project.recipe(GLOB)
    assert {step["model"] for step in project.build().report["steps"]} == {"a", "UP"}
    project.run(*QUANTIZE)
    assert "UP_quantized.onnx" in names_in(project.folder / "quantized")
    assert 'UP = "{source}/UP.ONNX"' in project.run("init", "export", "-o", "-").stdout
    assert "is not a recipe" in project.run("export/UP.ONNX", status=2).stderr


def test_steps_pass_on_models_in_any_letter_case(project):
    project.recipe("""
        models.first = "step://export/UP.ONNX"
        models.second = "step://q4/first.ONNX"
        steps.q4 = { op = "nbits", models = ["first"] }
        steps.copy = { op = "copy", models = ["second"], output = "copy.onnx" }
        [steps.export]
        op = "command"
        run = ["cp", "a.onnx", "UP.ONNX"]
        inputs."a.onnx" = "export/a.onnx"
        outputs = ["*.onnx"]
    """)
    project.build()
    assert "copy.onnx" in names_in(project.out)


@pytest.mark.linux
def test_quantize_refuses_two_models_with_one_stem(project):
    shutil.copy(project.folder / "export/a.onnx", project.folder / "export/a.ONNX")
    assert "would have the same output" in project.run(*QUANTIZE, status=2).stderr


STEMS = ["a", "a*b", "a1b", "a_b", "a{x}", "{model}", "a[1]", "a?", "a:b"]


def test_quantize_keeps_names_as_text(project):
    for stem in STEMS:
        project.save(layers(), f"~/{stem}.onnx")
    project.run("quantize", "--onnx_model", "~", "--avx2", "-o", "quantized")
    assert names_in(project.folder / "quantized") == {"ort_config.json", *(f"{stem}_quantized.onnx" for stem in STEMS)}


@pytest.mark.parametrize(("source", "models"), [("e*{x}", len(STEMS)), ("e*{x}/a*b.onnx", 1), ("e*{x}/a{x}.onnx", 1)])
def test_init_keeps_names_as_text(project, source, models):
    for stem in STEMS:
        project.save(layers(), f"e*{{x}}/{stem}.onnx")
    project.run("init", source, "-o", "recipe.toml")
    assert len(project.build("q4").report["outputs"]) == models
