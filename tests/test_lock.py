"""The lock file, for git includes and for the hub."""

import hashlib
import shutil

import pytest

from support.git import Repository, mark, pins, use
from support.models import EXTERNAL, files, layers

ON_HUB = """
vars.source = "hf://owner/repo"
models.model = "{source}/onnx/model.onnx"
publish.companions = ["config.json", "absent.json"]
steps.q4 = { op = "nbits", output = "q4.onnx" }
"""

# Such files are in people's repositories. Never change this text.
VERSION_1 = """\
# Written by qbuild. Commit it with the recipe; `qbuild lock --update` moves it on.
version = 1

[[git]]
repository = "shared"
revision = "v1"
commit = "@COMMIT@"

[git.sha256]
"base.toml" = "@BASE@"

[[hub]]
repository = "owner/repo"
revision = "main"
commit = "b6589fc6ab0dc82cf12099d1c2d40ab994e8410c"

[hub.sha256]
"notes.txt" = "7692c3ad3540bb803c020b3aee66cd8887123234ea0c6e7143c0add73ff431ed"
"""


@pytest.fixture
def shared(project):
    repository = Repository(project)
    repository.release("one")
    use(project)
    return repository


@pytest.fixture
def lock(project):
    return project.folder / "recipe.lock"


def push(project, hub, seed):
    project.recipe(ON_HUB)
    project.save(layers(seed, 1), f"v{seed}/onnx/model.onnx", **EXTERNAL)
    return hub.push(files(project.folder / f"v{seed}") | {"config.json": b"[%d]" % seed})


def forget(project, *folders):
    for folder in folders:
        shutil.rmtree(project.folder / folder)


@pytest.mark.parametrize("rev", ["v1", "main"])
@pytest.mark.parametrize("update", [["lock", "--update", "recipe.toml"], ["recipe.toml", "--refresh"]])
def test_moved_revision_changes_nothing_until_the_update(project, shared, lock, rev, update):
    use(project, rev=rev)
    project.build()
    before, commit = lock.read_bytes(), shared.release("two")
    assert project.build().built == set()
    forget(project, "cache", "out")
    project.run("lock", "recipe.toml")
    project.build()
    assert (mark(project), lock.read_bytes()) == ("one", before)
    project.run(*update)
    assert pins(project)[0]["commit"] == commit
    project.build("--locked")
    assert mark(project) == "two"


def test_pinned_commit_that_is_gone(project, shared):
    project.build()
    forget(project, "cache", "shared")
    Repository(project).release("two")
    assert "qbuild lock --update" in project.build(status=2).stderr
    project.run("lock", "--update", "recipe.toml")
    project.build()
    assert mark(project) == "two"


@pytest.mark.parametrize("command", [[], ["lock"]])
def test_locked_adds_no_pin(project, shared, lock, command):
    assert "shared@v1" in project.run(*command, "recipe.toml", "--locked", status=2).stderr
    assert not lock.exists() and not project.out.exists()
    project.run("lock", "recipe.toml")
    assert not project.out.exists()
    project.run(*command, "recipe.toml", "--locked")


def test_offline_uses_only_the_cache(project, shared):
    assert "not in the cache" in project.build("--offline", status=2).stderr
    project.run("lock", "recipe.toml")
    forget(project, "shared")
    project.build("--offline", "--locked")
    assert mark(project) == "one"


def test_only_the_lock_command_drops_pins(project, shared, lock):
    project.build()
    use(project, rev="main")
    project.build()
    project.build("--locked")
    assert "shared@v1 is no longer used" in project.run("lock", "--locked", "recipe.toml", status=2).stderr
    assert [pin["revision"] for pin in pins(project)] == ["main", "v1"]
    project.run("lock", "recipe.toml")
    assert [pin["revision"] for pin in pins(project)] == ["main"]


def test_a_recipe_from_stdin_cannot_be_locked(project):
    assert "`lock` needs a recipe in a file" in project.run("lock", "-", status=2).stderr


