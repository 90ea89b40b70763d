"""The examples work as they are written."""

import shutil
import subprocess
import sys

import numpy as np
import onnx

from support.graphs import case, constants, op_types
from support.judge import assert_close, run
from support.models import files
from support.project import ROOT

EXAMPLES = ROOT / "examples"


def test_the_classifier_is_trained_quantized_and_measured(project):
    trained = project.folder / "out/trained"
    shutil.copy(EXAMPLES / "classifier/recipe.toml", project.folder)
    subprocess.run([sys.executable, EXAMPLES / "classifier/train.py", trained], check=True, timeout=300)
    build = project.build()
    assert build.built == {"model:qdq", "model:dynamic", "model:fp16"} and "warning" not in build.stderr
    held_out = np.load(trained / "held_out.npz")
    for step in build.report["steps"]:
        result = onnx.load(project.out / f"model_{step['step']}.onnx")
        onnx.checker.check_model(result, full_check=True)
        answers = run(result, {"window": held_out["x"].astype(np.float32)})[0].argmax(axis=1)
        accuracy = np.mean(answers == held_out["y"])
        assert accuracy > 0.9 and abs(step["verify"]["accuracy_after"] - accuracy) < 0.01
    assert project.build().built == set()


def test_tuned(project):
    source = case('["/encoder/layer.4/MatMul"] h = MatMul(x, w1) ["/encoder/layer.5/MatMul"] y = MatMul(h, w2)')
    project.save(source.model, "source/onnx/model.onnx")
    project.write("source/tokenizer.json", "{}")
    arguments = ["--set", "source=source", "-o", project.out]
    project.build(*arguments, recipe=EXAMPLES / "tuned.toml")
    names = set(files(project.out))
    assert names == {"minilm.q4f16.onnx", "minilm.q4f16.onnx_data", "minilm.int8.onnx", "tokenizer.json"}
    for name in ("minilm.q4f16.onnx", "minilm.int8.onnx"):
        onnx.checker.check_model(project.out / name, full_check=True)
        assert_close(run(source.model, source.feeds), run(project.out / name, source.feeds), 0.25)
    web = onnx.load(project.out / "minilm.q4f16.onnx")
    assert op_types(web).count("MatMulNBits") == 1
    assert any(array.dtype == np.float16 and array.shape == (64, 64) for array in constants(web).values())
    assert {entry.key: entry.value for entry in web.metadata_props}["block_size"] == "64"
    again = project.build(*arguments, "--set", "block_size=128", recipe=EXAMPLES / "tuned.toml")
    assert again.built == {"minilm:q4", "minilm:half", "minilm:web"}
