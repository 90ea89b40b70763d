"""The output folder holds what the recipe builds, or the build says what is stale. It keeps its own record."""

import hashlib
import json
import math
import resource
import shutil
import subprocess

import onnx
import pytest
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

from support.folders import declared_data_files, listed_sums, manifest_sums, removed, stale
from support.models import RECORD, assert_like_clean_build, differing, files, layers
from support.project import QBUILD, ROOT, Project
from support.tracer import run_traced

RECIPE = """
include = ["std:transformers-files"]

[vars]
source = "a"
name = "model"
external = false
block_size = 32

[models]
model = "{source}/model.onnx"

[publish]
consumer = "transformers.js"
checksums = "SHA256SUMS"
manifest = true

[steps.q4]
op = "nbits"
block_size = "{block_size}"
output = "onnx/{name}_q4.onnx"
external_data = "{external}"

[steps.fp16]
op = "fp16"
output = "onnx/{name}_fp16.onnx"
external_data = "{external}"
"""
Q4, FP16 = "onnx/model_q4.onnx", "onnx/model_fp16.onnx"
RECORD_FILE = f"{RECORD}/.outputs-v1.jsonl"


def copy_folder(project):
    moved = project.out.rename(project.folder / "moved")
    shutil.copytree(moved, project.out)
    shutil.rmtree(moved)


# Each of these makes the cache's own notes on the output folder useless.
FORGETTING = {
    "nothing": lambda project: None,
    "deleted cache": lambda project: shutil.rmtree(project.cache),
    "gc": lambda project: project.run("cache", "gc", "--max-size", "0"),
    "chmod": lambda project: subprocess.run(["chmod", "-R", "go-r", project.out], check=True),
    "copy": copy_folder,
}


@pytest.fixture(params=FORGETTING)
def forget(request):
    return FORGETTING[request.param]


@pytest.fixture
def project(project):
    project.save(layers(), "a/model.onnx")
    project.save(layers(seed=1), "b/model.onnx")
    project.write("a/config.json", '{"model_type": "a"}')
    project.write("a/tokenizer.json", "of a")
    project.write("b/vocab.txt", "of b")
    project.recipe(RECIPE)
    return project


def sums(project):
    listed = listed_sums((project.out / "SHA256SUMS").read_bytes())
    in_manifest = manifest_sums((project.out / "qbuild-manifest.json").read_bytes())
    assert in_manifest.keys() - listed.keys() == {"SHA256SUMS"} and listed.items() <= in_manifest.items()
    return listed


def test_a_target_does_not_vouch_for_a_damaged_output(project, forget):
    project.build()
    before = sums(project)
    (project.out / FP16).write_bytes((project.out / FP16).read_bytes()[:100])
    forget(project)
    assert stale(project.build("q4")) == {FP16: "changed"}
    assert sums(project) == before
    assert FP16 in project.run("check", project.out, status=1).stdout
    assert stale(project.build()) == {}
    assert_like_clean_build(project)


def test_a_large_output_is_held_to_its_whole_sum(project):
    project.save(layers(count=240), "a/model.onnx")
    project.build()
    path = project.out / FP16
    assert path.stat().st_size > 16 << 20
    with path.open("r+b") as file:
        file.seek(20_000)  # Between two of the samples by which the record knows a large file.
        file.write(b"damage")
    assert stale(project.build("q4")) == {FP16: "changed"}


@pytest.mark.parametrize("change", ["--set=source=b", "--set=block_size=64", "--set=external=true"])
def test_a_target_says_which_other_outputs_are_out_of_date(project, forget, change):
    project.build()
    forget(project)
    assert stale(project.build("fp16")) == {}
    assert stale(project.build("fp16", change)) == {Q4: "outdated"}
    assert stale(project.build("fp16")) == {}


def shared_data_recipe(project, name, source):
    project.recipe(f"""
        models.model = "{source}/model.onnx"
        steps.q4 = {{ op = "nbits", output = "{name}", external_data = true, data_file = "weights.bin" }}
    """)


