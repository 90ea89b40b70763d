"""After any edits, no source has changed, and the output folder is a clean build's or qbuild says how it differs."""

import hashlib
import json
import os
import random
import shutil
from dataclasses import dataclass, field

import pytest

from support.folders import data_files_of, declared_data_files, listed_sums, manifest_sums, stale
from support.models import EXTERNAL, differing, edit_in_place, files, layers

CONFIG, SUMS, MANIFEST = DESCRIPTIONS = ("config.json", "SHA256SUMS", "qbuild-manifest.json")
USERS_FILES = {"README.md": b"mine", "onnx/notes.onnx_data": b"mine too"}
OPS = {"q4": "nbits", "fp16": "fp16", "int8": "int8-dynamic"}
SEEDS = int(os.environ.get("RANDOM_EDIT_SEEDS", 8))
ROUNDS = 15


@dataclass
class Recipe:
    """Its model is `<source>/<name>.onnx`."""

    name: str
    source: str = "a"
    steps: list = field(default_factory=lambda: list(OPS))
    suffix: str = ""
    block_size: int = 32
    external: bool = True
    chunk_size: str = "2 GB"
    has_licence: bool = True
    has_sums: bool = True
    has_manifest: bool = True

    def output(self, step):
        return f"onnx/{self.name}_{step}{self.suffix}.onnx"

    def text(self):
        lines = [
            'include = ["std:transformers-files"]',
            f'models.{self.name} = "sources/{self.source}/{self.name}.onnx"',
            'files.LICENSE = "sources/LICENSE"' * self.has_licence,
            'publish.consumer = "transformers.js"',
            f'publish.checksums = "{SUMS}"' * self.has_sums,
            "publish.manifest = true" * self.has_manifest,
        ]
        for step in self.steps:
            lines += [
                f"[steps.{step}]",
                f'op = "{OPS[step]}"',
                f'output = "{self.output(step)}"',
                f"external_data = {json.dumps(self.external)}",
                f'chunk_size = "{self.chunk_size}"',
                f"block_size = {self.block_size}" * (step == "q4"),
            ]
        return "\n".join(lines)


class Team:
    """People who edit a project at random. Its recipes share one output folder."""

    def __init__(self, project, seed):
        self.project = project
        self.random = random.Random(seed)
        self.recipes = [Recipe("encoder")]
        self.sources = project.folder / "sources"
        for source in "ab":
            for name in ("encoder", "decoder"):
                self.save_model(source, name)
        project.write("sources/LICENSE", "free")
        project.write("sources/a/config.json", '{"model_type": "a"}')
        project.write("sources/a/tokenizer.json", "of a")
        project.write("sources/b/vocab.txt", "of b")
        for name, content in USERS_FILES.items():
            project.write(f"out/recipe/{name}", content.decode())

    def save_model(self, source, name):
        weights = f"{name}.weights"
        (self.sources / source / weights).unlink(missing_ok=True)
        model = layers(seed=self.random.randrange(4))
        self.project.save(model, f"sources/{source}/{name}.onnx", **EXTERNAL | {"location": weights})

    def edit(self):
        edit = self.random.choice(
            [
                self.edit_recipe,
                self.edit_recipe,
                self.edit_recipe,
                self.change_source_folder,
                self.edit_model,
                self.edit_companion,
                self.add_second_recipe,
                self.lose_cache,
                self.damage_output,
                self.copy_output_folder,
            ]
        )
        print(edit.__name__, edit())

    def edit_recipe(self):
        choose = self.random.choice
        values = {
            "steps": self.random.sample(list(OPS), choose([1, 2, 3])),
            "suffix": choose(["", "_v2"]),
            "block_size": choose([16, 32, 64]),
            "external": choose([True, False]),
            "chunk_size": choose(["20 kB", "2 GB"]),
            "has_licence": choose([True, False]),
            "has_sums": choose([True, False]),
            "has_manifest": choose([True, False]),
        }
        recipe, key = choose(self.recipes), choose(list(values))
        setattr(recipe, key, values[key])
        return recipe

    def change_source_folder(self):
        source = self.random.choice("ab")
        for recipe in self.recipes:
            recipe.source = source
        return source

    def edit_model(self):
        recipe = self.random.choice(self.recipes)
        if self.random.random() < 0.5:
            self.save_model(recipe.source, recipe.name)
        else:
            edit_in_place(self.sources / recipe.source / f"{recipe.name}.weights")
        return recipe.name

    def edit_companion(self):
        path = self.sources / self.recipes[0].source / self.random.choice([CONFIG, "tokenizer.json", "vocab.txt"])
        if path.exists() and self.random.random() < 0.5:
            path.unlink()
        else:
            path.write_text(json.dumps({"revision": self.random.randrange(3)}))
        return path.name, path.exists()

    def add_second_recipe(self):
        if len(self.recipes) == 1:
            self.recipes.append(Recipe("decoder", self.recipes[0].source))

    def lose_cache(self):
        if self.random.random() < 0.5:
            shutil.rmtree(self.project.cache, ignore_errors=True)
        else:
            self.project.run("cache", "gc", "--max-size", "0")

    def damage_output(self):
        names = [name for name in files(self.project.out) if name not in USERS_FILES and name != CONFIG]
        if not names:
            return None
        path = self.project.out / self.random.choice(names)
        if self.random.random() < 0.3:
            path.unlink()
        else:
            path.write_bytes(b"\xff" * self.random.choice([7, path.stat().st_size]))
        return path.name, path.exists()

    def copy_output_folder(self):
        """Each file gets another inode, other times and other permissions."""
        moved = self.project.out.rename(self.project.folder / "moved")
        shutil.copytree(moved, self.project.out, copy_function=shutil.copyfile)
        shutil.rmtree(moved)

    def write_recipes(self):
        for recipe in self.recipes:
            self.project.write(f"{recipe.name}.toml", recipe.text())

    def aim_at_a_source(self):
        """Builds one target into the sources' folder, under the name of a file that another step reads."""
        recipe = self.recipes[0]
        name = self.random.choice(list(files(self.sources)))
        text = f"""
            models.model = "sources/{recipe.source}/encoder.onnx"
            steps.q4 = {{ op = "nbits", output = "{name}" }}
            steps.export = {{ op = "command", run = ["true"], inputs.all = "sources", outputs = ["x"] }}
        """
        self.project.write("careless.toml", text)
        assert "overwrite the source" in self.project.run("careless.toml", "q4", "-o", "sources", status=2).stderr

    def build(self, recipe, *arguments):
        build = self.project.build(*arguments, "-o", "out/recipe", recipe=f"{recipe.name}.toml")
        print("build", recipe.name, *arguments, build.stderr)
        return build

    def clean_build(self, recipes):
        folder = self.project.folder / "clean"
        for recipe in recipes:
            self.project.run(f"{recipe.name}.toml", "--cache", folder / "cache", "-o", folder / "out")
        built = files(folder / "out")
        shutil.rmtree(folder)
        return built

    def build_and_check(self):
        self.write_recipes()
        sources = files(self.sources)
        recipes = self.random.sample(self.recipes, len(self.recipes))
        reasons, left_out, forgotten = {}, [], []
        for recipe in recipes:
            targets = self.random.choice([[], [], [self.random.choice(recipe.steps)]])
            flags = ["--prune"] * (self.random.random() < 0.3)
            left_out += [recipe.output(step) for step in recipe.steps if targets and step not in targets]
            before = files(self.project.out)
            build = self.build(recipe, *targets, *flags)
            reasons |= stale(build)
            assert_no_graph_got_other_data(before, files(self.project.out), build)
            forgotten += [name for name, reason in stale(build).items() if reason == "forgotten"]
        if self.random.random() < 0.2:
            self.aim_at_a_source()
        assert differing(files(self.sources), sources) == []

        found = files(self.project.out)
        assert {name: found.pop(name) for name in USERS_FILES} == USERS_FILES
        clean = self.clean_build(recipes)
        assert_differences_were_told(found, clean, reasons, tuple(left_out))
        assert_descriptions_are_true(found, reasons)
        assert_descriptions_are_whole(found, clean, reasons)
        self.delete(forgotten)

    def delete(self, names):
        for name in names:
            (self.project.out / name).unlink(missing_ok=True)

    def follow_the_warnings(self):
        """Building all targets with --prune, and deleting what that leaves, gives a clean build's folder."""
        for recipe in self.recipes * 2:
            reasons = stale(self.build(recipe, "--prune"))
            self.delete(name for name, reason in reasons.items() if reason == "forgotten")
        for recipe in self.recipes:
            assert "warning" not in self.build(recipe).stderr
        assert differing(files(self.project.out), self.clean_build(self.recipes) | USERS_FILES) == []


