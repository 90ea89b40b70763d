"""Variables, per-model keys, includes, and recipes as editors save them."""

import onnx
import pytest

from support.models import RECIPE, STEPS, files, layers

MODELS = '[models]\nmodel = "model.onnx"\n'


@pytest.fixture
def project(project):
    project.save(layers())
    project.save(layers(seed=1), "other.onnx")
    return project


def tagging(entries):
    return f'[steps.tag]\nop = "metadata"\noutput = "{{model}}.onnx"\nset = {{ {entries} }}\n'


def metadata(project, name="model.onnx"):
    return {entry.key: entry.value for entry in onnx.load(project.out / name).metadata_props}


def block_size(project, name):
    return onnx.helper.get_node_attr_value(onnx.load(project.out / name).graph.node[0], "block_size")


def test_variables_nest_and_braces_double(project):
    variables = '[vars]\nouter = "<{inner}>"\ninner = "{model}/{step}"\nsize = 3\n'
    project.recipe(variables + MODELS + tagging('a = "{outer}", b = "{{size}}", c = "{{{size}}}", d = "{size}x"'))
    project.build()
    assert metadata(project) == {"a": "<model/tag>", "b": "{size}", "c": "{3}", "d": "3x"}


def test_set_takes_the_type_of_the_default(project):
    variables = '[vars]\ntext = "a"\nflag = false\nratio = 1.5\nlist = []\ntable = { key = 1 }\nbraces = ""\n'
    names = ["text", "flag", "ratio", "list", "table", "braces"]
    project.recipe(variables + MODELS + tagging(", ".join(f'{name} = "{{{name}}}"' for name in names)))
    settings = ["text=1e3", "flag=true", "ratio=1e3", "list=[1, 'a']", "table.key=2", "braces={text}=}"]
    project.build(*(f"--set={setting}" for setting in settings))
    expected = ["1e3", "True", "1000.0", "[1, 'a']", "{'key': 2}", "{text}=}"]
    assert metadata(project) == dict(zip(names, expected, strict=True))


def test_last_set_wins(project):
    project.recipe(RECIPE)
    project.build("q4", "--set=block_size=16", "--set=block_size=64")
    assert block_size(project, "model.q4.onnx") == 64


def test_paths_start_at_the_recipe_or_after_set_at_the_working_directory(project):
    project.write("sub/recipe.toml", '[vars]\nfolder = "data"\n[files]\n"note" = "{folder}/note"\n')
    project.write("sub/data/note", "beside the recipe")
    project.write("data/note", "in the working directory")
    project.build(recipe="sub/recipe.toml")
    assert files(project.out) == {"note": b"beside the recipe"}
    project.build("--set=folder=data", recipe="sub/recipe.toml")
    assert files(project.out) == {"note": b"in the working directory"}


def test_keys_for_one_model_and_subsets_in_any_order(project):
    project.recipe("""
        [steps.half]
        op = "fp16"
        from = "small"
        output = "{model}.half.onnx"

        [steps.small]
        op = "nbits"
        block_size = 128
        models = ["other"]

        [steps.q4]
        op = "nbits"
        output = "{model}.onnx"
        for.other = { block_size = 64, output = "renamed.onnx" }

        [models]
        model = "model.onnx"
        other = "other.onnx"
    """)
    assert project.build().built == {"model:q4", "other:q4", "other:small", "other:half"}
    sizes = {name: block_size(project, name) for name in ("model.onnx", "renamed.onnx")}
    assert sizes == {"model.onnx": 32, "renamed.onnx": 64}


def test_includes_merge_key_by_key_and_later_files_win(project):
    project.write("shared/base.toml", tagging('a = "base", b = "base", c = "base"'))
    project.write("shared/more.toml", '[steps.tag.set]\nb = "more"\nc = "more"')
    project.recipe(f'include = ["shared/base.toml", "shared/more.toml"]\n{MODELS}[steps.tag]\nset.c = "own"')
    project.build()
    assert metadata(project) == {"a": "base", "b": "more", "c": "own"}


def test_paths_start_at_the_included_file_that_states_them(project):
    project.write("shared/base.toml", 'include = ["deep/more.toml"]\n[files]\nb = "note"\nc = "{folder}/note"')
    project.write("shared/deep/more.toml", '[files]\na = "note"')
    project.recipe('include = ["shared/base.toml"]\nvars.folder = "."')
    for folder in ("shared/deep", "shared", "."):
        project.write(f"{folder}/note", folder)
    project.build()
    assert files(project.out) == {"a": b"shared/deep", "b": b"shared", "c": b"."}


def test_file_included_twice_is_no_cycle(project):
    project.write("base.toml", MODELS + tagging("a = 1"))
    project.write("left.toml", 'include = ["base.toml"]')
    project.recipe('include = ["left.toml", "base.toml"]')
    assert project.build().built == {"model:tag"}


def test_built_in_recipe_can_be_overridden(project):
    project.recipe(f'include = ["std:onnx-community"]\n{MODELS}[steps.q4]\nblock_size = 64')
    project.build("q4")
    assert block_size(project, "onnx/model_q4.onnx") == 64


@pytest.mark.parametrize(("mark", "newline"), [("\ufeff", "\n"), ("", "\r\n"), ("\ufeff", "\r\n")])
def test_byte_order_mark_and_crlf_change_no_key(project, mark, newline):
    path = project.recipe(RECIPE.replace('author = "me"', 'author = """two\nlines"""'))
    project.build()
    path.write_text(mark + path.read_text(), encoding="utf-8", newline=newline)
    assert project.build().steps("cached") == STEPS


def test_spaces_and_accents_in_paths(project):
    project.save(layers(), "mes modèles/été 1.onnx", save_as_external_data=True, location="poids à part")
    project.write("mes modèles/ma recette é.toml", RECIPE.replace("model.onnx", "été 1.onnx").replace("{model}", "à b"))
    project.build("--set=external=true", "--cache", "le caché", recipe="mes modèles/ma recette é.toml")
    onnx.checker.check_model(project.folder / "out/ma recette é/à b.q4.onnx", full_check=True)
    assert "à b.q4.onnx_data" in files(project.folder / "out/ma recette é")
