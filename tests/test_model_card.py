"""The README.md for the hub, as the hub's own library reads it."""

import re
import tomllib

import numpy as np
import pytest
from huggingface_hub import ModelCard

from support.graphs import normal
from support.models import WIDTH, differing, files, layers

SOURCE_CARD = "---\nlanguage:\n- en\n- 'no'\nlicense: other\nlicense_name: mine\nlicense_link: LICENSE\ntags: [a]\n---"
RECIPE = """
include = ["std:onnx-community"]
vars.source = "export"
models.model = "{source}/onnx/model.onnx"
"""
STATED = RECIPE + 'publish.model_card = { base_model = "me/base", license = "mit" }\n'


@pytest.fixture
def project(project):
    project.save(layers(), "export/onnx/model.onnx")
    project.recipe(STATED)
    return project


def card_of(project):
    return ModelCard.load(project.out / "README.md")


def picks(project):
    section = card_of(project).text.split("## Which file to pick")[1].split("##")[0]
    rows = re.findall(r"^\| (.+?) \| (.*?) \|", section.replace("\\", ""), re.MULTILINE)
    return dict(rows[2:])


def test_a_hub_source_gives_the_base_model_and_its_licence(project, hub):
    hub.push({"onnx/model.onnx": layers().SerializeToString(), "README.md": SOURCE_CARD.encode()})
    project.recipe(RECIPE.replace('"export"', '"hf://owner/repo"'))
    project.run("lock", "recipe.toml")
    assert "model card" not in project.build("--model-card", "--locked").stderr
    card = card_of(project)
    assert card.data.to_dict() == {
        "library_name": "transformers.js",
        "base_model": "owner/repo",
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "mine",
        "license_link": "https://huggingface.co/owner/repo/blob/main/LICENSE",
        "language": ["en", "no"],
        "tags": ["onnx", "qbuild"],
    }
    assert "[owner/repo](https://huggingface.co/owner/repo). The licence of the source is mine." in card.text
    assert not any(output["written"] for output in project.build("--model-card", "--offline").report["outputs"])


def test_an_export_has_the_card_of_its_checkpoint(project):
    project.write("export/README.md", "---\nlibrary_name: onnx\nbase_model: me/base\nlicense: mit\n---\n")
    project.recipe(
        """
        models.model = "step://export/model.onnx"
        steps.fp16 = { op = "fp16", output = "model.onnx" }
        publish.model_card = true
        [steps.export]
        op = "command"
        run = ["cp", "in/onnx/model.onnx", "model.onnx"]
        inputs = { in = "export" }
        outputs = ["model.onnx"]
        """
    )
    project.build()
    assert (card_of(project).data.base_model, card_of(project).data.license) == ("me/base", "mit")


def test_an_unknown_licence_is_not_made_up(project):
    project.recipe(RECIPE)
    assert "has no `base_model` and no `license`" in project.build("--model-card").stderr
    assert card_of(project).data.license is None and "licence" not in card_of(project).text


def test_a_fine_tune_does_not_pass_for_its_base_model(project):
    project.write("export/README.md", "---\nbase_model: me/base\nlicense: other\nlicense_link: LICENSE\n---\n")
    project.recipe(RECIPE)
    assert "has no `base_model` and no `license_link`" in project.build("--model-card").stderr
    assert card_of(project).data.license == "other" and "me/base" not in str(card_of(project))


@pytest.mark.parametrize(("second", "expected"), [("mit", "mit"), ("cc-by-nc-4.0", None)])
def test_a_licence_must_be_that_of_every_source(project, second, expected):
    project.save(layers(1), "pipeline/unet/model.onnx")
    project.write("export/README.md", "---\nlicense: mit\n---\n")
    project.write("pipeline/README.md", f"---\nlicense: {second}\n---\n")
    project.recipe(RECIPE + 'models.unet = "pipeline/unet/model.onnx"')
    assert ("`license`" in project.build("--model-card").stderr) == (expected is None)
    assert card_of(project).data.license == expected


def test_the_table_has_the_measured_figures_and_the_card_is_the_same_when_cached(project):
    np.savez(project.folder / "held_out.npz", x=normal(8, WIDTH))
    project.recipe(STATED + 'steps.q4.verify = { data = "held_out.npz", min_cosine = 0.9 }')
    steps = project.build("--manifest").report["steps"]
    cosine = next(step for step in steps if step["step"] == "q4")["verify"]["outputs"][0]["cosine"]
    row = next(line for line in card_of(project).text.splitlines() if line.startswith("| onnx/model\\_q4.onnx"))
    figures = [float(figure) for figure in re.findall(r"\b0\.\d+", row)]
    assert pytest.approx(cosine, abs=1e-3) in figures and "passed" in row
    first = files(project.out)
    project.build("--manifest", "--out", "again")
    assert differing(first, files(project.folder / "again")) == []
    project.run("check", project.out)