def test_no_lock_from_a_dry_run_or_a_local_recipe(project, shared, lock):
    project.build("-n")
    project.recipe('include = ["shared/base.toml"]\nmodels.model = "model.onnx"')
    project.build("--locked")
    project.run("lock", "recipe.toml")
    assert not lock.exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-20], "mend it"),
        (lambda data: b"", "lacks `version = 1`"),
        (lambda data: b"\xff" + data, "UTF-8"),
        (lambda data: b"<<<<<<< HEAD\n" + data, "mend it"),
        (lambda data: b'version = 1\n[[package]]\nname = "numpy"\n', "package"),
        (lambda data: data.replace(b"version = 1", b"version = 2\nnew = true"), "needs a newer qbuild"),
        (lambda data: data.replace(b'commit = "', b'commit = "../'), "is not a commit"),
    ],
    ids=["cut", "empty", "binary", "conflict", "foreign", "later", "commit"],
)
def test_unusable_lock_is_refused_and_kept(project, shared, lock, damage, message):
    project.run("lock", "recipe.toml")
    lock.write_bytes(damaged := damage(lock.read_bytes()))
    for command in [[], ["lock", "--update"]]:
        stderr = project.run(*command, "recipe.toml", status=2).stderr
        assert "recipe.lock" in stderr and message in stderr
    assert lock.read_bytes() == damaged


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("", "\r\n"), ("\ufeff", "\n")])
def test_version_1_stays_readable(project, shared, hub, lock, start, line_end):
    base = hashlib.sha256((shared.folder / "base.toml").read_bytes()).hexdigest()
    text = VERSION_1.replace("@COMMIT@", shared.git("rev-parse", "HEAD")).replace("@BASE@", base)
    lock.write_bytes(data := (start + text.replace("\n", line_end)).encode())
    hub.push({"notes.txt": b"one"})
    hub.push({"notes.txt": b"two"})
    shared.release("two")
    use(project, 'files."notes.txt" = "hf://owner/repo/notes.txt"')
    project.build("--locked")
    project.run("lock", "recipe.toml")
    assert (mark(project), (project.out / "notes.txt").read_text(), lock.read_bytes()) == ("one", "one", data)


def test_lock_pins_all_that_a_build_reads_from_the_hub(project, hub):
    commit = push(project, hub, 0)
    project.run("lock", "recipe.toml")
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in hub.commits[commit].items()}
    assert pins(project, "hub") == [{"repository": "owner/repo", "revision": "main", "commit": commit, "sha256": sums}]
    hub.requests.clear()
    assert project.build("--locked", "--offline").built == {"model:q4"}
    assert hub.requests == []


def test_second_machine_gets_the_pinned_commit(project, hub):
    push(project, hub, 0)
    project.build()
    before, commit = files(project.out), push(project, hub, 1)
    forget(project, "home", "cache", "out")
    assert "not in the Hugging Face cache" in project.build("--offline", status=1).stderr
    project.build("--locked")
    assert files(project.out) == before
    assert not (project.folder / "home/hub/models--owner--repo/refs/main").exists()
    project.run("lock", "--update", "recipe.toml")
    assert pins(project, "hub")[0]["commit"] == commit
    assert project.build("--locked").built == {"model:q4"}


def test_pin_does_not_move_the_shared_caches_branch_back(project, hub):
    push(project, hub, 0)
    project.build(env={"HF_HOME": str(project.folder / "elsewhere")})
    newer = push(project, hub, 1)
    project.build(recipe=project.write("other.toml", ON_HUB))
    assert project.build().built == set()
    assert (project.folder / "home/hub/models--owner--repo/refs/main").read_text() == newer


@pytest.mark.parametrize("name", ["onnx/model.weights", "config.json"])
def test_edited_download_is_an_error(project, hub, lock, name):
    commit = push(project, hub, 0)
    project.build()
    before = files(project.out), lock.read_bytes()
    path = project.folder / "home/hub/models--owner--repo/snapshots" / commit / name
    path.write_bytes(bytes(path.stat().st_size))
    for command in [[], ["--refresh"], ["lock"], ["lock", "--update"]]:
        assert f"{name} of owner/repo is not the file" in project.run(*command, "recipe.toml", status=1).stderr
    assert (files(project.out), lock.read_bytes()) == before


def test_new_file_comes_from_the_pinned_commit(project, hub, lock):
    hub.push({"a": b"old", "b": b"old"})
    project.recipe('files.a = "hf://owner/repo/a"')
    project.build()
    hub.push({"a": b"new", "b": b"new"})
    forget(project, "home")
    project.recipe('files.b = "hf://owner/repo/b"')
    assert "out of date" in project.build("--locked", status=2).stderr
    project.build()
    assert (project.out / "b").read_bytes() == b"old"
    assert list(pins(project, "hub")[0]["sha256"]) == ["a", "b"]
    project.run("lock", "recipe.toml")
    assert list(pins(project, "hub")[0]["sha256"]) == ["b"]


def test_failed_refresh_keeps_the_lock(project, hub, lock):
    push(project, hub, 0)
    project.build()
    before = lock.read_bytes()
    push(project, hub, 1)
    hub.faults = [None, 404]
    project.build("--refresh", status=1)
    assert lock.read_bytes() == before
    assert project.build("--offline").built == set()
