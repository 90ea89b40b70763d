"""Which files on disk a git include may have the build read. Every file here is a dummy."""

import shutil

import numpy as np
import pytest

from support.git import Repository, git_config, include
from support.models import EXTERNAL, WIDTH, layers
from support.project import ROOT

SECRET = "made-up-secret"
OWN = 'vars.source = "export"\nmodels.model = "{source}/onnx/model.onnx"\n'
COPY = 'steps.copy = { op = "copy", output = "{model}.onnx" }\n'
GPTQ = 'steps.q = { op = "nbits", method = "gptq", output = "q.onnx", calibration = SAMPLES }\n'
# Each way to read a file, with PATH in place of the folder that holds it.
USES = {
    "file": 'files.a = "PATH/secret.txt"',
    "model": 'models.other = "PATH/other.onnx"',
    "glob": 'models."*" = "PATH/*.onnx"',
    "calibration": GPTQ.replace("SAMPLES", '"PATH/samples.npz"'),
    "folder of samples": GPTQ.replace("SAMPLES", '"PATH"'),
    "text": GPTQ.replace("SAMPLES", '{ text = "PATH/secret.txt", tokenizer = "base.toml" }'),
    "tokenizer": GPTQ.replace("SAMPLES", '{ text = "base.toml", tokenizer = "PATH/secret.txt" }'),
    "images": GPTQ.replace("SAMPLES", '{ images = "PATH" }'),
    "lines": GPTQ.replace("SAMPLES", '{ lines = "PATH/secret.txt" }'),
    "preprocessor": GPTQ.replace("SAMPLES", '{ audio = "base.toml", preprocessor = "PATH/secret.txt" }'),
    "gate's input": 'steps.q = { op = "nbits", verify = { run = ["true"], inputs.a = "PATH" } }',
    "gate": 'steps.q = { op = "nbits", output = "q.onnx", verify.data = "PATH/samples.npz" }',
    "input": 'steps.c = { op = "command", run = ["true"], outputs = ["a"], inputs.a = "PATH" }',
}


@pytest.fixture
def shared(project):
    project.save(layers(count=1), "export/onnx/model.onnx", **EXTERNAL)
    project.save(layers(1, count=1), "home/private/other.onnx")
    np.savez(project.folder / "home/private/samples.npz", x=np.ones((2, 1, WIDTH), np.float32))
    for name in ("home/private/secret.txt", "export/.env", "export/onnx/.env", "export/keys/secret.txt"):
        project.write(name, SECRET)
    project.write("export/tokens.txt", "a 0\n")
    return Repository(project)


def write(project, shared, theirs, ours=OWN, **files):
    shared.commit({"base.toml": theirs.replace("FOLDER", str(project.folder)), **files}, "v1")
    project.recipe(include() + ours)


def refusal(project, *arguments):
    done = project.run(*(arguments or ["recipe.toml"]), status=2)
    assert "outside its repository" in done.stderr and "--allow-commands" in done.stderr, done.stderr
    assert SECRET not in done.stdout + done.stderr
    assert not project.out.exists()
    return done.stderr


