"""Runs models in the runtimes that transformers.js ships. `scripts/install-web` gets them."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support.project import ROOT
from support.rules import require_marker

INSTALLED = ROOT / "target/web"


@dataclass(frozen=True)
class Backend:
    # Of transformers.js.
    version: int
    device: str
    # The version of ONNX Runtime in it.
    runtime: str

    @property
    def target(self):
        return f"{self.device}@{self.runtime}"

    def node(self, script, *arguments, flags=("--liftoff-only",), timeout=300):
        require_marker("integration")
        packages, vulkan = INSTALLED / f"transformers-{self.version}", INSTALLED / "vulkan"
        assert (packages / "node_modules").is_dir(), "run scripts/install-web"
        (driver,) = (vulkan / "share/vulkan/icd.d").glob("lvp_*.json")
        env = os.environ | {"LD_LIBRARY_PATH": str(vulkan / "lib"), "VK_ICD_FILENAMES": str(driver)}
        # Optimising all of the runtime's WASM takes half a minute, and the process would wait for it.
        command = ["node", *flags, ROOT / "tests/web" / script, packages, str(self.version), self.device, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout)

    def run(self, jobs):
        """From each name's model file and feeds to its first output, flattened, or else to the error's text."""
        results = {}
        with tempfile.TemporaryDirectory() as folder:
            files = {name: Path(folder, f"{index}.json") for index, name in enumerate(jobs)}
            # A model that fails ends the process, and the next one goes on from there.
            while waiting := [name for name in jobs if name not in results]:
                listed = Path(folder, "jobs.json")
                listed.write_text(json.dumps([describe(*jobs[name], files[name]) for name in waiting]))
                done = self.node("run-models.mjs", listed)
                for name in waiting:
                    if files[name].exists():
                        result = json.loads(files[name].read_text())
                        results[name] = result.get("error") or np.array(result["values"], np.float64)
                    else:
                        results[name] = f"exit {done.returncode}: {done.stderr[-500:]}"
                    if isinstance(results[name], str):
                        break
        return results


BACKENDS = [
    Backend(3, "cpu", "1.21"),
    Backend(3, "wasm", "1.22"),
    Backend(3, "webgpu", "1.22"),
    Backend(4, "cpu", "1.30"),
    Backend(4, "wasm", "1.31"),
    Backend(4, "webgpu", "1.31"),
]


def describe(model, feeds, result):
    listed = [
        {"name": name, "type": str(array.dtype), "values": array.ravel().tolist(), "shape": array.shape}
        for name, array in feeds.items()
    ]
    return {"model": str(model), "feeds": listed, "result": str(result)}


if __name__ == "__main__":
    folder, dtype, question = sys.argv[1:]
    for backend in BACKENDS:
        done = backend.node("chat.mjs", Path(folder).resolve(), dtype, question, flags=())
        assert done.returncode == 0, done.stderr
        print(f"{backend.target}: {done.stdout.strip()}", flush=True)
