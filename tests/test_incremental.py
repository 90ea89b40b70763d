"""A build reruns what changed, and nothing else."""

import random
import shutil

import pytest

from support.models import (
    EXTERNAL,
    RECIPE,
    STEPS,
    aged_projects,
    assert_like_clean_build,
    blobs,
    differing,
    edit_in_place,
    files,
    layers,
    records,
)
from support.tracer import run_traced


@pytest.fixture(scope="module")
def aged(tmp_path_factory):
    return aged_projects(tmp_path_factory.mktemp("aged"), 9)


@pytest.fixture
def built(project):
    project.recipe(RECIPE)
    project.save(layers(), **EXTERNAL)
    assert project.build().built == STEPS
    return project


def written(build):
    return {output["path"].removeprefix("out/recipe/") for output in build.report["outputs"] if output["written"]}


def replace(project, old, new):
    assert old in RECIPE
    project.recipe(RECIPE.replace(old, new))


def save_again(project, model, **options):
    # onnx appends to a data file that is already there.
    (project.folder / "model.weights").unlink(missing_ok=True)
    project.save(model, **options)


HARMLESS = {
    "nothing": lambda project: None,
    "touch": lambda project: [(project.folder / name).touch() for name in ("model.onnx", "model.weights")],
    "comment": lambda project: project.recipe("# A remark.\n" + RECIPE),
    "defaults spelled out": lambda project: replace(project, '"nbits"', '"nbits"\nbits = 4\nops = ["MatMul"]'),
    "renamed step": lambda project: replace(project, "quantized", "integers"),
    "source saved as one file": lambda project: save_again(project, layers()),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_harmless_change_builds_and_writes_nothing(built, change):
    HARMLESS[change](built)
    build = built.build()
    assert (build.built, written(build), len(build.steps("cached"))) == (set(), set(), len(STEPS))


def test_moved_source_folder_builds_nothing(built):
    (built.folder / "moved").mkdir()
    for name in ("model.onnx", "model.weights"):
        shutil.copy(built.folder / name, built.folder / "moved")
        (built.folder / name).unlink()
    shutil.rmtree(built.out)
    assert built.build("--set", "source=moved/model.onnx").built == set()
    assert_like_clean_build(built, "--set", "source=moved/model.onnx")


def test_block_size_reruns_its_branch_and_going_back_reruns_nothing(built):
    before = files(built.out)
    build = built.build("--set", "block_size=64")
    assert (build.built, written(build)) == ({"model:q4", "model:q4f16"}, {"model.q4.onnx", "model.q4f16.onnx"})
    assert built.build().built == set()
    assert differing(files(built.out), before) == []


def test_metadata_reruns_alone_and_stores_no_weight_again(built):
    before = set(blobs(built))
    assert built.build("--set", "author=you").built == {"model:int8"}
    assert 0 < sum(path.stat().st_size for path in set(blobs(built)) - before) < 8192


def test_layout_and_name_rerun_nothing_and_old_data_files_go(built):
    assert built.build("--set", "external=true", "--set", "chunk=20kB").built == set()
    assert "model.q4.onnx_data_1" in files(built.out)
    assert built.build().built == set()
    assert_like_clean_build(built)
    replace(built, "{model}.q4.onnx", "small.onnx")
    build = built.build()
    assert (build.built, written(build)) == (set(), {"small.onnx"})


def test_same_result_stops_the_rebuild(built):
    replace(built, '"nbits"', '"nbits"\nonly = ["layer*"]')
    build = built.build()
    assert (build.built, written(build)) == ({"model:q4"}, set())


def test_weight_edited_behind_its_size_and_time_is_noticed(built):
    edit_in_place(built.folder / "model.weights")
    assert built.build().built == STEPS
    assert_like_clean_build(built)


@pytest.mark.parametrize("name", ["model.q4.onnx", "model.q4.onnx_data"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), edit_in_place], ids=["deleted", "edited"])
def test_output_is_restored_from_the_cache(built, name, damage):
    built.build("--set", "external=true")
    before = files(built.out)
    damage(built.out / name)
    build = built.build("--set", "external=true")
    assert (build.built, build.stderr) == (set(), "")
    assert differing(files(built.out), before) == []


@pytest.mark.linux
def test_aged_source_is_not_read_again(aged):
    project = aged.pop()
    project.build()
    weights = project.folder / "model.weights"

    def is_read():
        return run_traced(project, ["recipe.toml"], ["read"], 1, lambda _: None, weights).acted

    assert not is_read()
    weights.touch()
    assert is_read()


@pytest.mark.parametrize(
    ("change", "rebuilt"),
    [
        (lambda project: None, set()),
        (lambda project: (project.folder / "model.weights").touch(), set()),
        (lambda project: edit_in_place(project.folder / "model.weights"), STEPS),
        (lambda project: save_again(project, layers(seed=1), **EXTERNAL), STEPS),
    ],
    ids=["nothing", "touched", "edited in place", "saved again"],
)
def test_aged_source(aged, change, rebuilt):
    project = aged.pop()
    project.build()
    change(project)
    assert project.build().built == rebuilt
    assert_like_clean_build(project)


def test_aged_source_that_lost_its_data_file_is_an_error(aged):
    project = aged.pop()
    project.build()
    (project.folder / "model.weights").unlink()
    assert "model.weights is missing" in project.build(status=1).stderr


def random_edit(project, rng, settings):
    def damage(paths):
        for path in rng.sample(paths, min(len(paths), rng.choice([1, 3, 100]))):
            size = path.stat().st_size
            rng.choice(
                [path.unlink, lambda p=path: p.write_bytes(b""), lambda p=path, n=size: p.write_bytes(bytes(n))]
            )()

    edits = {
        "block_size": lambda: settings.update(block_size=rng.choice([16, 32, 64])),
        "author": lambda: settings.update(author=rng.choice(["me", "you"])),
        "layout": lambda: settings.update(external=rng.choice(["true", "false"]), chunk=rng.choice(["20kB", "2GB"])),
        "weight": lambda: edit_in_place(project.folder / "model.weights"),
        "model": lambda: save_again(project, layers(seed=rng.randrange(2)), **EXTERNAL),
        "outputs": lambda: damage(sorted(project.out.glob("*.onnx"))),
        "blobs": lambda: damage(blobs(project)),
        "records": lambda: damage([path for path in records(project) if path.parent.name == "actions"]),
        "gc": lambda: project.run("cache", "gc", "--max-size", rng.choice(["50kB", "200kB", "1GB"])),
    }
    name = rng.choice(list(edits))
    edits[name]()
    return name


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_end_in_the_bytes_of_a_clean_build(built, aged, seed):
    project = aged.pop() if seed < 3 else built
    rng, settings = random.Random(seed), {}
    project.build()
    for _ in range(12):
        print([random_edit(project, rng, settings) for _ in range(rng.randint(1, 3))], settings)
        arguments = [f"--set={name}={text}" for name, text in settings.items()]
        if rng.random() < 0.3:
            project.build(rng.choice(["q4", "q4f16", "quantized"]), *arguments)
        project.build(*arguments)
        assert_like_clean_build(project, *arguments)
