"""Steps that run a program."""

import json
import shutil
import sys

import numpy as np
import pytest

from support.git import Repository, include
from support.models import EXTERNAL, WIDTH, blobs, differing, edit_in_place, files, layers

MODEL = 'models.model = "step://export/model.onnx"\nsteps.q4 = { op = "nbits", output = "q4.onnx" }\n'
EXPORT = "shutil.copytree('source', '.', dirs_exist_ok=True)"
SAME = "shutil.copy('input.onnx', 'output.onnx')"
RESULT = 'files.result = "step://make/result"\n'


def step(name, code, *arguments, **keys):
    run = [sys.executable, "-S", "-c", f"import os, shutil, sys; {code}", *arguments]
    keys = {"op": '"command"', "run": json.dumps(run).replace("{", "{{").replace("}", "}}")} | keys
    return f"[steps.{name}]\n" + "".join(f"{key} = {text}\n" for key, text in keys.items())


def make(value, *arguments, **keys):
    return step("make", f"open('result', 'w').write(repr({value}))", *arguments, outputs=["result"], **keys)


def export(code=EXPORT, outputs=("model.onnx",)):
    return step("export", code, inputs='{ source = "source" }', outputs=list(outputs))


def result(project):
    return (project.out / "result").read_text()


@pytest.fixture(autouse=True)
def source(project):
    project.save(layers(), "source/model.onnx", **EXTERNAL)
    project.write("source/config.json", "{}")


def test_export_gives_what_its_source_would_and_is_cached_by_content(project):
    project.build(recipe=project.write("direct.toml", MODEL.replace("step://export", "source")))
    project.recipe(MODEL + export())
    assert project.build().built == {":export"}
    assert differing(files(project.out), files(project.folder / "out/direct")) == []
    (project.folder / "source").rename(project.folder / "moved")
    project.write("moved/.hidden", "Left out")
    project.recipe(MODEL + export().replace('"source" }', '"moved" }'))
    assert project.build().built == set()
    project.write("moved/deep/new.txt", "New")
    assert project.build().built == {":export"}
    edit_in_place(project.folder / "moved/model.weights")
    assert project.build().built == project.build("-B").built == {":export", "model:q4"}


def test_command_for_each_model(project):
    project.save(layers(1), "other.onnx")
    models = 'models = { a = "source/model.onnx", b = "other.onnx" }\n'
    q4 = '[steps.q4]\nop = "nbits"\noutput = "{model}.onnx"\n'
    project.build(recipe=project.write("direct.toml", models + q4))
    project.recipe(models + step("same", SAME) + q4 + 'from = "same"\n' + step("last", SAME, **{"from": '"q4"'}))
    assert project.build("q4", "last").built >= {"a:same", "b:same", "a:last", "b:last"}
    assert differing(files(project.out), files(project.folder / "out/direct")) == []
    project.save(layers(2), "other.onnx")
    assert project.build().built == {"b:same", "b:q4"}


def test_commands_model_may_have_data_files(project):
    code = f"{EXPORT}; os.rename('model.onnx', 'output.onnx')"
    project.save(layers(1))
    swap = step("swap", code, inputs='{ source = "source" }', output='"model.onnx"')
    project.recipe('models.model = "model.onnx"\n' + swap)
    project.build()
    project.write("direct.toml", 'models.m = "source/model.onnx"\nsteps.c = { op = "copy", output = "model.onnx" }')
    project.build(recipe="direct.toml")
    assert differing(files(project.out), files(project.folder / "out/direct")) == []


def test_model_among_the_inputs_comes_with_its_data(project):
    size = "sum(map(os.path.getsize, set(os.listdir()) - {'result'}))"
    project.recipe(RESULT + make(size, inputs='{ "model.onnx" = "source/model.onnx" }'))
    project.build()
    assert int(result(project)) > 2 * 4 * WIDTH**2


def test_no_shell_and_an_empty_folder(project):
    arguments = ["$HOME", "*", "a b; c", "", "> d"]
    project.recipe(RESULT + make("(sys.argv[1:], os.listdir(), sys.stdin.read())", *arguments))
    project.build()
    assert result(project) == repr((arguments, ["result"], ""))


def test_program_among_the_inputs(project):
    project.write("tool.py", f"#!{sys.executable} -S\nopen('result', 'w').write('ran')").chmod(0o755)
    project.recipe(RESULT + step("make", "", run=["./tool"], inputs='{ tool = "tool.py" }', outputs=["result"]))
    project.build()
    assert result(project) == "ran"


def test_environment(project):
    seen = make("[os.environ.get(name) for name in 'ABCD']", env='{ A = "{a}" }', pass_env=["B", "D"])
    project.recipe('vars.a = "1"\n' + RESULT + seen)
    project.build(env={"A": "0", "B": "2", "C": "3"})
    assert result(project) == "['1', '2', None, None]"
    assert project.build(env={"B": "other"}).built == set()
    assert project.build("--set=a=other").built == {":make"}


