"""What came of a build, read from the document that `qbuild --json` prints."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class OutputFigures:
    """How far one output of a model is from the fp32 model's. A figure that the output cannot have is None."""

    name: str
    cosine: float | None
    relative_error: float | None
    max_abs_diff: float | None
    kl: float | None
    top1_agreement: float | None


@dataclass(frozen=True)
class Check:
    """One limit of a gate, such as `min_cosine`, with its figure."""

    limit: str
    output: str | None
    measured: float | None
    required: float
    passed: bool


@dataclass(frozen=True)
class Gate:
    """A step's result, held against its fp32 model."""

    passed: bool
    samples: int
    outputs: list[OutputFigures]
    checks: list[Check]


@dataclass(frozen=True)
class Step:
    """One step for one model. `status` is "built", "cached", "failed" or "skipped"."""

    model: str
    name: str
    op: str
    status: str
    bytes: int | None
    source_bytes: int | None
    gate: Gate | None
    #: Its time as a multiple of the fp32 model's, if that was measured.
    latency: float | None
    #: What `auto` or a budget chose, as TOML.
    choice: str | None = field(repr=False)
    warnings: list[str]


@dataclass(frozen=True)
class Output:
    """A file in the output folder. Those of a model, its data files too, have `model` and `step`."""

    path: Path
    bytes: int
    written: bool
    model: str | None
    step: str | None


@dataclass(frozen=True)
class Built:
    """What `build` did. `json` is the whole document, which has further figures."""

    steps: list[Step]
    outputs: list[Output]
    warnings: list[str]
    seconds: float
    json: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Converted:
    """What `convert` wrote. It can stand where a path is expected. `bytes` includes the data files."""

    path: Path
    data_files: list[Path]
    bytes: int
    step: Step
    warnings: list[str]
    json: dict[str, Any] = field(repr=False)

    @property
    def gate(self) -> Gate | None:
        return self.step.gate

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


def read_built(document: dict[str, Any], warnings: list[str]) -> Built:
    return Built(
        steps=[read_step(step) for step in document["steps"]],
        outputs=[read_output(output) for output in document["outputs"]],
        warnings=warnings,
        seconds=document["seconds"],
        json=document,
    )


def read_step(step: dict[str, Any]) -> Step:
    return Step(
        model=step["model"],
        name=step["step"],
        op=step["op"],
        status=step["status"],
        bytes=step["bytes"],
        source_bytes=step["source_bytes"],
        gate=read_gate(step["verify"]) if "verify" in step else None,
        latency=step.get("latency", {}).get("ratio"),
        choice=step.get("weights", {}).get("choice"),
        warnings=step["warnings"],
    )


def read_gate(verdict: dict[str, Any]) -> Gate:
    return Gate(
        passed=verdict["passed"],
        samples=verdict["samples"],
        outputs=[read_figures(output) for output in verdict["outputs"]],
        checks=[read_check(check) for check in verdict["checks"]],
    )


def read_figures(output: dict[str, Any]) -> OutputFigures:
    return OutputFigures(
        name=output["name"],
        cosine=output["cosine"],
        relative_error=output["relative_error"],
        max_abs_diff=output["max_abs_diff"],
        kl=output["kl"],
        top1_agreement=output["top1_agreement"],
    )


def read_check(check: dict[str, Any]) -> Check:
    return Check(
        limit=check["limit"],
        output=check["output"],
        measured=check["measured"],
        required=check["required"],
        passed=check["passed"],
    )


def read_output(output: dict[str, Any]) -> Output:
    return Output(
        path=Path(output["path"]),
        bytes=output["bytes"],
        written=output["written"],
        model=output.get("model"),
        step=output.get("step"),
    )
