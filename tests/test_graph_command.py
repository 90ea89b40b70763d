"""`qbuild graph`, in its three formats."""

import html
import json
import re

import pytest

from support.models import RECIPE, files, layers

EXPORT = """
models.model = "step://export/model.onnx"
steps.q4 = { op = "nbits", output = "q4.onnx" }

[steps.export]
op = "command"
run = ["cp", "checkpoint", "model.onnx"]
inputs = { checkpoint = "model.onnx" }
outputs = ["model.onnx"]
"""
FORMATS = ["mermaid", "dot"]


@pytest.fixture
def project(project):
    project.recipe(RECIPE)
    project.save(layers())
    return project


def tree(project, *arguments):
    return project.run("graph", "recipe.toml", *arguments).stdout.splitlines()


def drawn(project, form):
    """Each node's further lines by its first, and the edges, as the format's own reader would see them."""
    text = project.run("graph", "recipe.toml", "--format", form).stdout
    if form == "mermaid":
        assert text.startswith("flowchart")
        found = re.findall(r'^ +(n\d+)\["((?:[^"<>`]|<br>)*)"\]$', text, re.MULTILINE)
        labels = {node: html.unescape(label.replace("<br>", "\n").replace("#", "&#")) for node, label in found}
    else:
        assert text.startswith("digraph {") and text.endswith("}\n")
        found = re.findall(r'^ +(n\d+) \[label=("(?:[^"\\]|\\.)*"), fillcolor="#\w+"\]$', text, re.MULTILINE)
        labels = {node: html.unescape(json.loads(label)) for node, label in found}
    lines = {node: label.split("\n") for node, label in labels.items()}
    edges = {(lines[start][0], lines[end][0]) for start, end in re.findall(r"(n\d+) -?-> (n\d+)", text)}
    return {title: rest for title, *rest in lines.values()}, edges


def test_tree_shows_what_is_cached(project):
    project.build("q4")
    assert tree(project) == [
        "model  model.onnx",
        "├── q4  nbits → model.q4.onnx  [cached]",
        "│   └── q4f16  fp16 → model.q4f16.onnx  [to build]",
        "└── quantized  int8-dynamic  [to build]",
        "    └── int8  metadata → model.int8.onnx  [to build]",
    ]


def test_state_foretells_the_next_build(project):
    project.build()
    stale = {f"model:{line.split()[1]}" for line in tree(project, "--set=author=you") if "[to build]" in line}
    assert stale == project.build("--set=author=you").built == {"model:int8"}
    assert "[cached]" not in "".join(tree(project, "--cache", "other"))


@pytest.mark.parametrize("form", FORMATS)
def test_drawing(project, form):
    project.build("q4")
    nodes, edges = drawn(project, form)
    assert edges == {("model", "q4"), ("q4", "q4f16"), ("model", "quantized"), ("quantized", "int8")}
    assert (nodes["q4"], nodes["quantized"]) == (["nbits → model.q4.onnx", "cached"], ["int8-dynamic", "to build"])


def test_targets(project):
    project.recipe(RECIPE.replace("[models]", '[models]\nother = "absent.onnx"'))
    assert [line.strip("└─ ").split()[0] for line in tree(project, "model:q4f16")] == ["model", "q4", "q4f16"]
    assert "unknown target `int9`" in project.run("graph", "recipe.toml", "int9", status=2).stderr


def test_export_comes_first_and_does_not_run(project):
    project.recipe(EXPORT)
    nodes, edges = drawn(project, "dot")
    assert edges == {("export", "model"), ("model", "q4")} and nodes["export"] == ["command", "to build"]
    assert project.build().built == {":export", "model:q4"}
    assert tree(project) == [
        "export  command  [cached]",
        "└── model  step://export/model.onnx",
        "    └── q4  nbits → q4.onnx  [cached]",
    ]


@pytest.mark.parametrize("form", FORMATS)
def test_sample_data_and_results_that_commands_read_are_edges(project, form):
    project.write("held_out.npz", "Only hashed")
    project.recipe("""
        models.model = "model.onnx"
        files.pack = "step://pack/pack"
        steps.record = { op = "command", run = ["record"], outputs = ["samples.npz"] }
        steps.pack = { op = "command", run = ["pack"], inputs.m = "step://int8/model.onnx", outputs = ["pack"] }
        steps.int8 = { op = "int8-static", calibration = "step://record/samples.npz", verify.data = "held_out.npz" }
    """)
    _, edges = drawn(project, form)
    assert edges == {("model", "int8"), ("record", "int8"), ("held_out.npz", "int8"), ("int8", "pack")}
    assert "└── int8  int8-static, gated  (also reads record, held_out.npz)  [to build]" in tree(project)


@pytest.mark.parametrize("form", FORMATS)
def test_odd_names_stay_text(project, form):
    name = 'é "a"] --> <b>&amp;#35; `c` \\N'
    project.save(layers(), f"{name}.onnx")
    project.recipe(f"models.model = '{name}.onnx'\nsteps.end = {{ op = 'copy', output = 'end.onnx' }}")
    nodes, edges = drawn(project, form)
    assert (nodes["model"], edges) == ([f"{name}.onnx"], {("model", "end")})


def test_writes_nothing(project):
    tree(project)
    assert {path.name for path in project.folder.iterdir()} == {"model.onnx", "recipe.toml"}
    project.build("q4")
    before = files(project.folder)
    tree(project, "--set=block_size=64")
    assert files(project.folder) == before


def test_missing_source_is_an_error_and_the_steps_still_show(project):
    done = project.run("graph", "recipe.toml", "--set=source=absent.onnx", status=2)
    assert "absent.onnx" in done.stderr and done.stdout.count("[to build]") == 4
