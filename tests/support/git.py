"""Recipe repositories on disk, made and read without the user's git settings."""

import os
import subprocess
import tomllib

import onnx

from support.models import layers

STAMP = """
vars.mark = "{}"
[steps.stamp]
op = "metadata"
set.mark = "{{mark}}"
output = "{{model}}.onnx"
"""


class Repository:
    def __init__(self, project, name="shared", object_format="sha1"):
        inherited = project.env.items()
        project.env = {key: text for key, text in inherited if not key.startswith("GIT_")}
        project.env = {key: text for key, text in project.env.items() if not key.lower().endswith("_proxy")}
        project.env |= {
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_TERMINAL_PROMPT": "0",
            "HOME": str(project.folder / "home"),
            "XDG_CONFIG_HOME": str(project.folder / "config"),
        }
        self.env, self.folder = dict(project.env), project.folder / name
        self.folder.mkdir(parents=True)
        self.git("init", "--initial-branch=main", f"--object-format={object_format}")

    def git(self, *arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, check=True)
        return done.stdout.strip()

    def commit(self, files, tag=None):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--message=Change")
        if tag:
            self.git("tag", "--force", tag)
        return self.git("rev-parse", "HEAD")

    def link(self, name, target):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).symlink_to(target)

    def add_submodule(self, path, url, commit):
        """Stages it without a clone, so its address need lead nowhere."""
        (self.folder / path).mkdir(parents=True)
        self.git("config", "--file=.gitmodules", f"submodule.{path}.path", path)
        self.git("config", "--file=.gitmodules", f"submodule.{path}.url", url)
        self.git("update-index", "--add", "--cacheinfo", f"160000,{commit},{path}")

    def release(self, mark, tag="v1"):
        """Commits a base.toml whose one step writes `mark` into the model."""
        return self.commit({"base.toml": STAMP.format(mark)}, tag)


def include(git="shared", rev="v1", path="base.toml"):
    revision = "" if rev is None else f'rev = "{rev}", '
    return f'include = [{{ git = "{git}", {revision}path = "{path}" }}]\n'


def use(project, rest="", **keys):
    """Writes a model, and a recipe for it with one git include."""
    project.save(layers(count=1))
    return project.recipe(include(**keys) + 'models.model = "model.onnx"\n' + rest)


def mark(project):
    return {entry.key: entry.value for entry in onnx.load(project.out / "model.onnx").metadata_props}["mark"]


def pins(project, kind="git"):
    return tomllib.loads((project.folder / "recipe.lock").read_text()).get(kind, [])


def git_config(project, text):
    project.env["GIT_CONFIG_GLOBAL"] = str(project.write("gitconfig", text))
