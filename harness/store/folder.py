"""The store: a folder of run folders. A run is written by one process, and only appended to.

A run holds the results of one command. Its `run.json` is the header, and its `records.jsonl` has a
record for each case (one input for one op) that was checked, timed or compiled. A record's `impl`
names the code under test, and its `measure` says which of those three was done.

A run may also hold captured calls, which were recorded from a user's program. A later run replays
them when `--cases` names that run.
"""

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
from ..model.record import Measure, Record
from ..model.settings import Settings
from .migrations import upgrade_header, upgrade_records

# The runs that ship with the package.
REFERENCE_RUNS = Path(__file__).resolve().parent / "reference_runs"
RECORDS = "records.jsonl"
PACKED_RECORDS = "records.jsonl.gz"
CAPTURED_FOLDER = "captured"  # in the run of a program, it holds the calls and their tensors
_MAX_REPLAY_CHAIN = 8  # the longest chain of runs, each replaying the next, that is followed

# What reading a `run.json` with arbitrary contents can raise.
_DAMAGED_FILE_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
)


@dataclass(frozen=True)
class Run:
    """A stored run. Opening one reads only its header; `records` reads the rest.

    For example, `Run.open(Path("results/20260101-120000-cuda-1a2b")).records(warnings=[])`.
    """

    folder: Path
    header: Header

    @classmethod
    def open(cls, folder: Path) -> "Run":
        """Open the run stored in a folder, or raise HarnessError if it is damaged or too new."""
        try:
            stored = json.loads((folder / "run.json").read_bytes())
            if (version := int(stored["format"])) > FORMAT:
                raise HarnessError(
                    f"{folder} has format {version}, and this harness reads up to {FORMAT}: "
                    "upgrade it"
                )
            run = cls(folder, msgspec.convert(upgrade_header(stored), Header))
        except _DAMAGED_FILE_ERRORS as error:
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
    def has_users_cases(self) -> bool:
        """Whether the user chose its cases, as with `--shape`, so that they are no profile's."""
        return self.settings.has_users_cases or self.header.command in ("api", "bisect")

    @property
    def profile(self) -> str:
        """The profile that chose its cases, or "" if the user chose them."""
        return "" if self.has_users_cases else self.header.profile or ""

    @property
    def began(self) -> str:
        """Its start to the minute, as in "2026-01-01 12:00"."""
        return self.header.started[:16].replace("T", " ")

    @property
    def _path(self) -> Path:
        """The file of its records, which is the compressed one if that exists."""
        packed = self.folder / PACKED_RECORDS
        return packed if packed.is_file() else self.folder / RECORDS

    def records(self, warnings: list[str]) -> list[Record]:
        """Return the records that can be read. Any damage is added to `warnings`."""
        return self.read(warnings)[0]

    def read(
        self, warnings: list[str], cache: dict[bytes, Record] | None = None
    ) -> tuple[list[Record], list[str]]:
        """Return the records that can be read, and a description of any damage.

        Parameters:
            warnings: The damage is added to this list too.
            cache: The last run's parsed records by line, which are replaced by this run's.
                Nightly runs have most lines in common, and those need not be parsed again.
        """
        path = self._path
        try:
            data = path.read_bytes()
            lines = (gzip.decompress(data) if path.suffix == ".gz" else data).splitlines()
        except (OSError, EOFError, zlib.error) as error:
            warnings.append(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")
            return [], [f"its {path.name} cannot be read"]
        cache = {} if cache is None else cache
        previous = cache.copy()
        cache.clear()
        records, damaged_lines = [], 0
        for line in filter(bytes.strip, lines):
            try:
                cache[line] = record = previous.get(line) or Record.from_line(line)
                records.append(record)
            except (ValueError, RecursionError):
                damaged_lines += 1
        records = _without_retried_errors(upgrade_records(records, self.header.format))
        if damaged_lines:
            damage = [f"{damaged_lines} damaged line(s) were left out"]
        else:
            damage = self._missing_records(records)
        warnings += [f"{path} is damaged: {description}" for description in damage]
        return records, damage

    def _missing_records(self, records: list[Record]) -> list[str]:
        """Describe the records that the header lists and the file lacks, if there are any.

        A header with no count of records is compared by its list of ops.
        """
        if self.header.records is not None:
            if len(records) < self.header.records:
                return [f"it has {len(records):,} of its {self.header.records:,} records"]
            return []
        present = {(record.impl, record.measure, record.op) for record in records}
        for impl, ops_by_measure in self.header.ops.items():
            for measure, ops in ops_by_measure.items():
                for op in ops:
                    if (impl, measure, op) not in present:
                        return [f"it lacks the {measure} records of {op} in {impl}"]
        return []


def _without_retried_errors(records: list[Record]) -> list[Record]:
    """Drop each error that a later record of its case replaces, as after `harness resume`."""
    if Status.ERROR not in {record.status for record in records}:
        return records
    last = {(r.measure, r.impl, r.case_id): r for r in records}
    return [
        r for r in records if r.status != Status.ERROR or last[r.measure, r.impl, r.case_id] is r
    ]


def runs_in(store: Path, warnings: list[str]) -> list[Run]:
    """Return the store's runs, oldest first. A run that does not open is added to `warnings`."""
    runs = []
    for header in store.glob("*/run.json"):
        try:
            runs.append(Run.open(header.parent))
        except HarnessError as error:
            warnings.append(str(error))
    return sorted(runs, key=lambda run: (run.header.started, run.id))


def unreadable_newest(store: Path) -> list[str]:
    """Return the error of the store's newest run if it does not open, and else an empty list."""
    if folders := sorted(store.glob("[0-9]*-[0-9]*-*/")):  # a run's name begins with its date
        try:
            Run.open(folders[-1])
        except HarnessError as error:
            return [str(error)]
    return []


def find_run(store: Path, name: str) -> Run | None:
    """Return the run with this folder or id, from the store or those shipped, or else None."""
    for folder in (Path(name), store / name):
        if (folder / "run.json").is_file():
            return Run.open(folder)
    known = [*runs_in(store, []), *runs_in(REFERENCE_RUNS, [])]
    return next((run for run in known if run.id == name), None)


def captured_folder(store: Path, name: str) -> Path | None:
    """Return the folder of captured calls that `--cases name` refers to, or None if there is none.

    `name` may be the folder itself, the run that holds it, or a run that has replayed it.
    """
    for _ in range(_MAX_REPLAY_CHAIN):
        if name and Path(name, "calls").is_dir() and Path(name, "index.json").is_file():
            return Path(name).resolve()
        if not name or Path(name).is_file() or not (run := find_run(store, name)):
            return None
        if run.header.program:  # it is the run of `harness check -- COMMAND`
            if not (run.folder / CAPTURED_FOLDER).is_dir():
                raise HarnessError(f"{run.folder} has lost its folder `{CAPTURED_FOLDER}`")
            return (run.folder / CAPTURED_FOLDER).resolve()
        # Go on to the run that this one replayed. If its path is gone, as after the store was
        # copied, look for it by its id, which is its folder's name.
        name = run.settings.cases
        name = name if not name or Path(name).exists() else Path(name).name
    return None


def calls_of(store: Path, run: Run) -> Path | None:
    """Return the folder of the program calls that a run captured or replayed, if it is there."""
    with contextlib.suppress(HarnessError):
        return captured_folder(store, str(run.folder))
    return None


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn an OSError inside the block into a HarnessError that names `path`."""
    try:
        yield
    except OSError as error:
        raise HarnessError(f"cannot write to {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder, so that two commands that write it do so one after the other."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def new_run(store: Path, vendor: str, **header: Any) -> Run:
    """Return a run that is not yet on disk. `header` holds fields of its `Header`."""
    now = datetime.datetime.now(datetime.timezone.utc)
    name = f"{now:%Y%m%d-%H%M%S}-{vendor}-{secrets.token_hex(2)}"
    defaults = {"format": FORMAT, "id": name, "started": now.isoformat(timespec="microseconds")}
    defaults |= {"harness": __version__, "vendor": vendor, "implementations": {}, "ops": {}}
    return Run(store.resolve() / name, Header(**{**defaults, **header}))


class RunWriter:
    """Writes a new run, or continues one. The run is marked incomplete until `finish`."""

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
        # Errors are left out, so that a resumed run tries those cases again.
        self.records = [record for record in run.records([]) if record.status != Status.ERROR]
        self.update()

    @property
    def header(self) -> Header:
        return self.run.header

    def append(self, record: Record) -> None:
        line = record.to_line()
        with writing_to(self._path):
            while line:
                line = line[self._file.write(line) :]
        self.records.append(record)

    def close(self) -> None:
        self._file.close()

    def update(self, **header: Any) -> None:
        """Change these fields of the header, and replace `run.json` atomically."""
        self.run = Run(self.run.folder, msgspec.structs.replace(self.header, **header))
        draft = self.run.folder / "run.json.draft"
        with writing_to(self.run.folder):
            draft.write_text(json.dumps(self.header.to_json(), indent=1) + "\n", encoding="utf-8")
            os.replace(draft, self.run.folder / "run.json")

    def finish(self, complete: bool = True) -> None:
        """Write into the header whether the run is complete, its number of records, and its ops.

        With the ops listed there, a command can choose among runs without reading their records.
        """
        ops: dict[str, dict[str, list[str]]] = {}
        present = (
            (r.impl, r.measure, r.op) for r in self.records if r.status != Status.NOT_PROVIDED
        )
        for impl, measure, op in dict.fromkeys(present):
            if measure != Measure.CONFIRMATION:  # that is only a second timing of a case
                ops.setdefault(impl, {}).setdefault(measure, []).append(op)
        self.update(complete=complete, ops=ops, records=len(self.records))
