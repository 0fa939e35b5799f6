"""The results of `harness grade`, kept in the store (the folder of stored results).

A grade is the verdict on one solution (submitted code) to one benchmark problem. Each is kept under
a hash of all that decided it, so that interrupted grading can resume.
"""

import contextlib
import csv
import json
from pathlib import Path
from typing import Any

import msgspec

from ..model.grade import Grade
from .folder import writing_to

_COLUMNS = (
    "problem",
    "solution",
    "verdict",
    "speedup",
    # The share of the result that the solution's own Triton kernels compute.
    "own_share",
    # Whether the problem's tolerance, in place of the harness's bound, accepts the solution.
    "passes_own_tolerance",
    "reasons",
    "notes",
    "cases",
    "evidence",
    "device",
)


class _Line(msgspec.Struct):
    key: str
    grade: Grade


class StoredGrades(dict[str, Grade]):
    """The file `grades/grades.jsonl` of a store. A line that was cut short is passed over."""

    def __init__(self, store: Path) -> None:
        super().__init__()
        self.folder = store / "grades"
        self._file = self.folder / "grades.jsonl"
        with writing_to(self._file):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file.touch()
        for text in self._file.read_bytes().splitlines():
            with contextlib.suppress(ValueError, msgspec.ValidationError):
                line = msgspec.convert(json.loads(text), _Line)
                self[line.key] = line.grade

    def add(self, key: str, grade: Grade) -> None:
        """Append a grade to the file. The dict holds only what the file had when it was opened."""
        with writing_to(self._file), self._file.open("ab") as file:
            file.write(b"\n" + json.dumps(msgspec.to_builtins(_Line(key, grade))).encode())


def _cell(value: Any) -> Any:
    """Return a CSV cell. Text that a spreadsheet would run as a formula is marked as text."""
    text = "; ".join(value) if isinstance(value, list | tuple) else value
    return f"'{text}" if isinstance(text, str) and text.startswith(tuple("=+-@\t\r")) else text


def save_tables(answer: dict[str, Any], folder: Path) -> None:
    """Write what `harness grade --json` prints, and its grades as CSV."""
    with writing_to(folder):
        (folder / "grades.json").write_text(json.dumps(answer, indent=1))
        with (folder / "grades.csv").open(
            "w", newline="", encoding="utf-8", errors="replace"
        ) as file:
            writer = csv.writer(file)
            writer.writerow(_COLUMNS)
            writer.writerows([_cell(row[name]) for name in _COLUMNS] for row in answer["grades"])
