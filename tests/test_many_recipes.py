"""Several recipes as one graph, and many models from one glob."""

import json
import sys

import pytest

from support.git import Repository, include
from support.models import RECIPE, differing, files, layers

COPY = 'steps.copy = { op = "copy", output = "{model}.onnx" }\n'
HALF = 'models.model = "../model.onnx"\nsteps.half = { op = "fp16", output = "half.onnx" }\n'
ALL = ["model.int8.onnx", "model.q4.onnx", "model.q4f16.onnx"]
BOTH = [f"a/{name}" for name in ALL] + ["b/half.onnx"]


@pytest.fixture
def two(project):
    project.save(layers())
    project.write("recipes/a.toml", RECIPE.replace('"model.onnx"', '"../model.onnx"'))
    project.write("recipes/b.toml", HALF)
    return project


def written(project, folder="out"):
    return list(files(project.folder / folder))


def built(build):
    return sorted(step["step"] for step in build.report["steps"] if step["status"] == "built")


@pytest.mark.parametrize(
    "arguments", [["recipes"], ["recipes/a.toml", "recipes/b.toml"], ["./recipes/b.toml", "recipes/"]]
)
def test_each_recipe_gets_what_it_would_alone(two, arguments):
    two.run(*arguments)
    assert written(two) == BOTH
    for name in "ab":
        two.run(f"recipes/{name}.toml", "--cache=other", f"--out=alone/{name}")
    assert differing(files(two.folder / "out"), files(two.folder / "alone")) == []


def test_folder_passes_over_parts_and_other_files(two):
    for name in ["_draft.toml", ".hidden.toml", "pyproject.toml", "notes.txt", "deeper/c.toml"]:
        two.write(f"recipes/{name}", "not a recipe")
    two.write("recipes/part.toml", COPY)
    two.run("recipes", "--out=dist")
    assert written(two, "dist") == BOTH


def test_folder_of_one_recipe_still_has_a_folder_for_it(two):
    (two.folder / "recipes/a.toml").unlink()
    two.run("recipes", "--out=dist")
    assert written(two, "dist") == ["b/half.onnx"]
    (two.folder / "recipes/b.toml").unlink()
    assert "has no recipe" in two.run("recipes", status=2).stderr


@pytest.mark.parametrize("jobs", ["-j1", "-j4"])
def test_common_steps_run_once(project, jobs):
    project.save(layers())
    trace = project.folder / "trace"
    code = "import shutil, sys; shutil.copy(*sys.argv[1:3]); open(sys.argv[3], 'a').write(sys.argv[1] + ' ')"

    def run(*names):
        return json.dumps([sys.executable, "-S", "-c", code, *names, str(trace)])

    for name in "abcd":
        text = f"""
            models.model = "step://export/model.onnx"
            steps.same = {{ op = "command", run = {run("input.onnx", "output.onnx")} }}
            steps.q4 = {{ op = "nbits", from = "same", output = "{name}.onnx" }}
            [steps.export]
            op = "command"
            run = {run("source", "model.onnx")}
            inputs.source = "../model.onnx"
            outputs = ["model.onnx"]
        """
        project.write(f"recipes/{name}.toml", text)
    for options in [[], ["-B"]]:
        assert built(project.build(jobs, *options, recipe="recipes")) == ["export", "q4", "same"]
    assert trace.read_text().split() == ["source", "input.onnx"] * 2
    assert written(project) == [f"{name}/{name}.onnx" for name in "abcd"]


def test_the_exports_of_two_recipes_run_at_the_same_time(project):
    # Each says that it has started, and fails unless the other does so too.
    meet = 'touch "$1"; for _ in $(seq 600); do test -e "$2" && exec touch result; sleep 0.05; done; exit 1'
    for name, other in ["ab", "ba"]:
        run = json.dumps(["sh", "-c", meet, "sh", str(project.folder / name), str(project.folder / other)])
        export = f'steps.export = {{ op = "command", run = {run}, outputs = ["result"] }}'
        project.write(f"recipes/{name}.toml", f'files.result = "step://export/result"\n{export}')
    assert built(project.build("-j2", recipe="recipes")) == ["export", "export"]


def test_output_cannot_overwrite_the_data_file_of_another_recipes_model(two):
    two.save(layers(1), "out/b/theirs.onnx", save_as_external_data=True, location="half.onnx")
    two.write("recipes/c.toml", 'models.model = "../out/b/theirs.onnx"\n' + COPY)
    before = files(two.folder / "out")
    assert "would overwrite the source" in two.run("recipes", "-k", status=2).stderr
    assert differing(files(two.folder / "out"), before) == []


def test_targets_apply_to_the_recipes_that_have_them(two):
    two.run("recipes", "half")
    assert written(two) == ["b/half.onnx"]
    two.run("recipes/a.toml", "model:q4", "recipes/b.toml")
    assert written(two) == ["a/model.q4.onnx", "b/half.onnx"]
    assert "did you mean `half`" in two.run("recipes", "q4", "halff", status=2).stderr


def test_target_named_like_a_folder(two):
    (two.folder / "half").mkdir()
    for first in ["recipes/b.toml", "recipes"]:
        two.run(first, "half")
        assert written(two) == ["b/half.onnx"]


def test_set_applies_to_the_recipes_that_have_the_variable(two):
    two.run("recipes")
    assert built(two.build("--set=block_size=64", recipe="recipes")) == ["q4", "q4f16"]
    assert "block_sise" in two.run("recipes", "--set=block_sise=64", status=2).stderr


