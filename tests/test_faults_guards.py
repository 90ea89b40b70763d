"""qbuild changes no source, writes nowhere but its folders, and deletes only what it wrote."""

import os

import onnx
import pytest

from support.models import EXTERNAL, RECIPE, RECORD, differing, files, layers


def step(output, name="a", more=""):
    return f'[steps.{name}]\nop = "nbits"\noutput = "{output}"\n{more}\n'


def refused(project, steps, *arguments):
    project.recipe(f'[models]\nmodel = "model.onnx"\n{steps}')
    before = files(project.folder)
    stderr = project.run("recipe.toml", *arguments, status=2).stderr
    assert [name for name in differing(files(project.folder), before) if not name.startswith("cache/")] == []
    assert list(project.cache.glob("v1/actions/*")) == []
    return stderr


@pytest.fixture
def project(project):
    project.save(layers(), **EXTERNAL)
    return project


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (step("model.onnx"), "overwrite the source model.onnx"),
        (step("MODEL.onnx"), "overwrite the source model.onnx"),
        (step("model.weights"), "overwrite the source model.weights"),
        (step("a.onnx", more='data_file = "model.weights"'), "overwrite the source model.weights"),
        (step("recipe.toml"), "overwrite the source recipe.toml"),
        (step("a.onnx") + '[publish]\nchecksums = "model.onnx"', "overwrite the source model.onnx"),
        ('[files]\n"model.onnx" = "recipe.toml"', "overwrite the source model.onnx"),
        (step("a.onnx") + step("a.onnx", "b"), "overwrite `a.onnx` of model:a"),
        (step("é.onnx") + step("É.onnx", "b"), "overwrite `é.onnx` of model:a"),
        (step("a.onnx") + step("./a.onnx_data", "b"), "overwrite `a.onnx_data` of model:a"),
        (step("a.onnx", more='data_file = "a.onnx"'), "overwrite `a.onnx` of model:a"),
        (step("a.onnx", more="chunk_size = 9") + step("a.onnx_data_2", "b"), "clash with `a.onnx_data_2`"),
        (step("a") + step("a/b.onnx", "b"), "clash with `a/b.onnx`"),
        (step("../a.onnx"), "would leave the output folder"),
        (step("a.onnx", more='data_file = "../a.bin"'), "would leave the output folder"),
        ('[files]\n"../copy" = "recipe.toml"', "would leave the output folder"),
        (step("cache/v1/lock"), "land in the cache"),
    ],
)
def test_clashing_output_is_refused(project, steps, message):
    assert message in refused(project, steps, "-o", ".")


def test_absolute_output_is_refused(project):
    assert "would leave the output folder" in refused(project, step(project.folder / "a.onnx"))


def test_output_folder_that_links_to_the_sources(project):
    (project.folder / "link").symlink_to(".")
    assert "overwrite the source" in refused(project, step("model.onnx"), "-o", "link")


def test_subfolder_that_links_elsewhere(project):
    project.out.mkdir(parents=True)
    (project.folder / "elsewhere").mkdir()
    (project.out / "onnx").symlink_to(project.folder / "elsewhere")
    assert "leave the output folder through a link" in refused(project, step("onnx/a.onnx"))


def test_source_that_links_to_an_output(project):
    (project.folder / "other.onnx").symlink_to(project.save(layers(), "out/recipe/a.onnx"))
    assert "overwrite the source" in refused(
        project, 'other = "other.onnx"\n' + step("a.onnx", more='models = ["model"]')
    )


def test_data_file_of_a_model_that_the_targets_leave_out(project):
    project.save(layers(seed=1), "other.onnx", save_as_external_data=True, location="model.q4.onnx_data")
    steps = 'other = "other.onnx"\n' + step("{model}.q4.onnx", more="external_data = true")
    assert "overwrite the source" in refused(project, steps, "model:a", "-o", ".")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_link_in_an_outputs_place_is_replaced_not_written_through(project, link):
    project.recipe(RECIPE)
    project.out.mkdir(parents=True)
    other, output = project.write("notes.txt", "mine"), project.out / "model.q4.onnx"
    link(other, output)
    project.build()
    assert other.read_text() == "mine"
    assert not output.is_symlink() and output.stat().st_nlink == 1
    onnx.checker.check_model(output)


