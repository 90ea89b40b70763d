"""An op's bytes depend on its input and options alone, and change only with its version.

released/digests.py says how to record them again. With an unoptimised binary, `-k "not large"` saves minutes.
"""

import copy
import functools
import json
import re

import pytest

from released.digests import RECORD, SOURCE, build, objections, op_versions
from released.graphs import SUITES
from support.project import QBUILD

RECORDED = json.loads(RECORD.read_text())
ADVICE = "If that is meant, raise the op's version and record again, as tests/released/digests.py says."


@functools.cache
def suite_named(name):
    return SUITES[name]()


def assert_recorded(name, digests):
    recorded = RECORDED["suites"][name]
    assert suite_named(name).steps == recorded["steps"], "the steps changed: record again"
    sources = [{model: entry[SOURCE] for model, entry in side.items()} for side in (digests, recorded["digests"])]
    assert sources[0] == sources[1], "the graphs changed: record again"
    changed = []
    for step in recorded["steps"]:
        models = [model for model in digests if digests[model][step] != recorded["digests"][model][step]]
        if models:
            changed.append(f"{step}: {', '.join(models)}")
    assert not changed, "\n".join(["These results have other bytes:", *changed, ADVICE])


@pytest.mark.parametrize("name", SUITES)
def test_bytes_are_the_recorded_ones(tmp_path, name):
    assert_recorded(name, build(QBUILD, suite_named(name), tmp_path, ["-j", "4"]))


@pytest.mark.parametrize("name", SUITES)
def test_threads_folder_and_portable_kernels_change_nothing(tmp_path, name):
    folder = tmp_path / "some other/földer"
    assert_recorded(name, build(QBUILD, suite_named(name), folder, ["-j", "1"], QBUILD_SIMD="portable"))


def test_versions_are_the_recorded_ones(tmp_path):
    assert op_versions(QBUILD, tmp_path) == RECORDED["versions"], "record again, as tests/released/digests.py says"


def test_every_op_is_recorded(project):
    ops = set(re.findall(r'"op":\s*{\s*"const":\s*"(.+?)"', project.run("schema").stdout))
    assert ops == RECORDED["versions"].keys()
    with_digests = {step["op"] for suite in RECORDED["suites"].values() for step in suite["steps"].values()}
    # A command's bytes are its program's.
    assert with_digests == ops - {"command"}


def test_recording_refuses_other_bytes_under_the_same_version():
    new = copy.deepcopy(RECORDED)
    new["suites"]["shapes"]["digests"]["ragged"]["q4_then_fp16"] = "0" * 16
    refusal = ["shapes/ragged:q4_then_fp16 changed, but the version of fp16 or nbits did not"]
    assert objections(RECORDED, new) == refusal
    new["versions"]["bnb4"] += 1
    assert objections(RECORDED, new) == refusal
    new["versions"]["nbits"] += 1
    assert objections(RECORDED, new) == []
    assert any("fell" in reason for reason in objections(new, RECORDED))
