"""Links, submodules and Git LFS pointers in a recipe repository."""

import shutil

import pytest

from support.git import STAMP, Repository, git_config, mark, pins, use
from support.models import EXTERNAL, layers

COPY = 'steps.copy = { op = "copy", output = "{model}.onnx" }\n'
PACK = """
files.packed = "step://pack/packed"
steps.pack = { op = "command", run = ["sh", "-c", "cat in/* > packed"], inputs.in = "SOURCE", outputs = ["packed"] }
"""
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
ALLOW_FILE = '[protocol "file"]\nallow = always'


@pytest.fixture
def shared(project):
    return Repository(project)


def release(project, shared, text):
    commit = shared.commit({"base.toml": text}, "v1")
    use(project)
    return commit


def error_of(project, *arguments):
    errors = project.build("--allow-commands", *arguments, status=2).stderr
    assert not project.out.exists()
    return errors


@pytest.mark.parametrize("path", ["asr/tokens.txt", "chain", "folder/tokens.txt", "asr/top/asr/top/folder/tokens.txt"])
def test_link_gives_its_targets_content(project, shared, path):
    project.write("shared/data/tokens.txt", "a 0\n")
    shared.link("asr/tokens.txt", "../data/tokens.txt")
    shared.link("chain", "asr/tokens.txt")
    shared.link("folder", "data")
    shared.link("asr/top", "..")
    release(project, shared, f'files.a = "{path}"')
    git_config(project, "[core]\nsymlinks = false")
    project.build()
    assert (project.out / "a").read_text() == "a 0\n" and not (project.out / "a").is_symlink()
    assert "data/tokens.txt" in pins(project)[0]["sha256"]


def test_links_as_includes_models_and_inputs(project, shared):
    project.save(layers(count=1), "shared/real/theirs.onnx", **EXTERNAL)
    project.write("shared/real/part.toml", STAMP.format("linked"))
    project.write("shared/real/text/a", "one ")
    shared.link("real/text/b", "a")
    shared.link("part.toml", "real/part.toml")
    shared.link("linked", "real")
    release(
        project, shared, 'include = ["part.toml"]\nmodels."*" = "linked/*.onnx"' + PACK.replace("SOURCE", "linked/text")
    )
    project.build("--allow-commands")
    assert mark(project) == "linked" and (project.out / "theirs.onnx").is_file()
    assert (project.out / "packed").read_text() == "one one "


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("{folder}/outside.txt", "outside the repository"),
        ("../../../../../outside.txt", "outside the repository"),
        ("absent", "which does not exist"),
        ("bad.onnx", "leads in a loop"),
    ],
)
@pytest.mark.parametrize(
    "theirs",
    [
        'files.a = "data/bad.onnx"',
        'files.a = "chain/deeper"',
        'include = ["data/bad.onnx"]',
        'models."*" = "**/*.onnx"',
        PACK.replace("SOURCE", "data"),
    ],
    ids=["file", "chain", "include", "glob", "input"],
)
def test_bad_link_is_an_error_where_it_is_used(project, shared, theirs, target, message):
    project.write("outside.txt", "made-up-secret")
    shared.link("data/bad.onnx", target.format(folder=project.folder))
    shared.link("chain", "data/bad.onnx")
    release(project, shared, theirs)
    errors = error_of(project)
    assert "data/bad.onnx" in errors and message in errors and "base.toml:" in errors
    assert "made-up-secret" not in errors


def test_bad_link_as_a_companion(project, shared):
    project.save(layers(count=1), "shared/onnx/theirs.onnx")
    shared.link("tokens.txt", project.write("outside.txt", "made-up-secret"))
    release(project, shared, 'models.theirs = "onnx/theirs.onnx"\npublish.companions = ["tokens.txt"]')
    assert "outside the repository" in error_of(project)


def test_what_is_not_used_does_no_harm(project, shared):
    project.save(layers(count=1), "shared/models/theirs.onnx")
    project.write("shared/models/large.bin", POINTER)
    shared.link("models/out", project.write("outside.txt", ""))
    shared.link("models/dangling", "absent")
    shared.link("models/loop", "loop")
    shared.add_submodule("vendor", "../absent", "1" * 40)
    release(project, shared, COPY + 'models."*" = "models/**/*.onnx"')
    project.build()
    assert (project.out / "theirs.onnx").is_file()


