"""The command's standard streams. Under `--json`, standard output holds the answer alone."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_answer_streams: list[TextIO] = []


class _Output(io.FileIO):
    """Ignores a closed pipe, so that `| head` changes neither the run nor the exit status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def tolerant_stream(descriptor: int, encoding: str) -> TextIO:
    """Return a stream that escapes characters outside `encoding`, and ignores a closed pipe."""
    file: Any = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
    return io.TextIOWrapper(file, encoding, "backslashreplace", line_buffering=True)


@contextlib.contextmanager
def only_json_on_stdout() -> Iterator[None]:
    """Send everything but `print_json` to standard error.

    When the command is a process of its own, the file descriptor is redirected until the process
    ends. That also catches what C code, child processes and exit handlers print.
    """
    stream = sys.stdout
    if isinstance(getattr(getattr(stream, "buffer", None), "raw", None), _Output):
        stream = tolerant_stream(os.dup(1), stream.encoding)
        os.dup2(2, 1)
    _answer_streams.append(stream)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _answer_streams.pop()


def print_json(answer: dict[str, Any]) -> None:
    """Print the command's answer on the real standard output, even while that is redirected."""
    stream = _answer_streams[-1] if _answer_streams else sys.stdout
    print(json.dumps(answer, indent=1, allow_nan=False), file=stream)
