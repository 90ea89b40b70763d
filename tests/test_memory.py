"""Peak memory stays the same when an input grows that need not be held."""

import json
import subprocess
import sys

import numpy as np
import pytest

from support.calibration import one_step
from support.graphs import case, matrix, normal
from support.media import photo, save_clip, save_image, speech
from support.project import QBUILD

# The unit of `ru_maxrss` and the margin are Linux's.
pytestmark = pytest.mark.linux

# A child's peak starts at its parent's, so the parent must be a small process.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(status, usage.ru_maxrss)
"""
MARGIN_MIB = 24
# One sample's logits take 1 MiB.
LANGUAGE_MODEL = case(
    "e = Gather(table, input_ids) logits = MatMul(e, w)",
    "(int64[b,n] input_ids) => (float[b,n,8192] logits)",
    table=normal(4, 32),
    w=matrix(32, 8192),
).model


def peak_mib(project, *arguments):
    words = [sys.executable, "-S", "-c", MEASURE, QBUILD, *arguments, "-j1"]
    done = subprocess.run(words, cwd=project.folder, env=project.env, capture_output=True, text=True, timeout=300)
    status, kibibytes = done.stdout.splitlines()[-1].split()
    assert status == "0", done.stderr[-2000:]
    return int(kibibytes) / 1024


@pytest.mark.parametrize("piece", ["a b\r\n", "a b "], ids=["lines", "one line"])
def test_calibration_text(project, piece):
    project.save(LANGUAGE_MODEL)
    words = {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"}
    project.write("tokenizer.json", json.dumps({"pre_tokenizer": {"type": "Whitespace"}, "model": words}))
    text = {"text": "text.txt", "tokenizer": "tokenizer.json", "length": 8, "samples": 4}
    one_step(project, op="nbits", method="imatrix", calibration=text)
    peaks = []
    for repeats in (1 << 19, 12 << 20):
        (project.folder / "text.txt").write_bytes(piece.encode() * repeats)
        peaks.append(peak_mib(project, "recipe.toml"))
    assert peaks[1] < peaks[0] + MARGIN_MIB


@pytest.mark.parametrize("use", ["budget", "gate", "rank", "latency"])
def test_number_of_samples(project, use):
    project.save(LANGUAGE_MODEL)
    peaks = []
    for count in (2, 64):
        np.savez(project.folder / "samples.npz", input_ids=np.ones((count, 32), np.int64))
        keys = {"verify": {"data": "samples.npz"}}
        if use == "budget":
            keys = {"budget": "1 MB", "budget_samples": count, "calibration": "samples.npz"}
        one_step(project, op="nbits", **keys)
        arguments = {
            "rank": ["rank", "recipe.toml", "s", f"--samples={count}"],
            "latency": ["recipe.toml", "--latency"],
        }
        peaks.append(peak_mib(project, *arguments.get(use, ["recipe.toml"])))
    assert peaks[1] < peaks[0] + MARGIN_MIB


@pytest.mark.parametrize("link", ["Identity", "Transpose"])
def test_chain_behind_a_folded_weight(project, link):
    one_step(project, op="nbits", exclude=["x1"])
    peaks = []
    for length in (300, 2000):
        body = " ".join(f"w{i + 1} = {link}(w{i}) x{i + 1} = MatMul(x{i}, w{i + 1})" for i in range(length))
        signature = f"(float[n,32] x0) => (float[n,32] x{length})"
        project.save(case(f"w0 = Reshape(flat, shape) {body}", signature, flat=normal(1024), shape=[32, 32]).model)
        peaks.append(peak_mib(project, "recipe.toml"))
    assert peaks[1] < peaks[0] + MARGIN_MIB


def test_what_a_command_prints(project):
    peaks = []
    for size in (1, 64 << 20):
        run = json.dumps(["sh", "-c", f"head -c {size} /dev/zero | tr -c x x; touch result"])
        step = f'steps.make = {{ op = "command", run = {run}, outputs = ["result"] }}'
        project.recipe(f'files.result = "step://make/result"\n{step}')
        peaks.append(peak_mib(project, "recipe.toml"))
    assert peaks[1] < peaks[0] + MARGIN_MIB


@pytest.mark.parametrize("form", ["images", "audio"])
def test_calibration_files(project, form):
    """One sample's feed takes about 1 MiB."""
    if form == "images":
        first, keys, shape = save_image(project, "data/0.png", photo(32, 32)), {}, "b,3,1280,64"
    else:
        first, keys, shape = save_clip(project, "data/0.wav", speech(0.2)), {"features": "whisper"}, "b,3000,64"
    project.save(case("y = MatMul(x, w)", f"(float[{shape}] x) => (float[{shape}] y)").model)
    one_step(project, op="nbits", method="imatrix", calibration={form: "data"} | keys)
    peaks = []
    for count in (4, 100):
        for index in range(1, count):
            first.with_stem(str(index)).write_bytes(first.read_bytes())
        peaks.append(peak_mib(project, "recipe.toml"))
    assert peaks[1] < peaks[0] + MARGIN_MIB
