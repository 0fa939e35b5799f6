"""What an unfinished `harness tune` has measured, kept in a file so that the next one goes on.

Tuning chooses a config (block sizes, warps and splits) for each entry of the kernels' table, which
calls it a *tile*. Each entry serves one class of shapes, which is called a *kind*. Kinds and tiles
are both held as `Fields`, the tuple of their fields' values.
"""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from ...judging.timing.plans import Fields
from ...store.folder import writing_to


class KindTimes(msgspec.Struct, frozen=True):
    """The times of the tiles that were tried for one entry of the table.

    Attributes:
        judged: For each case, the finalists (the current tile and its closest rivals) with
            their times in microseconds. A wrong tile has None.
        plans: The launch plan of each finalist, which is the tile as it is fitted to a case.
        tried, rejected: How many plans were timed on all the cases, and how many of them failed.
    """

    kind: Fields
    judged: list[list[tuple[Fields, float | None]]]
    plans: list[tuple[Fields, dict[str, Any]]]
    tried: int
    rejected: int


class TuningLog:
    """The results of a tuning so far, which are read from its file and appended to it.

    `conditions` are everything that the results depend on, such as the GPU and the code. Their hash
    names the file, so a tuning under other conditions starts afresh.
    """

    def __init__(self, store: Path, conditions: Iterable[object]) -> None:
        digest = hashlib.sha256(repr(list(conditions)).encode()).hexdigest()[:12]
        self.path = store / f"tuning-{digest}.jsonl"
        self.times: dict[Fields, KindTimes] = {}  # by kind
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with contextlib.suppress(ValueError):  # a killed command may leave half a line
                entry = msgspec.json.decode(line, type=KindTimes)
                self.times[entry.kind] = entry

    def add(self, entry: KindTimes) -> None:
        self.times[entry.kind] = entry
        with writing_to(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write(b"\n" + msgspec.json.encode(entry))