def test_each_platform_gets_a_file_that_suits_it(project):
    project.build()
    found = picks(project)
    assert found["A CPU"] == found["A browser, with WASM"] and re.search("int8|quantized", found["A CPU"])
    assert found["A browser, with WebGPU"] == found["A GPU, with CUDA"] == "onnx/model_fp16.onnx"
    assert len(found) == 4

    np.savez(project.folder / "held_out.npz", x=normal(8, WIDTH))
    project.recipe(
        STATED
        + 'steps.q4f16.verify = { data = "held_out.npz", min_cosine = 0.9 }\n'
        + 'steps.trt = { op = "fp16", target = "tensorrt", output = "trt.onnx" }'
    )
    project.build()
    assert picks(project) == found | {
        "A browser, with WebGPU": "onnx/model_q4f16.onnx",
        "A GPU, with CUDA": "onnx/model_q4f16.onnx",
        "TensorRT": "trt.onnx",
    }


def test_the_recipe_in_the_card_builds_the_same_files(project):
    project.write("base.toml", "steps.q4.block_size = 64")
    project.recipe(STATED.replace('community"', 'community", "base.toml"'))
    project.build("--set", "per_channel=true")
    text = card_of(project).text
    for name, toml in re.findall(r"(\w+\.toml):\n\n```toml\n(.*?)```", text, re.DOTALL):
        assert tomllib.loads(toml) == tomllib.loads((project.folder / name).read_text())
        project.write(name, toml)
    (command,) = re.findall(r"```sh\nqbuild (.*)\n", text)
    project.run(*command.replace("'", "").split(), "--out", "again", "--cache", "other")
    assert "base.toml:" in text and differing(files(project.out), files(project.folder / "again")) == []


def test_no_secret_and_no_folder_of_the_machine_is_published(project):
    project.recipe(
        STATED
        + """vars.login = "hunter2"
        [steps.own]
        op = "command"
        run = ["cp", "input.onnx", "output.onnx"]
        env = { A = "{login}", B = "hunter3" }
        output = "own.onnx"
        """
    )
    project.build("--set", f"source={project.folder}/export", "--set", "login=hunter4")
    text = (project.out / "README.md").read_text()
    assert "hunter" not in text and str(project.folder) not in text and ".../export" in text


def test_names_stay_text(project):
    keys = 'title = "<b>a</b>\\n# b", base_model = "x](y)\\ntags: z", license = "no", description = "*Mine* ```"'
    project.recipe(RECIPE + f"publish.model_card = {{ {keys} }}")
    project.build()
    card = card_of(project)
    assert (card.data.base_model, card.data.license, card.data.tags) == ("x](y)\ntags: z", "no", ["onnx", "qbuild"])
    above_recipe = card.text.split("## Recipe")[0]
    assert "<b>" not in above_recipe and "x](y)" not in above_recipe and "\n*Mine*" in above_recipe
    assert "````toml" in card.text


@pytest.mark.parametrize("is_edited_card", [False, True])
def test_what_a_person_wrote_is_never_replaced_or_removed(project, is_edited_card):
    if is_edited_card:
        project.build()
    project.out.mkdir(parents=True, exist_ok=True)
    with (project.out / "README.md").open("a") as readme:
        readme.write("Mine.\n")
    before = (project.out / "README.md").read_text()
    assert "README.md is left as it is" in project.build("--manifest").stderr
    project.run("check", project.out)
    project.recipe(RECIPE)
    project.build("--prune")
    assert (project.out / "README.md").read_text() == before


def test_a_card_is_renewed_in_a_clone_and_only_by_a_whole_build(project):
    project.build()
    (project.folder / "clone").mkdir()
    (project.folder / "clone/README.md").write_text((project.out / "README.md").read_text(), newline="\r\n")
    project.recipe(STATED.replace("mit", "apache-2.0"))
    assert "needs a build of all the recipe's outputs" in project.build("q4").stderr
    assert card_of(project).data.license == "mit"
    project.build("--out", "clone")
    assert ModelCard.load(project.folder / "clone/README.md").data.license == "apache-2.0"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('publish.model_card = "yes"', "expected true, false or a table"),
        ('publish.model_card.licence = "mit"', "did you mean `license`?"),
        ('publish.model_card = true\nfiles."README.md" = "recipe.toml"', "of the model card would overwrite"),
    ],
)
def test_bad_settings(project, line, message):
    project.recipe(RECIPE + line)
    assert message in project.run("recipe.toml", status=2).stderr
