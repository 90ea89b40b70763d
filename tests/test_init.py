"""`qbuild init` writes a recipe that builds as it stands."""

import re
import subprocess
import tomllib

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from support import transducer as nemo
from support.graphs import case, normal
from support.models import EXTERNAL, WIDTH, files, layers, model_of, value, weight

VARIANTS = ["auto", "q4", "q4f16", "fp16", "int8"]
PARTS = ["encoder", "decoder", "joiner"]
MODEL = layers().SerializeToString()


def plain(*models, variants=VARIANTS):
    return {f"{model}.{variant}.onnx" for model in models for variant in variants}


def fill(project, folder, *names):
    for name in names:
        if name.endswith(".onnx"):
            project.save(layers(), f"{folder}/{name}")
        else:
            project.write(f"{folder}/{name}", "{}")


def built(project, recipe):
    project.run(recipe, "-o", project.out)
    return files(project.out).keys()


def printed(project, source):
    return tomllib.loads(project.run("init", source, "-o", "-").stdout)


def answer(path):
    x = np.random.default_rng(0).normal(size=(4, WIDTH)).astype(np.float32)
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


def assert_close(source, paths):
    expected = answer(source)
    for path in paths:
        assert 0 < np.linalg.norm(answer(path) - expected) / np.linalg.norm(expected) < 0.2, path


@pytest.fixture
def hub(hub):
    hub.push({"config.json": b"{}", "onnx/model.onnx": MODEL, "onnx/model_q4.onnx": MODEL})
    hub.push({"deep/er/net.onnx": MODEL, "deep/other.onnx": MODEL}, "refs/pr/1")
    return hub


@pytest.mark.parametrize("layout", [{}, EXTERNAL], ids=["one file", "data file"])
def test_file(project, layout):
    source = project.save(layers(), "net.onnx", **layout)
    project.save(layers(), "unasked.onnx")
    assert "qbuild net.toml" in project.run("init", "net.onnx").stdout
    assert built(project, "net.toml") == plain("net")
    assert_close(source, project.out.glob("*.onnx"))


@pytest.mark.parametrize("source", ["export", "export/", "./export", "export/../export", "{folder}/export"])
def test_folder(project, source):
    fill(project, "export", "a.onnx", "b.onnx", "._a.onnx", "notes.txt", "old/c.onnx")
    project.run("init", source.format(folder=project.folder))
    assert built(project, "export.toml") == plain("a", "b")


def test_working_directory(project):
    project.save(layers())
    project.run("init", ".")
    assert built(project, f"{project.folder.name}.toml") == plain("model")


@pytest.mark.parametrize(
    ("model", "source"), [("model.onnx", "bert"), *(("onnx/model.onnx", f"bert/{end}") for end in ("", "onnx"))]
)
def test_transformers_folder(project, model, source):
    fill(project, "bert", model, "config.json", "tokenizer.json")
    assert "transformers.js" in project.run("init", source).stdout
    names = [f"onnx/model_{variant}.onnx" for variant in VARIANTS]
    assert built(project, "bert.toml") >= {*names, "config.json", "tokenizer.json"}
    assert_close(project.folder / "bert" / model, [project.out / name for name in names])


@pytest.mark.parametrize(
    ("names", "models"),
    [
        (["model", "model_q4", "model.int8", "model-fp16", "model_O2", "model_qint8_arm64"], {"model": "model"}),
        (["model", "model_q8f16", "model_q2", "model_uint8f16", "model_q1f16"], {"model": "model"}),
        (["model", "onnx/model"], {"model": "onnx/model"}),
        (["decoder_model", "decoder_model_merged"], {"decoder_model_merged": "decoder_model_merged"}),
    ],
)
def test_converted_and_repeated_models_are_left_out(project, names, models):
    fill(project, "export", *(f"{name}.onnx" for name in names))
    assert printed(project, "export")["models"] == {name: f"{{source}}/{path}.onnx" for name, path in models.items()}


def test_weights_in_gemm_shrink_too(project):
    gemm = helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)
    ports = [[value(name, ["batch", WIDTH])] for name in "xy"]
    source = project.save(model_of([gemm], *ports, [weight("w", WIDTH, WIDTH)]))
    project.run("init", "model.onnx")
    assert built(project, "model.toml") == plain("model")
    assert (project.out / "model.q4.onnx").stat().st_size < source.stat().st_size / 5
    assert_close(source, project.out.glob("*.onnx"))


