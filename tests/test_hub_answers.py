"""What qbuild makes of the answers of the hub, of mirrors and of proxies in between."""

import shutil

import pytest

from support.git import pins
from support.hub_server import CDN_HOST, HUB_HOST, LARGE_BYTES, Hub, cached_repository, start_anew, use_files
from support.models import files, layers

FILES = {"small.txt": b"small", "large.bin": bytes(LARGE_BYTES)}
TOKEN = {"HF_TOKEN": "hf_made_up"}
WITH_COMPANIONS = """
models.model = "hf://owner/repo/model.onnx"
publish.companions = ["tokenizer.json", "absent.json"]
steps.copy = { op = "copy", output = "copy.onnx" }
"""


@pytest.fixture
def commit(project, hub):
    project.recipe(WITH_COMPANIONS)
    return hub.push({"model.onnx": layers(0, 1).SerializeToString(), "tokenizer.json": b"{}"})


def answer_for(hub, suffix, status, headers=None):
    hub.intercept = lambda request: (status, headers or {}) if request.path.endswith(suffix) else None


def marks(project):
    return sorted(path.name for path in cached_repository(project).glob(".no_exist/*/*"))


def mark_absent(project, commit, name):
    project.write(cached_repository(project) / ".no_exist" / commit / name, "")


def test_bare_404_is_told_and_not_remembered(project, hub, commit):
    answer_for(hub, ".json", 404)
    [warning] = project.build("-q").stderr.splitlines()
    assert "tokenizer.json, absent.json" in warning and "404" in warning
    assert marks(project) == [] and not (project.out / "tokenizer.json").exists()
    answer_for(hub, "nothing", 404)
    assert project.build("-q").stderr == ""
    assert marks(project) == ["absent.json"] and (project.out / "tokenizer.json").exists()


@pytest.mark.parametrize("command", [[], ["lock"]])
def test_bare_404_never_drops_a_pinned_companion(project, hub, commit, command):
    project.build()
    shutil.rmtree(project.folder / "home")
    answer_for(hub, ".json", 404)
    assert "tokenizer.json: the hub answered 404" in project.run(*command, "recipe.toml", status=1).stderr
    assert "tokenizer.json" in pins(project, "hub")[0]["sha256"]


def test_project_pinned_through_a_mirror_with_bare_404s_needs_no_network(project, hub, commit):
    answer_for(hub, "absent.json", 404)
    project.build()
    hub.close()
    assert "absent.json" in project.build("--locked").stderr
    assert (project.out / "tokenizer.json").exists()


def test_hub_that_fails_midway_fails_the_build(project, hub, commit):
    answer_for(hub, "tokenizer.json", 500)
    assert "cannot download hf://owner/repo/tokenizer.json" in project.build(status=1).stderr


def test_refresh_heals_a_wrong_mark(project, hub, commit):
    mark_absent(project, commit, "tokenizer.json")
    project.build()
    assert not (project.out / "tokenizer.json").exists()
    project.build("--refresh")
    assert marks(project) == ["absent.json"] and (project.out / "tokenizer.json").exists()


def test_pin_outweighs_a_wrong_mark(project, hub, commit):
    project.run("lock", "recipe.toml")
    shutil.rmtree(project.folder / "home")
    mark_absent(project, commit, "tokenizer.json")
    project.build("--locked")
    assert marks(project) == ["absent.json"] and (project.out / "tokenizer.json").exists()


def test_new_project_asks_where_the_branch_is(project, hub):
    use_files(project, hub, {"a": b"old"})
    project.build()
    start_anew(project)
    newer = hub.push({"a": b"new"})
    project.build()
    assert (files(project.out)["a"], pins(project, "hub")[0]["commit"]) == (b"new", newer)
    assert (cached_repository(project) / "refs/main").read_text() == newer


