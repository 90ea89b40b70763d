"""`qbuild init` on a checkpoint writes a recipe that exports it. A script stands in for uv and the exporters."""

import json
import os
import re
import sys
import tomllib

import onnx
import pytest

from support.graphs import op_types
from support.models import files, layers, value
from test_genai import (
    GENAI,
    HEAD_SIZE,
    builder_decoder,
    genai_config,
    head_sizes,
    named_file,
    next_words,
    write_builder_export,
)

LLAMA, BERT = "LlamaForCausalLM", "BertModel"
MODEL = layers().SerializeToString()
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]

# It notes how it was called, and copies the export that the real program would make of these arguments.
UV = """
import json, os, pathlib, shutil, sys

here, arguments = pathlib.Path(__file__).parent, sys.argv[1:]

def after(option):
    return arguments[arguments.index(option) + 1]

if "onnxruntime_genai.models.builder" in arguments:
    source, target, export = after("--input"), after("--output"), "builder"
    assert (after("--precision"), after("--execution_provider")) == ("fp32", "cpu")
else:
    assert after("optimum-cli") == "export"
    source, target, task = after("--model"), arguments[-1], after("--task")
    export = "decoder" if task.startswith("text-generation") else "two" if task.endswith("-with-past") else "one"
inputs = {path.name: path.read_text() for path in pathlib.Path(source).iterdir()}
with open(here / "calls", "a") as log:
    print(json.dumps({"arguments": arguments, "inputs": inputs, "env": dict(os.environ)}), file=log)
shutil.copytree(here / export, target)
if export != "builder":
    shutil.copy(f"{source}/config.json", target)
"""


@pytest.fixture
def project(project):
    project.write("bin/uv", f"#!{sys.executable} -S{UV}").chmod(0o755)
    project.env["PATH"] = f"{project.folder / 'bin'}{os.pathsep}{project.env['PATH']}"
    for name in ("builder", "decoder"):
        write_builder_export(project, f"bin/{name}")
    (project.folder / "bin/decoder" / GENAI).unlink()
    for name in ("one/model", "two/encoder_model", "two/decoder_model", "two/decoder_model_merged"):
        project.save(layers(), f"bin/{name}.onnx")
    return project


def checkpoint(architecture, *others, weights=("model.safetensors",), **config):
    """Each file but the config holds an object with its name."""
    texts = {name: json.dumps({"name": name}) for name in [*weights, "tokenizer.json", *others]}
    return texts | {"config.json": json.dumps({"architectures": [architecture], **config})}


def write(project, texts, folder="net"):
    for name, text in texts.items():
        project.write(f"{folder}/{name}", text)


def push(hub, texts, *models):
    return hub.push({name: text.encode() for name, text in texts.items()} | dict.fromkeys(models, MODEL))


def printed(project, *arguments):
    return tomllib.loads(project.run("init", *arguments, "-o", "-").stdout)


def init_and_build(project, *arguments, targets=()):
    project.run("init", *arguments, "-o", "recipe.toml")
    project.build(*targets)
    return files(project.out).keys()


def calls(project):
    return [json.loads(line) for line in (project.folder / "bin/calls").read_text().splitlines()]


def task_of(recipe):
    run = recipe["steps"]["export"]["run"]
    return run[run.index("--task") + 1] if "--task" in run else "builder"


def inputs_of(recipe):
    return {name.removeprefix("checkpoint/") for name in recipe["steps"]["export"]["inputs"]}


def refusal(project, *arguments):
    stderr = project.run("init", *arguments, status=2).stderr
    assert "cannot make a recipe" in stderr and list(project.folder.glob("*.toml")) == []
    return stderr