def test_an_old_graph_never_meets_new_data(project, forget):
    shared_data_recipe(project, "v1.onnx", "a")
    project.build()
    forget(project)
    shared_data_recipe(project, "v2.onnx", "b")
    assert removed(project.build()) == ["v1.onnx"]
    assert_like_clean_build(project)


def test_the_data_of_a_graph_that_is_not_known_to_be_qbuilds_stays(project):
    shared_data_recipe(project, "v1.onnx", "a")
    project.build()
    shutil.rmtree(project.cache)
    shutil.rmtree(project.out / ".cache")
    before = files(project.out)
    shared_data_recipe(project, "v2.onnx", "b")
    assert "weights.bin is the data of out/recipe/v1.onnx" in project.build(status=1).stderr
    assert differing(files(project.out), before) == []


def test_a_users_copy_of_a_graph_is_named_when_its_data_is_replaced(project):
    project.build("--set=external=true")
    shutil.copy(project.out / Q4, project.out / "onnx/mine.onnx")
    assert stale(project.build("--set=external=true", "--set=source=b")) == {"onnx/mine.onnx": "lost-its-data"}


def test_another_models_companions_go(project, forget):
    project.build()
    forget(project)
    assert removed(project.build("--set=source=b")) == ["config.json", "tokenizer.json"]
    assert_like_clean_build(project, "--set=source=b")


def test_an_edited_companion_stays_and_is_named(project):
    project.build()
    project.write("out/recipe/tokenizer.json", "edited")
    assert stale(project.build("--set=source=b")) == {"tokenizer.json": "kept"}
    assert stale(project.build("--set=source=b", "--prune")) == {"tokenizer.json": "forgotten"}
    assert stale(project.build("--set=source=b")) == {}
    assert (project.out / "tokenizer.json").read_text() == "edited" and "tokenizer.json" not in sums(project)


@pytest.mark.parametrize("source", ["a", "b"], ids=["edited config", "generated config"])
def test_unused_data_files_go_with_their_entries_in_the_config(project, forget, source):
    project.build("--set=external=true", f"--set=source={source}")
    assert declared_data_files((project.out / "config.json").read_bytes()) == {"model_q4.onnx": 1, "model_fp16.onnx": 1}
    forget(project)
    project.build(f"--set=source={source}")
    assert_like_clean_build(project, f"--set=source={source}")


def test_a_data_file_that_the_users_graph_reads_stays(project):
    project.build("--set=external=true")
    shutil.copy(project.out / Q4, project.out / "onnx/mine.onnx")
    assert stale(project.build()) == {f"{Q4}_data": "kept"}
    onnx.checker.check_model(project.out / "onnx/mine.onnx", full_check=True)


def test_a_model_that_is_no_longer_built_goes_only_on_request(project, forget):
    project.build("--set=external=true")
    forget(project)
    former = sorted([Q4, FP16, f"{Q4}_data", f"{FP16}_data"])
    for _ in range(2):
        assert stale(project.build("--set=name=new")) == dict.fromkeys(former, "no-longer-built")
    assert not set(former) & sums(project).keys()
    before = files(project.out)
    assert removed(project.build("--set=name=new", "--prune", "--dry-run")) == former
    assert differing(files(project.out), before) == []
    assert f"removed out/recipe/{Q4}" in " ".join(
        project.run("recipe.toml", "--set=name=new", "--prune").stdout.split()
    )
    assert_like_clean_build(project, "--set=name=new")


def test_a_build_that_fails_prunes_nothing(project):
    project.build()
    project.recipe(RECIPE + 'only = ["no such node"]')
    assert removed(project.build("--set=name=new", "--prune", "--keep-going", status=1)) == []
    assert (project.out / Q4).exists()


def test_a_former_output_that_is_now_a_source_stays(project):
    project.build()
    project.recipe(f'models.model = "out/recipe/{FP16}"\nsteps.copy = {{ op = "copy", output = "copy.onnx" }}')
    assert FP16 not in removed(project.build("--prune"))
    assert (project.out / FP16).exists()