def test_outputs_have_ordinary_permissions(project):
    mode = project.recipe(RECIPE).stat().st_mode
    project.build("--set=external=true")
    assert {path.stat().st_mode for path in project.out.rglob("*") if path.is_file()} == {mode}


def test_files_that_qbuild_did_not_write_stay(project):
    project.recipe(RECIPE)
    project.build("--set=external=true")
    names = ["notes.txt", "model.q4.onnx_data", "model.q4.onnx_data_1", ".qbuild-mine.tmp"]
    paths = [project.write(f"out/recipe/{name}", "mine") for name in names]
    project.build()
    assert [path.read_text() for path in paths] == ["mine"] * len(names)


def test_data_file_that_passes_to_another_output_stays(project):
    def recipe(first, second):
        steps = [step(f"{n}.onnx", n, f'external_data = true\ndata_file = "{data}"') for n, data in (first, second)]
        project.recipe('[models]\nmodel = "model.onnx"\n' + "".join(steps))

    recipe(("a", "1.bin"), ("b", "2.bin"))
    project.build("-j1")
    recipe(("a", "2.bin"), ("b", "3.bin"))
    project.build("-j1")
    assert sorted(files(project.out)) == ["2.bin", "3.bin", "a.onnx", "b.onnx"]


def test_renamed_output_leaves_no_graph_on_another_builds_data(project):
    def build(name, options):
        keys = f'external_data = true\ndata_file = "weights"\n{options}'
        project.recipe('[models]\nmodel = "model.onnx"\n' + step(name, more=keys))
        project.build()
        return files(project.out)

    before, after = build("old.onnx", ""), build("new.onnx", "symmetric = false")
    assert "old.onnx" not in after or differing(after, before) == ["new.onnx"]


EXPORT = '[steps.export]\nop = "command"\nrun = ["true"]\noutputs = ["x"]\ninputs.given = "{}"\n'


@pytest.mark.parametrize(
    ("reader", "source"),
    [
        (EXPORT.format("inputs"), "deep/other.onnx"),
        (EXPORT.format("inputs/deep/other.onnx"), "deep/other.weights"),
        (step("b.onnx", "b", 'method = "gptq"\ncalibration = "inputs"'), "samples.npz"),
        (step("b.onnx", "b", 'verify = { data = "inputs", min_cosine = 0.9 }'), "samples.npz"),
    ],
    ids=["input folder", "data file", "calibration", "gate"],
)
def test_input_of_a_step_that_the_targets_leave_out(project, reader, source):
    project.save(layers(seed=1), "inputs/deep/other.onnx", save_as_external_data=True, location="other.weights")
    project.write("inputs/samples.npz", "never read")
    assert f"overwrite the source inputs/{source}" in refused(project, step(source) + reader, "a", "-o", "inputs")


@pytest.mark.parametrize("targets", [[], ["a"]])
def test_input_folder_of_another_recipe(project, targets):
    source = project.write("site/recipe/a.onnx", "precious")
    project.recipe('models.model = "model.onnx"\n' + step("a.onnx"))
    project.write("other.toml", 'files.x = "step://export/x"\n' + EXPORT.format("site").replace("true", 'touch", "x'))
    stderr = project.run("recipe.toml", "other.toml", *targets, "-o", "site", status=2).stderr
    assert "overwrite the source" in stderr and source.read_text() == "precious"


@pytest.mark.parametrize(("layout", "status"), [("external_data = true", 2), ("", 0)])
def test_generated_config_never_replaces_a_source(project, layout, status):
    config = project.write("config.json", '{"hidden_size": 64}')
    publish = 'models.model = "model.onnx"\npublish.consumer = "transformers.js"\n'
    project.recipe(publish + step("a.onnx", more=layout) + EXPORT.format("config.json"))
    project.run("recipe.toml", "a", "-o", ".", status=status)
    assert config.read_text() == '{"hidden_size": 64}'


@pytest.mark.parametrize("name", [f"{RECORD}/.outputs-v1.jsonl", ".Cache/huggingface", ".cache"])
def test_output_in_the_place_of_the_folders_record(project, name):
    assert "qbuild's record of the output folder" in refused(project, step(name))
