"""`qbuild cache info | verify | gc`."""

import json
import os
import shutil
import subprocess
import time

import pytest

from support.models import RECIPE, STEPS, assert_like_clean_build, blobs, differing, files, layers, records
from support.project import QBUILD
from support.tracer import run_traced


@pytest.fixture
def project(project):
    project.recipe(RECIPE)
    project.save(layers())
    return project


def cache(project, *arguments, status=0):
    return json.loads(project.run("cache", *arguments, "--json", status=status).stdout)


def age(project, seconds):
    for path in records(project):
        os.utime(path, (time.time(), path.stat().st_mtime - seconds))


@pytest.mark.parametrize("command", ["info", "verify", "gc"])
def test_absent_cache_is_empty_and_stays_absent(project, command):
    assert project.run("cache", command).stdout.startswith("cache: 0 results, 0 blobs, 0 B")
    assert not project.cache.exists()


def test_info_counts_what_is_on_disk(project):
    project.build()
    info = cache(project, "info")
    size = sum(path.stat().st_size for path in blobs(project) + records(project))
    assert (info["results"], info["blobs"], info["bytes"]) == (len(STEPS), len(blobs(project)), size)


def test_verify_removes_what_is_damaged(project):
    project.build()
    assert cache(project, "verify")["damaged"] == []
    blob, record = blobs(project)[0], records(project)[0]
    for path in (blob, record):
        path.write_bytes(path.read_bytes()[::-1])
    first, second = cache(project, "verify", status=1)["damaged"]
    assert blob.name in first and record.name in second
    assert cache(project, "verify")["damaged"] == []
    shutil.rmtree(project.out)
    project.build()
    assert_like_clean_build(project)


def test_verify_reports_a_missing_blob(project):
    project.build()
    max(blobs(project), key=lambda path: path.stat().st_size).unlink()
    assert cache(project, "verify", status=1)["damaged"]


def test_gc_without_limits_keeps_every_result(project):
    project.build()
    orphan = project.write("cache/v1/blobs/0/" + "0" * 64, "held by no record")
    assert cache(project, "gc")["freed_bytes"] == len("held by no record")
    assert not orphan.exists()
    shutil.rmtree(project.out)
    build = project.build()
    assert (build.built, build.stderr) == (set(), "")


def test_gc_evicts_the_least_recently_used(project):
    for size in (16, 32, 64, 16):
        project.build("q4", f"--set=block_size={size}")
        age(project, 60)
    budget = cache(project, "info")["bytes"] - 1
    assert cache(project, "gc", "--max-size", budget)["bytes"] <= budget
    builds = {size: project.build("q4", f"--set=block_size={size}") for size in (16, 32, 64)}
    assert [size for size, build in builds.items() if build.built] == [32]
    assert not any("warning" in build.stderr for build in builds.values())


def test_gc_by_age(project):
    project.build()
    age(project, 3 * 24 * 3600)
    project.build("q4")
    assert cache(project, "gc", "--max-age", "2d")["results"] == 1
    assert project.build().built == STEPS - {"model:q4"}


def test_gc_deletes_only_its_own_files(project):
    project.build()
    outputs = files(project.out)
    foreign = [project.write(f"cache/{name}", "mine") for name in ("a", "v0/blobs/a", "v1/blobs/0/a", "v1/tmp/a")]
    assert cache(project, "gc", "--max-size", 0)["bytes"] == 0
    assert all(path.exists() for path in foreign)
    assert differing(files(project.out), outputs) == []


@pytest.mark.linux
@pytest.mark.parametrize("nth", [1, 5, 12, 20])
def test_gc_waits_for_a_running_build(project, nth):
    started = []

    def start_gc(_):
        command = [QBUILD, "cache", "gc", "--max-size", "0"]
        started.append(subprocess.Popen(command, cwd=project.folder, env=project.env, stderr=subprocess.PIPE))
        assert started[0].stderr.readline() == b"waiting for running builds to end\n"

    run = run_traced(project, ["recipe.toml"], ["rename"], nth, start_gc)
    started[0].communicate(timeout=60)
    assert (run.status, started[0].returncode) == (0, 0)
    assert "warning" not in run.output
    assert blobs(project) == []
    assert_like_clean_build(project)


@pytest.mark.linux
@pytest.mark.parametrize("nth", [1, 5, 12, 20])
def test_verify_finds_nothing_wrong_beside_a_running_build(project, nth):
    run = run_traced(project, ["recipe.toml"], ["rename"], nth, lambda _: cache(project, "verify"))
    assert (run.acted, run.status) == (True, 0)
    assert_like_clean_build(project)
