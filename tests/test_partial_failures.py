"""What a build that fails in one place still writes, keeps and reports."""

import json
import subprocess

import numpy as np
import pytest

from support.models import WIDTH, blobs, files, layers
from support.project import QBUILD

CONFIG = '{"model_type": "bert"}'
WITH_COMPANIONS = """
models = { a = "a.onnx", b = "b.onnx" }
steps.half = { op = "fp16", output = "onnx/{model}_fp16.onnx", external_data = true }
publish = { consumer = "transformers.js", companions = ["config.json", "tokenizer.json"] }
"""
FAILING_GATE = 'verify = { data = "held_out.npz", max_abs_diff = 0 }'


@pytest.fixture
def project(project):
    project.save(layers(0), "a.onnx")
    project.save(layers(1), "b.onnx")
    project.write("config.json", CONFIG)
    project.write("tokenizer.json", "{}")
    np.savez(project.folder / "held_out.npz", x=np.random.default_rng(0).normal(size=(4, WIDTH)).astype(np.float32))
    return project


def delete_blob(project, content):
    (blob,) = (path for path in blobs(project) if path.read_bytes() == content)
    blob.unlink()


def model_type(project):
    return json.loads((project.out / "config.json").read_text())["model_type"]


@pytest.mark.parametrize("has_bad_model", [False, True])
def test_a_report_never_overwrites_a_companion(project, has_bad_model):
    project.recipe(WITH_COMPANIONS)
    if has_bad_model:
        project.write("a.onnx", "no model")
    done = project.run("recipe.toml", "-j1", "--report", "tokenizer.json", status=2)
    assert "would overwrite the source" in done.stderr
    assert (project.folder / "tokenizer.json").read_text() == "{}"


def test_a_missing_first_model_leaves_the_config_whole(project):
    project.recipe(WITH_COMPANIONS)
    project.build()
    (project.folder / "a.onnx").unlink()
    assert project.build("-k", status=2).steps("cached") == {"b:half"}
    assert model_type(project) == "bert"


def test_a_failed_repair_leaves_the_config_whole_and_writes_the_manifest(project):
    broken = project.folder / "broken"
    project.recipe(f"""
        models.a = "step://export/a.onnx"
        files.notes = "step://export/notes"
        steps.same = {{ op = "copy", output = "onnx/a.onnx", external_data = true }}
        publish = {{ consumer = "transformers.js", companions = ["config.json"], manifest = true }}

        [steps.export]
        op = "command"
        run = ["sh", "-c", "test ! -e {broken} && cp model a.onnx && cp config config.json && echo text > notes"]
        inputs = {{ model = "a.onnx", config = "config.json" }}
        outputs = ["a.onnx", "config.json", "notes"]
    """)
    project.build()
    broken.touch()
    delete_blob(project, b"text\n")
    for name in ("notes", "onnx/a.onnx", "qbuild-manifest.json"):
        (project.out / name).unlink()
    assert len(project.build(status=1).report["errors"]) == 1
    assert model_type(project) == "bert"
    assert "onnx/a.onnx" in json.loads((project.out / "qbuild-manifest.json").read_text())["outputs"]


def test_a_repair_elsewhere_leaves_a_failed_gate_failed(project):
    project.recipe(f"""
        models.a = "a.onnx"
        files.notes = "step://export/notes"
        steps.export = {{ op = "command", run = ["sh", "-c", "echo text > notes"], outputs = ["notes"] }}
        steps.q4 = {{ op = "nbits", output = "q4.onnx", {FAILING_GATE} }}
    """)
    project.build("-k", status=1)
    delete_blob(project, b"text\n")
    (project.out / "notes").unlink()
    build = project.build("-k", status=1)
    (step,) = (step for step in build.report["steps"] if step["step"] == "q4")
    assert (step["status"], "verify" in step, len(build.report["errors"])) == ("failed", True, 1)
    assert files(project.out) == {"notes": b"text\n"}


def test_a_dry_run_lists_cached_outputs_beside_a_gated_step_that_would_run(project):
    project.recipe(f"""
        models.a = "a.onnx"
        steps.same = {{ op = "copy", output = "same.onnx" }}
        steps.q4 = {{ op = "nbits", output = "q4.onnx", {FAILING_GATE} }}
    """)
    project.build("same")
    (project.out / "same.onnx").unlink()
    (output,) = project.build("-n").report["outputs"]
    assert output["path"].endswith("same.onnx") and output["written"]


def test_keep_going_writes_the_outputs_beside_one_that_cannot_be_written(project):
    project.recipe("""
        models.a = "a.onnx"
        steps.first = { op = "copy", output = "first.onnx" }
        steps.blocked = { op = "fp16", output = "folder/blocked.onnx" }
        steps.last = { op = "nbits", output = "last.onnx" }
    """)
    project.write("out/recipe/folder", "a file")
    (error,) = project.build("-k", status=1).report["errors"]
    assert "blocked.onnx" in error
    assert list(files(project.out)) == ["first.onnx", "folder", "last.onnx"]


def test_exports_are_reported_in_order_and_fail_with_their_input(project):
    project.recipe("""
        files = { a = "step://second/out", b = "step://first/out" }
        steps.first = { op = "command", run = ["cp", "in", "out"], inputs.in = "absent", outputs = ["out"] }
        steps.second = { op = "command", run = ["touch", "out"], outputs = ["out"] }
    """)
    first, second = project.build("-k", status=2).report["steps"]
    assert [(step["step"], step["status"]) for step in (first, second)] == [("first", "failed"), ("second", "built")]
    assert "absent" in first["reason"]


def test_many_jobs_publish_within_256_open_files(project):
    lines = []
    for index in range(8):
        project.save(layers(index), f"m{index}.onnx")
        lines.append(f'models.m{index} = "m{index}.onnx"')
    lines += [f'steps.s{index} = {{ op = "copy", output = "{{model}}.{index}.onnx" }}' for index in range(30)]
    project.recipe("\n".join(lines))
    command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", QBUILD, "recipe.toml", "-j8"]
    subprocess.run(command, cwd=project.folder, env=project.env, check=True, capture_output=True)
    assert len(files(project.out)) == 240
