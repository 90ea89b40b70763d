"""A pytest plugin with the suite's rules: what a test may depend on, and that none is left out in silence."""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

IS_LINUX = sys.platform == "linux"
# With Python, these are all that a test finds on its PATH, unless it is marked `integration`.
BASIC_PROGRAMS = """
awk basename bash cat chmod cp cut date dirname echo env expr false find git grep head kill ln ls mkdir mv nohup od
printf rm rmdir sed seq sh sha256sum sleep sort tail tar test touch tr true uname wc
"""
FULL_PATH = os.environ["PATH"]
BASIC_PATH = pytest.StashKey[str]()
LEFT_OUT = pytest.StashKey[dict]()

_running_test = None


def require_marker(name):
    """For a helper that only tests with this marker may use."""
    if _running_test is not None and not _running_test.get_closest_marker(name):
        pytest.fail(f"this test needs `@pytest.mark.{name}`")


def pytest_configure(config):
    folder = Path(tempfile.mkdtemp(prefix="basic-programs-"))
    config.add_cleanup(lambda: shutil.rmtree(folder))
    # Run by root, some tests become another user.
    folder.chmod(0o755)
    for name in BASIC_PROGRAMS.split():
        if program := shutil.which(name):
            (folder / name).symlink_to(os.path.abspath(program))
    # Through a link, Python would not find its virtual environment.
    (folder / "python3").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (folder / "python3").chmod(0o755)
    config.stash[BASIC_PATH] = str(folder)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    global _running_test
    _running_test = item
    if not item.get_closest_marker("integration"):
        os.environ["PATH"] = item.config.stash[BASIC_PATH]
    try:
        return (yield)
    finally:
        _running_test = None
        os.environ["PATH"] = FULL_PATH


def fail_if_skipped(report):
    if report.skipped:
        reason = vars(report).pop("wasxfail", None)
        if reason is None:
            _, _, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{reason}\nNo test may skip or be expected to fail. Mark it `integration` or `linux`."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    left_out = {"integration": 0, "linux": 0}
    if config.option.markexpr == "not integration":
        left_out["integration"] = sum(1 for item in items if item.get_closest_marker("integration"))
    yield
    if not IS_LINUX:
        for_linux = [item for item in items if item.get_closest_marker("linux")]
        items[:] = [item for item in items if not item.get_closest_marker("linux")]
        config.hook.pytest_deselected(items=for_linux)
        left_out["linux"] = len(for_linux)
    config.stash[LEFT_OUT] = left_out
    # Under xdist only the workers collect, and only the controller prints.
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_out"] = left_out


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node, error):
    if error is None:
        node.config.stash[LEFT_OUT] = node.workeroutput.get("left_out", {})


def pytest_unconfigure(config):
    if hasattr(config, "workeroutput"):
        return
    left_out = config.stash.get(LEFT_OUT, {})
    if count := left_out.get("linux"):
        print(f"Tests left out because they need Linux: {count}")
    if count := left_out.get("integration"):
        print(f"Tests left to scripts/test-integration, which installs what they need: {count}")
