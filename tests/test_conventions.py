"""The folders that `std:onnx-community` and `std:optimix` publish."""

import json
import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from support.models import WIDTH, differing, files, layers, model_of, value, weight

SUFFIXES = ["", "_fp16", "_quantized", "_int8", "_uint8", "_q4", "_q4f16", "_bnb4"]
CONFIG = '{"model_type":   "bert"}'
CHUNKED = ["--set=external_data=true", "--set=chunk_size=30kB"]


@pytest.fixture
def community(project):
    project.save(layers(), "export/onnx/model.onnx")
    project.write("export/config.json", CONFIG)
    project.recipe('include = ["std:onnx-community"]\nmodels.model = "export/onnx/model.onnx"\n')
    return project


def infer(path):
    feed = {"x": np.linspace(-1, 1, WIDTH, dtype=np.float32)[None]}
    return onnxruntime.InferenceSession(path).run(None, feed)[0].ravel()


def declared_chunks(project):
    config = json.loads((project.out / "config.json").read_text())
    return config.get("transformers.js_config", {}).get("use_external_data_format", {})


def actual_chunks(project):
    counts = {path.name: len(list(path.parent.glob(f"{path.name}_data*"))) for path in project.out.glob("onnx/*.onnx")}
    return {name: count for name, count in counts.items() if count}


def test_names_and_companions(community):
    for name in ("tokenizer.json", "onnx/vocab.txt", "README.md"):
        community.write(f"export/{name}", name)
    community.build()
    found = files(community.out)
    models = {f"onnx/model{suffix}.onnx" for suffix in SUFFIXES}
    assert found.keys() == models | {"config.json", "tokenizer.json", "vocab.txt"}
    assert (found["config.json"], found["vocab.txt"]) == (CONFIG.encode(), b"onnx/vocab.txt")


@pytest.mark.parametrize("arguments", [[], CHUNKED], ids=["single", "chunked"])
def test_every_variant_agrees_with_the_source(community, arguments):
    community.build(*arguments)
    expected = infer(community.folder / "export/onnx/model.onnx")
    for suffix in SUFFIXES:
        assert np.corrcoef(infer(community.out / f"onnx/model{suffix}.onnx"), expected)[0, 1] > 0.95, suffix


@pytest.mark.parametrize(("has_conv", "twin"), [(False, "int8"), (True, "uint8")])
def test_q8_picks_its_weight_type(community, has_conv, twin):
    if has_conv:
        conv = helper.make_node("Conv", ["x", "w"], ["y"])
        model = model_of([conv], [value("x", [1, 64, 8])], [value("y", [1, 64, 6])], [weight("w", 64, 64, 3)])
        community.save(model, "export/onnx/model.onnx")
    community.build("q8", "int8", "uint8")
    found = files(community.out / "onnx")
    assert [kind for kind in ("int8", "uint8") if found[f"model_{kind}.onnx"] == found["model_quantized.onnx"]] == [
        twin
    ]


def test_config_follows_the_layout(community):
    community.build(*CHUNKED)
    assert declared_chunks(community) == actual_chunks(community)
    assert len(actual_chunks(community)) == len(SUFFIXES) and max(actual_chunks(community).values()) > 1
    assert json.loads((community.out / "config.json").read_text())["model_type"] == "bert"
    community.build("q4")
    assert declared_chunks(community) == actual_chunks(community)
    community.build()
    assert declared_chunks(community) == actual_chunks(community) == {}


def test_config_keeps_other_variants_when_the_cache_is_new(community):
    community.build(*CHUNKED)
    shutil.rmtree(community.cache)
    community.build("q4", *CHUNKED)
    assert declared_chunks(community) == actual_chunks(community)


def test_config_describes_what_a_partly_failed_build_published(community):
    community.build()
    with (community.folder / "recipe.toml").open("a") as recipe:
        recipe.write('steps.bnb4.exclude = ["absent"]')
    community.build("-k", *CHUNKED, status=1)
    assert declared_chunks(community) == actual_chunks(community)


def test_source_config_that_declares_data_files_is_corrected(community):
    community.write("export/config.json", '{"transformers.js_config": {"use_external_data_format": true, "a": 1}}')
    community.build("q4")
    assert json.loads((community.out / "config.json").read_text()) == {"transformers.js_config": {"a": 1}}


@pytest.mark.parametrize(
    ("stated", "keeps_types", "expected"),
    [
        ({"q4f16": "float16", "fp16": "float16"}, True, {"q4f16": "float32", "fp16": "float16"}),
        ({"q4f16": "float16"}, False, {"q4f16": "float16"}),
        ({}, False, {"q4f16": "float16"}),
        ("float32", True, "float32"),
    ],
)
def test_config_declares_the_type_of_the_past_that_the_file_takes(community, stated, keeps_types, expected):
    model = layers()
    model.graph.input[0].name = model.graph.node[0].input[0] = "past_key_values.0.key"
    community.save(model, "export/onnx/model.onnx")
    section = {"kv_cache_dtype": stated, "device_config": {"webgpu": {"kv_cache_dtype": stated}}}
    community.write("export/config.json", json.dumps({"transformers.js_config": section}))
    with (community.folder / "recipe.toml").open("a") as recipe:
        recipe.write(f"steps.q4f16.keep_io_types = {json.dumps(keeps_types)}")
    community.build("q4f16")
    section = json.loads((community.out / "config.json").read_text())["transformers.js_config"]
    assert section["kv_cache_dtype"] == section["device_config"]["webgpu"]["kv_cache_dtype"] == expected
    (past,) = onnxruntime.InferenceSession(community.out / "onnx/model_q4f16.onnx").get_inputs()
    assert past.type == ("tensor(float)" if keeps_types else "tensor(float16)")


def test_more_chunks_than_the_loader_takes_are_refused_before_publishing(community):
    community.save(layers(count=101), "export/onnx/model.onnx")
    assert "raise `chunk_size`" in community.build("fp16", *CHUNKED, status=1).stderr
    assert not list(community.out.rglob("*.onnx"))


@pytest.fixture
def optimix(project):
    project.save(layers(), "a.onnx")
    project.save(layers(seed=1), "b.onnx")
    project.recipe('include = ["std:optimix"]\nmodels = { a = "a.onnx", "b é" = "b.onnx" }')
    return project


def checked_sums(project):
    done = subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=project.out, capture_output=True, text=True)
    return done.stdout.splitlines()


BOTH_SOUND = ["a-int8.onnx: OK", "b é-int8.onnx: OK"]


@pytest.mark.linux
def test_optimix_sums_and_counts(optimix):
    done = optimix.run("recipe.toml")
    assert checked_sums(optimix) == BOTH_SOUND
    assert done.stderr.count("2 weights converted") == 2
    assert (optimix.out / "SHA256SUMS").read_text()[:64] in done.stdout
    before = files(optimix.out)
    optimix.build()
    assert differing(files(optimix.out), before) == []


@pytest.mark.linux
@pytest.mark.parametrize("keeps_cache", [True, False])
def test_optimix_sums_cover_what_a_target_leaves_out(optimix, keeps_cache):
    optimix.build()
    optimix.save(layers(seed=2), "a.onnx")
    if not keeps_cache:
        shutil.rmtree(optimix.cache)
    optimix.build("a:int8")
    assert checked_sums(optimix) == BOTH_SOUND
