"""`build` and `convert`, which turn their arguments into a command line and a recipe."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from ._errors import UsageError
from ._process import run
from ._progress import Progress, display_for
from ._results import Built, Converted
from ._samples import as_recipe_data
from ._toml import quote, spell


class ModelProto(Protocol):
    """onnx's class, which need not be installed."""

    def SerializeToString(self) -> bytes: ...


def build(
    recipe: str | os.PathLike[str],
    targets: str | Iterable[str] = (),
    *,
    out: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    set: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    remote: str | None = None,
    report: str | os.PathLike[str] | None = None,
    latency: bool = False,
    manifest: bool = False,
    model_card: bool = False,
    force: bool = False,
    keep_going: bool = False,
    dry_run: bool = False,
    prune: bool = False,
    locked: bool = False,
    offline: bool = False,
    refresh: bool = False,
    remote_read_only: bool = False,
    allow_commands: bool = False,
    progress: bool | Callable[[Progress], object] = True,
) -> Built:
    """Builds a recipe, as `qbuild RECIPE TARGET...` does. Each keyword is the option of that name.

    `progress` may be False for silence, or a function that is called in place of the display.
    """
    arguments = options_of(
        out=out,
        cache=cache,
        jobs=jobs,
        remote=remote,
        report=report,
        latency=latency,
        manifest=manifest,
        model_card=model_card,
        force=force,
        keep_going=keep_going,
        dry_run=dry_run,
        prune=prune,
        locked=locked,
        offline=offline,
        refresh=refresh,
        remote_read_only=remote_read_only,
        allow_commands=allow_commands,
    )
    for name, value in (set or {}).items():
        text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else spell(value, name)
        arguments.append(f"--set={name}={text}")
    target_list = [targets] if isinstance(targets, str) else list(targets)
    return run([*arguments, "--", os.path.expanduser(recipe), *target_list], display_for(progress))


def convert(
    model: str | os.PathLike[str] | ModelProto,
    output: str | os.PathLike[str],
    op: str = "auto",
    *,
    calibration: Any = None,
    verify: Mapping[str, Any] | bool | None = None,
    cache: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    remote: str | None = None,
    report: str | os.PathLike[str] | None = None,
    latency: bool = False,
    force: bool = False,
    progress: bool | Callable[[Progress], object] = True,
    **options: Any,
) -> Converted:
    """Converts one model, which is a path, an `hf://` address or a `ModelProto`. `options` are a step's keys.

    `calibration`, and `data` in `verify`, may be:

    - an iterable of feeds, each a dict as `InferenceSession.run` takes it, or one array for a model with one input;
    - one dict of arrays, or one array, whose first axis counts the samples;
    - a path, or a form such as `{"images": "photos"}`, as in a recipe.
    """
    if os.fspath(output).endswith(("/", os.sep)):
        raise UsageError(f"`output` is the folder {os.fspath(output)}; give the name of the file too")
    path = Path(output)
    arguments = options_of(
        out=path.parent, cache=cache, jobs=jobs, remote=remote, report=report, latency=latency, force=force
    )
    with tempfile.TemporaryDirectory(prefix="qbuild-") as folder:
        source = saved_model(model, Path(folder, "model.onnx"))
        step = {**options, "op": op, "output": path.name}
        if calibration is not None:
            step["calibration"] = as_recipe_data(calibration, Path(folder, "calibration"))
        if verify is not None:
            step["verify"] = with_saved_data(verify, Path(folder, "data"))
        built = run([*arguments, "-"], display_for(progress), stdin=recipe_text(source, op, step))

    return Converted(
        path=built.outputs[0].path,
        data_files=[file.path for file in built.outputs[1:]],
        bytes=sum(file.bytes for file in built.outputs),
        step=built.steps[0],
        warnings=built.warnings,
        json=built.json,
    )


def saved_model(model: str | os.PathLike[str] | ModelProto, place: Path) -> str:
    if isinstance(model, (str, os.PathLike)):
        return os.fspath(model)
    place.write_bytes(model.SerializeToString())
    return str(place)


def with_saved_data(verify: Any, place: Path) -> Any:
    if not isinstance(verify, (Mapping, bool)):
        raise UsageError('`verify` is the keys of a gate, such as {"data": feeds, "min_cosine": 0.99}')
    if isinstance(verify, bool) or verify.get("data") is None:
        return verify
    return {**verify, "data": as_recipe_data(verify["data"], place)}


def recipe_text(model: str, step_name: str, step: Mapping[str, Any]) -> str:
    """With a line for each key, so that an error shows only the one at fault."""
    lines = [f"models.model = {spell(model, 'model')}", f"[steps.{quote(step_name)}]"]
    for key, value in step.items():
        if value is not None:
            lines.append(f"{quote(key)} = {spell(value, key)}")
    return "\n".join(lines) + "\n"


def options_of(**values: str | os.PathLike[str] | int | None) -> list[str]:
    """A value is joined to its option, so that it cannot be taken for another."""
    options = []
    for name, value in values.items():
        option = "--" + name.replace("_", "-")
        if value is True:
            options.append(option)
        elif isinstance(value, (str, os.PathLike)):
            options.append(f"{option}={os.path.expanduser(value)}")
        elif value is not None and value is not False:
            options.append(f"{option}={value}")
    return options
