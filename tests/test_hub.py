"""`hf://` sources, against a stand-in for the hub."""

import hashlib
import os

import pytest

from support.hub_server import CDN_HOST, HUB_HOST, cached_repository
from support.models import EXTERNAL, RECIPE, STEPS, clean_build, differing, files, layers

SOURCE = "hf://owner/repo/onnx/model.onnx"


@pytest.fixture
def hub(project, hub):
    project.recipe(RECIPE.replace('"model.onnx"', f'"{SOURCE}"'))
    hub.push(version(project, 0))
    return hub


def version(project, seed):
    project.save(layers(seed), f"v{seed}/onnx/model.onnx", **EXTERNAL)
    return files(project.folder / f"v{seed}") | {"config.json": b"{}"}


def assert_built_from(project, seed):
    assert differing(files(project.out), clean_build(project, f"--set=source=v{seed}/onnx/model.onnx")) == []


def test_download_fills_the_standard_cache(project, hub):
    assert project.build().built == STEPS
    assert_built_from(project, 0)
    commit = hub.refs["main"]
    assert (cached_repository(project) / "refs/main").read_text() == commit
    snapshot = cached_repository(project) / "snapshots" / commit
    assert files(snapshot) == files(project.folder / "v0")
    digest = hashlib.sha256(hub.commits[commit]["onnx/model.weights"]).hexdigest()
    assert os.readlink(snapshot / "onnx/model.weights") == f"../../../blobs/{digest}"
    assert project.build(f"--set=source={snapshot}/onnx/model.onnx").built == set()


def test_hub_cache_variable_wins_over_home(project, hub):
    project.build(env={"HF_HUB_CACHE": str(project.folder / "chosen")})
    assert (project.folder / "chosen/models--owner--repo/refs/main").exists()
    assert not (project.folder / "home").exists()


@pytest.mark.parametrize("offline", ["0", "1"])
def test_no_network_once_downloaded_not_even_for_absent_companions(project, hub, offline):
    project.recipe(f'include = ["std:onnx-community"]\nmodels.model = "{SOURCE}"')
    project.build("q4")
    before = files(project.out)
    assert list(before) == ["config.json", "onnx/model_q4.onnx"]
    hub.requests.clear()
    assert differing(clean_build(project, "q4"), before) == []
    assert project.build("q4", env={"HF_HUB_OFFLINE": offline}).built == set()
    assert hub.requests == []


def test_offline_without_a_download(project, hub):
    stderr = project.build(status=1, env={"HF_HUB_OFFLINE": "1"}).stderr
    assert f"{SOURCE} is not in the Hugging Face cache" in stderr
    assert hub.requests == []


def test_dry_run_downloads_nothing(project, hub):
    assert project.build("-n").steps("skipped") == STEPS
    assert hub.requests == [] and not (project.folder / "home").exists()


@pytest.mark.parametrize("revision", ["v1", "refs%2Fpr%2F1", "commit"])
def test_revision(project, hub, revision):
    commit = hub.push(version(project, 1), revision.replace("%2F", "/"))
    project.build()
    project.build(f"--set=source=hf://owner/repo@{revision.replace('commit', commit)}/onnx/model.onnx")
    assert_built_from(project, 1)


def test_branch_moves_only_on_refresh(project, hub):
    project.build()
    hub.push(version(project, 1))
    assert project.build().built == set()
    assert project.build("--refresh").built == STEPS
    assert_built_from(project, 1)
    hub.requests.clear()
    assert project.build("--refresh").built == set()
    assert {request.method for request in hub.requests} == {"HEAD"}


def test_data_file_comes_from_the_commit_of_its_graph(project, hub):
    newer = version(project, 1)

    def move_the_branch(request):
        if request.method == "GET":
            hub.push(newer)

    hub.intercept = move_the_branch
    project.build()
    assert_built_from(project, 0)


def test_renamed_repository(project, hub):
    project.build("--set=source=hf://owner/renamed/onnx/model.onnx")
    assert_built_from(project, 0)


def test_path_with_spaces_and_signs(project, hub):
    hub.push({"a b/é#?+%.onnx": layers().SerializeToString()})
    project.build("--set=source=hf://owner/repo/a b/é#?+%.onnx")
    assert_built_from(project, 0)


@pytest.mark.parametrize("place", ["variable", "file"])
def test_token_reaches_the_hub_and_not_its_cdn(project, hub, place):
    hub.token = "hf_made_up"
    if place == "file":
        project.write("home/token", hub.token + "\n")
    project.build(env={"HF_TOKEN": hub.token} if place == "variable" else {})
    seen = {(request.host, request.authorization) for request in hub.requests}
    assert seen == {(HUB_HOST, f"Bearer {hub.token}"), (CDN_HOST, None)}


@pytest.mark.parametrize("fault", ["short", "corrupt", 500])
def test_bad_download_is_tried_again(project, hub, fault):
    hub.faults = [None, fault]
    project.build()
    assert hub.faults == []
    assert_built_from(project, 0)


@pytest.mark.parametrize("fault", ["short", "corrupt"])
@pytest.mark.parametrize(("sound", "name"), [(0, "model.onnx"), (1, "model.weights")])
def test_bad_download_never_enters_the_cache(project, hub, fault, sound, name):
    hub.faults, hub.honours_ranges = [None] * sound + [fault] * 3, False
    stderr = project.build(status=1).stderr
    blobs = [name for name in files(cached_repository(project) / "blobs") if not name.endswith(".incomplete")]
    assert len(blobs) == sound
    assert f"cannot download hf://owner/repo/onnx/{name}" in stderr
    project.build()
    assert_built_from(project, 0)


def test_stalled_download_is_given_up_and_tried_again(project, hub):
    hub.faults = [None, "stall"]
    project.build(env={"HF_HUB_DOWNLOAD_TIMEOUT": "1"})
    # The server notices a moment after qbuild has ended.
    assert hub.hung_up.wait(10)


@pytest.mark.parametrize(
    ("answer", "message", "attempts"),
    [(401, "set HF_TOKEN", 1), (403, "set HF_TOKEN", 1), (500, "answered 500", 3), (200, "not answer as the hub", 1)],
)
def test_refusal(project, hub, answer, message, attempts):
    hub.status = answer
    stderr = project.build(status=1, env={"HF_TOKEN": "hf_made_up"}).stderr
    assert f"cannot download {SOURCE}" in stderr and message in stderr and "hf_made_up" not in stderr
    assert len(hub.requests) == attempts


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("hf://owner/repo/absent.onnx", 2, "hf://owner/repo/absent.onnx does not exist"),
        ("hf://owner/absent/onnx/model.onnx", 1, "check the repository's name"),
        ("hf://owner/repo@absent/onnx/model.onnx", 1, "and the revision"),
    ],
)
def test_not_found(project, hub, source, status, message):
    assert message in project.build(f"--set=source={source}", status=status).stderr
