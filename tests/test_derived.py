"""Weights that are quick to derive are not stored, and a source is read about once for all its variants."""

import re
import shutil
import subprocess
import time

import numpy as np
import pytest

from support.graphs import case, matrix, normal
from support.models import WIDTH, assert_like_clean_build, blobs, differing, edit_in_place, files, layers
from support.project import QBUILD, Project

COMMUNITY = 'include = ["std:onnx-community"]\nmodels.model = "model.onnx"\n'


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A table that is too large to be loaded whole, and layers that are not."""
    project = Project(tmp_path_factory.mktemp("source"))
    model = case(
        "e = Gather(table, ids) h = MatMul(e, up) y = MatMul(h, down)",
        "(int64[8] ids) => (float[8,384] y)",
        ids=list(range(8)),
        table=normal(16000, 384),
        up=matrix(384, 4096),
        down=matrix(4096, 384),
    ).model
    path = project.save(model)
    # A source under two seconds old is hashed again after each step.
    time.sleep(2.1)
    return path


def bytes_read(project, *arguments):
    """The kernel adds a child's reads to its parent's once it has ended."""
    command = ["sh", "-c", '"$@" >&2 && cat /proc/$$/io', "sh", QBUILD, "recipe.toml", *arguments]
    done = subprocess.run(command, cwd=project.folder, env=project.env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return int(re.search(r"rchar: (\d+)", done.stdout)[1])


@pytest.mark.linux
def test_eight_variants_read_their_source_to_hash_it_and_once_more(project, source):
    project.recipe(COMMUNITY.replace("model.onnx", str(source)))
    size = source.stat().st_size
    read = bytes_read(project)
    before = files(project.out)
    # For the folder's record, an output is read back whole or, above 16 MiB, in samples.
    read_back = sum(len(content) if len(content) <= 16 << 20 else 1 << 20 for content in before.values())
    assert 2 * size <= read - read_back < 2.2 * size
    assert sum(path.stat().st_size for path in blobs(project)) < size / 100
    shutil.rmtree(project.out)
    assert size <= bytes_read(project) - read_back < 1.2 * size
    assert differing(files(project.out), before) == []


@pytest.mark.linux
def test_the_ranges_of_channels_are_measured_once_for_all_options(project, source):
    project.recipe(f"""
        vars.reduce_range = false
        models.model = "{source}"
        steps.int8 = {{ op = "int8-dynamic", per_channel = true, reduce_range = "{{reduce_range}}" }}
    """)
    assert bytes_read(project, "int8") > 1.2 * source.stat().st_size
    assert bytes_read(project, "int8", "--set=reduce_range=true") < source.stat().st_size / 20


def test_outputs_that_are_right_are_not_written_again_after_the_cache_is_lost(project):
    project.save(layers())
    project.recipe(COMMUNITY)
    project.build()
    shutil.rmtree(project.cache)
    edit_in_place(project.out / "onnx/model_q4f16.onnx")
    written = [output["path"] for output in project.build().report["outputs"] if output["written"]]
    assert written == ["out/recipe/onnx/model_q4f16.onnx"]
    assert_like_clean_build(project)


def test_a_damaged_gptq_weight_builds_its_step_and_no_other(project):
    project.save(layers())
    np.savez(project.folder / "samples.npz", x=normal(256, WIDTH))
    project.recipe("""
        models.model = "model.onnx"
        steps.gptq = { op = "nbits", method = "gptq", calibration = "samples.npz" }
        steps.half = { op = "fp16", from = "gptq", output = "half.onnx" }
        steps.int8 = { op = "int8-dynamic", output = "int8.onnx" }
    """)
    project.build()
    before = files(project.out)
    codes = [path for path in blobs(project) if path.stat().st_size == WIDTH * WIDTH // 2]
    assert len(codes) == 2
    edit_in_place(codes[0])
    shutil.rmtree(project.out)
    build = project.build()
    assert build.built == {"model:gptq"}
    assert build.stderr.count("warning") == 1 and codes[0].name in build.stderr and "measuring" not in build.stderr
    assert differing(files(project.out), before) == []
