"""Shows a build's progress in a terminal or a notebook, or hands it to the caller's function."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """A download, a step or the writing of outputs has got further. `total` is 0 while it is not known."""

    task: str
    done: int
    total: int


class Display:
    """Shows nothing."""

    def update(self, progress: Progress) -> None:
        pass

    def end_task(self, task: str) -> None:
        pass

    def print_line(self, text: str) -> None:
        pass

    def close(self) -> None:
        pass


class Callback(Display):
    def __init__(self, function: Callable[[Progress], object]) -> None:
        self.function = function

    def update(self, progress: Progress) -> None:
        self.function(progress)


class StatusLine(Display):
    """Prints a line for each step. Below them, one line with the running tasks is redrawn, unless this is a log."""

    def __init__(self) -> None:
        # A notebook is no terminal, but obeys a carriage return. It shows stderr as an error.
        is_notebook = "ipykernel" in sys.modules
        self.stream = sys.stdout if is_notebook else sys.stderr
        self.can_redraw = is_notebook or self.stream.isatty()
        self.tasks: dict[str, str] = {}
        self.shown = ""

    def update(self, progress: Progress) -> None:
        share = f" {100 * progress.done // progress.total}%" if progress.total else ""
        self.tasks[progress.task] = progress.task + share
        self.draw_tasks()

    def end_task(self, task: str) -> None:
        self.tasks.pop(task, None)
        self.draw_tasks()

    def print_line(self, text: str) -> None:
        self.draw("")
        print(text, file=self.stream, flush=True)
        self.draw_tasks()

    def close(self) -> None:
        self.draw("")

    def draw_tasks(self) -> None:
        text = "".join(filter(str.isprintable, ", ".join(self.tasks.values())))
        # A line that wraps cannot be drawn over.
        self.draw(text[: shutil.get_terminal_size().columns - 1])

    def draw(self, text: str) -> None:
        if self.can_redraw and text != self.shown:
            self.stream.write("\r" + text.ljust(len(self.shown)) + "\r")
            self.stream.flush()
            self.shown = text


def display_for(progress: bool | Callable[[Progress], object]) -> Display:
    if callable(progress):
        return Callback(progress)
    return StatusLine() if progress else Display()