@pytest.mark.parametrize("folder", ["~/private", "{source}/../home/private"])
@pytest.mark.parametrize("use", USES)
def test_each_use_needs_consent(project, shared, use, folder):
    write(project, shared, USES[use].replace("PATH", folder))
    errors = refusal(project)
    assert f"shared@v1 would have the build read {project.folder}/home/private" in errors and "base.toml:1:" in errors
    assert not (project.folder / "recipe.lock").exists()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ('files.a = "FOLDER/home/private/secret.txt"', ""),
        ('files.a = "../../../../home/private/secret.txt"', ""),
        ('vars.a = "~/private/secret.txt"\nfiles.a = "{a}"', ""),
        ('vars.a = "~/private/secret.txt"', 'files.a = "{a}"'),
        ('vars.a = "private"', 'vars.b = "~/{a}"\nfiles.a = "{b}/secret.txt"'),
        ('files.a = "{source}/keys/secret.txt"', ""),
        ('files.a = "{a}{b}"', 'vars.a = "home/private/"\nvars.b = "secret.txt"'),
        ('files.a = "{source}/.env"', ""),
        ('publish.companions = [".env"]', ""),
        ('publish.companions = ["keys/secret.txt"]', ""),
        ('vars.a = [".env"]', 'publish.companions = "{a}"'),
        ('include = ["part.toml"]', ""),
    ],
)
def test_each_spelling_needs_consent_every_time(project, shared, theirs, ours):
    write(project, shared, theirs, OWN + COPY + ours, **{"part.toml": 'files.a = "~/private/secret.txt"'})
    refusal(project)
    project.build("--allow-commands")
    assert SECRET.encode() in [path.read_bytes() for path in project.out.rglob("*") if path.is_file()]
    shutil.rmtree(project.out)
    refusal(project)
    project.build(env={"QBUILD_ALLOW_COMMANDS": "1"})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ('steps.q.for.model.calibration = "~/private"', GPTQ.replace("SAMPLES", '"own.npz"')),
        (GPTQ.replace("steps.q", 'steps."../home/private"').replace("SAMPLES", '"{a}"'), 'vars.a = "export/{step}"'),
        ('models."../home/private" = "{source}/onnx/model.onnx"', GPTQ.replace("SAMPLES", '"export/{model}"')),
        ('models."../home/private" = "{source}"', GPTQ.replace("SAMPLES", '"export/{model}"')),
        ('models.a = "{a}"\nfiles.a = "~/private/secret.txt"', 'vars.a = "~/private/samples.npz"'),
        (GPTQ.replace("SAMPLES", '"{source}/keys"'), ""),
        ('models."*" = "*/../../../../../home/private/*.onnx"', ""),
        ('models.other = "{private}/other.onnx"', 'vars.private = "~/private"'),
        ('include = ["std:sherpa"]\nvars.a = "~/private"', 'vars.b = "{a}"\nmodels.encoder = "{b}/other.onnx"'),
    ],
)
def test_indirect_say_needs_consent(project, shared, theirs, ours):
    write(project, shared, theirs, OWN + ours)
    refusal(project)


def test_variable_of_a_built_in_recipe(project, shared):
    write(project, shared, 'include = ["std:sherpa"]\nvars.source = "~/private"', "")
    assert "private/encoder.onnx" in refusal(project)


@pytest.mark.parametrize("command", [["graph"], ["lock"], ["--dry-run"]])
def test_other_commands_ask_too(project, shared, command):
    write(project, shared, COPY + 'files.a = "~/private/secret.txt"')
    refusal(project, *command, "recipe.toml")
    project.run(*command, "recipe.toml", "--allow-commands")


def test_rank_asks_too(project, shared):
    write(project, shared, USES["gate"].replace("PATH", "~/private"))
    refusal(project, "rank", "recipe.toml", "q")


@pytest.mark.parametrize("folder", ["FOLDER/home/private", "../../../../home/private"])
def test_further_include_by_path(project, shared, folder):
    write(project, shared, f'include = ["{folder}/secret.txt"]')
    assert "secret.txt" in refusal(project)
    assert "invalid TOML" in project.build("--allow-commands", status=2).stderr


@pytest.mark.parametrize("address", ["FOLDER/other", "file://FOLDER/other", "../../../../other", "~/../other"])
def test_further_include_of_a_local_repository(project, shared, address):
    Repository(project, "other").release("other")
    write(project, shared, include(address))
    refusal(project)
    project.build("--allow-commands")
    shutil.rmtree(project.out)
    refusal(project)


@pytest.fixture
def remote(project, shared):
    """A second repository, which git's settings give a remote address."""
    other = Repository(project, "other")
    git_config(project, f'[url "{other.folder.as_uri()}"]\ninsteadOf = https://recipes.invalid/other')
    return other


def test_include_hands_its_own_folder_to_a_further_one(project, shared, remote):
    remote.commit({"base.toml": 'files.a = "{assets}/a.txt"'}, "v1")
    write(project, shared, include("https://recipes.invalid/other") + 'vars.assets = "."', **{"a.txt": "outer"})
    project.build()
    assert (project.out / "a").read_text() == "outer"


def test_include_cannot_read_another_ones_repository(project, shared, remote):
    remote.commit({"base.toml": 'vars.assets = "."', "secret.txt": SECRET}, "v1")
    write(project, shared, include("https://recipes.invalid/other") + 'files.a = "{assets}/secret.txt"')
    refusal(project)


@pytest.mark.parametrize(
    ("theirs", "name"),
    [
        (COPY + 'publish.companions = ["tokens.txt", ".absent"]', "tokens.txt"),
        ('files."tokens.txt" = "{source}/tokens.txt"', "tokens.txt"),
        ('files.a = "{source}/onnx/model.weights"', "a"),
        ('models.again = "{source}/onnx/model.onnx"\n' + COPY, "again.onnx"),
        ('models."all-*" = "{source}/onnx/*.onnx"\n' + COPY, "all-model.onnx"),
        ('files.a = "parts/../base.toml"', "a"),
        ('include = ["std:onnx-community"]', "onnx/model_q4.onnx"),
    ],
)
def test_harmless_include_needs_no_consent(project, shared, theirs, name):
    write(project, shared, theirs, **{"parts/a.txt": ""})
    project.build()
    assert (project.out / name).is_file()


