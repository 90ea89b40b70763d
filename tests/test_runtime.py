"""Finding ONNX Runtime, and installing it when it is nowhere."""

import subprocess
import sys
import venv
from pathlib import Path

import onnxruntime
import pip
import pytest

from support.calibration import one_step, two_layers, verdict
from support.judge import STEPS, recipe
from support.project import QBUILD

FOLDER = Path(onnxruntime.__file__).parent / "capi"
(LIBRARY,) = FOLDER.glob("libonnxruntime.*")


@pytest.fixture
def bare(project):
    """A project with a gate, and an environment with no Python in it."""
    hints = {"VIRTUAL_ENV", "CONDA_PREFIX", "ORT_DYLIB_PATH", "PYTHONPATH", "LD_LIBRARY_PATH"}
    project.env = {name: value for name, value in project.env.items() if name not in hints}
    project.env["PATH"] = str(project.folder / "bin")
    two_layers(project)
    one_step(project, op="nbits", verify={"data": "held_out.npz"})
    return project


def program(project, name, script):
    project.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)


def assert_found(build):
    assert verdict(build)["runtime"] == onnxruntime.__version__
    assert "installing" not in build.stderr


@pytest.mark.parametrize(
    "env",
    [
        {"ORT_DYLIB_PATH": LIBRARY},
        {"ORT_DYLIB_PATH": FOLDER},
        {"VIRTUAL_ENV": sys.prefix},
        {"CONDA_PREFIX": sys.prefix},
    ],
    ids=["library", "folder", "virtual_env", "conda"],
)
def test_a_variable_says_where_it_is(bare, env):
    assert_found(bare.build(env=env))


@pytest.mark.parametrize("name", ["python3", "python"])
def test_python_on_the_path_is_asked(bare, name):
    program(bare, name, f'exec "{sys.executable}" "$@"')
    bare.write("onnxruntime/__init__.py", "")
    assert_found(bare.build())


def test_python_with_a_safe_path_is_asked(bare):
    program(bare, "python3", f'[ "$1" != -m ] && exec "{sys.executable}" -S "$@"')
    assert_found(bare.build(env={"PYTHONSAFEPATH": "1", "PYTHONPATH": FOLDER.parents[1]}))


@pytest.mark.parametrize("path", ["absent.so", "recipe.toml", "bin", pytest.param("other", marks=pytest.mark.linux)])
def test_a_bad_library_path_is_an_error_though_another_runtime_is_there(bare, path):
    (bare.folder / "bin").mkdir()
    if path == "other":
        path = FOLDER / "libonnxruntime_providers_shared.so"
    build = bare.build(status=1, env={"ORT_DYLIB_PATH": path, "VIRTUAL_ENV": sys.prefix})
    assert "ORT_DYLIB_PATH" in build.report["errors"][0] and str(path) in build.report["errors"][0]
    assert not (bare.out / "result.onnx").exists()


def test_a_damaged_library_is_passed_over(bare):
    bare.write("broken/lib/libonnxruntime.so", "no library")
    assert_found(bare.build(env={"VIRTUAL_ENV": bare.folder / "broken", "CONDA_PREFIX": sys.prefix}))


def test_without_an_installer_the_error_says_what_to_do(bare):
    build = bare.build(status=1)
    assert all(text in build.report["errors"][0] for text in ("neither pip nor uv", "pip install", "ORT_DYLIB_PATH"))


def test_a_failed_install_says_why_and_is_tried_once(bare):
    program(bare, "pip", 'echo tried >> "$0.log"; echo "no network" >&2; exit 1')
    steps = {name: STEPS[name] | {"verify": True} for name in ("q4", "fp16", "int8")}
    bare.recipe(recipe({"m": "model.onnx"}, steps))
    assert "no network" in bare.build("-k", status=1).report["errors"][0]
    assert (bare.folder / "bin/pip.log").read_text() == "tried\n"


def test_a_python_without_pip_does_not_hide_why_the_next_installer_failed(bare):
    for name, complaint in {"python3": "No module named pip", "uv": "no network", "pip": "no network"}.items():
        program(bare, name, f'echo "{complaint}" >&2; exit 1')
    (error,) = bare.build(status=1).report["errors"]
    assert "`uv pip install` failed (no network)" in error and error.count("no network") == 1


def test_it_is_installed_once(bare):
    venv.create(bare.folder / "python", symlinks=True)
    # The new Python has pip, and no other package.
    (site,) = bare.folder.glob("python/lib/python*/site-packages")
    (site / "pip").symlink_to(Path(pip.__file__).parent)
    first = bare.build(env={"PATH": bare.folder / "python/bin"})
    assert "installing ONNX Runtime" in first.stderr and verdict(first)["passed"]
    assert [path.name for path in site.iterdir()] == ["pip"]
    second = bare.build("--force")
    assert "installing" not in second.stderr and "measuring" in second.stderr
    assert verdict(second) == verdict(first)


@pytest.mark.parametrize("version", ["3.9", "3.40"])
def test_it_is_installed_by_a_python_that_has_no_wheel_of_it(bare, version):
    # Like the pip of that Python, this one takes only wheels for it unless it is told otherwise.
    program(bare, "pip", f'PIP_PYTHON_VERSION={version} exec "{sys.executable}" -m pip "$@"')
    build = bare.build(env={"PIP_USER": "1"})
    assert "installing ONNX Runtime" in build.stderr and verdict(build)["passed"]


def test_a_watch_looks_again_after_a_failure(bare):
    env = bare.env | {"VIRTUAL_ENV": str(bare.folder / "later")}
    command = [QBUILD, "recipe.toml", "--watch"]
    with subprocess.Popen(command, cwd=bare.folder, env=env, stderr=subprocess.PIPE, text=True) as watch:

        def next_build():
            lines = []
            for line in watch.stderr:
                if line.startswith("watching"):
                    break
                lines.append(line)
            return "".join(lines)

        try:
            assert "neither pip nor uv" in next_build()
            (bare.folder / "later").symlink_to(sys.prefix)
            bare.recipe((bare.folder / "recipe.toml").read_text() + "\n# again\n")
            assert "ONNX Runtime" not in next_build()
        finally:
            watch.kill()
    assert (bare.out / "result.onnx").exists()


def test_recipes_that_run_no_model_never_look_for_it(bare):
    program(bare, "python3", 'echo asked > "$0.log"')
    bare.recipe(recipe({"m": "model.onnx"}, STEPS))
    assert len(bare.build("--report", "r.html").built) == len(STEPS)
    assert len(bare.build("--force", env={"ORT_DYLIB_PATH": "absent.so"}).built) == len(STEPS)
    assert not (bare.folder / "bin/python3.log").exists()


def test_a_dry_run_installs_nothing(bare):
    program(bare, "pip", 'echo tried > "$0.log"')
    one_step(bare, op="int8-static", calibration="calibration.npz")
    assert bare.build("--dry-run").steps("skipped") == {"model:s"}
    assert not (bare.folder / "bin/pip.log").exists() and not bare.cache.exists()