@pytest.mark.parametrize("name", ["b.toml", "B.toml"])
def test_equal_stems_are_refused(two, name):
    two.write(f"more/{name}", HALF)
    assert "would share an output folder" in two.run("recipes", "more", status=2).stderr
    assert written(two) == []


def test_output_cannot_overwrite_another_recipes_source(two):
    source = two.save(layers(1), "out/b/half.onnx")
    before = source.read_bytes()
    two.write("recipes/c.toml", 'models.model = "../out/b/half.onnx"\n' + COPY)
    assert "half.onnx" in two.run("recipes", status=2).stderr
    assert source.read_bytes() == before


@pytest.mark.parametrize(("fault", "status"), [("source", 2), ("step", 1)])
def test_one_recipes_failure(two, fault, status):
    change = {"source": ("../model", "../absent"), "step": ('"fp16"', '"fp16", only = ["absent"]')}[fault]
    two.write("recipes/0.toml", HALF.replace(*change))
    assert "absent" in two.run("recipes", "-j1", status=status).stderr
    assert written(two) == []
    assert len(two.build("-k", recipe="recipes", status=status).report["errors"]) == 1
    assert written(two) == BOTH


def test_reports_tell_the_recipes_apart(two):
    two.write("recipes/c.toml", HALF)
    report = two.build("--report=report.md", "--report=report.json", recipe="recipes").report
    assert sorted(output["path"] for output in report["outputs"]) == [f"out/{name}" for name in [*BOTH, "c/half.onnx"]]
    assert sorted(step["recipe"] for step in report["steps"] if step["step"] == "half") == ["b", "c"]
    assert json.loads((two.folder / "report.json").read_text())["steps"] == report["steps"]
    text = (two.folder / "report.md").read_text()
    assert "b/half.onnx" in text and "c/half.onnx" in text


def test_each_recipe_has_its_own_lock_and_manifest(two):
    Repository(two).release("one")
    two.write("recipes/c.toml", include("../shared") + HALF)
    two.run("lock", "recipes")
    assert [path.name for path in two.folder.glob("recipes/*.lock")] == ["c.lock"]
    two.run("recipes", "--locked", "--manifest")
    counts = [json.loads(two.run("check", f"out/{name}", "--strict", "--json").stdout)["files"] for name in "abc"]
    assert counts == [3, 1, 2]


def globbed(project, key, pattern, paths, folder="."):
    for seed, path in enumerate(paths):
        project.save(layers(seed, 1), f"{folder}/{path}")
    return project.write(f"{folder}/recipe.toml", f'models."{key}" = "{pattern}"\n' + COPY).relative_to(project.folder)


@pytest.mark.parametrize(
    ("key", "pattern", "paths", "names"),
    [
        ("*", "*.onnx", ["a.onnx", "b c.onnx", "[d].onnx", ".hidden.onnx", "e.onnx/f.onnx"], ["[d]", "a", "b c"]),
        ("*", "exports/*/model.onnx", ["exports/a/model.onnx", "exports/b/other.onnx"], ["a"]),
        ("asr-*", "./x/./v?.onnx", ["x/v1.onnx", "x/v22.onnx"], ["asr-v1"]),
        ("*", "x/../y/[ab].onnx", ["x/a.onnx", "y/b.onnx", "y/c.onnx"], ["b"]),
        ("*", "../*.onnx", ["../a.onnx"], ["a"]),
        ("*", "*/*.onnx", ["a/x.onnx", "b/x.onnx"], ["a-x", "b-x"]),
        ("*", "*/onnx/*.onnx", ["a/onnx/x.onnx"], ["a-x"]),
        ("*", "x/**/model.onnx", ["x/a/model.onnx", "x/b/c/model.onnx"], ["a", "b-c"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_glob_names(project, key, pattern, paths, names):
    project.build(recipe=globbed(project, key, pattern, paths, "my [old] models/here"))
    assert list(files(project.out)) == [f"{name}.onnx" for name in names]


@pytest.mark.parametrize("start", ["", "./", "x/../", "{folder}/"])
def test_glob_however_the_recipe_is_named(project, start):
    globbed(project, "*", "./*/model.onnx", ["x/model.onnx"])
    assert project.build(recipe=start.format(folder=project.folder) + "recipe.toml").built == {"x:copy"}


def test_glob_from_set_and_a_new_match(project):
    project.save(layers(0, 1), "x/a.onnx")
    project.write("recipes/r.toml", 'vars.source = "."\nmodels."*" = "{source}/*.onnx"\n' + COPY)
    assert project.build("--set=source=x/", recipe="recipes/r.toml").built == {"a:copy"}
    project.save(layers(1, 1), "x/b.onnx")
    assert project.build("--set=source=x", recipe="recipes/r.toml").built == {"b:copy"}


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ('"*" = "absent/*.onnx"', "no file matches"),
        ('"*" = "x/a.onnx"', "needs a glob"),
        ('"*" = "x/[.onnx"', "bad glob"),
        ('"*" = "step://export/*.onnx"', "only folders on disk"),
        ('"*" = "x/*.onnx", a = "y/a.onnx"', "would both be the model `a`"),
        ('"*" = "x/*.onnx", "**" = "y/*.onnx", aa = "y/a.onnx"', "would both be the model `aa`"),
    ],
)
def test_bad_glob(project, models, message):
    for folder in "xy":
        project.save(layers(count=1), f"{folder}/a.onnx")
    project.recipe(f"models = {{ {models} }}\n" + COPY)
    assert message in project.build(status=2).stderr
