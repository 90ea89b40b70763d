"""A command that runs uv gets a copy from qbuild when the PATH has none."""

import re
import subprocess
import sys

import pytest

STEP = '[steps.NAME]\nop = "command"\nrun = ["uv", "NAME"]\noutputs = ["said.txt"]\n'
UV = 'echo "$0 $*" > said.txt'
# It notes its arguments, and unpacks a uv where pip would.
PIP = """echo "$*" >> "$0.log"
while [ "$1" != --target ]; do shift; done
/bin/mkdir -p "$2/bin" && /bin/cp "${0%/*}/packed" "$2/bin/uv"
"""


def program(project, name, script):
    project.write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)


def recipe(project, *names, more=""):
    files = "".join(f'files."{name}.txt" = "step://{name}/said.txt"\n' for name in names)
    project.recipe(files + "".join(STEP.replace("NAME", name) + more for name in names))


def installs(project):
    log = project.folder / "bin/pip.log"
    return log.read_text().splitlines() if log.exists() else []


def said(project, name="a"):
    return (project.out / f"{name}.txt").read_text().split()


def copies(project):
    return [str(path) for path in project.cache.glob("v1/uv/*/uv")]


@pytest.fixture
def project(project):
    project.env["PATH"] = str(project.folder / "bin")
    program(project, "pip", PIP)
    program(project, "packed", UV)
    recipe(project, "a")
    return project


def test_a_pinned_copy_is_installed_once(project):
    project.build()
    assert said(project) == [*copies(project), "a"]
    recipe(project, "b")
    project.build("--offline")
    assert said(project, "b") == [*copies(project), "b"]
    (install,) = installs(project)
    assert re.search(r"--only-binary :all: .* uv==[\d.]+$", install)


def test_the_real_wheel_has_the_pinned_program(project):
    program(project, "pip", f'exec "{sys.executable}" -m pip "$@"')
    project.recipe((project.folder / "recipe.toml").read_text().replace('["uv", "a"]', '["uv", "--version"]'))
    # The command writes no output, but by then the copy is in place.
    assert "said.txt" in project.build(status=1).report["errors"][0]
    (copy,) = project.cache.glob("v1/uv/*/uv")
    version = subprocess.run([copy, "--version"], capture_output=True, text=True, check=True).stdout.split()[1]
    assert copy.parent.name.startswith(f"{version}-")


def test_the_user_is_told_of_the_install(project):
    assert "installing uv" in project.build().stderr
    assert "installing" not in project.build("--force").stderr


def test_the_uv_on_the_path_comes_first_and_is_no_part_of_the_key(project):
    project.build()
    program(project, "uv", UV)
    assert project.build().built == set()
    project.build("--force")
    assert said(project) == [str(project.folder / "bin/uv"), "a"]


def test_a_file_that_cannot_run_is_not_taken_for_uv(project):
    project.write("bin/uv", "notes")
    project.build()
    assert said(project) == [*copies(project), "a"]


def test_a_step_with_its_own_path_finds_its_own_uv(project):
    program(project, "other/uv", UV)
    recipe(project, "a", more=f'env.PATH = "{project.folder}/bin/other"\n')
    project.build()
    assert said(project)[0] == str(project.folder / "bin/other/uv") and installs(project) == []


def test_steps_side_by_side_share_one_install(project):
    program(project, "pip", f"/bin/sleep 0.3\n{PIP}")
    recipe(project, "a", "b", "c")
    assert len(project.build("-j", "3").built) == 3
    assert len(installs(project)) == 1


def test_offline_installs_nothing(project):
    (error,) = project.build("--offline", status=1).report["errors"]
    assert "`--offline` does not install it" in error and installs(project) == []


def test_a_dry_run_installs_nothing(project):
    project.build("--dry-run")
    assert installs(project) == [] and not project.cache.exists()


def test_without_an_installer_the_error_says_what_to_do(project):
    (project.folder / "bin/pip").unlink()
    (error,) = project.build(status=1).report["errors"]
    assert "needs uv" in error and "pip install uv" in error


def test_a_failed_install_says_why_and_leaves_nothing(project):
    program(project, "pip", f'{PIP}\necho "no network" >&2; exit 1')
    (error,) = project.build(status=1).report["errors"]
    assert "no network" in error and copies(project) == []
    program(project, "pip", PIP)
    assert project.build().built == {":a"}


def test_a_failing_command_is_reported_with_what_it_printed(project):
    program(project, "packed", "echo no such package >&2; exit 3")
    (error,) = project.build(status=1).report["errors"]
    assert "no such package" in error and "exit status: 3" in error