def test_the_users_files_are_neither_removed_nor_listed(project):
    project.save(layers(seed=2), "out/recipe/onnx/theirs.onnx")
    project.write("out/recipe/tokenizer_config.json", "theirs")
    theirs = files(project.out)
    project.build()
    assert stale(project.build("--set=source=b", "--set=name=new", "--prune")) == {}
    assert theirs.items() <= files(project.out).items() and not theirs.keys() & sums(project).keys()


def test_the_users_config_is_amended_and_stays_theirs(project):
    config = project.write("out/recipe/config.json", '{"model_type": "theirs"}')
    project.build("--set=source=b", "--set=external=true")
    assert json.loads(config.read_text())["model_type"] == "theirs"
    assert len(declared_data_files(config.read_bytes())) == 2 and "config.json" not in sums(project)
    project.build("--set=source=b", "--prune")
    assert json.loads(config.read_text())["model_type"] == "theirs"
    assert declared_data_files(config.read_bytes()) == {}


def build_second(project, *arguments):
    project.write("second.toml", RECIPE)
    return project.build("-o", "out/recipe", *arguments, recipe="second.toml")


@pytest.mark.parametrize("source", ["a", "b"], ids=["edited config", "generated config"])
def test_a_second_recipe_keeps_the_firsts_entries(project, forget, source):
    settings = ["--set=external=true", f"--set=source={source}", "--prune"]
    project.build(*settings)
    forget(project)
    assert "warning" not in build_second(project, "--set=name=second", *settings).stderr
    both = files(project.out)
    assert len(declared_data_files(both["config.json"])) == 4
    assert sums(project) == {
        name: hashlib.sha256(content).hexdigest()
        for name, content in both.items()
        if name not in ("SHA256SUMS", "qbuild-manifest.json")
    }
    assert "warning" not in project.build(*settings).stderr
    assert differing(files(project.out), both) == []


def test_a_generated_config_does_not_depend_on_the_order_of_the_builds(project):
    def build_both():
        project.build("--set=source=b", "--set=external=true")
        build_second(project, "--set=source=b", "--set=name=second")
        return files(project.out)

    assert differing(build_both(), build_both()) == []


def test_a_generated_config_goes_when_no_recipe_needs_it(project):
    project.build("--set=source=b")
    build_second(project, "--set=source=b", "--set=name=second", "--set=external=true")
    project.build("--set=source=b")
    assert "config.json" in removed(build_second(project, "--set=source=b", "--set=name=second"))


def test_a_config_that_is_wrong_does_not_stay_for_a_former_model(project):
    project.build("--set=name=former")
    project.build("--set=external=true")
    assert "config.json" in removed(project.build("--set=source=b"))


def test_a_second_recipe_says_what_it_replaces(project):
    project.build()
    stderr = build_second(project, "--set=block_size=64").stderr
    assert f"replaced what recipe.toml had written: {Q4}\n" in stderr
    project.run("check", "--strict", project.out)


def test_the_outputs_of_a_deleted_recipe_are_named(project):
    build_second(project, "--set=name=second")
    (project.folder / "second.toml").unlink()
    former = ["onnx/second_q4.onnx", "onnx/second_fp16.onnx"]
    assert stale(project.build("--prune")) == dict.fromkeys(former, "unknown-recipe")


def test_a_project_that_has_moved_still_owns_its_outputs(project, tmp_path_factory):
    project.build()
    moved = type(project)(shutil.copytree(project.folder, tmp_path_factory.mktemp("moved") / "here"))
    assert removed(moved.build("--set=name=new", "--prune")) == [FP16, Q4]


def test_the_record_is_not_uploaded(project):
    project.build()
    names = [str(path.relative_to(project.out)) for path in project.out.rglob("*") if path.is_file()]
    assert RECORD_FILE in names
    assert sorted(filter_repo_objects(names, ignore_patterns=DEFAULT_IGNORE_PATTERNS)) == sorted(files(project.out))
    subprocess.run(["git", "init", "-q"], cwd=project.out, check=True)
    added = subprocess.run(["git", "add", "-n", "."], cwd=project.out, check=True, capture_output=True, text=True)
    assert "config.json" in added.stdout and ".cache" not in added.stdout