def test_a_decoder_becomes_a_chat_model(project):
    texts = checkpoint(LLAMA, "generation_config.json", "tokenizer_config.json", "merges.txt")
    write(project, texts | {"README.md": "", "training_args.bin": "", "modeling.py": "", "runs/vocab.txt": ""})
    published = init_and_build(project, "net")
    assert published >= {"config.json", "generation_config.json", "tokenizer.json", "onnx/model_q4f16.onnx"}
    (call,) = calls(project)
    assert call["inputs"] == texts and call["env"]["HF_HUB_OFFLINE"] == "1"

    q4 = project.out / named_file(project.out)
    assert q4.name == "model_q4.onnx" and head_sizes(q4) == {HEAD_SIZE} and next_words(q4) == [11, 21]
    assert {"MatMulNBits", "GatherBlockQuantized"} <= set(op_types(onnx.load(q4)))
    assert printed(project, "net")["steps"]["q4"]["calibration"] == {"generate": True}
    assert project.build().built == set() and len(calls(project)) == 1


@pytest.mark.parametrize(
    ("architecture", "models"),
    [
        (BERT, ["model"]),
        ("GPT2LMHeadModel", ["model"]),
        ("T5ForConditionalGeneration", ["encoder_model", "decoder_model_merged"]),
    ],
)
def test_optimum_exports_the_rest(project, architecture, models):
    write(project, checkpoint(architecture))
    published = init_and_build(project, "net", targets=["q4"])
    assert {name for name in published if name.endswith(".onnx")} == {f"onnx/{model}_q4.onnx" for model in models}
    assert "config.json" in published and GENAI not in published


@pytest.mark.parametrize(
    ("architecture", "others", "task"),
    [
        ("Qwen3ForCausalLM", [], "builder"),
        ("GPTNeoXForCausalLM", [], "text-generation-with-past"),
        ("WhisperForConditionalGeneration", [], "automatic-speech-recognition-with-past"),
        ("Wav2Vec2ForSequenceClassification", [], "audio-classification"),
        ("MPNetForMaskedLM", [], "fill-mask"),
        ("MPNetForMaskedLM", ["modules.json", "1_Pooling/config.json"], "feature-extraction"),
        ("Qwen3ForCausalLM", ["modules.json"], "feature-extraction"),
        ("BertForSequenceClassification", ["modules.json"], "text-classification"),
    ],
)
def test_the_architecture_tells_the_task(project, architecture, others, task):
    write(project, checkpoint(architecture, *others))
    recipe = printed(project, "net")
    assert task_of(recipe) == task
    assert ("q4" in recipe["steps"]) == (task in ("builder", "text-generation-with-past"))


@pytest.mark.parametrize("architecture", [LLAMA, BERT])
def test_the_packages_are_pinned_and_get_a_python_that_they_run_on(project, architecture):
    write(project, checkpoint(architecture))
    run = printed(project, "net")["steps"]["export"]["run"]
    packages = [run[index + 1] for index, argument in enumerate(run) if argument == "--with"]
    assert packages and all(re.fullmatch(r"[\w-]+==[\d.]+", package) for package in packages)
    # Or else uv takes the first one that it finds, or that a `.python-version` above the cache names.
    assert "--python" in run


def test_uv_gets_its_settings_and_no_token(project):
    write(project, checkpoint(BERT))
    names = ["UV_CACHE_DIR", "UV_DEFAULT_INDEX", "HTTPS_PROXY", "HTTP_PROXY", "UV_CONFIG_FILE", "XDG_CONFIG_HOME"]
    project.env |= {name: f"value-of-{name}" for name in [*names, "HF_TOKEN"]}
    init_and_build(project, "net", targets=["fp16"])
    env = calls(project)[0]["env"]
    assert [name for name in [*names, "HF_TOKEN"] if name in env] == names


@pytest.mark.parametrize(
    ("weights", "unused"),
    [
        (SHARDS, ["pytorch_model.bin", "model.fp16.safetensors", "consolidated.safetensors"]),
        (["pytorch_model-00001-of-00001.bin", "pytorch_model.bin.index.json"], ["tf_model.h5"]),
        (["model.safetensors"], ["model.fp16-00001-of-00001.safetensors", "model.safetensors.index.fp16.json"]),
        (["pytorch_model.bin"], ["model.safetensors.index.json"]),
    ],
    ids=["shards", "pickled shards", "shards of a variant", "an index without shards"],
)
def test_one_set_of_weights_is_fetched(project, weights, unused):
    write(project, checkpoint(BERT, *unused, weights=weights))
    assert inputs_of(printed(project, "net")) == {*weights, "config.json", "tokenizer.json"}


