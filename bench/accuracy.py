"""Prints the size, error, time and memory of each 4-bit method as a Markdown table."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from run import QBUILD, ROOT, measure, quoted

STEPS = {
    "`rtn`": 'ops = ["MatMul", "Gemm"]',
    "`imatrix`": 'ops = ["MatMul", "Gemm"]\nmethod = "imatrix"',
    "`gptq`": 'ops = ["MatMul", "Gemm"]\nmethod = "gptq"',
    "`gptq`, with Gather": 'ops = ["MatMul", "Gemm", "Gather"]\nmethod = "gptq"',
}


def rows(model: Path, tokenizer: Path, calibration: Path, held_out: Path) -> None:
    def samples(text: Path) -> str:
        return f"{{ text = {quoted(text)}, tokenizer = {quoted(tokenizer)} }}"

    plain = None
    for name, keys in STEPS.items():
        with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
            recipe = Path(folder, "recipe.toml")
            command: list[Path | str] = [QBUILD, recipe, "--out", Path(folder, "out"), "--cache", Path(folder, "cache")]
            text = f'[models]\nmodel = {quoted(model)}\n[steps.q4]\nop = "nbits"\noutput = "q4.onnx"\n{keys}\n'
            text += f"calibration = {samples(calibration)}\n" if "method" in keys else ""
            recipe.write_text(text)
            cost = measure(*command)
            recipe.write_text(f"{text}verify.data = {samples(held_out)}\n")
            report = json.loads(subprocess.run([*command, "--json", "-q"], check=True, stdout=subprocess.PIPE).stdout)
        output = report["steps"][0]["verify"]["outputs"][0]
        error = output["kl"] if output["name"] == "logits" else 1 - output["cosine"]
        plain = plain or error
        size = report["outputs"][0]["bytes"] / 1e6
        print(
            f"| {tokenizer.parent.name} | {name} | {size:.1f} MB | {error:.3g} | {error / plain:.2f} | {cost} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="a text file")
    parser.add_argument("held_out", type=Path, help="another text file")
    parser.add_argument("folders", type=Path, nargs="+", help="each has model.onnx and tokenizer.json")
    args = parser.parse_args()
    print("| Model | Method | Size | Error | Of `rtn`'s | Cost |\n|---|---|---|---|---|---|")
    for folder in map(Path.absolute, args.folders):
        rows(folder / "model.onnx", folder / "tokenizer.json", args.calibration.absolute(), args.held_out.absolute())


if __name__ == "__main__":
    main()
