"""What helps in an editor or a shell: the schema, completions, help, colours and pipes."""

import json
import os
import pty
import re
import subprocess
import tomllib
from contextlib import suppress

import pytest
from jsonschema import Draft7Validator

from support.models import RECIPE, layers
from support.project import QBUILD, ROOT
from test_docs import BLOCKS

SHIPPED = [path for folder in ("recipes", "examples") for path in sorted((ROOT / folder).rglob("*.toml"))]
RECIPES = BLOCKS | {str(path.relative_to(ROOT)): path.read_text() for path in SHIPPED}
MODEL = 'models.model = "model.onnx"\n'


@pytest.fixture(scope="module")
def validator():
    return Draft7Validator(json.loads(subprocess.check_output([QBUILD, "schema"])))


@pytest.fixture
def project(project):
    project.recipe(RECIPE)
    project.save(layers())
    return project


def complaints(validator, text):
    return [error.message for error in validator.iter_errors(tomllib.loads(text))]


def verdict(project, text):
    """qbuild looks targets up once it has checked the whole recipe."""
    project.recipe(text)
    return "unknown target `absent`" in project.run("recipe.toml", "absent", status=2).stderr


def test_schema_is_draft_7_and_its_references_resolve(validator):
    schema = validator.schema
    Draft7Validator.check_schema(schema)
    assert schema["$schema"] == "http://json-schema.org/draft-07/schema#"
    references = set(re.findall(r'"\$ref": "(.*?)"', json.dumps(schema)))
    conditional = {f"#/properties/{name}" for name in ("models", "files", "steps", "publish")}
    assert references == conditional | {f"#/definitions/{name}" for name in schema["definitions"]}


@pytest.mark.parametrize("name", RECIPES)
def test_shipped_recipe(validator, name):
    assert complaints(validator, RECIPES[name]) == []


@pytest.mark.parametrize("companion", ["notes.txt", "config.json", "tokens.txt"])
def test_what_init_writes(project, validator, companion):
    project.write(companion, "{}")
    assert complaints(validator, project.run("init", ".", "-o", "-").stdout) == []


@pytest.mark.parametrize(
    "text",
    [
        "step.a = { op = 'copy' }",
        "version = 2",
        "include = 'std:sherpa'",
        "publish.checksum = 'SUMS'",
        "publish.consumer = 'sherpa'",
        "steps.a = { op = 'nbit' }",
        "steps.a = { op = 'nbits', blocksize = 32 }",
        "steps.a = { op = 'nbits', per_channel = true }",
        "steps.a = { op = 'nbits', block_size = 'large' }",
        "steps.a = { op = 'nbits', method = 'minmax' }",
        "steps.a = { op = 'nbits', exclude = 'layer0' }",
        "steps.a = { op = 'nbits', for.model.per_channel = true }",
        "steps.a = { op = 'bnb4', quant_type = 'int4' }",
        "steps.a = { op = 'int8-dynamic', weight_type = 'int4' }",
        "steps.a = { op = 'copy', external_data = 'yes' }",
        "steps.a = { op = 'fp16', verify = { data = 'a.npz', min_cos = 0.9 } }",
        "include = ['std:onnx-community']\nsteps.q4.blocksize = 64",
    ],
)
def test_mistake_is_marked_as_qbuild_refuses_it(project, validator, text):
    text = f"{MODEL}steps.fine = {{ op = 'copy', output = 'a.onnx' }}\n{text}"
    assert complaints(validator, text) and not verdict(project, text)