def test_a_named_checkpoint_is_exported_though_an_export_is_beside_it(project):
    write(project, checkpoint(BERT))
    project.save(layers(), "net/model.onnx")
    assert "export" not in printed(project, "net")["steps"]
    assert "qbuild net.toml" in project.run("init", "net/model.safetensors").stdout
    assert "onnx/model_q4.onnx" in init_and_build(project, "net/model.safetensors", targets=["q4"])


@pytest.mark.parametrize("name", ["finetuned.safetensors", "model-q8.gguf"])
def test_other_weights_are_not_exported_in_place_of_the_named_ones(project, name):
    write(project, checkpoint(BERT, name))
    assert "model.safetensors" in refusal(project, f"net/{name}")


@pytest.mark.parametrize("folder", ["my model", "{x}", 'it\'s "it"', "modèle", "~x", "a[1]", "a*b"])
def test_odd_folder_names(project, folder):
    write(project, checkpoint(LLAMA), folder)
    assert "onnx/model_fp16.onnx" in init_and_build(project, f"./{folder}", targets=["fp16"])


@pytest.mark.parametrize("name", ["tokenizer (1).json", "vocab{en}.txt", "vocab[1].txt", "vocab*.txt", 'é"s.model'])
def test_odd_file_names(project, name):
    texts = checkpoint(BERT, name)
    write(project, texts)
    init_and_build(project, "net", targets=["fp16"])
    assert calls(project)[0]["inputs"] == texts


def test_a_recipe_in_another_folder_takes_another_source(project):
    write(project, checkpoint(BERT))
    write(project, checkpoint(BERT, size=2), "other")
    project.run("init", "net", "-o", "far/away/r.toml")
    project.run("far/away/r.toml", "fp16")
    project.run("far/away/r.toml", "fp16", "--set", f"source={project.folder}/other")
    assert ["size" in call["inputs"]["config.json"] for call in calls(project)] == [False, True]


@pytest.mark.parametrize(
    ("options", "step", "name"),
    [
        (["--for", "plain"], "q4", "model.q4.onnx"),
        (["--for", "optimix"], "int8", "model-int8.onnx"),
        (["--target", "wasm"], "auto", "onnx/model_auto.onnx"),
        (["--target", "webgpu"], "q4f16", "onnx/model_q4f16.onnx"),
    ],
)
def test_the_consumer_and_the_target_can_be_named(project, options, step, name):
    write(project, checkpoint(LLAMA))
    assert name in init_and_build(project, "net", *options, targets=[step])


def test_a_decoder_with_a_state_of_fixed_size_builds(project):
    model = builder_decoder()
    model.graph.input.append(value("past.1.conv", ["batch_size", 64, 2]))
    model.graph.output.append(value("present.1.conv", ["batch_size", 64, 2]))
    model.graph.node.append(onnx.helper.make_node("Identity", ["past.1.conv"], ["present.1.conv"]))
    project.save(model, "bin/builder/model.onnx")
    write(project, checkpoint("Lfm2ForCausalLM"))
    assert "onnx/model_q4.onnx" in init_and_build(project, "net", targets=["q4"])


def test_sherpa_onnx_needs_its_own_export(project):
    write(project, checkpoint("WhisperForConditionalGeneration"))
    assert "its own scripts" in refusal(project, "net", "--for", "sherpa-onnx")


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [
        ("BertForPreTraining", {}, "no export for a `BertForPreTraining`"),
        ("LlavaForConditionalGeneration", {"vision_config": {}}, "optimum-cli export onnx"),
        (LLAMA, {"quantization_config": {"bits": 4}}, "quantized already"),
        # Whatever it is asked for, the builder makes int4 for CUDA of this one.
        ("PhiMoEForCausalLM", {}, "PhiMoEForCausalLM"),
        ("ChatGLMModel", {"auto_map": {"AutoConfig": "configuration_chatglm.ChatGLMConfig"}}, "code"),
    ],
)
def test_checkpoints_that_cannot_be_exported(project, architecture, config, message):
    write(project, checkpoint(architecture, **config))
    assert message in refusal(project, "net")


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"architectures": []}', '{"architectures": "BertModel"}'])
def test_a_damaged_config(project, text):
    write(project, checkpoint(BERT) | {"config.json": text})
    assert "config.json" in refusal(project, "net")