def convolutions():
    return case("y = Conv(x, kernel)", "(float[1,32,8,8] x) => (float[1,32,6,6] y)", kernel=normal(32, 32, 3, 3)).model


def test_useless_variants_are_left_out_with_the_reason(project):
    project.save(convolutions(), "export/vision.onnx")
    project.run("init", "export/vision.onnx")
    text = (project.folder / "vision.toml").read_text()
    assert "no q4, since it would hardly be smaller" in text and "no int8, since its convolutions" in text
    build = project.build("-o", project.out, recipe="vision.toml")
    assert files(project.out).keys() == plain("vision", variants=["auto", "fp16"])
    assert not any(step["warnings"] for step in build.report["steps"])


def test_a_variant_stays_for_the_models_that_gain_from_it(project):
    project.save(convolutions(), "export/vision.onnx")
    project.save(layers(), "export/text.onnx")
    project.run("init", "export")
    assert built(project, "export.toml") == plain("text") | plain("vision", variants=["auto", "fp16"])


def test_transformers_js_keeps_the_variant_that_it_loads_by_default(project):
    project.save(convolutions(), "export/onnx/model.onnx")
    project.write("export/config.json", "{}")
    project.run("init", "export")
    models = {name for name in built(project, "export.toml") if name.endswith(".onnx")}
    assert models == {f"onnx/model_{variant}.onnx" for variant in ("auto", "fp16", "quantized")} | {"onnx/model.onnx"}


@pytest.mark.parametrize(
    ("target", "variants"),
    [("wasm", {"auto", "fp16", "int8"}), ("cuda", {"auto", "fp16", "q4", "q4f16"}), ("tensorrt", {"auto", "fp16"})],
)
def test_target(project, target, variants):
    project.save(layers())
    project.run("init", "model.onnx", "--target", target)
    assert tomllib.loads((project.folder / "model.toml").read_text())["steps"]["auto"]["target"] == target
    assert built(project, "model.toml") == plain("model", variants=variants)


@pytest.mark.parametrize("target", ["cpu", "qnn"])
def test_the_commented_lines_turn_the_search_on(project, target):
    project.save(layers())
    for seed, name in enumerate(["samples", "held_out"]):
        np.savez(project.folder / f"{name}.npz", x=normal(16, WIDTH, seed=seed))
    text = project.run("init", "model.onnx", "--target", target, "-o", "-").stdout
    project.recipe(re.sub(r"^# (?=\[steps.auto|\w+ = )", "", text, flags=re.MULTILINE))
    (step,) = project.build("auto").report["steps"]
    assert "chosen" in [trial["verdict"] for trial in step["trials"]]


@pytest.mark.parametrize(
    ("consumer", "name"),
    [("optimix", "model-auto.onnx"), ("transformers.js", "onnx/model_auto.onnx"), ("plain", "model.auto.onnx")],
)
def test_the_consumer_can_be_named(project, consumer, name):
    fill(project, "export", "model.onnx", "config.json")
    project.run("init", "export", "--for", consumer)
    assert name in built(project, "export.toml")


def test_nemo_transducer_gets_the_metadata_that_sherpa_onnx_needs(project):
    for name in PARTS:
        project.save(getattr(nemo, name)(), f"asr/{name}.onnx")
    project.write("asr/tokens.txt", nemo.tokens(nemo.VOCABULARY))
    assert printed(project, "asr")["vars"]["metadata"] == nemo.METADATA | {"url": "tdt"}
    project.run("init", "asr")
    # Its weights are nearly all in a convolution and an LSTM.
    variants = ["auto", "fp16"]
    assert built(project, "asr.toml") == plain(*PARTS, variants=variants) | {"tokens.txt"}
    assert [bool(tokens) for tokens in nemo.heard_by_sherpa(project.out, variants)] == [True, True]

    encoder = nemo.encoder()
    helper.set_model_props(encoder, {"normalize_type": ""})
    project.save(encoder, "asr/encoder.onnx")
    project.save(nemo.joiner(nemo.VOCABULARY + 1), "asr/joiner.onnx")
    assert printed(project, "asr")["vars"]["metadata"].keys() == nemo.METADATA.keys() - {"url", "normalize_type"}