@pytest.mark.parametrize(
    ("variable", "keys"),
    [
        ("64", "op = 'nbits', block_size = '{v}'"),
        ("64", "op = 'nbits', for.model.block_size = '{v}'"),
        ("false", "op = 'nbits', symmetric = '{v}', external_data = '{v}'"),
        ("['MatMul']", "op = 'nbits', ops = '{v}'"),
        ("'MatMul'", "op = 'nbits', ops = ['{v}']"),
        ("'nbits'", "op = '{v}', block_size = 64"),
        ("'int8'", "op = 'int8-dynamic', weight_type = 'u{v}'"),
        ("['model']", "op = 'copy', models = '{v}'"),
        ("{ a = 'b' }", "op = 'metadata', set = '{v}'"),
        ("1", "op = 'metadata', set = { a = '{v}', b = 2, c = true }"),
        ("0.9", "op = 'fp16', verify = { data = 'a.npz', min_cosine = '{v}' }"),
        ("{ data = 'a.npz', min_cosine = 0.9 }", "op = 'fp16', verify = '{v}'"),
        ("{ x = 'y' }", "op = 'int8-static', calibration = { file = 'a.npz', inputs = '{v}' }"),
        ("{ x = 'input_ids' }", "op = 'int8-static', calibration = { text = 'a', tokenizer = 'b', inputs = '{v}' }"),
    ],
)
def test_variable_stands_for_any_type(project, validator, variable, keys):
    text = f"{MODEL}vars.v = {variable}\nsteps.a = {{ {keys}, output = 'a.onnx' }}"
    assert verdict(project, text), "qbuild refuses it"
    assert complaints(validator, text) == []


@pytest.mark.parametrize("keys", ["for = '{all}'", "for.model = '{one}'", "for.model = 'text'"])
def test_schema_and_qbuild_agree_on_a_variable_for_a_model(project, validator, keys):
    variables = "vars.one.block_size = 64\nvars.all.model = '{one}'\n"
    text = f"{MODEL}{variables}steps.a = {{ op = 'nbits', {keys}, output = 'a.onnx' }}"
    assert verdict(project, text) == (complaints(validator, text) == [])


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "elvish", "powershell"])
def test_completions_know_commands_and_flags(project, shell):
    script = project.run("completions", shell).stdout
    assert all(word in script for word in ("inspect", "depfile-target", "max-size"))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("--dry", "--dry-run"), ("recipe.toml --wat", "--watch"), ("insp", "inspect"), ("graph --format m", "mermaid")],
)
def test_bash_completes(project, typed, offered):
    script = project.run("completions", "bash").stdout
    script += f"""
    COMP_WORDS=(qbuild {typed}); COMP_CWORD={len(typed.split())}
    _qbuild qbuild "${{COMP_WORDS[COMP_CWORD]}}" "${{COMP_WORDS[COMP_CWORD-1]}}"; echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash"], input=script, text=True).split() == [offered]


def test_every_command_has_an_example(project):
    listing = project.run("--help").stdout.split("Commands:\n")[1].split("\n\n")[0]
    names = set(re.findall(r"^  (\w+)", listing, re.MULTILINE)) - {"help"}
    assert names >= {"init", "inspect", "graph", "schema", "completions"}
    for name in names:
        assert re.search(rf"Examples?:\n.*qbuild {name}", project.run(name, "--help").stdout, re.DOTALL), name


def on_terminal(project, arguments, **variables):
    ours, theirs = pty.openpty()
    environment = {name: text for name, text in project.env.items() if "COLOR" not in name}
    environment |= {"TERM": "xterm"} | variables
    process = subprocess.Popen([QBUILD, *arguments], cwd=project.folder, env=environment, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    process.wait()
    return shown


@pytest.mark.parametrize("line", ["graph recipe.toml", "inspect model.onnx", "init absent", "recipe.toml", "--help"])
def test_no_color(project, line):
    colour = re.compile(rb"\x1b\[[\d;]*m")
    assert colour.search(on_terminal(project, line.split()))
    assert not colour.search(on_terminal(project, line.split(), NO_COLOR="1"))


@pytest.mark.parametrize(
    "line",
    ["schema", "completions bash", "graph recipe.toml", "inspect model.onnx", "init model.onnx -o -"],
)
def test_closed_pipe_is_no_error(project, line):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [QBUILD, *line.split()]
        done = subprocess.run(command, cwd=project.folder, env=project.env, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.linux
def test_full_disk_is_an_error():
    with open("/dev/full", "wb") as full:
        done = subprocess.run([QBUILD, "schema"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and "No space left" in done.stderr
