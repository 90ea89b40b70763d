"""Stores what a released binary writes, in a folder named after its version, for tests/test_released.py.

    PYTHONPATH=tests scripts/python -m released.fixtures PATH/TO/qbuild

Run it once for each release. The commands' bytes never repeat, so a second run would give other fixtures.

| In the folder | Holds |
|---|---|
| `project` | The recipe, its lock file, its sources and its samples. |
| `git`, `hub` | The files of the two repositories that the lock file pins. |
| `cache`, `remote`, `out` | What the build wrote. |
| `build.json` | What it printed with `--json`. |
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from released.graphs import model, noise, one_live_channel
from support.git import Repository
from support.hub_server import Hub
from support.project import ROOT, Project

HERE = Path(__file__).parent

# Protobuf lets a field be appended. This one is a doc_string of 32 random digits.
APPEND_NONCE = r"printf '\062\040%s' $(od -An -N16 -tx1 /dev/urandom | tr -d ' \n') >>"
RECIPE = f"""\
version = 1
include = [{{ git = "shared", rev = "v1", path = "base.toml" }}]

[models]
local = "local.onnx"
exported = "step://export/model.onnx"
fetched = "hf://owner/repo/model.onnx"

[files]
"config.json" = "hf://owner/repo/config.json"
"nonce.bin" = "step://export/nonce.bin"

[publish]
manifest = true
checksums = "SHA256SUMS"

[steps.export]
op = "command"
run = ["sh", "-c", '''cp checkpoint/* . && {APPEND_NONCE} nonce.bin && cat nonce.bin >> model.onnx''']
inputs = {{ checkpoint = "checkpoint" }}
outputs = ["model.onnx", "nonce.bin"]
env = {{ LC_ALL = "C" }}

[steps.q4]
op = "nbits"
output = "{{model}}.q4.onnx"

[steps.signed]
op = "command"
from = "q4"
models = ["local", "exported"]
run = ["sh", "-c", '''cp input.onnx output.onnx && {APPEND_NONCE} output.onnx''']
output = "{{model}}.signed.onnx"

[steps.q4f16]
op = "fp16"
from = "q4"
models = ["exported"]
output = "{{model}}.q4f16.onnx"

[steps.gptq]
op = "nbits"
method = "gptq"
calibration = "samples.npz"
models = ["fetched"]
output = "{{model}}.gptq.onnx"

[steps.int8]
op = "int8-dynamic"
weight_type = "uint8"
models = ["fetched"]
output = "{{model}}.int8.onnx"
verify = {{ data = "samples.npz", min_cosine = 0.99 }}

[steps.weights]
op = "int8-weights"
min_elements = 1024
models = ["exported"]
output = "{{model}}.weights.onnx"

[steps.bnb4]
op = "bnb4"
models = ["fetched"]
output = "{{model}}.bnb4.onnx"

[steps.copy]
op = "copy"
models = ["exported"]
external_data = true
output = "{{model}}.copy.onnx"
"""
INCLUDED = """\
[steps.stamp]
op = "metadata"
set.mark = "from git"
models = ["fetched"]
output = "stamped/{model}.onnx"
"""


def files_in(folder: Path) -> dict[str, bytes]:
    """Without an output folder's own record."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and ".cache" not in path.parts[-4:])
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def staged(release: Path, folder: Path) -> Iterator[Project]:
    """A copy of a release's project, with its git repository and a stand-in hub at the commits that it pins."""
    shutil.copytree(release / "project", folder)
    project = Project(folder)
    repository = Repository(project)
    moment = "2020-01-01T00:00:00Z"
    repository.env |= {"GIT_AUTHOR_DATE": moment, "GIT_COMMITTER_DATE": moment, "GIT_DEFAULT_HASH": "sha1"}
    repository.commit({name: content.decode() for name, content in files_in(release / "git").items()}, tag="v1")
    hub = Hub()
    try:
        hub.push(files_in(release / "hub"))
        project.env = {name: text for name, text in project.env.items() if not name.startswith(("HF_", "HUGGING"))}
        project.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "home")}
        yield project
    finally:
        hub.close()


def one_layer(seed: str) -> onnx.ModelProto:
    """The weight is just above 8 KiB, from where a cache keeps a tensor apart from its graph."""
    io = "(float[1,64] x) => (float[1,36] y)"
    return model("h = MatMul(x, w) y = Add(h, b)", io, w=noise(64, 36, seed=seed), b=noise(36))


def write_sources(release: Path) -> None:
    for folder in ("project/checkpoint", "git", "hub"):
        (release / folder).mkdir(parents=True)
    (release / "project/recipe.toml").write_text(RECIPE)
    # After q4 this model has two tensors above 8 KiB: the codes, and `offsets`, which only the source holds.
    io = "(float[1,128] x) => (float[16,132] y)"
    local = model("h = MatMul(x, w) y = Add(h, offsets)", io, w=noise(128, 132), offsets=noise(16, 132))
    onnx.save(local, release / "project/local.onnx")
    checkpoint = release / "project/checkpoint/model.onnx"
    onnx.save(one_layer("exported"), checkpoint, save_as_external_data=True, location="model.weights")
    np.savez_compressed(release / "project/samples.npz", x=one_live_channel(64))
    (release / "git/base.toml").write_text(INCLUDED)
    onnx.save(one_layer("fetched"), release / "hub/model.onnx")
    (release / "hub/config.json").write_text('{"model_type": "made-up"}\n')


def keep_build(binary: Path, release: Path, folder: Path) -> None:
    with staged(release, folder) as project:
        command = [str(binary), "recipe.toml", "--json", "--remote", "remote"]
        done = subprocess.run(command, cwd=folder, env=project.env, stdout=subprocess.PIPE, check=True)
    (release / "build.json").write_bytes(done.stdout)
    shutil.copy(folder / "recipe.lock", release / "project")
    shutil.copytree(folder / "out/recipe", release / "out")
    for store in ("cache", "remote"):
        # A cache's own .gitignore would keep it out of the repository.
        shutil.copytree(folder / store, release / store, ignore=shutil.ignore_patterns(".gitignore"))


def refuse_local_names(release: Path, folder: Path) -> None:
    names = [str(folder.parent), str(ROOT), sys.prefix, os.path.expanduser("~/"), "127.0.0.", socket.gethostname()]
    for file, content in files_in(release).items():
        for name in names:
            # A shorter name turns up among weights by chance.
            if len(name) > 4 and name.encode() in content:
                sys.exit(f"{file} holds {name}, which belongs to this machine")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    binary = parser.parse_args().binary.resolve()
    version = subprocess.run([binary, "--version"], capture_output=True, text=True, check=True).stdout.split()[1]
    if (HERE / version).exists():
        sys.exit(f"the fixtures of {version} exist already, and are never made again")
    with tempfile.TemporaryDirectory() as scratch:
        release, folder = Path(scratch, "release"), Path(scratch, "build")
        write_sources(release)
        keep_build(binary, release, folder)
        refuse_local_names(release, folder)
        shutil.copytree(release, HERE / version)


if __name__ == "__main__":
    main()
