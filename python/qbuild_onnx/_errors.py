"""What a build raises, and warns with."""

from __future__ import annotations

from ._results import Built


class Error(Exception):
    """Its text is qbuild's message. `built` has what was done before, such as the figures of a gate that failed."""

    def __init__(self, message: str, built: Built | None = None) -> None:
        super().__init__(message)
        self.built = built


class UsageError(Error):
    """The recipe or the arguments are at fault."""


class BuildError(Error):
    """A step or a gate failed, or a model could not be read."""


class QbuildWarning(UserWarning):
    """Something is wrong that did not fail the build, such as a result that is slower than fp32."""