def test_equal_builds_leave_equal_records(project):
    project.build("--set=external=true", "--set=source=b", "--set=name=old")
    project.build("--prune")
    project.run("recipe.toml", "--cache", "other", "-o", "elsewhere", "-j1")
    assert (project.out / RECORD_FILE).read_text() == (project.folder / "elsewhere" / RECORD_FILE).read_text()


@pytest.mark.parametrize("name", ["../../precious", "{folder}/precious", "link/precious", ".git/precious"])
def test_a_record_from_elsewhere_removes_nothing_outside_the_outputs(project, name):
    project.build()
    kept = [project.write(path, "of a") for path in ("precious", "out/recipe/.git/precious")]
    (project.out / "link").symlink_to(project.folder)
    record = project.out / RECORD_FILE
    record.write_text(record.read_text().replace("tokenizer.json", name.format(folder=project.folder)))
    project.build("--prune")
    assert [path.read_text() for path in kept] == ["of a"] * 2


def test_a_folder_without_its_record_is_known_by_its_manifest(project):
    project.build("--set=external=true")
    shutil.rmtree(project.cache)
    shutil.rmtree(project.out / ".cache")
    project.build("--set=source=b")
    assert_like_clean_build(project, "--set=source=b")


@pytest.mark.linux
def test_removing_data_files_takes_reads_in_proportion(project):
    model = layers(count=1)
    reads = []
    for count in (10, 60):
        for index in range(count):
            project.save(model, f"models/{index}.onnx")
        project.recipe("""
            vars.external = true
            models."*" = "models/*.onnx"
            steps.q4 = { op = "nbits", output = "{model}.onnx", external_data = "{external}" }
        """)
        project.build()
        traced = run_traced(project, ["recipe.toml", "--set=external=false"], ["read"], math.inf, None)
        assert traced.status == 0 and len(files(project.out)) == count
        reads.append(traced.calls)
    assert reads[1] < 8 * reads[0]


def run_with_256_files(project, *arguments):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    done = subprocess.run([QBUILD, *arguments], cwd=project.folder, env=project.env, preexec_fn=limit, timeout=120)
    assert done.returncode == 0


def test_300_chunks_need_few_file_handles(project):
    project.save(layers(count=300))
    chunked = 'external_data = true, chunk_size = "1 kB"'
    project.recipe(f'models.model = "model.onnx"\nsteps.a = {{ op = "fp16", output = "a.onnx", {chunked} }}')
    run_with_256_files(project, "recipe.toml", "--manifest")
    assert len(list(project.out.glob("a.onnx_data*"))) == 300
    onnx.checker.check_model(project.out / "a.onnx")
    project.write(
        "again.toml",
        f"""
        models.model = "out/recipe/a.onnx"
        steps.a = {{ op = "copy", output = "a.onnx", {chunked} }}
        files.n = "step://pack/n"
        [steps.pack]
        op = "command"
        run = ["sh", "-c", "ls > n"]
        inputs."a.onnx" = "out/recipe/a.onnx"
        outputs = ["n"]
        """,
    )
    run_with_256_files(project, "again.toml")
    assert differing(files(project.folder / "out/again"), files(project.out)) == ["n", "qbuild-manifest.json"]


def test_a_record_of_the_first_version_is_read_whole(tmp_path_factory):
    """The fixture is a project after builds of second.toml and recipe.toml into one folder, without their cache."""
    project = Project(shutil.copytree(ROOT / "tests/released/record-1", tmp_path_factory.mktemp("record") / "project"))
    project.recipe("""
        models.model = "model.onnx"
        publish.checksums = "SHA256SUMS"
        steps.copy = { op = "copy", output = "renamed.onnx" }
    """)
    former = ["LICENSE", "config.json", "model.onnx", "model.onnx_data", "vocab.txt"]
    build = project.build()
    assert stale(build) == dict.fromkeys(former, "no-longer-built") and removed(build) == ["qbuild-manifest.json"]
    assert removed(project.build("--prune")) == former
    assert listed_sums((project.out / "SHA256SUMS").read_bytes()).keys() == {"renamed.onnx", "second.onnx"}
