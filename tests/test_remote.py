"""A shared cache gives a second checkout the first one's bytes. `AnyRemote` runs here on a folder, and on S3 too."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.models import RECIPE, STEPS, WIDTH, assert_like_clean_build, blobs, differing, files, layers
from support.project import Project
from support.s3_server import isolated

# No two runs give the same bytes, so equal outputs can only have come through the remote.
EXPORT = """
import os, shutil
shutil.copy("checkpoint", "model.onnx")
open("large.bin", "wb").write(os.urandom(20 << 20))
"""
EVERY_KIND = f"""
models.model = "step://export/model.onnx"
files."large.bin" = "step://export/large.bin"
publish.manifest = true
vars.gate = {{ data = "held_out.npz", min_cosine = 0.9 }}
steps.gptq = {{ op = "nbits", method = "gptq", calibration = "samples.npz", output = "gptq.onnx", verify = "{{gate}}" }}
steps.static = {{ op = "int8-static", calibration = "samples.npz", output = "static.onnx" }}
steps.same = {{ op = "command", from = "static", run = ["cp", "input.onnx", "output.onnx"], output = "same.onnx" }}

[steps.export]
op = "command"
run = ["{sys.executable}", "export.py"]
inputs = {{ "export.py" = "export.py", checkpoint = "model.onnx" }}
outputs = ["model.onnx", "large.bin"]
"""
# Only weights that are slow to make are stored, and so shared.
CALIBRATED = (
    RECIPE.replace('op = "nbits"', 'op = "nbits"\nmethod = "gptq"\ncalibration = "samples.npz"')
    + """
