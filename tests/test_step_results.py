"""`step://STEP/MODEL.onnx`: commands and models that read a step's result."""

import json
import shutil
import tarfile

import numpy as np
import pytest

from support.models import EXTERNAL, WIDTH, blobs, differing, files, layers

Q4 = """
vars.block_size = 32
models.model = "model.onnx"
steps.q4 = { op = "nbits", block_size = "{block_size}", output = "{model}.q4.onnx" }
"""
PACK = """
files."models.tar" = "step://pack/models.tar"

[steps.pack]
op = "command"
run = ["tar", "-cf", "models.tar", "packed"]
inputs."packed/q4.onnx" = "step://q4/model.onnx"
outputs = ["models.tar"]
"""


@pytest.fixture
def project(project):
    project.save(layers(), **EXTERNAL)
    project.recipe(Q4 + PACK)
    return project


def packed(project):
    with tarfile.open(project.out / "models.tar") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def test_a_command_packs_a_result_and_runs_again_only_when_that_changes(project):
    assert project.build().built == {"model:q4", ":pack"}
    assert packed(project) == {"packed/q4.onnx": (project.out / "model.q4.onnx").read_bytes()}
    assert project.build().built == set()
    project.recipe(Q4.replace('"nbits"', '"nbits", only = ["layer*"]') + PACK)
    assert project.build().built == {"model:q4"}
    assert project.build("--set=block_size=64").built == {"model:q4", ":pack"}
    assert packed(project) == {"packed/q4.onnx": (project.out / "model.q4.onnx").read_bytes()}


def test_a_result_need_not_be_published(project):
    project.recipe(Q4.replace(', output = "{model}.q4.onnx"', "") + PACK)
    build = project.build()
    assert [step["step"] for step in build.report["steps"]] == ["q4", "pack"]
    assert list(files(project.out)) == ["models.tar"]


def test_a_step_s_folder_has_the_result_of_each_model(project):
    project.save(layers(1), "other.onnx")
    whole = PACK.replace('"packed/q4.onnx" = "step://q4/model.onnx"', 'packed = "step://q4"')
    project.recipe(Q4 + 'models.other = "other.onnx"' + whole)
    project.build()
    published = files(project.out)
    assert packed(project) == {f"packed/{name}.onnx": published[f"{name}.q4.onnx"] for name in ("model", "other")}


def test_a_command_for_each_model_reads_a_second_result(project):
    project.recipe(f"""{Q4}
        [steps.merged]
        op = "command"
        run = ["cp", "small.onnx", "output.onnx"]
        inputs."small.onnx" = "step://q4/{{model}}.onnx"
        output = "merged.onnx"
    """)
    project.build()
    published = files(project.out)
    assert published["merged.onnx"] == published["model.q4.onnx"]


def test_steps_go_on_from_what_a_command_made_of_a_result(project):
    project.recipe("""
        models = { model = "model.onnx", merged = "step://merge/merged.onnx" }
        steps.q4 = { op = "nbits", models = ["model"] }
        steps.direct = { op = "fp16", from = "q4", output = "direct.onnx" }
        steps.half = { op = "fp16", models = ["merged"], output = "half.onnx" }

        [steps.merge]
        op = "command"
        run = ["cp", "a.onnx", "merged.onnx"]
        inputs."a.onnx" = "step://q4/model.onnx"
        outputs = ["merged.onnx"]
    """)
    assert project.build().built == {"model:q4", "model:direct", ":merge", "merged:half"}
    published = files(project.out)
    assert published["half.onnx"] == published["direct.onnx"]


@pytest.mark.parametrize("flags", [[], ["-k"]])
def test_a_result_that_fails_its_gate_is_not_packed(project, flags):
    np.savez(project.folder / "held_out.npz", x=np.random.default_rng(0).normal(size=(4, WIDTH)).astype(np.float32))
    project.recipe(Q4.replace('"nbits"', '"nbits", verify = { data = "held_out.npz", max_abs_diff = 0 }') + PACK)
    build = project.build(*flags, status=1)
    assert (build.steps("failed"), build.steps("skipped")) == ({"model:q4"}, {":pack"})
    assert files(project.out) == {}


def test_a_dry_run_foretells_the_command(project):
    assert project.build("-n").steps("skipped") == {"model:q4", ":pack"}
    project.build("model:q4")
    before = files(project.folder)
    assert project.build("-n").steps("cached") == {"model:q4", ":pack"}
    assert project.build("-n", "--set=block_size=64").steps("skipped") == {"model:q4", ":pack"}
    assert differing(files(project.folder), before) == []


def test_the_manifest_follows_a_packed_result_back_to_its_source(project):
    project.build("--manifest")
    outputs = json.loads((project.out / "qbuild-manifest.json").read_text())["outputs"]
    packed_model = outputs["models.tar"]["source"]["made_by"]["inputs"]["packed/q4.onnx"]
    assert packed_model["steps"] == outputs["model.q4.onnx"]["steps"]
    assert packed_model["source"] == outputs["model.q4.onnx"]["source"]


def test_a_damaged_result_is_built_again_and_its_command_is_not(project):
    project.build()
    before = files(project.out)
    (graph,) = (path for path in blobs(project) if b"MatMulNBits" in path.read_bytes() and not tarfile.is_tarfile(path))
    graph.write_bytes(b"damaged")
    shutil.rmtree(project.out)
    assert project.build().built == {"model:q4"}
    assert differing(files(project.out), before) == []
