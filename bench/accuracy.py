"""Prints the size, error, time and memory of each 4-bit method as a Markdown table."""

import argparse
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from run import QBUILD, ROOT, measure, quoted

ALL_WEIGHTS = 'ops = ["MatMul", "Gemm", "Gather"]'
GENERATED = "{ generate = true }"


@dataclass
class Result:
    megabytes: float
    # One for each held-out text.
    errors: list[float]
    cost: str


def samples(model: Path, text: Path, count: int) -> str:
    tokenizer = model.with_name("tokenizer.json")
    return f"{{ text = {quoted(text)}, tokenizer = {quoted(tokenizer)}, samples = {count} }}"


def build(model: Path, keys: str, held_out: list[str]) -> Result:
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
        recipe = Path(folder, "recipe.toml")
        command: list[Path | str] = [QBUILD, recipe, "--out", Path(folder, "out"), "--cache", Path(folder, "cache")]
        text = f'[models]\nmodel = {quoted(model)}\n[steps.q4]\nop = "nbits"\noutput = "q4.onnx"\n{keys}\n'
        recipe.write_text(text)
        cost = measure(*command)
        errors = []
        for data in held_out:
            recipe.write_text(f"{text}verify.data = {data}\n")
            report = json.loads(subprocess.run([*command, "--json", "-q"], check=True, stdout=subprocess.PIPE).stdout)
            output = report["steps"][0]["verify"]["outputs"][0]
            errors.append(output["kl"] if output["name"] == "logits" else 1 - output["cosine"])
    return Result(report["outputs"][0]["bytes"] / 1e6, errors, str(cost))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an fp32 model, with its tokenizer.json beside it")
    parser.add_argument("held_out", type=Path, nargs="+", help="text files of unlike kinds")
    parser.add_argument("--calibration", type=Path, help="a text file; without one, the model writes its own")
    parser.add_argument("--methods", nargs="+", default=["imatrix", "gptq", "sequential"])
    parser.add_argument("--rows", type=int, default=16, help="of each held-out text")
    args = parser.parse_args()
    model = args.model.absolute()
    held_out = [samples(model, text.absolute(), args.rows) for text in args.held_out]
    calibration = samples(model, args.calibration.absolute(), 32) if args.calibration else GENERATED

    names = [text.stem for text in args.held_out]
    print(f"| Method | Size | {' | '.join(names)} | Mean | Cost |\n{'|---' * (len(names) + 4)}|")
    plain = build(model, ALL_WEIGHTS, held_out)
    errors = " | ".join(f"{error:.3g}" for error in plain.errors)
    print(f"| `rtn` | {plain.megabytes:.1f} MB | {errors} | | {plain.cost} |", flush=True)
    for method in args.methods:
        result = build(model, f'{ALL_WEIGHTS}\nmethod = "{method}"\ncalibration = {calibration}', held_out)
        shares = [error / plain_error for error, plain_error in zip(result.errors, plain.errors, strict=True)]
        cells = " | ".join(f"{share:.3f}" for share in [*shares, sum(shares) / len(shares)])
        print(f"| `{method}` | {result.megabytes:.1f} MB | {cells} | {result.cost} |", flush=True)


if __name__ == "__main__":
    main()
