"""Prints the size, error, time and memory of each 4-bit method on a language model, as a Markdown table."""

import argparse
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from run import QBUILD, ROOT, measure, quoted

FOUR_BITS = 'op = "nbits"\nops = ["MatMul", "Gemm", "Gather"]\noutput = "q4.onnx"\n'
GENERATED = "{ generate = true }"

Feed = dict[str, NDArray[np.generic]]


@dataclass
class Result:
    method: str
    samples: str
    megabytes: float
    cost: str
    session: onnxruntime.InferenceSession


def text_samples(model: Path, text: Path, count: int) -> str:
    tokenizer = model.with_name("tokenizer.json")
    return f"{{ text = {quoted(text.absolute())}, tokenizer = {quoted(tokenizer)}, samples = {count} }}"


def write_recipe(folder: Path, model: Path, keys: str) -> Path:
    """In a folder of its own, which also gets the cache and the outputs."""
    recipe = Path(tempfile.mkdtemp(dir=folder), "recipe.toml")
    recipe.write_text(f"[models]\nmodel = {quoted(model)}\n[steps.q4]\n{FOUR_BITS}{keys}\n")
    return recipe


def open_model(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # The sessions take turns, and would otherwise keep each other's cores busy.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options)


def build(folder: Path, model: Path, method: str, samples: str = "", calibration: str = "") -> Result:
    keys = f'method = "{method}"\ncalibration = {calibration}' if calibration else ""
    recipe = write_recipe(folder, model, keys)
    cost = measure(QBUILD, recipe, "--out", recipe.with_name("out"), "--cache", recipe.with_name("cache"))
    path = recipe.with_name("out") / "q4.onnx"
    return Result(method, samples, path.stat().st_size / 1e6, str(cost), open_model(path))


def feeds_of(folder: Path, model: Path, text: Path, count: int) -> list[Feed]:
    recipe = write_recipe(folder, model, f"verify.data = {text_samples(model, text, count)}")
    feeds, cache = recipe.with_name("feeds"), recipe.with_name("cache")
    subprocess.run([QBUILD, "samples", recipe, "q4", "-o", feeds, "--cache", cache], check=True, capture_output=True)
    return [dict(np.load(file)) for file in sorted(feeds.glob("*.npz"))]


def log_probabilities(session: onnxruntime.InferenceSession, feed: Feed) -> NDArray[np.float32]:
    logits: NDArray[np.float32] = session.run(["logits"], feed)[0]
    logits -= logits.max(axis=-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    return logits


def divergences(source: onnxruntime.InferenceSession, results: list[Result], feeds: list[Feed]) -> list[float]:
    """Each result's mean KL divergence from the source."""
    means = [0.0] * len(results)
    for feed in feeds:
        exact = log_probabilities(source, feed)
        probabilities = np.exp(exact)
        for index, result in enumerate(results):
            terms = probabilities * (exact - log_probabilities(result.session, feed))
            means[index] += float(terms.sum(axis=-1).mean()) / len(feeds)
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an fp32 decoder, with its tokenizer.json beside it")
    parser.add_argument("calibration", type=Path, help="a text file, to compare with the model's own text")
    parser.add_argument("held_out", type=Path, nargs="+", help="text files of unlike kinds")
    parser.add_argument("--rows", type=int, default=16, help="of each held-out text")
    args = parser.parse_args()
    model = args.model.absolute()

    with tempfile.TemporaryDirectory(dir=ROOT / "target") as name:
        folder = Path(name)
        results = [
            build(folder, model, "rtn"),
            build(folder, model, "gptq", args.calibration.stem, text_samples(model, args.calibration, 32)),
            build(folder, model, "gptq", "generated", GENERATED),
            build(folder, model, "sequential", "generated", GENERATED),
        ]
        source = open_model(model)
        by_text = [divergences(source, results, feeds_of(folder, model, text, args.rows)) for text in args.held_out]

    names = [text.stem for text in args.held_out]
    print(f"| Method | Samples | Size | {' | '.join(names)} | Mean | Cost |\n{'|---' * (len(names) + 5)}|")
    for index, result in enumerate(results):
        # The first row has the divergences themselves, and the others their shares of those.
        errors = [text[index] / text[0] if index else text[0] for text in by_text]
        cells = " | ".join(f"{error:.3f}" for error in [*errors, sum(errors) / len(errors)])
        print(f"| `{result.method}` | {result.samples} | {result.megabytes:.1f} MB | {cells} | {result.cost} |")


if __name__ == "__main__":
    main()
