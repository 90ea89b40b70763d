"""The folders of onnx-asr and of diffusers' pipelines."""

import json

import onnx
import pytest

from support.graphs import normal
from support.judge import assert_close, run
from support.models import EXTERNAL, WIDTH, files, layers
from support.onnx_asr_folders import FOLDERS, heard_by_onnx_asr


def every_variant(project):
    """`init` leaves out those that models this small gain nothing from."""
    text = project.run("init", "export", "-o", "-").stdout
    assert 'include = ["std:onnx-asr"]' in text
    project.recipe(text.replace("models = []", "#"))


@pytest.mark.parametrize("kind", FOLDERS)
def test_onnx_asr_hears_with_every_variant(project, kind):
    paths = FOLDERS[kind].write(project.folder / "export")
    every_variant(project)
    project.build()
    assert (project.out / "config.json").read_bytes() == paths["config"].read_bytes()
    assert heard_by_onnx_asr(project.out) == heard_by_onnx_asr(project.folder / "export") != ""
    for variant in ("int8", "fp16", "q4", "q4f16", "auto"):
        assert heard_by_onnx_asr(project.out, variant)


@pytest.mark.parametrize("kind", FOLDERS)
def test_nemos_plain_export_gets_a_config(project, kind):
    paths = FOLDERS[kind].write(project.folder / "export")
    expected = json.loads(paths["config"].read_text())
    paths["config"].unlink()
    every_variant(project)
    project.build("int8")
    assert json.loads((project.out / "config.json").read_text()) == expected
    assert heard_by_onnx_asr(project.out, "int8")


def test_a_repository_with_data_files_variants_and_a_feature_model(project):
    paths = FOLDERS["tdt"].write(project.folder / "export")
    project.save(onnx.load(paths["encoder"]), "export/encoder-model.onnx", **EXTERNAL)
    for name in ("nemo128.onnx", "encoder-model.int8.onnx"):
        project.save(layers(), f"export/{name}")
    every_variant(project)
    with (project.folder / "recipe.toml").open("a") as recipe:
        recipe.write("[steps.fp32]\nfor.encoder-model.external_data = true\n")
    project.build("fp32")
    models = {"encoder-model.onnx", "encoder-model.onnx.data", "decoder_joint-model.onnx"}
    assert files(project.out).keys() == models | {"config.json", "vocab.txt"}
    assert heard_by_onnx_asr(project.out)


FP16_WITH = "[steps.fp16]\n{}\n[models]"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("export/vocab.txt", "<blk>", "<pad>", "vocab.txt has no `<blk>`"),
        ("export/vocab.txt", "<blk>", "\n<blk>", "line 64 of vocab.txt is ``"),
        ("export/config.json", "128", "80", "`features_size` in config.json is 80, and the encoder takes 128"),
        ("recipe.toml", "[models]", FP16_WITH.format("keep_io_types = false"), "is float16, and must stay"),
        ("recipe.toml", "[models]", FP16_WITH.format("external_data = true\ndata_file = '{model}.bin'"), "only from"),
    ],
)
def test_what_onnx_asr_would_fail_on_is_refused(project, file, old, new, message):
    FOLDERS["tdt"].write(project.folder / "export")
    every_variant(project)
    project.write(file, (project.folder / file).read_text().replace(old, new))
    assert message in project.build("fp16", status=1).stderr and not list(project.out.glob("*.onnx"))


def test_the_config_tells_a_folder_that_has_other_names_or_other_files(project):
    paths = FOLDERS["ctc"].write(project.folder / "export")
    project.write("export/tokens.txt", paths["vocab"].read_text())
    every_variant(project)
    paths["model"].unlink()
    project.save(layers(), "export/v2_ctc.onnx")
    paths["vocab"].rename(project.folder / "export/v2_vocab.txt")
    paths["config"].write_text('{"model_type": "gigaam-v2-ctc"}')
    every_variant(project)
    project.build("int8")
    assert files(project.out).keys() == {"v2_ctc.int8.onnx", "v2_vocab.txt", "tokens.txt", "config.json"}


def test_a_bert_is_not_taken_for_a_ctc_model(project):
    project.save(layers(), "export/model.onnx")
    project.write("export/config.json", "{}")
    project.write("export/vocab.txt", "[PAD]\n")
    assert "transformers.js recipe" in project.run("init", "export").stdout


PARTS = ["text_encoder", "unet", "vae_decoder"]
INDEX = {
    "_class_name": "ORTStableDiffusionPipeline",
    "safety_checker": [None, None],
    "requires_safety_checker": False,
    **{part: ["library", "Class"] for part in ["scheduler", "tokenizer", "text_encoder", "unet", "vae"]},
}
SIDE_FILES = {
    "model_index.json": json.dumps(INDEX),
    "scheduler/scheduler_config.json": "{}",
    "tokenizer/tokenizer_config.json": "{}",
    "tokenizer/merges.txt": "a b",
    **{f"{part}/config.json": "{}" for part in PARTS},
}
PUBLISHED = SIDE_FILES.keys() | {f"{part}/model{end}.onnx" for part in PARTS for end in ("", ".fp16", ".int8", ".auto")}


@pytest.fixture
def pipeline(project):
    for seed, part in enumerate(PARTS):
        project.save(layers(seed), f"pipeline/{part}/model.onnx", **EXTERNAL)
    for name, text in SIDE_FILES.items() | {("unet/diffusion_pytorch_model.safetensors", ""), ("v1.safetensors", "")}:
        project.write(f"pipeline/{name}", text)
    return project.folder / "pipeline"


def test_a_pipeline_keeps_its_folders_and_loads_the_variant_that_is_set(project, pipeline):
    project.run("init", "pipeline", "-o", "recipe.toml")
    project.build("--set", "pipeline=fp16")
    published = files(project.out)
    assert published.keys() == PUBLISHED
    feeds = {"x": normal(4, WIDTH)}
    for part in PARTS:
        assert published[f"{part}/model.onnx"] == published[f"{part}/model.fp16.onnx"]
        for model in (project.out / part).glob("*.onnx"):
            assert_close(run(pipeline / part / "model.onnx", feeds), run(model, feeds), 0.03)


def test_a_pipeline_on_the_hub(project, pipeline, hub):
    hub.push(files(pipeline))
    project.run("init", "hf://owner/repo", "-o", "recipe.toml")
    project.build()
    assert files(project.out).keys() == PUBLISHED


def test_a_pipeline_without_one_of_its_parts_is_refused(project, pipeline):
    lines = project.run("init", "pipeline", "-o", "-").stdout.splitlines()
    project.recipe("\n".join(line for line in lines if "scheduler" not in line))
    assert "model_index.json names `scheduler`" in project.build(status=1).stderr


def test_a_config_cannot_stand_for_a_model(project, pipeline):
    project.write("pipeline/model_index.json", json.dumps(INDEX | {"unet": ["diffusers", "OnnxRuntimeModel"]}))
    (pipeline / "unet/model.onnx").rename(pipeline / "unet/unet.onnx")
    project.run("init", "pipeline", "-o", "recipe.toml")
    assert "names the model `unet`, which is not in [models]" in project.build(status=1).stderr


def test_a_pipeline_that_is_not_exported(project):
    project.write("pipeline/model_index.json", "{}")
    project.write("pipeline/unet/diffusion_pytorch_model.safetensors", "")
    assert "export it with `optimum-cli export onnx`" in project.run("init", "pipeline", status=2).stderr
