"""Writing to a terminal. Users' text is never read as markup, nor as control codes."""

import contextlib
import itertools
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

_PROGRESS_S = 15.0
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)


def _text(value: object, style: str = "") -> Text:
    return Text(_CONTROLS.sub("?", str(value)), style)


def say(line: str = "", style: str = "") -> None:
    _console().print(_text(line, style), soft_wrap=True)


def say_aside(lines: Sequence[str]) -> None:
    """On standard error, as progress is."""
    print(_CONTROLS.sub("?", "\n".join(lines)), file=sys.stderr, flush=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], texts: int = 1) -> None:
    """The first `texts` columns are set to the left, and the others to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(_text(name), justify="left" if index < texts else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    _console().print(table)


def print_json(answer: dict[str, Any]) -> None:
    print(json.dumps(answer, indent=1, allow_nan=False))


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, int], Callable[[], None]]]:
    """Bars on standard error; where that is no terminal, a line now and then."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=console, disable=not console.is_terminal) as bars:

        def stage(title: str, steps: int) -> Callable[[], None]:
            if not console.is_terminal:
                print(
                    title + (f": {steps} to do" if steps > 1 else ""), file=sys.stderr, flush=True
                )
            task = bars.add_task(title, total=steps)
            done, said = itertools.count(1), time.monotonic()

            def step() -> None:
                nonlocal said
                bars.advance(task)
                count = next(done)
                if not console.is_terminal and time.monotonic() - said > _PROGRESS_S:
                    said = time.monotonic()
                    say_aside([f"{title}: {count} of {steps}"])

            return step

        yield stage
