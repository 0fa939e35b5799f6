"""Running a program under the tracer, and making a cases file of its calls."""

import collections
import contextlib
import csv
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import yaml

from ...frontends import tracer
from ...frontends.builtin import case_files, names
from ...model.errors import HarnessError
from ...project.cells import number_text
from .files import COLUMNS, is_yaml

INTERRUPTED = 130  # the status of a program that the user has ended
# At a terminal, Ctrl-C reaches the program too. It gets this many seconds to end before it is sent
# another SIGINT.
_GRACE_S = 30
_VARIABLES = ("HARNESS_TRACE", "HARNESS_CAPTURE")

Calls = collections.Counter[tuple[str, ...]]  # how often each row of a cases file was called


def run_traced(command: Sequence[str], variables: Mapping[str, str], stdout: IO[str] | None) -> int:
    """Run a program with the tracer in each of its Pythons, and return its exit status.

    `variables` are the environment variables that tell the tracer what to record.

    An interrupt is the usual way to end a training loop. It ends only the program, which may first
    save its work, and a second one kills it.
    """
    paths = [str(Path(tracer.__file__).parent), os.environ.get("PYTHONPATH", "")]
    environment = {n: value for n, value in os.environ.items() if n not in _VARIABLES}
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), **variables}
    try:
        program = subprocess.Popen(command, env=environment, stdout=stdout)
    except OSError as error:
        raise HarnessError(f"cannot run {command[0]}: {error.strerror}") from error
    try:
        return program.wait()
    except KeyboardInterrupt:
        with contextlib.suppress(KeyboardInterrupt):
            with contextlib.suppress(subprocess.TimeoutExpired):  # a terminal sent it SIGINT too
                program.wait(_GRACE_S if os.isatty(0) else 0)
            program.send_signal(signal.SIGINT)
            program.wait()
        program.kill()
        program.wait()
        return INTERRUPTED


def trace(
    command: Sequence[str], patterns: Sequence[str], stdout: IO[str] | None
) -> tuple[Calls, int, int]:
    """Run a program, and count its calls as rows of a cases file (the table that `--cases` reads).

    Return the count of each row, the number of calls that no row can describe, and the exit status.
    `patterns` names aten overloads. With none, the calls of the harness's built-in ops are
    recorded.
    """
    with tempfile.NamedTemporaryFile(prefix="harness-trace-") as log:
        settings = {
            "path": log.name,
            "ops": list(patterns or names.BY_OVERLOAD),
            # The tracer looks inside these overloads, whose kernels call a built-in op.
            "callers": [] if patterns else list(names.CALLERS),
            # Whether the log's line for a backward op holds its forward call too.
            "keeps_forwards": bool(patterns),
        }
        status = run_traced(command, {"HARNESS_TRACE": json.dumps(settings)}, stdout)
        lines = collections.Counter(log)
    calls, left_out, row_of = Calls(), 0, case_files.row_of
    if patterns:
        from ...frontends.aten.case_files import row_of  # it imports torch
    for line, count in lines.items():
        try:
            traced = json.loads(line)
        except ValueError:  # the program was killed while it wrote this line
            traced = None
        if traced and (row := row_of(traced)):
            calls[tuple(row.get(name, "") for name in COLUMNS)] += count
        else:
            left_out += count
    return calls, left_out, status


def write_cases(calls: Calls, steps: int, path: Path) -> None:
    """Write a cases file with the calls per step: as CSV, or as YAML if its name says so."""
    rows = [
        {**dict(zip(COLUMNS, row, strict=True)), "count": number_text(count / steps)}
        for row, count in calls.most_common()
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        if is_yaml(path):
            filled = [{name: cell for name, cell in row.items() if cell} for row in rows]
            yaml.safe_dump(filled, file, sort_keys=False)
        else:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