def test_executable_bit_survives(project, shared):
    project.write("shared/tool.sh", "#!/bin/sh\necho ran > result\n").chmod(0o755)
    step = '{ op = "command", run = ["./tool.sh"], inputs."tool.sh" = "tool.sh", outputs = ["result"] }'
    release(project, shared, f'steps.tool = {step}\nfiles.result = "step://tool/result"')
    project.build("--allow-commands")
    (copy,) = project.cache.glob("v1/git/*/tool.sh")
    assert copy.stat().st_mode & 0o100 and (project.out / "result").read_text() == "ran\n"


@pytest.mark.parametrize(
    "theirs",
    ['files.a = "data/model.weights"', 'models.a = "data/a.onnx"', PACK.replace("SOURCE", "data")],
    ids=["file", "data file", "input"],
)
def test_lfs_pointer_is_refused(project, shared, theirs):
    project.save(layers(count=1), "shared/data/a.onnx", **EXTERNAL)
    project.write("shared/data/model.weights", POINTER)
    release(project, shared, theirs)
    assert "data/model.weights is only a Git LFS pointer" in error_of(project)


@pytest.fixture
def nested(project, shared):
    """`shared` has the submodule vendor/lib, which has the submodule inner. Both have moved on since."""
    inner, library = Repository(project, "team/inner"), Repository(project, "team/library")
    library.add_submodule("inner", "../inner", inner.commit({"a.txt": "pinned\n"}))
    shared.add_submodule("vendor/lib", "../team/library", library.release("pinned"))
    shared.link("linked", "vendor/lib/inner")
    inner.commit({"a.txt": "later\n"})
    library.release("later")


@pytest.mark.usefixtures("nested")
def test_submodules_are_at_the_pinned_commits(project, shared):
    release(project, shared, 'include = ["vendor/lib/base.toml"]\nfiles.a = "linked/a.txt"')
    git_config(project, ALLOW_FILE)
    project.build()
    shutil.rmtree(project.folder / "team")
    project.build("--offline", "--locked")
    assert (mark(project), (project.out / "a").read_text()) == ("pinned", "pinned\n")
    assert "vendor/lib/inner/a.txt" in pins(project)[0]["sha256"]


@pytest.mark.usefixtures("nested")
def test_submodule_follows_gits_rules_and_is_tried_again(project, shared):
    release(project, shared, PACK.replace("SOURCE", "linked"))
    errors = error_of(project)
    assert "cannot fetch the submodule vendor/lib" in errors and "transport 'file' not allowed" in errors
    git_config(project, ALLOW_FILE)
    assert "downloads are turned off" in error_of(project, "--offline")
    project.build("--allow-commands")
    assert (project.out / "packed").read_text() == "pinned\n"


@pytest.mark.parametrize(("url", "message"), [("--version", "not a valid address"), (None, "has no address for it")])
def test_submodule_with_a_bad_address(project, shared, url, message):
    shared.add_submodule("vendor", "unused", "1" * 40)
    project.write("shared/.gitmodules", f'[submodule "a"]\npath = vendor\nurl = {url}' if url else "")
    release(project, shared, 'files.a = "vendor/a.txt"')
    errors = error_of(project)
    assert "submodule vendor" in errors and message in errors


def test_checkout_in_the_first_layout_is_not_trusted(project, shared):
    project.write("shared/tokens.txt", "a 0\n")
    shared.link("link.txt", "tokens.txt")
    commit = release(project, shared, 'files.a = "link.txt"\n')
    use(project, rev=commit)
    old = project.cache / "v1/git" / commit
    shutil.copytree(shared.folder, old, ignore=shutil.ignore_patterns(".git"))
    (old / "link.txt").write_text("tokens.txt")
    assert "link.txt may be a link" in error_of(project, "--offline")
    project.build()
    assert (project.out / "a").read_text() == "a 0\n"


def test_checkout_in_the_first_layout_serves_its_plain_files_offline(project, shared):
    project.write("shared/VERSION", "1.2")
    commit = release(project, shared, 'files.a = "VERSION"\n')
    use(project, rev=commit)
    shutil.copytree(shared.folder, project.cache / "v1/git" / commit, ignore=shutil.ignore_patterns(".git"))
    project.build("--offline")
    assert (project.out / "a").read_text() == "1.2"