def graphs_in(found):
    return {name: content for name, content in found.items() if name.endswith(".onnx") and content[0] != 0xFF}


def assert_no_graph_got_other_data(before, after, build):
    published = {output["path"].removeprefix("out/recipe/") for output in build.report["outputs"]}
    for name, content in graphs_in(after).items():
        if name not in published:
            assert all(after.get(file) == before.get(file) for file in [name, *data_files_of(name, content)]), name


def assert_differences_were_told(found, clean, reasons, left_out):
    different = differing(found, clean)
    # What the targets left out may be absent, with its data.
    absent = [name for name in different if name not in found and name.startswith(left_out)]
    told = [name for name in different if name in reasons or name in absent]
    untold = [name for name in different if name not in told]
    # The descriptions are of the folder as it is, so they differ only if the rest does.
    assert untold == [] or (set(untold) <= set(DESCRIPTIONS) and (told or reasons)), reasons


def assert_descriptions_are_true(found, reasons):
    for listing, read in [(SUMS, listed_sums), (MANIFEST, manifest_sums)]:
        if listing in found and listing not in reasons:
            for name, digest in read(found[listing]).items():
                # A damaged output keeps its first sum, so that a check of it fails.
                is_true = name in found and hashlib.sha256(found[name]).hexdigest() == digest
                assert is_true or reasons.get(name) == "changed", (listing, name)
                assert not (is_true and found[name][0] == 0xFF), (listing, name)
    counts = {name.removeprefix("onnx/"): len(data_files_of(name, graph)) for name, graph in graphs_in(found).items()}
    assert declared_data_files(found.get(CONFIG, b"{}")) == {name: count for name, count in counts.items() if count}


def assert_descriptions_are_whole(found, clean, reasons):
    for listing, read in [(SUMS, listed_sums), (MANIFEST, manifest_sums)]:
        if listing in clean:
            missing = read(clean[listing]).keys() - read(found[listing]).keys()
            assert [name for name in missing if name in found and name not in reasons] == [], listing
    if CONFIG not in reasons:
        own, expected = (json.loads(folder.get(CONFIG, b"{}")) for folder in (found, clean))
        assert own | {"transformers.js_config": None} == expected | {"transformers.js_config": None}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_edits(project, seed):
    team = Team(project, seed)
    for _ in range(ROUNDS):
        for _ in range(team.random.randint(1, 3)):
            team.edit()
        team.build_and_check()
    team.follow_the_warnings()
