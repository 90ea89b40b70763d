"""Damaged caches, concurrent builds, and disks that are full or read-only."""

import json
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from support.models import (
    RECIPE,
    STEPS,
    assert_like_clean_build,
    blobs,
    clean_build,
    differing,
    files,
    layers,
    records,
)
from support.project import QBUILD

DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    # What a power cut leaves when the size reached the disk and the content did not.
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.fixture
def project(project):
    project.recipe(RECIPE)
    project.save(layers())
    return project


@pytest.mark.parametrize("damage", DAMAGE)
def test_each_damaged_blob_is_a_warning_and_a_rebuild(project, damage):
    project.build()
    expected, rebuilt = files(project.out), set()
    for path in blobs(project):
        DAMAGE[damage](path)
        shutil.rmtree(project.out)
        build = project.build()
        assert differing(files(project.out), expected) == []
        assert not build.built or "warning: the cached file" in build.stderr
        rebuilt |= build.built
    # No output reads the graph of `quantized`, so its damage shows only once the step after it runs.
    assert rebuilt >= STEPS - {"model:quantized"}
    assert rebuilt | project.build("--set=author=you").built == STEPS


@pytest.mark.parametrize("damage", ["emptied", "halved", "zeroed"])
def test_damaged_records_are_warnings(project, damage):
    project.build()
    for path in records(project):
        DAMAGE[damage](path)
    build = project.build()
    assert build.built == STEPS
    assert "warning: the cache record" in build.stderr
    assert project.build().stderr == ""
    assert_like_clean_build(project)


def test_records_under_each_others_names_are_not_served(project):
    project.build()
    paths = sorted(project.cache.glob("v1/actions/*"))
    for path, content in zip(paths, [path.read_bytes() for path in reversed(paths)], strict=True):
        path.write_bytes(content)
    assert project.build().built == STEPS
    assert_like_clean_build(project)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("torn", [blobs, lambda project: blobs(project) + records(project)], ids=["blobs", "all"])
def test_one_run_recovers_from_a_power_cut(project, torn, damage):
    project.build()
    for path in [*torn(project), *filter(Path.is_file, project.out.rglob("*"))]:
        DAMAGE[damage](path)
    project.build()
    assert_like_clean_build(project)


def build_together(project, argument_lists):
    options = {"cwd": project.folder, "env": project.env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    running = [subprocess.Popen([QBUILD, "recipe.toml", "--json", *more], **options) for more in argument_lists]
    outputs = [process.communicate(timeout=60) for process in running]
    assert [process.returncode for process in running] == [0] * len(running), [stderr for _, stderr in outputs]
    steps = [step for stdout, _ in outputs for step in json.loads(stdout)["steps"]]
    return Counter(f"model:{step['step']}" for step in steps if step["status"] == "built")


def test_concurrent_builds_compute_each_step_once(project):
    project.save(layers(count=24))
    for _ in range(4):
        for folder in (project.cache, project.out):
            shutil.rmtree(folder, ignore_errors=True)
        assert build_together(project, [["--set=external=true"]] * 6) == Counter(STEPS)
        assert_like_clean_build(project, "--set=external=true")


@pytest.mark.parametrize("shares_cache", [True, False])
def test_concurrent_builds_of_different_options_never_mix_a_graph_and_its_data(project, shares_cache):
    variants = [["q4", "--set=external=true", f"--set=block_size={size}"] for size in (16, 32, 64, 128)]
    expected = [clean_build(project, *arguments) for arguments in variants]
    if not shares_cache:
        variants = [[*arguments, f"--cache=cache{index}"] for index, arguments in enumerate(variants)]
    for _ in range(40):
        build_together(project, variants)
        assert [] in [differing(files(project.out), build) for build in expected]


def test_concurrent_builds_repair_one_damaged_cache(project):
    project.build()
    expected = files(project.out)
    for _ in range(5):
        for path in blobs(project):
            DAMAGE["zeroed"](path)
        shutil.rmtree(project.out)
        build_together(project, [[]] * 4)
        assert differing(files(project.out), expected) == []


def on_small_disk(project, script):
    """Runs a shell script with a file system of 1 MiB at `disk`. `attempt` keeps a run's results for afterwards."""
    prelude = """
        mkdir disk
        mount -t tmpfs -o size=1m tmpfs disk
        qbuild() { "$0" recipe.toml "$@"; }
        attempt() { qbuild "$@" 2>stderr && echo 0 >status || echo $? >status; cp -r disk after; }
        leave_free() { head -c $(($(stat -f -c '%a * %S' disk) - $1)) /dev/zero >disk/filler; }
    """
    command = ["unshare", "-rm", "sh", "-ec", prelude + script, QBUILD]
    done = subprocess.run(command, cwd=project.folder, env=project.env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return int((project.folder / "status").read_text()), (project.folder / "stderr").read_text()


FAULTS = {
    "full": ("leave_free 0", "rm disk/filler", "No space left on device"),
    "nearly full": ("leave_free 16384", "rm disk/filler", "No space left on device"),
    # Without `bind`, mount repeats the disk's `uid=`, which the namespace does not know unless it is root's.
    "read-only": ("mount -o remount,bind,ro disk", "mount -o remount,bind,rw disk", "Read-only file system"),
}


@pytest.mark.integration
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("external", ["false", "true"])
def test_output_folder_that_cannot_be_written(project, fault, external):
    cause, cure, message = FAULTS[fault]
    first = f"-o disk/out --set=external={external}"
    second = f"{first} --set=block_size=16"
    script = f"qbuild {first}; cp -r disk before; {cause}; attempt {second}; {cure}; qbuild {second}; cp -r disk end"
    status, stderr = on_small_disk(project, script)
    assert status == 1
    assert "cannot publish disk/out/model.q4" in stderr and message in stderr
    assert differing(files(project.folder / "after/out"), files(project.folder / "before/out")) == []
    assert differing(files(project.folder / "end/out"), clean_build(project, *second.split()[2:])) == []


@pytest.mark.integration
@pytest.mark.parametrize("fault", FAULTS)
def test_cache_that_cannot_be_written(project, fault):
    cause, cure, message = FAULTS[fault]
    second = "--cache disk --set=block_size=16"
    script = (
        f"qbuild --cache disk; cp -r out before; {cause}; attempt {second}; cp -r out kept; {cure}; qbuild {second}"
    )
    status, stderr = on_small_disk(project, script)
    assert status == 1
    assert "cannot write to the cache disk" in stderr and message in stderr
    assert differing(files(project.folder / "kept"), files(project.folder / "before")) == []
    assert files(project.folder / "after/v1/tmp") == {}
    assert_like_clean_build(project, "--set=block_size=16")


@pytest.mark.integration
@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_cache_that_cannot_be_written_still_serves_its_results(project, fault):
    status, stderr = on_small_disk(project, f"qbuild --cache disk; rm -r out; {FAULTS[fault][0]}; attempt --cache disk")
    assert status == 0, stderr
    assert_like_clean_build(project)


@pytest.mark.integration
def test_gc_frees_a_full_disk(project):
    script = 'qbuild --cache disk; leave_free 0; "$0" cache gc --cache disk --max-size 0; attempt q4 --cache disk'
    status, stderr = on_small_disk(project, script)
    assert status == 0
    assert "built model:q4" in stderr
