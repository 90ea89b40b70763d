"""A folder in which a test writes models and recipes and runs the real binary."""

import json
import os
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

import onnx

ROOT = Path(__file__).resolve().parents[2]
QBUILD = Path(os.environ.get("QBUILD", ROOT / "target/release/qbuild"))


@dataclass
class Build:
    """The outcome of a run with --json."""

    report: dict
    stderr: str

    def steps(self, status):
        return {f"{step['model']}:{step['step']}" for step in self.report["steps"] if step["status"] == status}

    @property
    def built(self):
        return self.steps("built")


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.out = self.folder / "out/recipe"
        self.cache = self.folder / "cache"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("QBUILD_")}

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def recipe(self, text):
        return self.write("recipe.toml", text)

    def save(self, model, name="model.onnx", **options):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        copy = onnx.ModelProto()
        copy.CopyFrom(model)  # Saving external data empties the tensors.
        onnx.save(copy, path, **options)
        return path

    def run(self, *arguments, status=0, env=None):
        command = [QBUILD, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.folder, env=self.env | (env or {}), capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, f"exit {done.returncode}\n{done.stdout}{done.stderr}"
        assert "panicked" not in done.stderr, done.stderr
        return done

    def build(self, *arguments, recipe="recipe.toml", status=0, env=None):
        done = self.run(recipe, "--json", *arguments, status=status, env=env)
        return Build(json.loads(done.stdout), done.stderr)
