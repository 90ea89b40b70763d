"""The module `qbuild_onnx`, on the real binary. scripts/test-packages tries it as it is installed."""

import io
import os
import pickle
import pty
import select
import signal
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import qbuild_onnx
from support.calibration import save_feeds
from support.judge import assert_close, run
from support.models import RECIPE, STEPS, clean_build, differing, files, layers, model_of, value, weight
from support.project import QBUILD, ROOT

pytestmark = pytest.mark.filterwarnings("error::qbuild_onnx.QbuildWarning")
ROWS = np.random.default_rng(0).normal(size=(24, 128)).astype(np.float32)


def one_layer(name="x"):
    node = helper.make_node("MatMul", [name, "w"], ["y"])
    return model_of([node], [value(name, ["rows", 128])], [value("y", ["rows", 128])], [weight("w", 128, 128)])


def feeds(name="x"):
    return ({name: row[None]} for row in ROWS)


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    for name in set(os.environ) - set(project.env):
        monkeypatch.delenv(name)
    monkeypatch.setenv("QBUILD_PROGRAM", str(QBUILD))
    project.save(one_layer())
    return project


def start_python(project, code, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    return subprocess.Popen([sys.executable, "-c", code], cwd=project.folder, env=environment, **options)


def test_build_writes_what_the_command_does(project):
    project.recipe(RECIPE)
    project.save(layers())
    built = qbuild_onnx.build("recipe.toml", out=Path("-first"), jobs=1, progress=False)
    assert {f"{step.model}:{step.name}" for step in built.steps if step.status == "built"} == STEPS
    assert all(output.path.stat().st_size == output.bytes for output in built.outputs)
    assert differing(files(project.folder / "-first"), clean_build(project)) == []

    again = qbuild_onnx.build(project.folder / "recipe.toml", "q4f16", progress=False)
    assert [(step.name, step.status) for step in again.steps] == [("q4", "cached"), ("q4f16", "cached")]


def test_variables_keep_their_types_and_their_text(project):
    project.recipe(
        """
        vars = { name = "", symmetric = true, ops = [], size = 32 }
        models.model = "model.onnx"
        [steps.q4]
        op = "nbits"
        output = "{name}.onnx"
        symmetric = "{symmetric}"
        ops = "{ops}"
        block_size = "{size}"
        """
    )
    variables = {"name": "a={b} c", "symmetric": False, "ops": ["MatMul"], "size": np.int64(64)}
    (output,) = qbuild_onnx.build("recipe.toml", set=variables, progress=False).outputs
    assert output.path.name == "a={b} c.onnx"
    (node,) = onnx.load(output.path).graph.node
    assert len(node.input) == 4 and helper.get_node_attr_value(node, "block_size") == 64


SAMPLES = {
    "generator": feeds,
    "list of arrays": lambda: [row[None] for row in ROWS],
    "dict of rows": lambda: {"x": ROWS},
    "rows": lambda: ROWS,
    "lists of numbers": lambda: [{"x": [row.tolist()]} for row in ROWS],
    "path": lambda: Path("samples"),
    "form": lambda: {"file": "samples"},
    "list of forms": lambda: ["samples"],
}


@pytest.mark.parametrize("samples", SAMPLES.values(), ids=SAMPLES)
def test_every_form_of_samples_gives_a_recipes_bytes(project, samples):
    save_feeds(project.folder / "samples", feeds())
    project.recipe(
        'models.model = "model.onnx"\nsteps.s = { op = "int8-static", calibration = "samples", output = "s.onnx" }'
    )
    project.build("--cache", "other")
    result = qbuild_onnx.convert("model.onnx", "new/int8.onnx", "int8-static", calibration=samples(), progress=False)
    assert Path(result).read_bytes() == (project.out / "s.onnx").read_bytes()
    assert result.bytes == result.path.stat().st_size < 0.4 * result.step.source_bytes


@pytest.mark.parametrize("name", ["file", "audio", "onnx::Add/0"])
def test_an_input_may_have_any_name(project, name):
    project.save(one_layer(name))
    verify = {"data": {name: ROWS[:5] / 2}, "min_cosine": 0.99}
    result = qbuild_onnx.convert("model.onnx", "q.onnx", "int8-static", calibration=feeds(name), verify=verify)
    assert result.gate.passed and result.gate.samples == 5


def test_strings_may_be_objects(project):
    nodes = [helper.make_node("Cast", ["text"], ["x"], to=TensorProto.FLOAT), one_layer().graph.node[0]]
    inputs = [value("text", [1, 128], TensorProto.STRING)]
    project.save(model_of(nodes, inputs, [value("y", [1, 128])], [weight("w", 128, 128)]))
    data = [{"text": row[None].astype(str).astype(object)} for row in ROWS]
    assert qbuild_onnx.convert("model.onnx", "q.onnx", "int8-weights", verify={"data": data}).gate.samples == 24


def test_auto_is_the_default_and_equal_arrays_are_cached(project):
    for status in ("built", "cached"):
        result = qbuild_onnx.convert("model.onnx", "best.onnx", target="wasm", calibration=feeds())
        assert (result.step.op, result.step.status) == ("auto", status)
    assert "[steps." in result.step.choice
    assert_close(run(project.folder / "model.onnx", {"x": ROWS}), run(result.path, {"x": ROWS}), 0.05)


def test_paths_and_options_stay_text(project):
    source = project.save(one_layer(), 'a "{b}"\x7f.onnx')
    entries = {'k "1"': "{model}\n\\ \N{GRINNING FACE}"}
    result = qbuild_onnx.convert(source, "{step}.onnx", "metadata", set=entries, external_data=True, chunk_size=None)
    assert [path.name for path in (result.path, *result.data_files)] == ["{step}.onnx", "{step}.onnx_data"]
    assert {entry.key: entry.value for entry in onnx.load(result.path).metadata_props} == entries


def test_a_model_in_memory_and_the_home_folder(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder / "home"))
    result = qbuild_onnx.convert(one_layer(), "~/q4.onnx", "nbits", only={"w"}, verify=True, cache="~/cache")
    assert str(result) == str(project.folder / "home/q4.onnx") and result.gate.passed
    assert sorted(path.name for path in project.folder.iterdir()) == ["home", "model.onnx"]


