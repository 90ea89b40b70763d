"""Runs the `qbuild` program, and follows the events that it prints."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ._errors import BuildError, Error, QbuildWarning, UsageError
from ._progress import Display, Progress
from ._results import Built, read_built

USAGE_STATUS = 2
# From `run`, through `build` or `convert`, to their caller.
CALLER_LEVEL = 3


def run(arguments: list[str], display: Display, stdin: str = "") -> Built:
    command = [find_program(), "--events", *arguments]
    # With files, the program can never wait for us to read or write.
    with tempfile.TemporaryFile() as input_file, tempfile.TemporaryFile() as error_file:
        input_file.write(stdin.encode())
        input_file.seek(0)
        with subprocess.Popen(
            command, stdin=input_file, stdout=subprocess.PIPE, stderr=error_file, env=environment()
        ) as process:
            try:
                built = follow(process.stdout or [], display)
            except BaseException:
                # Ctrl-C in a notebook reaches only this process.
                process.terminate()
                process.wait()
                raise
            finally:
                display.close()
        error_file.seek(0)
        message = error_file.read().decode(errors="replace").strip()

    for text in built.warnings if built else []:
        warnings.warn(text, QbuildWarning, stacklevel=CALLER_LEVEL)
    if process.returncode == 0 and built is not None:
        return built
    kind = UsageError if process.returncode == USAGE_STATUS else BuildError
    raise kind(without_prefix(message) or f"qbuild ended with status {process.returncode}", built)


def follow(lines: Iterable[bytes], display: Display) -> Built | None:
    built = None
    warning_texts: list[str] = []
    for line in lines:
        event: dict[str, Any] = json.loads(line)
        if event["event"] == "progress":
            display.update(Progress(event["task"], event["done"], event["total"]))
        elif event["event"] == "ended":
            display.end_task(event["task"])
        elif event["event"] == "line":
            display.print_line(event["text"])
        elif event["event"] == "warning":
            warning_texts.append(event["text"])
        elif event["event"] == "result":
            built = read_built(event["result"], warning_texts)
    return built


def without_prefix(message: str) -> str:
    """A traceback says itself that this is an error."""
    prefix = "error: "
    return message[len(prefix) :] if message.startswith(prefix) else message


def find_program() -> str:
    """The one that was installed with this module, whether or not its folder is on the PATH."""
    if chosen := os.environ.get("QBUILD_PROGRAM"):
        return chosen
    for distribution in importlib.metadata.distributions(name="qbuild-onnx"):
        for file in distribution.files or []:
            if file.name in ("qbuild", "qbuild.exe"):
                return str(file.locate())
    raise Error("the qbuild program is missing; reinstall qbuild-onnx, or set QBUILD_PROGRAM to its path")


def environment() -> dict[str, str]:
    variables = {**os.environ, "NO_COLOR": "1"}
    variables.pop("CLICOLOR_FORCE", None)
    # A notebook's Python is often neither the active environment's nor the first on the PATH.
    runtime = importlib.util.find_spec("onnxruntime")
    if runtime is not None and runtime.origin is not None and not variables.get("ORT_DYLIB_PATH"):
        folder = Path(runtime.origin).with_name("capi")
        if any(folder.glob("libonnxruntime.*")) or any(folder.glob("onnxruntime.dll")):
            variables["ORT_DYLIB_PATH"] = str(folder)
    return variables