@pytest.mark.parametrize("trouble", ["down", 401, 404, 503, "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_new_project_falls_back_on_the_cache(project, hub, trouble):
    older = use_files(project, hub, {"a": b"old", "b": b"old"})
    project.build()
    start_anew(project)
    hub.push({"a": b"new", "b": b"new"})
    hub.requests.clear()
    is_offline = str(trouble).endswith("OFFLINE")
    if is_offline:
        project.env[trouble] = "1"
    elif trouble == "down":
        hub.close()
    else:
        hub.status = trouble
    stderr = project.build().stderr
    assert (files(project.out)["b"], pins(project, "hub")[0]["commit"]) == (b"old", older)
    assert (f"taken from the Hugging Face cache at {older[:12]}" in stderr) != is_offline
    assert len(hub.requests) == isinstance(trouble, int)


def test_no_falling_back_on_refresh_or_for_a_deleted_branch(project, hub):
    use_files(project, hub, {"a": b"old"})
    project.build()
    start_anew(project)
    hub.status = 500
    assert "answered 500" in project.build("--refresh", status=1).stderr
    hub.status, hub.refs = None, {}
    assert "and the revision" in project.build(status=1).stderr


@pytest.mark.parametrize("repository", ["owner/repo", "owner/renamed"])
def test_mirror_under_a_path(project, hub, repository):
    use_files(project, hub, FILES, repository)
    project.build(env={"HF_ENDPOINT": f"{hub.url}/mirror/"})
    assert FILES.items() <= files(project.out).items()
    assert all(request.path.count("/mirror/") == 1 for request in hub.requests if request.host == HUB_HOST)


@pytest.mark.parametrize("start", ["{url}/mirror/", "//{host}/mirror/", "../../../../mirror/", "{cdn}/mirror/"])
def test_redirect(project, hub, start):
    start = start.format(url=hub.url, host=hub.url.removeprefix("http://"), cdn=hub.cdn)

    def redirect(request):
        if request.path.startswith("/owner/"):
            return 307, {"location": f"{start}{request.path[1:]}?a=b", "etag": '"of-the-redirect"'}

    hub.intercept = redirect
    use_files(project, hub, FILES)
    project.build(env=TOKEN)
    assert FILES.items() <= files(project.out).items()
    assert sorted(map(len, files(cached_repository(project) / "blobs"))) == [40, 64]
    seen = {(request.host, request.authorization) for request in hub.requests}
    assert seen == {(HUB_HOST, "Bearer hf_made_up"), (CDN_HOST, None)}


def test_redirect_that_describes_the_file_is_believed(project, hub):
    commit = use_files(project, hub, {"a": b"text"})
    described = {"x-repo-commit": commit, "x-linked-etag": '"of-the-file"', "content-length": 0}

    def redirect(request):
        if request.path.startswith("/owner/"):
            return 307, described | {"location": f"/mirror{request.path}"}

    hub.intercept = redirect
    project.build()
    assert files(cached_repository(project) / "blobs") == {"of-the-file": b"text"}


def test_token_stays_behind_on_a_change_of_port(project, hub):
    other = Hub()
    other.push(FILES)
    hub.intercept = lambda request: (302, {"location": other.url + request.path})
    use_files(project, hub, FILES)
    project.build(env=TOKEN)
    other.close()
    assert {request.authorization for request in other.requests} == {None}


def test_redirects_in_a_circle(project, hub):
    use_files(project, hub, {"a": b""})
    hub.intercept = lambda request: (302, {"location": request.path})
    assert "in a circle" in project.build(status=1).stderr


@pytest.mark.parametrize(("status", "code"), [(401, "GatedRepo"), (403, "GatedRepo"), (400, "BadRequest")])
def test_the_servers_own_message_is_quoted_as_plain_text(project, hub, status, code):
    use_files(project, hub, {"a": b""})
    message = "Accès\tis \x9b31mrestricted for hf_made_up.".encode().decode("latin-1")
    answer_for(hub, "", status, {"x-error-code": code, "x-error-message": message})
    assert "(Accès is 31mrestricted for ***.)" in project.build(status=1, env=TOKEN).stderr
    assert len(hub.requests) == 1
    assert "Accès is" in project.run("init", "hf://owner/repo", status=2, env=TOKEN).stderr


@pytest.mark.parametrize(("kind", "prefix"), [("datasets", "datasets/"), ("spaces", "spaces/"), ("models", "")])
def test_types_of_repository(project, hub, kind, prefix):
    commit = use_files(project, hub, {"model.onnx": layers(0, 1).SerializeToString()}, f"{kind}/owner/repo")
    project.build()
    assert hub.requests[0].path == f"/{prefix}owner/repo/resolve/main/model.onnx"
    assert (project.folder / f"home/hub/{kind}--owner--repo/snapshots/{commit}/model.onnx").exists()
    assert pins(project, "hub")[0]["repository"] == f"{prefix}owner/repo"
    project.build("--locked", "--offline")
    assert f"hf://{prefix}owner/repo" in project.run("init", f"hf://{kind}/owner/repo", "-o", "-").stdout
    assert f"/api/{kind}/owner/repo/revision/main" in [request.path for request in hub.requests]
