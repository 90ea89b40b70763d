"""Includes from git repositories on disk."""

import hashlib
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.git import STAMP, Repository, git_config, include, mark, pins, use
from support.models import files

TOKEN = "made-up-token"


@pytest.fixture
def shared(project):
    repository = Repository(project)
    repository.release("one")
    return repository


@pytest.fixture
def closed():
    """An address that refuses connections. The port stays bound, so that nothing else takes it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield "{}:{}".format(*holder.getsockname())


@pytest.mark.parametrize("rev", ["v1", "annotated", "release/1", "refs/tags/v1", "{commit}", "{commit:.8}"])
def test_revision(project, shared, rev):
    commit = shared.git("rev-parse", "HEAD")
    shared.git("tag", "--annotate", "--message=Release", "annotated")
    shared.git("branch", "release/1")
    shared.release("two", tag=None)
    use(project, rev=(rev := rev.format(commit=commit)))
    project.build()
    assert mark(project) == "one"
    sums = {"base.toml": hashlib.sha256(STAMP.format("one").encode()).hexdigest()}
    assert pins(project) == [{"repository": "shared", "revision": rev, "commit": commit, "sha256": sums}]


def test_default_is_the_committed_head(project, shared):
    shared.release("two", tag=None)
    project.write("shared/base.toml", STAMP.format("uncommitted"))
    use(project, rev=None, git=shared.folder.as_uri())
    project.build()
    assert (mark(project), pins(project)[0]["revision"]) == ("two", "HEAD")


def test_including_file_and_set_win(project, shared):
    use(project, 'vars.mark = "own"')
    project.build()
    assert mark(project) == "own"
    project.build("--set=mark=given")
    assert mark(project) == "given"


def test_relative_address_starts_at_the_recipe(project, shared):
    use(project)
    project.write("deep/er/recipe.toml", include("../../shared") + 'models.model = "../../model.onnx"')
    project.build(recipe="deep/er/recipe.toml")
    assert mark(project) == "one"
    assert (project.folder / "deep/er/recipe.lock").exists() and not (project.folder / "recipe.lock").exists()


def with_parts(project, shared):
    top = 'include = ["../base.toml"]\nfiles."notice.txt" = "notice.txt"'
    shared.commit({"asr/top.toml": top, "asr/notice.txt": "theirs\n"}, "v1")
    project.write("notice.txt", "ours")
    use(project, path="asr/top.toml")


def test_relative_paths_start_in_the_repository(project, shared):
    with_parts(project, shared)
    project.build()
    assert (mark(project), (project.out / "notice.txt").read_text()) == ("one", "theirs\n")


@pytest.mark.parametrize("name", ["asr/top.toml", "base.toml", "asr/notice.txt"])
def test_edited_checkout_is_an_error(project, shared, name):
    with_parts(project, shared)
    project.build()
    (copy,) = project.cache.glob(f"v1/git/*/{name}")
    copy.write_text(copy.read_text() + "\n# Edited.\n")
    errors = project.build(status=1).stderr
    assert name in errors and "is not the file that the lock pins" in errors


def test_repository_includes_another(project, shared):
    outer = Repository(project, "outer")
    outer.commit({"top.toml": include(shared.folder.as_uri())}, "v1")
    use(project, git="outer", path="top.toml")
    project.build("--allow-commands")
    shared.release("two")
    shutil.rmtree(project.cache)
    project.build("--locked", "--allow-commands")
    assert mark(project) == "one"
    assert {pin["repository"] for pin in pins(project)} == {"outer", shared.folder.as_uri()}


def test_equal_relative_addresses_of_two_repositories_stay_apart(project, shared):
    Repository(project, "team/shared").commit({"base.toml": 'vars.mark = "team"'}, "v1")
    project.write("team/part.toml", include())
    use(project).write_text(include().replace("}]", '}, "team/part.toml"]') + 'models.model = "model.onnx"')
    project.build()
    assert mark(project) == "team"


def test_cycle(project, shared):
    shared.commit({"base.toml": include(shared.folder.as_uri())}, "v1")
    use(project)
    assert "includes form a cycle" in project.build(status=2).stderr


@pytest.mark.parametrize("path", ["../../../../outside.toml", "{folder}/outside.toml", "link.toml"])
def test_path_cannot_leave_the_repository(project, shared, path):
    (shared.folder / "link.toml").symlink_to(project.write("outside.toml", STAMP.format("outside")))
    shared.commit({}, "v1")
    use(project, path=path.format(folder=project.folder))
    project.build(status=2)
    assert not project.out.exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rev": "v9"}, "from shared at v9"),
        ({"rev": "0123456789"}, "has no commit 0123456789"),
        ({"path": "absent.toml"}, "has no such file"),
        ({"git": "absent"}, "cannot include base.toml from absent"),
        ({"git": "--version"}, "not a valid address or revision"),
        ({"rev": "--all"}, "not a valid address or revision"),
        ({"rev": ""}, "not a valid address or revision"),
    ],
)
def test_bad_include(project, shared, keys, message):
    use(project, **keys)
    assert message in project.build(status=2).stderr
    assert not (project.folder / "recipe.lock").exists()


def test_git_is_needed_only_to_download(project, shared):
    use(project)
    assert "cannot run `git`" in project.build(status=2, env={"PATH": ""}).stderr
    project.build()
    assert project.build(env={"PATH": ""}).steps("cached") == {"model:stamp"}


def test_variables_of_a_git_hook_do_not_touch_the_users_repository(project, shared):
    own = Repository(project, "own")
    own.release("own")
    before, git = files(own.folder), own.folder / ".git"
    use(project)
    variables = {
        "GIT_DIR": git,
        "GIT_WORK_TREE": own.folder,
        "GIT_INDEX_FILE": git / "index",
        "GIT_OBJECT_DIRECTORY": git / "objects",
        "GIT_ALTERNATE_OBJECT_DIRECTORIES": git / "objects",
        "GIT_QUARANTINE_PATH": git / "objects",
        "GIT_SHALLOW_FILE": git / "shallow",
        "GIT_CONFIG": git / "config",
    }
    project.build(env={name: str(path) for name, path in variables.items()})
    assert mark(project) == "one" and files(own.folder) == before


def test_no_hook_of_the_repository_runs(project, shared):
    project.write("shared/hooks/post-checkout", f"#!/bin/sh\ntouch '{project.folder}/ran'\n").chmod(0o755)
    shared.commit({}, "v1")
    git_config(project, "[core]\nhooksPath = hooks")
    use(project)
    project.build()
    assert not (project.folder / "ran").exists()


@pytest.mark.parametrize("default", ["sha1", "sha256 by variable", "sha256 by setting"])
@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
@pytest.mark.parametrize("rev", ["v1", "{commit}", "{commit:.8}"])
def test_either_hash_function(project, object_format, default, rev):
    commit = Repository(project, object_format=object_format).release("one")
    if default == "sha256 by variable":
        project.env["GIT_DEFAULT_HASH"] = "sha256"
    if default == "sha256 by setting":
        git_config(project, "[init]\ndefaultObjectFormat = sha256")
    use(project, rev=rev.format(commit=commit))
    project.build()
    project.build("--locked", "--offline")
    shutil.rmtree(project.cache)
    project.build("--locked")
    assert (mark(project), pins(project)[0]["commit"]) == ("one", commit)


@pytest.mark.parametrize("setting", ["autocrlf = true", "attributesFile = {attributes}"])
def test_users_line_ends_change_no_byte(project, shared, setting):
    with_parts(project, shared)
    project.run("lock", "recipe.toml")
    shutil.rmtree(project.cache)
    git_config(project, "[core]\n" + setting.format(attributes=project.write("attributes", "* text eol=crlf\n")))
    project.build("--locked")
    assert (project.out / "notice.txt").read_bytes() == b"theirs\n"


@pytest.mark.parametrize("credentials", [f"user:{TOKEN}", TOKEN])
@pytest.mark.parametrize("option", ["--explain", "--offline", "--locked"])
def test_failure_hides_credentials(project, shared, closed, credentials, option):
    use(project, git=f"http://{credentials}@{closed}/recipes.git")
    done = project.run("recipe.toml", "--json", option, status=2)
    assert f"http://{closed}/recipes.git" in done.stderr and TOKEN not in done.stdout + done.stderr


@pytest.mark.parametrize(("right", "wrong"), [("rev =", "tag ="), ("base.toml", "../base.toml")])
def test_mistake_in_the_include_hides_credentials(project, shared, closed, right, wrong):
    recipe = use(project, git=f"http://user:{TOKEN}@{closed}/recipes.git")
    recipe.write_text(recipe.read_text().replace(right, wrong))
    done = project.run("recipe.toml", "--json", status=2)
    assert TOKEN not in done.stdout + done.stderr


def test_credentials_reach_no_file(project, shared, closed):
    address = f"http://user:{TOKEN}@{closed}/recipes.git"
    git_config(project, f'[url "{shared.folder.as_uri()}"]\ninsteadOf = {address}')
    use(project, git=address)
    assert TOKEN not in project.build("--manifest", "--report=report.md").stderr
    assert pins(project)[0]["repository"] == f"http://{closed}/recipes.git"
    assert [name for name, data in files(project.folder).items() if TOKEN.encode() in data] == [
        "gitconfig",
        "recipe.toml",
    ]


@pytest.fixture(params=[401, 403, 404])
def refusing(request):
    """The address of a server that asks for a login, and answers each with this status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(request.param if "Authorization" in self.headers else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="recipes"')
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield "{}:{}".format(*server.server_address)
        server.shutdown()


def logins(project, address, rev, variable, script):
    """How often a build that fails runs the program that `variable` names."""
    program = project.write("login", f"#!/bin/sh\necho \"$1\" >> '{project.folder}/asked'\n{script}\n")
    program.chmod(0o755)
    use(project, git=address, rev=rev)
    assert "git says" in project.build(status=2, env={variable: str(program), "GIT_SSH_VARIANT": "simple"}).stderr
    return len((project.folder / "asked").read_text().splitlines())


@pytest.mark.parametrize("rev", ["v1", "1" * 8, "1" * 40, "1" * 64])
def test_wrong_password_is_asked_for_once(project, shared, refusing, rev):
    # One question for the name, and one for the password.
    assert logins(project, f"http://{refusing}/recipes.git", rev, "GIT_ASKPASS", "echo wrong") == 2


@pytest.mark.parametrize("rev", ["v1", "1" * 40])
def test_refused_ssh_login_is_tried_once(project, shared, rev):
    assert logins(project, "git@recipes.invalid:a.git", rev, "GIT_SSH", "exit 255") == 1


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
@pytest.mark.parametrize("rev", ["v1", "{commit}"])
def test_server_that_hands_out_only_its_branches_and_tags(project, object_format, rev):
    shared = Repository(project, object_format=object_format)
    commit = shared.release("one", tag="v1" if rev == "v1" else None)
    shared.release("two", tag=None)
    git_config(project, "[protocol]\nversion = 0")
    use(project, rev=rev.format(commit=commit))
    project.build()
    assert mark(project) == "one"
