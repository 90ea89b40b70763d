"""`qbuild init` writes a recipe that builds as it stands."""

import subprocess
import tomllib

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from support import transducer as nemo
from support.models import EXTERNAL, WIDTH, files, layers, model_of, value, weight

VARIANTS = ["q4", "q4f16", "fp16", "int8"]
PARTS = ["encoder", "decoder", "joiner"]
MODEL = layers().SerializeToString()


def plain(*models):
    return {f"{model}.{variant}.onnx" for model in models for variant in VARIANTS}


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


def test_nemo_transducer_gets_the_metadata_that_sherpa_onnx_needs(project):
    for name in PARTS:
        project.save(getattr(nemo, name)(), f"asr/{name}.onnx")
    project.write("asr/tokens.txt", nemo.tokens(nemo.VOCABULARY))
    assert printed(project, "asr")["vars"]["metadata"] == nemo.METADATA | {"url": "tdt"}
    project.run("init", "asr")
    assert built(project, "asr.toml") == plain(*PARTS) | {"tokens.txt"}
    assert [bool(tokens) for tokens in nemo.heard_by_sherpa(project.out, VARIANTS)] == [True] * len(VARIANTS)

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
    assert built(project, "asr.toml") == plain(*PARTS) | {"tokens.txt"}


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
        ("model.safetensors", "export", "optimum-cli export onnx"),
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
