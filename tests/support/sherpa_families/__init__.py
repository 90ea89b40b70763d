"""A tiny made-up folder for each family that sherpa-onnx loads, and sherpa-onnx itself as the judge.

    paths = FAMILIES["whisper"].write(folder)
    (tokens,) = results_of("whisper", paths)

A result is a list: tokens from a recognizer, samples from a voice, and stretches of speech from a detector.
"""

import json
import subprocess
import sys
from pathlib import Path

from support.sherpa_families import attention, funasr, nemo, silero, voices, zipformer

FAMILIES = attention.FAMILIES | zipformer.FAMILIES | funasr.FAMILIES | nemo.FAMILIES | voices.FAMILIES | silero.FAMILIES


def run_family(name, *path_sets):
    """In a process of its own, because sherpa-onnx exits on a model that it dislikes."""
    arguments = [json.dumps({role: str(Path(path).absolute()) for role, path in paths.items()}) for paths in path_sets]
    command = [sys.executable, "-m", __name__, name, *arguments]
    tests = Path(__file__).parents[2]
    return subprocess.run(command, cwd=tests, capture_output=True, text=True, errors="replace", timeout=120)


def results_of(name, *path_sets):
    done = run_family(name, *path_sets)
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    # Several recognizers log an error of ONNX Runtime and return nothing.
    assert len(results) == len(path_sets) and all(results), done.stderr
    return results
