"""What an unfinished `harness tune` has measured, kept in a file so that the next one goes on."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from ...judging.timing.plans import Fields
from ...store.folder import writing_to


class CaseKind(msgspec.Struct, frozen=True, tag=True):
    """The entry of the table that a case uses. It is empty if the case could not be run."""

    case_id: str
    kind: Fields


class KindTimes(msgspec.Struct, frozen=True, tag=True):
    """The times of the tiles that were tried for one entry of the table.

    Attributes:
        judged: For each case, the finalists with their times. A wrong tile has None.
        plans: The launch plan of each finalist.
        tried, rejected: How many plans were timed on all the cases, and how many of them failed.
    """

    kind: Fields
    judged: list[list[tuple[Fields, float | None]]]
    plans: list[tuple[Fields, dict[str, Any]]]
    tried: int
    rejected: int


class TuningLog:
    """The entries so far. `conditions` are all that they depend on, and name the file."""

    def __init__(self, store: Path, conditions: Iterable[object]) -> None:
        digest = hashlib.sha256(repr(list(conditions)).encode()).hexdigest()[:12]
        self.path = store / f"tuning-{digest}.jsonl"
        self.kinds: dict[str, Fields] = {}  # by case id
        self.times: dict[Fields, KindTimes] = {}  # by kind
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with contextlib.suppress(ValueError):  # a killed command may leave half a line
                self._take(msgspec.json.decode(line, type=CaseKind | KindTimes))

    def _take(self, entry: CaseKind | KindTimes) -> None:
        if isinstance(entry, CaseKind):
            self.kinds[entry.case_id] = entry.kind
        else:
            self.times[entry.kind] = entry

    def add(self, entry: CaseKind | KindTimes) -> None:
        self._take(entry)
        with writing_to(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write(b"\n" + msgspec.json.encode(entry))
