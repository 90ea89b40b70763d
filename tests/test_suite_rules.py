"""The rules of `support/rules.py`, on small suites of their own."""

import os
import subprocess
import sys

import pytest

from support.project import ROOT

MARKED = """
import pytest
def test_plain(): pass
@pytest.mark.linux
def test_linux(): pass
@pytest.mark.integration
@pytest.mark.parametrize("case", [1, 2])
def test_server(case): pass
"""


def run_suite(project, tests, *arguments):
    project.write("test_small.py", tests)
    command = [sys.executable, "-m", "pytest", "-q", "-c", ROOT / "pyproject.toml", "--rootdir=.", *arguments, "."]
    return subprocess.run(command, cwd=project.folder, env=project.env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "tests",
    [
        "def test(): pytest.skip('why')",
        "def test(): pytest.xfail('why')",
        "@pytest.mark.skipif(True, reason='why')\ndef test(): pass",
        "@pytest.mark.parametrize('case', [])\ndef test(case): pass",
        "pytest.importorskip('absent')",
    ],
    ids=["skip", "xfail", "skipif", "no cases", "importorskip"],
)
def test_a_skip_is_a_failure(project, tests):
    done = run_suite(project, f"import pytest\n{tests}\ndef test_other(): pass")
    assert done.returncode != 0 and "No test may skip" in done.stdout


def test_a_misspelt_marker_is_an_error(project):
    done = run_suite(project, MARKED.replace("integration", "integraton"))
    assert done.returncode != 0 and "integraton" in done.stdout


def test_only_a_marked_test_finds_an_installed_program(project):
    project.write("bin/installed", "#!/bin/sh\n").chmod(0o755)
    project.env["PATH"] += f"{os.pathsep}{project.folder / 'bin'}"
    tests = """
        import subprocess, pytest
        def test_plain(): subprocess.run("installed")
        @pytest.mark.integration
        def test_marked(): subprocess.run("installed")
    """
    shown = run_suite(project, tests).stdout
    assert "::test_plain - FileNotFoundError" in shown and "1 failed, 1 passed" in shown


def test_a_helper_refuses_a_test_without_its_marker(project):
    done = run_suite(project, "from support.s3_server import S3Server\ndef test(tmp_path): S3Server(tmp_path)")
    assert done.returncode == 1 and "needs `@pytest.mark.integration`" in done.stdout


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_linux", [True, False])
def test_the_last_lines_count_what_was_left_out(project, is_linux, workers):
    project.write("conftest.py", f"import support.rules\nsupport.rules.IS_LINUX = {is_linux}")
    done = run_suite(project, MARKED, "-m", "not integration", f"--numprocesses={workers}")
    assert done.returncode == 0 and f"{2 if is_linux else 1} passed" in done.stdout
    assert ("need Linux: 1\n" in done.stdout) != is_linux
    assert done.stdout.endswith("scripts/test-integration, which installs what they need: 2\n")
