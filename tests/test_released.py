"""What a released qbuild wrote still serves this one. released/fixtures.py makes the fixtures and describes them."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from released.fixtures import HERE, files_in, staged
from support.project import Project

RELEASES = sorted(path.parent for path in HERE.glob("*/build.json"))
MANIFEST = "qbuild-manifest.json"
# The ways to reach a release's results: its folder, and the arguments that name it.
STORES = {
    "cache": [],
    "remote": ["--remote", "remote"],
}


@dataclass
class Upgrade:
    """A release's project in a temporary folder, about to be built by this qbuild."""

    release: Path
    project: Project

    def restore(self, *names):
        for name in names:
            shutil.copytree(self.release / name, self.project.out if name == "out" else self.project.folder / name)

    def build(self, *arguments):
        build = self.project.build("--locked", *arguments)
        assert "warning" not in build.stderr.lower(), build.stderr
        assert build.report["errors"] == []
        return build

    def released_report(self):
        return json.loads((self.release / "build.json").read_text())

    def commands(self):
        steps = self.released_report()["steps"]
        return {f"{step['model']}:{step['step']}" for step in steps if step["op"] == "command"}

    def stale_steps(self):
        """The conversions that must run again, and those that may, since they or a step before them must."""
        old, new = manifest(self.release / "out"), manifest(self.project.out)
        must, may = set(), set()
        for output in self.released_report()["outputs"]:
            if not output.get("step") or output["is_data_file"]:
                continue
            name = output["path"].removeprefix("out/recipe/")
            chain = zip(old["outputs"][name]["steps"], new["outputs"][name]["steps"], strict=True)
            stale = [is_stale(before, after) for before, after in chain]
            if stale[-1]:
                must.add(f"{output['model']}:{output['step']}")
            if any(stale):
                may.add(f"{output['model']}:{output['step']}")
        return must - self.commands(), may - self.commands()

    def assert_only_stale_steps_ran(self, build):
        assert self.commands() <= build.steps("cached"), build.stderr
        must, may = self.stale_steps()
        assert must <= build.built <= may, build.stderr
        assert len(build.built | build.steps("cached")) == len(self.released_report()["steps"])

    def assert_released_bytes(self):
        """The commands' bytes never repeat, so this also shows that none of them ran."""
        old, new = files_in(self.release / "out"), files_in(self.project.out)
        assert new.keys() == old.keys()
        assert [name for name in old if name != MANIFEST and new[name] != old[name]] == []
        self.project.run("check", "--strict", self.project.out)


def manifest(folder):
    return json.loads((folder / MANIFEST).read_text())


def is_stale(before, after):
    """Compares two manifests' entries for one step. A calibrated step's key holds ONNX Runtime's version too."""
    runtimes = [step.get("calibration", {}).get("onnxruntime") for step in (before, after)]
    return after["version"] > before["version"] or runtimes[0] != runtimes[1]


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def upgrade(request, tmp_path):
    with staged(request.param, tmp_path / "project") as project:
        yield Upgrade(request.param, project)


def test_the_first_release_is_there():
    assert RELEASES[0].name == "0.1.0"


@pytest.mark.parametrize("store", STORES)
def test_results_stay_hits_and_give_the_released_bytes(upgrade, store):
    upgrade.restore(store)
    upgrade.assert_only_stale_steps_ran(upgrade.build(*STORES[store]))
    upgrade.assert_released_bytes()
    assert upgrade.build(*STORES[store]).built == set()


def test_a_read_only_remote_serves_and_is_left_alone(upgrade):
    upgrade.restore("remote")
    upgrade.assert_only_stale_steps_ran(upgrade.build("--remote", "remote", "--remote-read-only"))
    upgrade.assert_released_bytes()
    assert files_in(upgrade.project.folder / "remote") == files_in(upgrade.release / "remote")