[steps.q8]
op = "nbits"
bits = 8
method = "imatrix"
calibration = "samples.npz"
output = "{model}.q8.onnx"
"""
)


def checkout(folder, remote, recipe=RECIPE):
    project = Project(folder)
    project.env = isolated(project.env) | remote.env | {"QBUILD_REMOTE": remote.address}
    project.recipe(recipe)
    project.write("export.py", EXPORT)
    project.save(layers())
    for seed, name in enumerate(["samples.npz", "held_out.npz"]):
        np.savez(project.folder / name, x=np.random.default_rng(seed).normal(size=(200, WIDTH)).astype(np.float32))
    return project


def without_remote(project):
    project.env.pop("QBUILD_REMOTE", None)
    return project


def shelf(remote, name):
    return sorted(found for found in remote.names() if found.startswith(f"v1/{name}/"))


def blobs_of(remote, record):
    digests = json.loads(remote.read(record).split(b"\n", 1)[1]).get("blobs", [])
    return {f"v1/blobs/{digest[0]}/{digest}" for digest in digests}


def content(remote):
    return {name: remote.read(name) for name in remote.names()}


def warnings(build):
    return [line for line in build.stderr.splitlines() if "warning" in line]


def assert_same_outputs(left, right):
    assert files(left.out) and differing(files(left.out), files(right.out)) == []


class AnyRemote:
    @pytest.fixture
    def first(self, tmp_path, remote):
        return checkout(tmp_path / "first", remote)

    @pytest.fixture
    def second(self, tmp_path, remote):
        return checkout(tmp_path / "else/where", remote)

    def test_a_second_checkout_builds_nothing(self, first, second):
        assert first.build().built == STEPS
        build = second.build()
        assert (build.steps("cached"), warnings(build)) == (STEPS, [])
        assert_same_outputs(first, second)
        assert_like_clean_build(without_remote(second))

    def test_commands_calibration_and_gates_are_shared(self, first, second):
        for project in (first, second):
            project.recipe(EVERY_KIND)
        before, after = first.build(), second.build()
        assert before.built == after.steps("cached") == {":export", "model:gptq", "model:static", "model:same"}
        gates = [next(s["verify"] for s in build.report["steps"] if s["step"] == "gptq") for build in (before, after)]
        assert not gates[0]["cached"] and gates[1] == gates[0] | {"cached": True}
        assert (second.out / "large.bin").stat().st_size == 20 << 20
        assert_same_outputs(first, second)
        second.run("cache", "verify")

    def test_only_the_weights_of_an_output_come_down(self, first, second):
        for project in (first, second):
            project.recipe(CALIBRATED)
        first.build()
        assert second.build("q4f16").built == set()
        # The fp16 file has scales of its own, and nothing of q8.
        sizes = sorted(path.stat().st_size for path in blobs(second) if path.stat().st_size > 16_000)
        assert sizes == [WIDTH * WIDTH // 2] * 2

    def test_weights_that_no_output_has_stay_there(self, first, second):
        for project in (first, second):
            project.recipe(EVERY_KIND)
            build = project.build("gptq")
        assert build.built == set()
        exported = [[path for path in blobs(p) if path.stat().st_size == 4 * WIDTH * WIDTH] for p in (first, second)]
        assert [len(found) for found in exported] == [2, 0]
        second.run("cache", "verify")
        assert_same_outputs(first, second)

    def test_a_result_whose_weights_never_came_is_built_once_the_remote_is_gone(self, first, second):
        first.build()
        second.build("q4f16")
        second.run("cache", "verify")
        without_remote(second).build("--set", "author=you")
        assert_like_clean_build(second, "--set", "author=you")
        second.run("cache", "verify")

    def test_a_reader_writes_nothing(self, first, second, remote):
        first.build("q4")
        before = content(remote)
        assert second.build("--remote-read-only").built == STEPS - {"model:q4"}
        assert differing(content(remote), before) == []

    def test_a_warm_cache_fills_an_empty_remote(self, first, second, remote):
        without_remote(first).build()
        assert remote.names() == set()
        assert first.build("--remote", remote.address).built == set()
        assert second.build().built == set()
        assert_same_outputs(first, second)

    def test_a_dry_run_sees_the_remote_and_writes_nowhere(self, first, second, remote):
        first.build("--dry-run")
        assert remote.names() == set()
        first.build("q4f16")
        here, there = files(second.folder), content(remote)
        build = second.build("--dry-run")
        assert build.steps("cached") == {"model:q4", "model:q4f16"}
        assert build.steps("skipped") == {"model:quantized", "model:int8"}
        assert differing(files(second.folder), here) == differing(content(remote), there) == []

    def test_force_does_not_take_the_remote_s_results(self, first, second):
        first.build()
        assert second.build("--force").built == STEPS

    def test_two_writers_at_once_leave_a_whole_remote(self, first, second, remote, tmp_path):
        with ThreadPoolExecutor() as pool:
            assert [warnings(build) for build in pool.map(Project.build, [first, second])] == [[], []]
        third = checkout(tmp_path / "third", remote)
        assert third.build().built == set()
        assert_same_outputs(first, third)

    @pytest.mark.parametrize("kind", ["blobs", "actions"])
    @pytest.mark.parametrize("fault", ["flipped", "cut", "missing"])
    def test_damage_is_built_around_and_repaired(self, first, second, remote, tmp_path, kind, fault):
        first.build()
        sound = content(remote)
        name = max(shelf(remote, kind), key=lambda name: len(sound[name]))
        if fault == "missing":
            remote.delete(name)
        else:
            remote.write(
                name, sound[name][:-9] + (b"" if fault == "cut" else bytes(~b & 255 for b in sound[name][-9:]))
            )
        build = second.build()
        # A missing record is an ordinary miss.
        assert build.built and bool(warnings(build)) == ((kind, fault) != ("actions", "missing"))
        assert_same_outputs(first, second)
        assert differing(content(remote), sound) == []
        build = checkout(tmp_path / "third", remote).build()
        assert (build.built, warnings(build)) == (set(), [])

    def test_a_reader_builds_around_damage_and_leaves_it(self, first, second, remote):
        first.build()
        for name in shelf(remote, "blobs"):
            remote.write(name, b"damaged")
        before = content(remote)
        assert warnings(second.build("--remote-read-only"))
        assert_same_outputs(first, second)
        assert differing(content(remote), before) == []

    def test_a_record_under_another_key_is_not_believed(self, first, second, remote):
        first.build()
        names = shelf(remote, "actions")
        for name in names[1:]:
            remote.write(name, remote.read(names[0]))
        assert len(second.build().built) == len(names) - 1
        assert_same_outputs(first, second)


class FolderRemote:
    def __init__(self, folder):
        self.folder, self.address, self.env = folder, str(folder), {}

    def names(self):
        return set(files(self.folder))

    def read(self, name):
        return (self.folder / name).read_bytes()

    def write(self, name, data):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)

    def delete(self, name):
        (self.folder / name).unlink()


class TestFolder(AnyRemote):
    @pytest.fixture
    def remote(self, tmp_path):
        return FolderRemote(tmp_path / "shared #1 100%")

    def test_no_record_goes_up_if_its_blobs_cannot(self, first, remote):
        remote.write("v1/blobs", b"a file in the folder's place")
        assert len(warnings(first.build())) == 1
        assert remote.names() == {"v1/blobs"}
        assert_like_clean_build(without_remote(first))

    def test_a_reader_does_not_make_a_missing_folder(self, first, remote):
        assert len(warnings(first.build("--remote-read-only"))) == 1
        assert not remote.folder.exists()

    def test_it_works_offline(self, first, second):
        first.build("--offline")
        assert second.build("--offline").built == set()

    def test_the_cache_commands_keep_it(self, first, second, remote):
        first.build()
        for command in ["verify", "gc"]:
            first.run("cache", command, "--cache", remote.folder)
        assert second.build().built == set()
        first.run("cache", "gc", "--max-size", "0", "--cache", remote.folder)
        assert shelf(remote, "blobs") == shelf(remote, "actions") == []
        shutil.rmtree(second.cache)
        assert second.build().built == STEPS
