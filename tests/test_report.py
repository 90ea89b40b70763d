"""`--report` and `--latency`."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from support.calibration import one_step, two_layers, verdict
from support.graphs import case, normal
from support.judge import run
from support.models import files

RECIPE = """
    vars.limit = 0.9
    models.model = "model.onnx"
    [steps]
    q4 = { op = "nbits", output = "q4.onnx", verify = { data = "held_out.npz", labels = "y", min_cosine = "{limit}" } }
    half = { op = "fp16", keep_io_types = false, output = "half.onnx", verify.data = "held_out.npz" }
    plain = { op = "copy", output = "plain.onnx" }
"""
ALL = ["--report", "r.json", "--report", "card/r.md", "--report", "r.html"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.source = [], [], path.read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def markdown_rows(path):
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if line.startswith("|")]
    titles, _, *rows = ([cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines)
    return {row[0]: dict(zip(titles, row, strict=True)) for row in rows}


@pytest.fixture
def variants(project):
    model, samples = two_layers(project)
    np.savez(project.folder / "held_out.npz", x=samples, y=run(model, {"x": samples})[0].argmax(axis=1))
    project.recipe(RECIPE)
    return project


def test_every_format_has_the_same_figures(variants):
    terminal = variants.run("recipe.toml", *ALL).stdout
    steps = {step["step"]: step for step in json.loads((variants.folder / "r.json").read_text())["steps"]}
    rows, page = markdown_rows(variants.folder / "card/r.md"), Page(variants.folder / "r.html")
    measured, q4 = steps["q4"]["verify"], rows["q4.onnx"]
    assert q4["cosine"] == f"{measured['outputs'][0]['cosine']:.6f}"
    assert float(q4["max diff"]) == pytest.approx(measured["outputs"][0]["max_abs_diff"], rel=0.01)
    assert q4["accuracy"] == f"100.0% → {measured['accuracy_after']:.1%}"
    sizes = [path.stat().st_size for path in (variants.out / "q4.onnx", variants.folder / "model.onnx")]
    assert q4["of fp32"] == f"{sizes[0] / sizes[1]:.1%}"
    assert (q4["gate"], q4["inputs"], rows["half.onnx"]["outputs"]) == ("passed", "float32", "float16")
    assert rows["plain.onnx"]["cosine"] == "" and "latency" not in q4
    for title in ("size", "of fp32", "cosine", "max diff", "accuracy"):
        assert q4[title] in page.texts and q4[title] in terminal


def test_a_gate_that_measured_does_not_say_that_it_only_loaded(variants):
    variants.build(*ALL)
    assert markdown_rows(variants.folder / "card/r.md")["half.onnx"]["gate"] != "loads"


def test_the_page_plots_size_against_error_and_needs_no_other_file(variants):
    variants.build(*ALL)
    page = Page(variants.folder / "r.html")
    q4, half = ((float(circle["cx"]), float(circle["cy"])) for circle in page.all("circle"))
    assert q4[0] < half[0] and q4[1] < half[1]
    assert not {name for _, attributes in page.tags for name in attributes} & {"src", "href", "xlink:href", "data"}
    assert not re.search(r"url\(|@import|<script|<link", page.source)


def test_a_cached_build_writes_the_same_report(variants):
    variants.build(*ALL)
    first = {name: (variants.folder / name).read_bytes() for name in ("card/r.md", "r.html")}
    for name in first:
        (variants.folder / name).unlink()
    assert "measuring" not in variants.build(*ALL).stderr
    assert {name: (variants.folder / name).read_bytes() for name in first} == first


@pytest.mark.parametrize("flags", [[], ["-k"]])
def test_a_failed_gate_is_reported(variants, flags):
    variants.build(*ALL, *flags, "--set", "limit=0.99999", status=1)
    assert markdown_rows(variants.folder / "card/r.md")["model:q4"]["gate"] == "failed"
    assert "0.99999" in Page(variants.folder / "r.html").texts
    assert json.loads((variants.folder / "r.json").read_text())["errors"]


def test_names_with_markup_stay_text(project):
    tensor, file = "<img src=x>&amp;</td>", "a_[b](c)&lt;`d`.onnx"
    project.save(case(f'"{tensor}" = MatMul(x, w)', f'(M x) => (M "{tensor}")').model)
    np.savez(project.folder / "data.npz", x=normal(2, 8, 64))
    one_step(project, op="nbits", output=file, verify={"data": "data.npz", "min_cosine": 0.5}).rename(
        project.folder / "<b>.toml"
    )
    project.build(*ALL, recipe="<b>.toml")
    page = Page(project.folder / "r.html")
    assert not page.all("img") and not page.all("b")
    assert (page.texts.count(tensor), page.texts.count(file), page.texts.count("<b>")) == (3, 3, 1)
    assert list(markdown_rows(project.folder / "card/r.md")) == [r"a\_\[b\](c)&amp;lt;\`d\`.onnx"]


def test_latency_is_measured_on_request(variants):
    steps = variants.build("--latency", *ALL).report["steps"]
    assert [step["latency"].keys() for step in steps] == [
        {"source_ms", "ms", "ratio", "ratio_low", "ratio_high", "rounds"}
    ] * 3
    assert all(
        "\N{MULTIPLICATION SIGN} (" in row["latency"] for row in markdown_rows(variants.folder / "card/r.md").values()
    )
    assert not any("latency" in step for step in variants.build().report["steps"])


def test_latency_without_samples_warns(project):
    two_layers(project)
    one_step(project, op="nbits", verify=True)
    build = project.build("--latency")
    assert "no sample data" in build.stderr and verdict(build)["passed"]


def test_an_unknown_format_is_refused_and_a_dry_run_writes_no_report(variants):
    before = files(variants.folder)
    assert ".html" in variants.run("recipe.toml", "--report", "r.pdf", status=2).stderr
    variants.build("--dry-run", *ALL)
    assert files(variants.folder) == before
