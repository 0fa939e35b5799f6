"""Running a program under the tracer, and making a cases file of its calls."""

import collections
import csv
import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import yaml

from ...frontends import tracer
from ...frontends.builtin import case_files, names
from ...model.errors import HarnessError
from ...project.cells import number_text
from .files import COLUMNS, is_yaml

Calls = collections.Counter[tuple[str, ...]]  # how often each row of a cases file was called


def trace(
    command: Sequence[str], patterns: Sequence[str], stdout: IO[str] | None
) -> tuple[Calls, int, int]:
    """Run a program, and return its calls, the number that no row describes, and its exit status.

    `patterns` names overloads of the catalogue. With none, the built-in ops' calls are recorded.
    """
    paths = [str(Path(tracer.__file__).parent), os.environ.get("PYTHONPATH", "")]
    with tempfile.NamedTemporaryFile(prefix="harness-trace-") as log:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "HARNESS_TRACE": log.name,
            "HARNESS_TRACE_OPS": " ".join(patterns or names.BY_OVERLOAD),
            "HARNESS_TRACE_INSIDE": "" if patterns else " ".join(names.CALLERS),
            **({"HARNESS_TRACE_FORWARDS": "1"} if patterns else {}),
        }
        try:
            status = subprocess.run(command, env=environment, stdout=stdout).returncode
        except OSError as error:
            raise HarnessError(f"cannot run {command[0]}: {error.strerror}") from error
        except KeyboardInterrupt:  # the usual way to end a training loop, so its calls are kept
            status = 130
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
