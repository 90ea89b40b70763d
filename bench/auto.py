"""Prints a Markdown table of `auto` beside ONNX Runtime's quantizers and NNCF, each with its defaults."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from run import QBUILD, ROOT, measure, quoted, two_digits

Array = NDArray[np.float32]
Feeds = dict[str, Array]
# How far a result's first output agrees with the fp32 model's for one sample, from 0 to 1.
Score = Callable[[Feeds, Array, Array], float]
TIMED_ROUNDS = 31


def cosine(expected: Array, actual: Array) -> float:
    return float(np.vdot(expected, actual) / (np.linalg.norm(expected) * np.linalg.norm(actual)))


def mean_embedding(feeds: Feeds, expected: Array, actual: Array) -> float:
    is_token = feeds["attention_mask"] == 1
    return cosine(expected[is_token].mean(axis=0), actual[is_token].mean(axis=0))


def class_token(_: Feeds, expected: Array, actual: Array) -> float:
    return cosine(expected[0, 0], actual[0, 0])


def ctc_text(scores: Array) -> list[int]:
    classes = scores[0].argmax(axis=-1)
    is_new = np.diff(classes, prepend=-1) != 0
    return [int(symbol) for symbol in classes[is_new] if symbol != 0]


def same_text(_: Feeds, expected: Array, actual: Array) -> float:
    return float(ctc_text(expected) == ctc_text(actual))


def same_class(_: Feeds, expected: Array, actual: Array) -> float:
    return float(expected.argmax() == actual.argmax())


SCORES: dict[str, Score] = {
    "mean-embedding": mean_embedding,
    "class-token": class_token,
    "ctc": same_text,
    "top1": same_class,
}


def samples(path: Path) -> list[Feeds]:
    arrays = dict(np.load(path))
    count = len(next(iter(arrays.values())))
    return [{name: rows[index : index + 1] for name, rows in arrays.items()} for index in range(count)]


def load(model: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options)


def cpu_seconds(session: onnxruntime.InferenceSession, feeds: Feeds) -> float:
    started = time.thread_time()
    session.run(None, feeds)
    return time.thread_time() - started


def commands(folder: Path, result: Path, nncf_python: Path) -> dict[str, list[object]]:
    """Each tool's command, which writes `result`. qbuild gets an empty cache."""
    model, calibration = folder / "model.onnx", folder / "calibration.npz"
    script = ROOT / "bench/quantizers.py"
    found: dict[str, list[object]] = {
        "`quantize_dynamic`": [sys.executable, script, "dynamic", model, calibration, result],
        "`quantize_static`": [sys.executable, script, "static", model, calibration, result],
        "NNCF": [nncf_python, script, "nncf", model, calibration, result],
    }
    for name, preference in {"`auto`": "speed", "`auto`, for size": "size"}.items():
        recipe = result.with_name(f"{preference}.toml")
        recipe.write_text(
            f'[models]\nmodel = {quoted(model)}\n[steps.auto]\nop = "auto"\nprefer = "{preference}"\n'
            f"calibration = {quoted(calibration)}\noutput = {quoted(Path(result.name))}\n"
        )
        found[name] = [QBUILD, recipe, "--out", result.parent, "--cache", result.with_name(f"{preference}-cache")]
    return found


def rows(folder: Path, score: Score, nncf_python: Path) -> None:
    source = folder / "model.onnx"
    held_out = samples(folder / "held_out.npz")
    fp32 = load(source)
    expected = [fp32.run(None, feeds)[0] for feeds in held_out]
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as scratch:
        result = Path(scratch, "result.onnx")
        for tool, command in commands(folder, result, nncf_python).items():
            cost = measure(*command)
            session = load(result)
            scores = [
                score(feeds, wanted, session.run(None, feeds)[0])
                for feeds, wanted in zip(held_out, expected, strict=True)
            ]
            ratios = [cpu_seconds(session, held_out[0]) / cpu_seconds(fp32, held_out[0]) for _ in range(TIMED_ROUNDS)]
            size = result.stat().st_size / source.stat().st_size
            figures = f"{statistics.mean(scores):.3f} | {size:.2f} | {two_digits(statistics.median(ratios))}"
            print(f"| {folder.name} | {tool} | {figures} | {cost.seconds:.0f} s |", flush=True)
            result.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nncf-python", type=Path, required=True, help="a Python with nncf, onnx and onnxruntime")
    parser.add_argument(
        "--task",
        nargs=2,
        action="append",
        required=True,
        metavar=("FOLDER", "SCORE"),
        help=f"FOLDER has model.onnx, calibration.npz and held_out.npz; SCORE is one of {', '.join(SCORES)}",
    )
    args = parser.parse_args()
    for _, score in args.task:
        if score not in SCORES:
            parser.error(f"`{score}` is no score; choose from {', '.join(SCORES)}")
    print("| Model | Tool | Score | Size | Time | To quantize |\n|---|---|---|---|---|---|")
    for folder, score in args.task:
        rows(Path(folder).absolute(), SCORES[score], args.nncf_python)


if __name__ == "__main__":
    main()