def test_failure_shows_the_end_of_stderr_hides_secrets_and_caches_nothing(project):
    fail = "sys.stderr.write('noise\\n' * 50000); sys.exit(os.environ.get('TOKEN') and 'bad ' + os.environ['TOKEN'])"
    project.recipe(MODEL + export(f"{EXPORT}; {fail}") + 'pass_env = ["TOKEN"]')
    build = project.build(status=1, env={"TOKEN": "made-up-token"})
    assert build.steps("failed") == {":export"} and not project.out.exists()
    assert "bad ***" in build.stderr and len(build.stderr) < 50000 and "made-up-token" not in str(build)
    assert project.build().built == {":export", "model:q4"}
    assert files(project.cache / "v1/tmp") == {}


@pytest.mark.parametrize(
    ("recipe", "status", "message"),
    [
        (MODEL + export(outputs=["model.onnx", "*.txt"]), 1, "did not write `*.txt`"),
        (MODEL + export(outputs=["config.json"]), 2, "step://export/model.onnx does not exist"),
        (MODEL + export(f"{EXPORT}; os.remove('model.weights')"), 1, "model.weights"),
        (MODEL + export("open('model.onnx', 'w')"), 1, "cannot read its `model.onnx`"),
        (MODEL + export("os.kill(os.getpid(), 9)"), 1, "SIGKILL"),
        (MODEL + export(outputs=["../model.onnx"]), 2, "command's folder"),
        (MODEL + export().replace("[steps.export]", "[steps.exports]"), 2, "did you mean `exports`"),
        (MODEL.replace('"nbits"', '"nbits", from = "export"') + export(), 2, "no step starts from it"),
        (RESULT + make(0, run=["./absent"]), 1, "cannot run `./absent`"),
        (RESULT + make(0, run=[]), 2, "expected the program"),
        (RESULT + make(0, inputs='{ a = "absent" }'), 2, "absent does not exist"),
        (RESULT + make(0, inputs='{ "../a" = "source" }'), 2, "command's folder"),
        (RESULT + make(0, inputs='{ a = "source", "a/b" = "source" }'), 2, "would overwrite"),
        (RESULT + make(0, inputs='{ a = "step://make/result" }'), 2, "cycle: make -> make"),
        ('models.m = "source/model.onnx"\n' + step("s", "", output='"a.onnx"'), 1, "did not write `output.onnx`"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_mistake(project, recipe, status, message):
    project.recipe(recipe)
    assert message in project.build(status=status).stderr
    assert files(project.out) == {}


def test_outputs_serve_as_companions_samples_and_inputs(project):
    (project.folder / "source/samples").mkdir()
    np.savez(project.folder / "source/samples/0.npz", x=np.linspace(-1, 1, WIDTH, dtype=np.float32)[None])
    static = 'steps.int8 = { op = "int8-static", calibration = "step://export/samples", output = "int8.onnx" }\n'
    inputs = '{ in = "step://export/samples", "m.onnx" = "step://export/model.onnx" }'
    reader = make(f"(os.listdir('in'), os.path.getsize('m.onnx') > {8 * WIDTH**2})", inputs=inputs)
    head = 'publish.companions = ["config.json", "absent.json"]\n' + MODEL + RESULT + static
    project.recipe(head + reader + export(outputs=["model.onnx", "*.json", "samples"]))
    assert project.build().built == {":export", ":make", "model:q4", "model:int8"}
    assert list(files(project.out)) == ["config.json", "int8.onnx", "q4.onnx", "result"]
    assert result(project) == "(['0.npz'], True)"
    assert project.build().built == set()


def test_runs_only_when_needed_and_never_in_a_dry_run(project):
    trace = project.folder / "trace"
    project.recipe(MODEL + export(f"{EXPORT}; open({str(trace)!r}, 'a').write('ran')") + make(0))
    assert project.build("-n").steps("skipped") == {":export", "model:q4"}
    assert project.build("make").built == {":make"}
    assert not trace.exists()
    assert project.build("export").built == {":export"}
    dry = project.build("-n")
    assert (dry.steps("cached"), dry.steps("skipped")) == ({":export"}, {"model:q4"})
    assert project.build().built == {"model:q4"} and trace.read_text() == "ran"


def test_keep_going_builds_what_does_not_need_the_export(project):
    project.recipe('models.b = "source/model.onnx"\n' + MODEL.replace("q4.onnx", "{model}.onnx") + export("1 / 0"))
    assert project.build(status=1).built == set()
    build = project.build("-k", status=1)
    assert (build.built, build.steps("failed"), len(build.report["errors"])) == ({"b:q4"}, {":export"}, 1)
    assert list(files(project.out)) == ["b.onnx"]


def test_program_that_edits_its_inputs_changes_no_source_or_result(project):
    before = files(project.folder / "source")
    inputs = '{ a = "source/config.json", b = "step://export/config.json", c = "source" }'
    vandal = make("[open(name, 'w').write('edited') for name in ['a', 'b', 'c/model.weights']]", inputs=inputs)
    project.recipe(RESULT + 'files.config = "step://export/config.json"\n' + vandal + export(outputs=["*.json"]))
    project.build()
    assert files(project.folder / "source") == before and (project.out / "config").read_text() == "{}"
    project.run("cache", "verify")


@pytest.mark.parametrize("loss", ["damaged", "deleted", "collected"])
def test_lost_blobs_rerun_the_command(project, loss):
    project.recipe('files.config = "step://export/config.json"\n' + MODEL + export(outputs=["*.onnx", "*.json"]))
    project.build()
    before = files(project.out)
    project.run("cache", "gc")
    shutil.rmtree(project.out)
    assert project.build().built == set()
    for blob in blobs(project) if loss != "collected" else []:
        size = blob.stat().st_size
        blob.unlink()
        if loss == "damaged":
            blob.write_bytes(bytes(size))
    if loss == "collected":
        project.run("cache", "gc", "--max-size=0")
    shutil.rmtree(project.out)
    assert ":export" in project.build().built
    assert differing(files(project.out), before) == []


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (make(0), ""),
        ('include = ["part.toml"]', ""),
        ('steps.make.env.A = "1"', make(0)),
        ('steps.make.pass_env = ["A"]', make(0)),
        ('steps.make.inputs.a = "part.toml"', make(0)),
        ('vars.a = "1"', make(0, env='{ A = "{a}" }')),
        ('vars.a = "1"', 'vars.b = "x{a}"\n' + make(0, env='{ A = "{b}" }')),
        (step("same", SAME, output='"result"'), None),
    ],
    ids=["whole", "nested", "env", "pass_env", "inputs", "variable", "indirect", "each model"],
)
def test_command_from_git_needs_consent(project, theirs, ours):
    Repository(project).commit({"base.toml": theirs, "part.toml": make(0)}, "v1")
    project.recipe(include() + ('models.m = "source/model.onnx"' if ours is None else RESULT + ours))
    stderr = project.build(status=2, env={"QBUILD_ALLOW_COMMANDS": "0"}).stderr
    assert "--allow-commands" in stderr and "shared@v1" in stderr and sys.executable in stderr
    assert len(project.build("--allow-commands").built) == 1
    assert project.build().built == set()
    project.build("-B", status=2)
    assert len(project.build("-B", env={"QBUILD_ALLOW_COMMANDS": "1"}).built) == 1


def test_own_command_needs_no_consent(project):
    Repository(project).commit({"base.toml": 'vars = { a = "1", b = "2", unused = "3" }'}, "v1")
    project.recipe(include() + 'vars.a = "own"\n' + RESULT + make(0, env='{ A = "{a}{b}" }'))
    assert project.build("--set=b=given").built == {":make"}


def test_a_model_name_from_git_needs_consent_where_the_command_has_it(project):
    repository = Repository(project)
    project.save(layers(), "shared/theirs.onnx")
    repository.commit({"base.toml": 'models.theirs = "theirs.onnx"'}, "v1")
    project.recipe(include() + step("own", SAME, output='"{model}.onnx"'))
    assert project.build().built == {"theirs:own"}
    project.recipe(include() + step("own", SAME, output='"{model}.onnx"', env='{ NAME = "{model}" }'))
    assert "--allow-commands" in project.build(status=2).stderr


def test_a_data_file_travels_only_inside_its_model(project):
    names = step("make", "open('result', 'w').write(repr(os.listdir('in')))", outputs=["result"])
    names += 'inputs.in = "step://export/source"\n'
    project.recipe(RESULT + export("pass", outputs=["source"]) + names)
    project.build()
    assert "model.onnx" in result(project) and "model.weights" not in result(project)


def test_secrets_of_several_lines_are_hidden(project):
    project.recipe(RESULT + step("make", "sys.exit(os.environ['KEY'])", outputs=["result"], pass_env=["KEY"]))
    stderr = project.build(status=1, env={"KEY": "first-secret-line\nsecond-secret-line\n"}).stderr
    assert "***" in stderr and "secret-line" not in stderr


def test_an_explanation_does_not_show_a_variable(project):
    for token in ("old-token", "new-token"):
        project.recipe(RESULT + make(0, env=f'{{ TOKEN = "{token}" }}'))
        stderr = project.build("--explain").stderr
    assert "env.TOKEN changed" in stderr and "-token" not in stderr


def test_an_input_folder_may_hold_the_outputs_and_the_cache(project):
    project.recipe(RESULT + make(0, inputs='{ all = "." }'))
    assert project.build().built == {":make"}
    assert project.build().built == set()


def test_a_target_does_not_overwrite_the_input_of_another_step(project):
    kept = project.write("folder/q4.onnx", "An input")
    steps = MODEL.replace("step://export", "source") + make(0, inputs='{ other = "folder/q4.onnx" }')
    project.recipe(steps)
    assert "would overwrite the source" in project.build("q4", "-o", "folder", status=2).stderr
    assert kept.read_text() == "An input"
