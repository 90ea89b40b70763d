"""Records in digests.json the digest of what each step of graphs.py makes of each graph.

A cache trusts an op's version, so bytes may change only with it. After raising a version in src/ops, or adding a graph
or a step, record again:

    PYTHONPATH=tests scripts/python -m released.digests target/release/qbuild

It lists every result whose bytes changed, and refuses if none of the ops that made one has a higher version.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from released.graphs import CALIBRATION, SUITES, Steps, Suite, eighths, product
from support.judge import recipe

RECORD = Path(__file__).with_name("digests.json")
# For each model, the digest of its own file under SOURCE, and of each step's files under the step's name.
Digests = dict[str, dict[str, str]]
SOURCE = "(source)"


def digest(files: Sequence[Path]) -> str:
    """Sixty-four bits are plenty to notice an accident."""
    state = hashlib.sha256()
    for file in files:
        state.update(f"{file.name} {file.stat().st_size}\n".encode())
        state.update(file.read_bytes())
    return state.hexdigest()[:16]


def build(binary: Path, suite: Suite, folder: Path, arguments: Sequence[str] = (), **variables: str) -> Digests:
    (folder / "samples").mkdir(parents=True)
    for name, model in suite.models.items():
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    for name, arrays in suite.samples.items():
        np.savez(folder / f"samples/{name}.npz", allow_pickle=False, **arrays)
    sources = {name: f"{name}.onnx" for name in suite.models}
    (folder / "recipe.toml").write_text(recipe(sources, suite.steps), encoding="utf-8")

    env = {name: value for name, value in os.environ.items() if not name.startswith("QBUILD_")} | variables
    command = [str(binary), "recipe.toml", "--out", "out", "--quiet", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=1800)
    if done.returncode != 0:
        raise RuntimeError(f"the build failed:\n{done.stderr}")

    files: dict[tuple[str, str], list[Path]] = {}
    for file in sorted((folder / "out").glob("[!.]*.*.*")):
        name, step, _ = file.name.split(".", 2)
        files.setdefault((name, step), []).append(file)
    digests = {}
    for name in suite.models:
        digests[name] = {SOURCE: digest([folder / sources[name]])}
        digests[name] |= {step: digest(files[name, step]) for step in suite.steps}
    return digests


def op_versions(binary: Path, folder: Path) -> dict[str, int]:
    """Runs each op once, and reads its version from the manifest."""
    without_options = ("auto", "optimize", "nbits", "bnb4", "fp16", "int8-dynamic", "int8-weights", "copy")
    steps: Steps = {op: {"op": op} for op in without_options}
    steps["int8-static"] = {"op": "int8-static", **CALIBRATION}
    steps["metadata"] = {"op": "metadata", "set": {"size": 3}}
    steps["command"] = {"op": "command", "run": ["cp", "input.onnx", "output.onnx"]}
    build(binary, Suite({"m": product(64, 64)}, steps, {"m": {"x": eighths(2, 64)}}), folder, ["--manifest"])
    outputs = json.loads((folder / "out/qbuild-manifest.json").read_text())["outputs"]
    return {step["op"]: step["version"] for output in outputs.values() for step in output["steps"]}


def chain(steps: Steps, name: str) -> list[dict[str, Any]]:
    """A step and those before it."""
    step = steps[name]
    if "from" in step:
        return [*chain(steps, step["from"]), step]
    return [step]


def changed_results(old: dict[str, Any], new: dict[str, Any]) -> dict[str, set[str]]:
    """Each result that has other bytes from the same graph and options, with the ops that made it."""
    changed = {}
    for suite in sorted(old["suites"].keys() & new["suites"].keys()):
        before, after = old["suites"][suite], new["suites"][suite]
        for model, digests in after["digests"].items():
            recorded = before["digests"].get(model)
            if recorded is None or recorded[SOURCE] != digests[SOURCE]:
                continue
            for step in after["steps"]:
                steps = chain(after["steps"], step)
                if step in recorded and steps == chain(before["steps"], step) and recorded[step] != digests[step]:
                    changed[f"{suite}/{model}:{step}"] = {link["op"] for link in steps}
    return changed


def objections(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Why the new record may not replace the old one."""
    found = []
    raised = set()
    for op, version in new["versions"].items():
        recorded = old["versions"].get(op, 0)
        if version > recorded:
            raised.add(op)
        elif version < recorded:
            found.append(f"the version of {op} fell from {recorded} to {version}")
    for result, ops in changed_results(old, new).items():
        if not ops & raised:
            found.append(f"{result} changed, but the version of {' or '.join(sorted(ops))} did not")
    return found


def measure(binary: Path, folder: Path) -> dict[str, Any]:
    suites = {}
    for name, make_suite in SUITES.items():
        suite = make_suite()
        suites[name] = {"steps": suite.steps, "digests": build(binary, suite, folder / name)}
    return {"versions": op_versions(binary, folder / "versions"), "suites": suites}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary.resolve()
    with tempfile.TemporaryDirectory() as folder:
        new = measure(binary, Path(folder))
    old = json.loads(RECORD.read_text())
    if reasons := objections(old, new):
        sys.exit("\n".join([*reasons, "Nothing was recorded."]))
    for result in changed_results(old, new):
        print(f"{result} has other bytes")
    RECORD.write_text(json.dumps(new, indent=1) + "\n")


if __name__ == "__main__":
    main()