def test_conversions_into_one_folder_leave_each_other_alone(project):
    for op in ("fp16", "nbits", "fp16"):
        assert qbuild_onnx.convert("model.onnx", f"{op}.onnx", op).warnings == []
    assert sorted(path.name for path in project.folder.glob("*.onnx")) == ["fp16.onnx", "model.onnx", "nbits.onnx"]


def test_a_failed_gate_raises_with_its_figures(project):
    with pytest.raises(qbuild_onnx.BuildError, match="min_cosine") as raised:
        qbuild_onnx.convert("model.onnx", "q4.onnx", "nbits", verify={"data": feeds(), "min_cosine": 0.99999})
    gate = pickle.loads(pickle.dumps(raised.value)).built.steps[0].gate
    assert not gate.passed and not (project.folder / "q4.onnx").exists()
    assert 0.99 < gate.outputs[0].cosine == gate.checks[0].measured < gate.checks[0].required


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op": "nbitz"}, "did you mean `nbits`?"),
        ({"op": "nbits", "blocksize": 3}, "did you mean `block_size`?"),
        ({"output": "model.onnx"}, "would overwrite the source"),
        ({"model": "absent.onnx"}, "absent.onnx does not exist"),
        ({"jobs": "many"}, "invalid value 'many'"),
        ({"weight_type": object}, "`weight_type` cannot be <class 'object'>"),
        ({"op": "nbits", "verify": ROWS}, "`verify` is the keys of a gate"),
        ({"output": "folder/"}, "give the name of the file too"),
        ({"calibration": iter([])}, "`calibration` has no feeds"),
        ({"calibration": 3}, "`calibration` is 3"),
        ({"calibration": [(ROWS, 1)]}, "feed 0 of `calibration` is a tuple"),
        ({"calibration": [{"x": ROWS}, {"x": None}]}, "`x` in feed 1 of `calibration` is no array"),
    ],
)
def test_bad_arguments_are_named(project, arguments, message):
    with pytest.raises(qbuild_onnx.UsageError) as raised:
        qbuild_onnx.convert(**{"model": "model.onnx", "output": "out.onnx"} | arguments)
    assert message in str(raised.value) and not str(raised.value).startswith("error")


def test_a_warning_points_at_the_caller(project):
    with pytest.warns(qbuild_onnx.QbuildWarning, match="slow with") as caught:
        result = qbuild_onnx.convert("model.onnx", "q4.onnx", "nbits", target="wasm")
    assert [(warning.filename, str(warning.message)) for warning in caught] == [(__file__, result.warnings[0])]


def test_progress_goes_to_a_function_or_a_log_or_nowhere(project, capfd):
    seen = []
    qbuild_onnx.convert("model.onnx", "a.onnx", "fp16", progress=seen.append)
    qbuild_onnx.convert("model.onnx", "b.onnx", "nbits", progress=False)
    assert "model:fp16" in {progress.task for progress in seen}
    assert capfd.readouterr() == ("", "")
    qbuild_onnx.convert("model.onnx", "c.onnx", "int8-weights")
    printed = capfd.readouterr()
    assert "model:int8-weights" in printed.err and "\r" not in printed.err and printed.out == ""


def test_a_notebook_gets_a_status_line_on_stdout(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setattr(sys, "stdout", io.StringIO(newline=""))
    qbuild_onnx.convert("model.onnx", "a.onnx", "fp16")
    assert "\rmodel:fp16" in sys.stdout.getvalue()


def test_a_terminal_gets_a_status_line_that_is_wiped(project):
    ours, theirs = pty.openpty()
    code = "import qbuild_onnx; qbuild_onnx.convert('model.onnx', 'a.onnx', 'fp16')"
    assert start_python(project, code, stderr=theirs).wait(120) == 0
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert "\rmodel:fp16" in shown and shown.split("\r")[-2].strip() == ""


def test_an_interrupt_of_python_alone_ends_the_build_and_its_command(project):
    alive = project.folder / "alive"
    os.mkfifo(alive)
    pipe = os.open(alive, os.O_RDONLY | os.O_NONBLOCK)
    script = f"exec > '{alive}'; echo started; exec sleep 600"
    project.recipe(
        f"""
        models.model = "model.onnx"
        steps.wait = {{ op = "command", run = ["sh", "-c", "{script}"], output = "never.onnx" }}
        """
    )
    # A test run in the background of a shell inherits an ignored SIGINT.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "import qbuild_onnx; qbuild_onnx.build('recipe.toml')"
    python = start_python(project, code, stderr=subprocess.PIPE)

    def next_read():
        assert select.select([pipe], [], [], 60)[0]
        return os.read(pipe, 100)

    assert next_read() == b"started\n"
    python.send_signal(signal.SIGINT)
    assert python.communicate(timeout=60)[1].decode().rstrip().endswith("KeyboardInterrupt")
    assert next_read() == b"", "the command still holds the pipe"
    assert not project.out.exists()
    os.close(pipe)
