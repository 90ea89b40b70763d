"""The Hugging Face cache, which qbuild shares with the real `huggingface_hub`."""

import getpass
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.hub_server import LARGE_BYTES, cached_repository, start_anew, use_files
from support.models import EXTERNAL, files, layers
from support.project import QBUILD

FILES = {"small.txt": b"small", "folder/large.bin": bytes(LARGE_BYTES)}
MODEL = """
models.model = "hf://owner/repo/model.onnx"
publish.companions = ["absent.json"]
steps.copy = { op = "copy", output = "copy.onnx" }
"""


def python(project, expression, env=None):
    """What an expression over `huggingface_hub` gives."""
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    imports = "import huggingface_hub as hf; from huggingface_hub.utils import _shared_blobs"
    command = [sys.executable, "-c", f"{imports}; print({expression})"]
    env = project.env | quiet | (env or {})
    done = subprocess.run(command, cwd=project.folder, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def python_download(project, kind, env=None):
    download = f"hf.hf_hub_download('owner/repo', name, repo_type='{kind}')"
    return python(project, f"*[{download} for name in {list(FILES)}], sep='\\n'", env).splitlines()


def push_model(project, hub):
    project.recipe(MODEL)
    project.save(layers(0, 1), "pushed/model.onnx", **EXTERNAL)
    return hub.push(files(project.folder / "pushed"))


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_python_reads_what_qbuild_downloaded(project, hub, kind):
    use_files(project, hub, FILES, f"{kind}s/owner/repo")
    project.build()
    paths = python_download(project, kind, {"HF_HUB_OFFLINE": "1"})
    assert [Path(path).read_bytes() for path in paths] == list(FILES.values())
    assert python(project, "hf.scan_cache_dir().warnings") == "[]"


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_qbuild_reads_what_python_downloaded(project, hub, kind):
    use_files(project, hub, FILES, f"{kind}s/owner/repo")
    python_download(project, kind)
    hub.requests.clear()
    project.build("--offline")
    start_anew(project)
    project.build()
    assert FILES.items() <= files(project.out).items()
    assert [request.method for request in hub.requests] == ["HEAD"]


def test_python_knows_what_qbuild_found_absent(project, hub):
    push_model(project, hub)
    project.build()
    assert python(project, "hf.try_to_load_from_cache('owner/repo', 'absent.json') is hf._CACHED_NO_EXIST") == "True"


def test_blobs_that_repositories_share(project, hub):
    push_model(project, hub)
    project.build()
    shared = project.folder / "home/hub/blobs"
    for index, blob in enumerate(list((cached_repository(project) / "blobs").iterdir())):
        (shared / f"0{index}").mkdir(parents=True)
        blob.symlink_to(os.path.relpath(blob.rename(shared / f"0{index}" / blob.name), blob.parent))
    assert "outside the model's folder" in project.run("inspect", "hf://owner/repo/model.onnx", status=1).stderr
    marker = python(project, "_shared_blobs.SHARED_BLOBS_MARKER_NAME")
    (shared / marker).write_text("1\n")
    project.build("--cache", "fresh")


@pytest.mark.parametrize(
    "variables",
    [
        {"HF_HOME": "~/a"},
        {"HF_HOME": "$PLACE/${NAME}/$UNSET"},
        {"HF_HOME": f"~{getpass.getuser()}/{'../' * 9}{{folder}}/a"},
        {"XDG_CACHE_HOME": "~/$NAME"},
        {"HF_HUB_CACHE": "~", "HF_TOKEN_PATH": "~/${NAME}.token"},
        {"HUGGINGFACE_HUB_CACHE": "$PLACE/a", "HF_TOKEN": " \n"},
    ],
    ids=lambda variables: ",".join(variables),
)
def test_paths_in_variables_are_expanded_as_in_python(project, hub, variables):
    del project.env["HF_HOME"]
    project.env |= {"HOME": f"{project.folder}/me", "PLACE": f"{project.folder}/place", "NAME": "name"}
    project.env |= {"XDG_CACHE_HOME": f"{project.folder}/caches"}
    project.env |= {name: text.replace("{folder}", str(project.folder)) for name, text in variables.items()}
    places = python(project, "hf.constants.HF_HUB_CACHE, hf.constants.HF_TOKEN_PATH, sep='\\n'")
    cache, token = (Path(place).resolve() for place in places.splitlines())
    assert cache.is_relative_to(project.folder) and token.is_relative_to(project.folder)
    hub.token = "hf_made_up"
    project.write(token, hub.token)
    use_files(project, hub, FILES)
    project.build()
    assert (cache / "models--owner--repo/refs/main").exists()


@pytest.mark.integration
@pytest.mark.parametrize("arguments", [[], ["--refresh"], ["--offline"]])
def test_read_only_cache_that_has_the_files(project, hub, arguments):
    commit = push_model(project, hub)
    project.build()
    start_anew(project)
    # Both the branch and the absent companion are now news that cannot be written down.
    (cached_repository(project) / ".no_exist" / commit / "absent.json").unlink()
    if arguments != ["--offline"]:
        (cached_repository(project) / "refs/main").unlink()
    script = 'mount --bind home home; mount -o remount,bind,ro home; "$0" recipe.toml "$@"'
    command = ["unshare", "-rm", "sh", "-ec", script, QBUILD, *arguments]
    done = subprocess.run(command, cwd=project.folder, env=project.env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert (project.out / "copy.onnx").exists()
