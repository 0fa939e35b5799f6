"""The grades in a store. Each is kept under a hash of all that decided it, so grading resumes."""

import contextlib
import json
from pathlib import Path

import msgspec

from ..model.grade import Grade
from .folder import writing_to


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
        with writing_to(self._file), self._file.open("ab") as file:
            file.write(b"\n" + json.dumps(msgspec.to_builtins(_Line(key, grade))).encode())
