"""A tiny made-up folder for each family that sherpa-onnx loads, and sherpa-onnx itself as the judge.

    paths = FAMILIES["whisper"].write(folder)
    tokens = result_of("whisper", paths)

A result is a list: tokens from a recognizer, samples from a voice, and stretches of speech from a detector.
"""

import json
import subprocess
import sys
from pathlib import Path

from support.sherpa_families import attention, funasr, nemo, silero, voices, zipformer

FAMILIES = attention.FAMILIES | zipformer.FAMILIES | funasr.FAMILIES | nemo.FAMILIES | voices.FAMILIES | silero.FAMILIES


def run_family(name, paths):
    """In a process of its own, because sherpa-onnx exits on a model that it dislikes."""
    roles = [f"{role}={Path(path).absolute()}" for role, path in paths.items()]
    command = [sys.executable, "-m", __name__, name, *roles]
    tests = Path(__file__).parents[2]
    return subprocess.run(command, cwd=tests, capture_output=True, text=True, errors="replace", timeout=120)


def result_of(name, paths):
    done = run_family(name, paths)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    # Several recognizers log an error of ONNX Runtime and return nothing.
    assert result, done.stderr
    return result
