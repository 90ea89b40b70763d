"""Builds q4, fp16 and int8 variants of ONNX models, by running the `qbuild` program that comes with this package."""

from ._api import build, convert
from ._errors import BuildError, Error, QbuildWarning, UsageError
from ._progress import Progress
from ._results import Built, Check, Converted, Gate, Output, OutputFigures, Step

__all__ = [
    "BuildError",
    "Built",
    "Check",
    "Converted",
    "Error",
    "Gate",
    "Output",
    "OutputFigures",
    "Progress",
    "QbuildWarning",
    "Step",
    "UsageError",
    "build",
    "convert",
]
