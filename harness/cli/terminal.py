"""Writing to a terminal. Users' text is never read as markup, nor as control codes."""

import contextlib
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TextIO

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

SHOWN_ROWS = 10  # of a long list; the report's page has the rest
_PROGRESS_S = 15.0  # between progress lines, where there is no terminal for a bar
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)


def _text(value: object, style: str = "") -> Text:
    return Text(_CONTROLS.sub("?", str(value)), style)


def say(line: str = "", style: str = "") -> None:
    """Print a line on standard output, in a style of rich such as "bold red"."""
    _console().print(_text(line, style), soft_wrap=True)


def say_on_stderr(lines: Sequence[str], stderr: TextIO | None = None) -> None:
    print(_CONTROLS.sub("?", "\n".join(lines)), file=stderr or sys.stderr, flush=True)


def warn(warnings: Iterable[str]) -> None:
    """Print each distinct warning on standard error."""
    for warning in dict.fromkeys(warnings):
        say_on_stderr([f"harness: warning: {warning}"])


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> None:
    """Print a table. The first `text_columns` are aligned left, and the others right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(
            _text(name), justify="left" if index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(_text, row))
    _console().print(table)


@dataclass
class _Stage:
    title: str
    steps: int
    done: int = 0
    began: float = field(default_factory=time.monotonic)


@contextlib.contextmanager
def _periodic_progress(stages: Sequence[_Stage]) -> Iterator[None]:
    """Say how far the last stage has got, even while one of its steps takes long."""
    stop, stderr = threading.Event(), sys.stderr  # which is redirected while repro scripts run

    def report() -> None:
        while not stop.wait(_PROGRESS_S):
            for stage in stages[-1:]:
                count = f"{stage.done} of {stage.steps}, " if stage.steps else ""
                seconds = time.monotonic() - stage.began
                say_on_stderr([f"{stage.title}: {count}{seconds:.0f} s"], stderr)

    (thread := threading.Thread(target=report, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, int], Callable[[], None]]]:
    """Yield a function that begins a progress bar, given its title and its number of steps.

    That function returns another, which advances the bar by one step. The bars are drawn on
    standard error. If that is not a terminal, a line is printed now and then instead.
    """
    console, piped_stages = Console(stderr=True), list[_Stage]()
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with (
        progress.Progress(*columns, console=console, disable=not console.is_terminal) as bars,
        _periodic_progress(piped_stages),
    ):

        def begin(title: str, steps: int) -> Callable[[], None]:
            """Add a progress bar for a stage, and return a function that advances it one step."""
            stage, task = _Stage(title, steps), bars.add_task(title, total=steps)
            if not console.is_terminal:
                say_on_stderr([title + (f": {steps} to do" if steps > 1 else "")])
                piped_stages.append(stage)

            def step() -> None:
                stage.done += 1
                bars.advance(task)

            return step

        yield begin