@pytest.mark.parametrize("extra", [{"quantization_config": None}, {"time_step_limit": [0.0, float("inf")]}])
def test_configs_as_python_writes_them(project, extra):
    write(project, checkpoint(LLAMA, **extra))
    assert task_of(printed(project, "net")) == "builder"


def test_a_hub_checkpoint_is_downloaded_by_the_build_and_pinned(project, hub):
    texts = checkpoint(LLAMA, weights=SHARDS)
    commit = push(hub, texts | {"pytorch_model.bin": "", "original/tokenizer.model": ""})
    project.run("init", "owner/repo", "-o", "recipe.toml")
    assert {request.path.rpartition("/")[2] for request in hub.requests} == {"main", "config.json"}
    project.build("fp16")
    assert calls(project)[0]["inputs"] == texts and commit in (project.folder / "recipe.lock").read_text()
    push(hub, checkpoint(BERT))
    assert project.build("fp16", "--offline", "--locked").built == set()


def test_a_checkpoint_in_a_folder_of_a_revision(project, hub):
    texts = checkpoint(BERT)
    hub.push({f"best/{name}": text.encode() for name, text in texts.items()}, "v1")
    init_and_build(project, "hf://owner/repo@v1/best", targets=["fp16"])
    assert calls(project)[0]["inputs"] == texts


@pytest.mark.parametrize(
    ("texts", "model", "path", "is_exported"),
    [
        (checkpoint(LLAMA), "onnx/model.onnx", "", True),
        (checkpoint(LLAMA), "onnx/model.onnx", "/onnx", False),
        (checkpoint(LLAMA), "onnx/model.onnx", "/onnx/model.onnx", False),
        (checkpoint(LLAMA, "modules.json"), "onnx/model.onnx", "", False),
        (checkpoint(LLAMA, quantization_config={}), "onnx/model.onnx", "", False),
        (checkpoint(LLAMA) | {"config.json": "{"}, "onnx/model.onnx", "", False),
        (checkpoint(BERT), "onnx/model.onnx", "", False),
        (checkpoint(BERT), "onnx/model_q4.onnx", "", True),
    ],
)
def test_a_repository_with_a_checkpoint_and_an_export(project, hub, texts, model, path, is_exported):
    push(hub, texts, model)
    source = "step://export/export/model.onnx" if is_exported else f"{{source}}/{model}"
    assert printed(project, f"hf://owner/repo{path}")["models"] == {"model": source}


def test_a_failed_download_does_not_change_which_recipe_is_written(project, hub):
    push(hub, checkpoint(LLAMA), "onnx/model.onnx")
    hub.intercept = lambda request: (403, {}) if request.path.endswith("config.json") else None
    assert "config.json" in refusal(project, "owner/repo")


def test_an_export_of_the_builder_gets_the_same_four_bits(project):
    init_and_build(project, "bin/builder", targets=["q4"])
    assert named_file(project.out) == "model.q4.onnx" and next_words(project.out / "model.q4.onnx") == [11, 21]
    assert "GatherBlockQuantized" in op_types(onnx.load(project.out / "model.q4.onnx"))


def test_a_part_that_writes_no_text_is_not_asked_to(project):
    project.save(layers(), "bin/builder/vision.onnx")
    project.write(f"bin/builder/{GENAI}", genai_config(decoder="model.onnx", vision="vision.onnx"))
    assert "vision.q4.onnx" in init_and_build(project, "bin/builder/vision.onnx")
