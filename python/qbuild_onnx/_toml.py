"""Writes Python values as a recipe spells them."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from ._errors import UsageError


def spell(value: Any, option: str) -> str:
    """Text stays text: its braces name no variable. A key whose value is None is left out."""
    if isinstance(value, (str, os.PathLike)):
        return quote(os.fspath(value).replace("{", "{{").replace("}", "}}"))
    # numpy's arrays and numbers.
    if hasattr(value, "tolist"):
        return spell(value.tolist(), option)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (int, float)):
        return repr(value)
    if isinstance(value, Mapping):
        entries = [f"{quote(str(key))} = {spell(entry, option)}" for key, entry in value.items() if entry is not None]
        return "{ " + ", ".join(entries) + " }"
    if isinstance(value, (set, frozenset)):
        return spell(sorted(value), option)
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(spell(item, option) for item in value) + "]"
    raise UsageError(f"`{option}` cannot be {value!r}; give text, a path, a number, a bool, a list or a dict")


def quote(text: str) -> str:
    # JSON's strings are TOML's, but for this one character.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
