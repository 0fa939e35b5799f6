"""The store: a folder of run folders. A run is written by one process, and only appended to."""

import contextlib
import datetime
import fcntl
import gzip
import json
import os
import secrets
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from .. import __version__
from ..model.errors import HarnessError
from ..model.faults import Status
from ..model.header import FORMAT, Header
from ..model.record import Measure, Record, validated
from ..model.settings import Settings
from .migrations import upgraded

REFERENCE_RUNS = Path(__file__).resolve().parent / "reference_runs"
RECORDS, PACKED_RECORDS = "records.jsonl", "records.jsonl.gz"


@dataclass(frozen=True)
class Run:
    folder: Path
    header: Header

    @classmethod
    def open(cls, folder: Path) -> "Run":
        try:
            stored = json.loads((folder / "run.json").read_bytes())
            if (version := int(stored["format"])) > FORMAT:
                raise HarnessError(
                    f"{folder} has format {version}, and this harness reads up to {FORMAT}: "
                    "upgrade it"
                )
            run = cls(folder, msgspec.convert(stored, Header))
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise HarnessError(f"{folder / 'run.json'} is missing or damaged: {error}") from error
        if run.header.ops and not (run._path.is_file() and run._path.stat().st_size):
            raise HarnessError(f"{folder} is damaged: its {RECORDS} is missing or empty")
        return run

    @property
    def id(self) -> str:
        return self.header.id

    @property
    def vendor(self) -> str:
        return self.header.vendor

    @property
    def complete(self) -> bool:
        return self.header.complete

    @property
    def settings(self) -> Settings:
        return self.header.settings or Settings()

    @property
    def has_own_cases(self) -> bool:
        return self.settings.own_cases or self.header.command in ("api", "bisect")

    @property
    def profile(self) -> str:
        """Empty if the user chose the cases."""
        return "" if self.has_own_cases else self.header.profile or ""

    @property
    def began(self) -> str:
        return self.header.started[:16].replace("T", " ")

    @property
    def _path(self) -> Path:
        packed = self.folder / PACKED_RECORDS
        return packed if packed.is_file() else self.folder / RECORDS

    def records(self, warnings: list[str]) -> list[dict[str, Any]]:
        return self.read(warnings)[0]

    def read(
        self, warnings: list[str], parsed: dict[bytes, Any] | None = None
    ) -> tuple[list[dict[str, Any]], list[str]]:
        """Every line that can be read, and what is damaged, which `warnings` is told too.

        `parsed` carries one run's lines to the next, since most nights repeat most verdicts.
        """
        earlier, parsed = dict(parsed or {}), {} if parsed is None else parsed
        parsed.clear()
        path, records, damaged = self._path, [], 0
        try:
            data = path.read_bytes()
            lines = (gzip.decompress(data) if path.suffix == ".gz" else data).splitlines()
        except (OSError, EOFError, zlib.error) as error:
            warnings.append(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")
            return [], [f"its {path.name} cannot be read"]
        for line in filter(bytes.strip, lines):
            try:
                parsed[line] = record = earlier.get(line) or validated(json.loads(line))
                records.append(upgraded(record, self.header.format))
            except (ValueError, RecursionError):
                damaged += 1
        if any(
            record["status"] == Status.ERROR for record in records
        ):  # a resumed run does them again
            last = {(r["measure"], r["impl"], r["case_id"]): r for r in records}
            records = [
                r
                for r in records
                if r["status"] != Status.ERROR or last[r["measure"], r["impl"], r["case_id"]] is r
            ]
        damage = [f"{damaged} damaged line(s) were left out"] if damaged else self._lacks(records)
        warnings += [f"{path} is damaged: {each}" for each in damage]
        return records, damage

    def _lacks(self, records: list[dict[str, Any]]) -> list[str]:
        if len(records) < (self.header.records or 0):
            return [f"it has {len(records):,} of its {self.header.records:,} records"]
        if self.header.records is not None:
            return []
        held = {(record["impl"], record["measure"], record["op"]) for record in records}
        listed = ((i, m, op) for i, by in self.header.ops.items() for m in by for op in by[m])
        lost = next((entry for entry in listed if entry not in held), None)
        return ["it lacks the {1} records of {2} in {0}".format(*lost)] if lost else []


def runs_in(store: Path, warnings: list[str]) -> list[Run]:
    """Oldest first. A run that does not open is a warning, and hides no other."""
    runs = []
    for header in store.glob("*/run.json"):
        try:
            runs.append(Run.open(header.parent))
        except HarnessError as error:
            warnings.append(str(error))
    return sorted(runs, key=lambda run: (run.header.started, run.id))


def unreadable_newest(store: Path) -> list[str]:
    """What is wrong with the newest run, if it does not open. Its name begins with its date."""
    if folders := sorted(store.glob("[0-9]*-[0-9]*-*/")):
        try:
            Run.open(folders[-1])
        except HarnessError as error:
            return [str(error)]
    return []


def find_run(store: Path, name: str) -> Run | None:
    """The run with this folder or id."""
    for folder in (Path(name), store / name):
        if (folder / "run.json").is_file():
            return Run.open(folder)
    known = [*runs_in(store, []), *runs_in(REFERENCE_RUNS, [])]
    return next((run for run in known if run.id == name), None)


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HarnessError(f"cannot write to {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Two commands that write the same folder do so one after the other."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def new_run(store: Path, vendor: str, **header: Any) -> Run:
    """A run that is not yet on disk."""
    now = datetime.datetime.now(datetime.timezone.utc)
    name = f"{now:%Y%m%d-%H%M%S}-{vendor}-{secrets.token_hex(2)}"
    facts = {"format": FORMAT, "id": name, "started": now.isoformat(timespec="microseconds")}
    facts |= {"harness": __version__, "vendor": vendor, "implementations": {}, "ops": {}}
    return Run(store.resolve() / name, Header(**{**facts, **header}))


class RunWriter:
    """Writes a new run, or goes on with one. Until `finish`, any death leaves it incomplete."""

    def __init__(self, run: Run) -> None:
        self.run, self._path = run, run.folder / RECORDS
        with writing_to(run.folder.parent):
            run.folder.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise HarnessError(f"another process is still writing {run.folder}") from None
        except OSError:  # some network file systems have no locks
            pass
        self._file.seek(0)
        self._file.truncate(self._file.read().rfind(b"\n") + 1)  # a line that was cut short
        kept = [record for record in run.records([]) if record["status"] != Status.ERROR]
        self.records = msgspec.convert(kept, list[Record])
        self.update()

    @property
    def header(self) -> Header:
        return self.run.header

    def append(self, record: Record) -> None:
        line = (json.dumps(record.to_json(), separators=(",", ":")) + "\n").encode()
        with writing_to(self._path):
            while line:
                line = line[self._file.write(line) :]
        self.records.append(record)

    def close(self) -> None:
        self._file.close()

    def update(self, **header: Any) -> None:
        self.run = Run(self.run.folder, msgspec.structs.replace(self.header, **header))
        draft = self.run.folder / "run.json.draft"
        with writing_to(self.run.folder):
            draft.write_text(json.dumps(self.header.to_json(), indent=1) + "\n", encoding="utf-8")
            os.replace(draft, self.run.folder / "run.json")

    def finish(self, complete: bool = True) -> None:
        """`ops` lists what the run holds, so that choosing among runs needs no records."""
        ops: dict[str, dict[str, list[str]]] = {}
        held = ((r.impl, r.measure, r.op) for r in self.records if r.status != Status.NOT_PROVIDED)
        for impl, measure, op in dict.fromkeys(held):
            if measure != Measure.CONFIRMATION:
                ops.setdefault(impl, {}).setdefault(measure, []).append(op)
        self.update(complete=complete, ops=ops, records=len(self.records))
