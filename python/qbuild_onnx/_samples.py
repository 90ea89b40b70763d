"""Saves the caller's arrays in the forms that a recipe can name. numpy is needed only if there are any."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ._errors import UsageError

FORM_KEYS = ("images", "audio", "lines", "text", "file")
# What numpy calls an array without a name. qbuild feeds it to a model's only input.
UNNAMED = "arr_0"


def as_recipe_data(samples: Any, place: Path) -> Any:
    """Arrays are saved at `place`, whose name is that of the argument."""
    if is_recipe_form(samples):
        return samples
    if isinstance(samples, (list, tuple)) and samples and all(map(is_recipe_form, samples)):
        return samples
    if isinstance(samples, Mapping) or hasattr(samples, "__array__"):
        rows = place.with_name(f"{place.name}.npz")
        save_arrays(samples, rows, f"`{place.name}`")
        return rows
    if not isinstance(samples, Iterable):
        raise UsageError(f"`{place.name}` is {samples!r}; give an iterable of feeds, a dict of arrays or a path")

    # One at a time, so that a generator's feeds are never all in memory.
    place.mkdir()
    count = 0
    for feed in samples:
        save_arrays(feed, place / f"{count:08}.npz", f"feed {count} of `{place.name}`")
        count += 1
    if count == 0:
        raise UsageError(f"`{place.name}` has no feeds; an iterator can be read only once")
    return place


def is_recipe_form(samples: Any) -> bool:
    """A model may have an input called `audio`, so the value counts too."""
    if isinstance(samples, Mapping):
        return samples.get("generate") is True or any(is_path(samples.get(key)) for key in FORM_KEYS)
    return is_path(samples)


def is_path(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike))


def save_arrays(feed: Any, path: Path, description: str) -> None:
    import numpy

    if not isinstance(feed, Mapping) and not hasattr(feed, "__array__"):
        raise UsageError(f"{description} is a {type(feed).__name__}; give a dict from input names to arrays")
    arrays = feed if isinstance(feed, Mapping) else {UNNAMED: feed}
    # `numpy.savez` would take an input called `file` for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in arrays.items():
            try:
                array = numpy.asarray(value)
                # ONNX Runtime takes strings as objects.
                if array.dtype == object:
                    array = numpy.array(array.tolist())
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    numpy.lib.format.write_array(member, array, allow_pickle=False)
            except (TypeError, ValueError, RuntimeError) as error:
                raise UsageError(f"`{name}` in {description} is no array of numbers or strings: {error}") from error