def test_path_that_the_user_states_whole(project, shared):
    theirs = 'vars = { a = "~/absent", b = "{a}", prefix = "" }\nfiles.a = "{b}"'
    write(project, shared, theirs, OWN + 'files.own = "{prefix}export/.env"\npublish.companions = [".env"]')
    project.build("--set=a=home/private/secret.txt")
    assert {(project.out / name).read_text() for name in ("a", "own", ".env")} == {SECRET}


def test_hidden_data_file_of_the_users_model(project, shared):
    project.save(layers(count=1), "hidden/model.onnx", save_as_external_data=True, location=".weights")
    write(project, shared, 'files.a = "{source}/.weights"', OWN.replace("export", "hidden").replace("/onnx", ""))
    project.build()
    assert (project.out / "a").read_bytes() == (project.folder / "hidden/.weights").read_bytes()


@pytest.mark.parametrize("models", ['models.model = "{source}/onnx/model.onnx"', 'models."*" = "{source}/onnx/*.onnx"'])
def test_user_gives_only_the_folder_of_the_models(project, shared, models):
    write(project, shared, COPY + models + '\npublish.companions = ["tokens.txt"]', 'vars.source = "export"')
    project.build()
    assert (project.out / "model.onnx").is_file() and (project.out / "tokens.txt").is_file()


@pytest.mark.parametrize(
    "theirs",
    [
        'models.model = "{source}/../other.onnx"',
        'models.model = "{source}/secret.txt"',
    ],
)
def test_folder_of_the_models_gives_nothing_else(project, shared, theirs):
    write(project, shared, theirs, 'vars.source = "export/keys"')
    refusal(project)


@pytest.mark.parametrize("use", ['files.a = "{source}/secret.txt"', 'publish.companions = ["secret.txt"]'])
def test_misnamed_model_is_the_error_and_opens_no_folder(project, shared, use):
    write(project, shared, 'models.model = "{source}/absent.onnx"\n' + use, 'vars.source = "export/keys"')
    errors = project.build("--keep-going", status=2).stderr
    assert "export/keys/absent.onnx does not exist" in errors and "--allow-commands" not in errors
    assert not project.out.exists()


def test_lock_before_the_models_are_exported(project, shared):
    theirs = 'models.model = "{source}/model.onnx"\nfiles.a = "{source}/tokens.txt"\n' + COPY
    write(project, shared, theirs, 'vars.source = "later"')
    project.run("lock", "recipe.toml")
    assert "does not exist" in project.build("--locked", status=2).stderr


@pytest.mark.parametrize("folder", ["FOLDER", "../../../..", "~/.."])
def test_path_of_its_own_to_a_file_beside_the_model(project, shared, folder):
    project.save(layers(count=1))
    project.write("secret.txt", SECRET)
    write(project, shared, f'files.a = "{folder}/secret.txt"', 'models.model = "model.onnx"')
    refusal(project)


def test_samples_for_each_model_in_a_folder_of_the_users(project, shared):
    shutil.copy(project.folder / "home/private/samples.npz", project.folder / "home/private/model.npz")
    ours = OWN + 'vars.samples = "home/private"'
    write(project, shared, 'files.a = "{samples}/model.npz"', ours)
    refusal(project)
    write(project, shared, GPTQ.replace("SAMPLES", '"{samples}/{model}.npz"'), ours)
    project.build()


@pytest.mark.parametrize(
    "path", ["recipes/minilm", "recipes/parakeet", "recipes/whisper", "examples/llm", "examples/classifier/recipe"]
)
def test_recipes_that_come_with_qbuild_can_be_shared(project, shared, path):
    for name in ("model", "onnx/model", "encoder", "decoder", "joiner", "encoder_model", "decoder_model_merged"):
        project.save(layers(count=1), f"given/{name}.onnx")
    for name in ("config.json", "tokenizer.json", "tokens.txt", "calibration.npz", "held_out.npz"):
        project.write(f"given/{name}", "{}")
    write(project, shared, (ROOT / f"{path}.toml").read_text(), 'vars.source = "given"')
    project.run("lock", "recipe.toml")