def test_a_new_remote_gets_the_released_results_of_commands(upgrade):
    upgrade.restore("cache")
    (upgrade.project.folder / "fresh").mkdir()
    upgrade.build("--remote", "fresh")
    shutil.rmtree(upgrade.project.cache)
    shutil.rmtree(upgrade.project.out)
    assert upgrade.build("--remote", "fresh").built == set()
    upgrade.assert_released_bytes()


@pytest.mark.parametrize("store", STORES)
def test_verify_finds_nothing_before_or_after_a_build(upgrade, store):
    upgrade.restore(store)
    upgrade.project.run("cache", "verify", "--cache", store)
    assert files_in(upgrade.release / store).items() <= files_in(upgrade.project.folder / store).items()
    upgrade.build(*STORES[store])
    upgrade.project.run("cache", "verify", "--cache", store)


@pytest.mark.parametrize("store", STORES)
def test_gc_without_limits_keeps_every_result(upgrade, store):
    upgrade.restore(store)
    upgrade.project.run("cache", "gc", "--cache", store)
    upgrade.assert_only_stale_steps_ran(upgrade.build(*STORES[store]))
    upgrade.assert_released_bytes()


def test_the_lock_file_is_accepted_and_never_rewritten(upgrade):
    upgrade.restore("cache")
    upgrade.project.run("lock", "--locked", "recipe.toml")
    upgrade.project.build()
    upgrade.project.run("lock", "recipe.toml")
    lock = upgrade.project.folder / "recipe.lock"
    assert lock.read_bytes() == (upgrade.release / "project/recipe.lock").read_bytes()


def test_the_cached_checkout_serves_without_its_repository(upgrade):
    upgrade.restore("cache")
    shutil.rmtree(upgrade.project.folder / "shared")
    assert "fetched:stamp" in {f"{step['model']}:{step['step']}" for step in upgrade.build().report["steps"]}


def test_check_reads_the_released_manifest(upgrade):
    upgrade.restore("out")
    upgrade.project.run("check", "--strict", upgrade.project.out)
    (upgrade.project.out / "local.q4.onnx").write_bytes(b"edited")
    done = upgrade.project.run("check", upgrade.project.out, status=1)
    assert "local.q4.onnx" in done.stdout + done.stderr


def test_building_into_the_released_folder(upgrade):
    upgrade.restore("cache", "out")
    (upgrade.project.out / "local.signed.onnx").unlink()
    (upgrade.project.out / "exported.copy.onnx_data").write_bytes(b"edited")
    upgrade.assert_only_stale_steps_ran(upgrade.build())
    upgrade.assert_released_bytes()


def missing_fields(old, new, path=""):
    """Where `new` lacks a key of `old`, or has a value of another JSON type. Lists must be in the same order."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = [f"{path}.{key} is gone" for key in old if key not in new]
        for key in old.keys() & new.keys():
            found += missing_fields(old[key], new[key], f"{path}.{key}")
        return found
    if isinstance(old, list) and isinstance(new, list):
        found = [f"{path} is shorter"] if len(new) < len(old) else []
        for index, pair in enumerate(zip(old, new, strict=False)):
            found += missing_fields(*pair, f"{path}[{index}]")
        return found
    return [] if type(old) is type(new) else [f"{path} was {old!r}, and is {new!r}"]


def by_name(report):
    """The order of steps and of outputs is no promise."""
    steps = {f"{step['model']}:{step['step']}": step for step in report["steps"]}
    return report | {"steps": steps, "outputs": {output["path"]: output for output in report["outputs"]}}


def test_json_and_manifest_keep_every_key_and_type(upgrade):
    # The release's report is of a cold build, so this one is too.
    report = upgrade.build().report
    assert missing_fields(by_name(upgrade.released_report()), by_name(report)) == []
    assert missing_fields(manifest(upgrade.release / "out"), manifest(upgrade.project.out)) == []
    # Were the commands' bytes to repeat, the tests above could not tell a hit from a second run.
    for name in ("nonce.bin", "local.signed.onnx"):
        assert (upgrade.project.out / name).read_bytes() != (upgrade.release / "out" / name).read_bytes()