def test_other_transducer_keeps_its_tokens(project):
    fill(project, "asr", "encoder.onnx", "joiner.onnx")
    lookup, ids = helper.make_node("Gather", ["table", "y"], ["out"]), value("y", ["n", 2], TensorProto.INT64)
    stateless = model_of([lookup], [ids], [value("out", ["n", 2, WIDTH])], [weight("table", 50, WIDTH)])
    project.save(stateless, "asr/decoder.onnx")
    project.write("asr/tokens.txt", "<blk> 0\na 1\n")
    project.run("init", "asr")
    of_the_table = plain("decoder", variants=["auto", "fp16", "int8"])
    assert built(project, "asr.toml") == plain("encoder", "joiner") | of_the_table | {"tokens.txt"}


@pytest.mark.parametrize("name", ["my model", "{x}", "a}b{", 'it\'s "it"', "modèle", "a.b#c", "~x", "-x", "a[1]"])
def test_odd_names(project, name):
    project.save(layers(), f"{name}/{name}.onnx")
    advice = project.run("init", f"./{name}").stdout.split("Build it with: qbuild")[1]
    # The advice is meant to be pasted into a shell.
    pasted = subprocess.run(["sh", "-c", f"printf '%s\\n' {advice}"], capture_output=True, text=True)
    [recipe] = project.folder.glob("*.toml")
    assert built(project, recipe) == plain(name)
    assert pasted.stdout == f"{recipe.name}\n"


def test_names_that_become_one_key(project):
    fill(project, "export", "a:b.onnx", "a_b.onnx")
    project.run("init", "export")
    assert len(built(project, "export.toml")) == 2 * len(VARIANTS)


@pytest.mark.parametrize("recipe", ["new/deep/r.toml", "export/r.toml", "link/r.toml", "link/new/r.toml"])
def test_recipe_in_another_folder(project, recipe):
    fill(project, "export", "model.onnx")
    (project.folder / "far/away").mkdir(parents=True)
    (project.folder / "link").symlink_to("far/away")
    project.run("init", "export", "-o", recipe)
    assert built(project, recipe) == plain("model")


def test_standard_output_is_the_recipe_and_nothing_is_written(project):
    project.save(layers())
    text = project.run("init", "model.onnx", "-o", "-").stdout
    assert [path.name for path in project.folder.iterdir()] == ["model.onnx"]
    project.run("init", "model.onnx")
    assert (project.folder / "model.toml").read_text() == text


@pytest.mark.parametrize("options", [[], ["-o", "model.onnx"], ["-o", "dangling.toml"]])
def test_never_overwrites(project, options):
    project.save(layers())
    project.write("model.toml", "mine")
    (project.folder / "dangling.toml").symlink_to("absent.toml")
    before = files(project.folder)
    assert "never overwrites" in project.run("init", "model.onnx", *options, status=2).stderr
    assert files(project.folder) == before


@pytest.mark.parametrize(
    ("content", "source", "message"),
    [
        ("notes.txt", "export", "no .onnx file"),
        ("model.safetensors", "export", "with a config.json"),
        ("model.safetensors", "export/model.safetensors", "export one"),
        ("model_q4.onnx", "export", "converted already"),
        ("model.onnx", "export", "cannot read"),
        ("model.onnx", "export/absent.onnx", "No such file"),
    ],
)
def test_nothing_to_start_from(project, content, source, message):
    project.write(f"export/{content}", "not a model")
    stderr = project.run("init", source, status=2).stderr
    assert f"cannot make a recipe for {source}" in stderr and message in stderr
    assert list(project.folder.glob("*.toml")) == []


@pytest.mark.parametrize("source", ["hf://owner/repo", "owner/repo", "hf://owner/repo@main/onnx/model.onnx"])
def test_hub_repository(project, hub, source):
    project.run("init", source)
    assert [request.path for request in hub.requests] == ["/api/models/owner/repo/revision/main"]
    assert built(project, "repo.toml") >= {"config.json", *(f"onnx/model_{variant}.onnx" for variant in VARIANTS)}


def test_hub_folder_of_a_private_revision(project, hub):
    hub.token, source = "secret", "hf://owner/repo@refs%2Fpr%2F1/deep/er"
    assert "HF_TOKEN" in project.run("init", source, status=2).stderr
    project.env["HF_TOKEN"] = hub.token
    project.run("init", source)
    assert built(project, "repo.toml") == plain("net")


@pytest.mark.parametrize(
    ("source", "message"),
    [("owner/absent", "repository"), ("owner/repo@absent", "revision"), ("owner", "OWNER/REPO")],
)
def test_hub_errors(project, hub, source, message):
    assert message in project.run("init", f"hf://{source}", status=2).stderr
