"""The Rust API, through examples/library.rs."""

import subprocess

import numpy as np
import pytest

from support.graphs import normal
from support.models import RECIPE, STEPS, WIDTH, clean_build, differing, files, layers
from support.project import ROOT

PROGRAM = ROOT / "target/release/examples/library"


@pytest.fixture
def project(project):
    project.recipe(RECIPE)
    project.save(layers())
    return project


def library(project, *arguments, **variables):
    environment = project.env | variables
    command = [PROGRAM, *arguments]
    return subprocess.run(command, cwd=project.folder, env=environment, capture_output=True, text=True, timeout=300)


def test_same_bytes_as_the_command_and_nothing_printed(project):
    done = library(project, "recipe.toml")
    written = files(project.folder / "out/library")
    assert (done.returncode, done.stderr) == (0, "")
    assert differing(written, clean_build(project)) == []
    sizes = [f"out/library/{name} has {len(content)} bytes" for name, content in written.items()]
    assert sorted(done.stdout.splitlines()) == sorted([*sizes, *(f"{step} was built" for step in STEPS)])


def test_second_run_is_cached_and_the_command_shares_the_cache(project):
    for state in ("built", "cached"):
        lines = library(project, "recipe.toml", "q4f16", QBUILD_CACHE="unused").stdout.splitlines()
        assert lines[:-1] == [f"model:q4 was {state}", f"model:q4f16 was {state}"]
    assert project.build().built == {"model:quantized", "model:int8"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"nbits"', '"nbitz"', "did you mean `nbits`?"),
        ('"nbits"', '"nbits"\nexclude = ["absent"]', "model:q4 failed: `exclude` pattern `absent` matches no node"),
        ("model.onnx", "absent.onnx", "absent.onnx"),
    ],
)
def test_error_has_its_text(project, old, new, message):
    project.recipe(RECIPE.replace(old, new))
    done = library(project, "recipe.toml")
    assert done.returncode == 1 and "bytes" not in done.stdout
    assert done.stderr.startswith("Error: ") and message in done.stderr


@pytest.mark.parametrize(("limit", "status", "word"), [(0.9, 0, "meets"), (0.99999, 1, "misses")])
def test_a_gate_has_the_figure_that_the_command_reports(project, limit, status, word):
    np.savez(project.folder / "held_out.npz", x=normal(8, WIDTH))
    project.recipe(RECIPE + f'[steps.q4.verify]\ndata = "held_out.npz"\nmin_cosine = {limit}')
    done = library(project, "recipe.toml", "q4")
    (check,) = project.build("q4", status=status).report["steps"][0]["verify"]["checks"]
    assert done.returncode == status and f"model:q4 {word} min_cosine with {check['measured']}" in done.stdout


def test_cancelling_ends_a_command(project):
    project.recipe(RECIPE + '[steps.wait]\nop = "command"\nrun = ["sleep", "600"]\noutput = "never.onnx"')
    done = library(project, "recipe.toml", "wait", TIME_LIMIT="1")
    assert (done.returncode, done.stderr) == (1, "Error: the build was cancelled\n")
