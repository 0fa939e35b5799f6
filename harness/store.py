"""The store: a folder of run folders. A run is written by one process, and only appended to."""

import contextlib
import datetime
import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import __version__
from .errors import HarnessError
from .model.faults import ERROR, NOT_PROVIDED
from .model.record import CONFIRMATION, Record, checked

try:
    from orjson import loads as _quick_loads
except ImportError:  # a checkout run with no install; reading is then slower
    from json import loads as _quick_loads  # type: ignore[assignment]

FORMAT = 1
REFERENCE_RUNS = Path(__file__).resolve().parent / "reference_runs"
_HEADER_FIELDS = {"id": str, "started": str, "vendor": str, "implementations": dict, "ops": dict}
_FINDING_FIELDS = ("impl", "op", "kind", "repro")


def _loads(line: bytes) -> Any:
    try:
        return _quick_loads(line)
    except ValueError:  # orjson refuses some that json writes, such as half a surrogate pair
        return json.loads(line)


def _is_sound(header: dict[str, Any]) -> bool:
    try:
        texts = [header.get(name, "") for name in ("device", "evidence", "command")]
        texts += [op for held in header["ops"].values() for ops in held.values() for op in ops]
        texts += [own.get("source_hash") or "" for own in header["implementations"].values()]
        texts += [found[name] for found in header.get("findings", ()) for name in _FINDING_FIELDS]
        texts += header.get("notes", []) + list(header.get("settings", {}))
        texts += header.get("files", {}).values()
    except (AttributeError, KeyError, TypeError):
        return False
    return all(isinstance(text, str) for text in texts) and type(header.get("settings", {})) is dict


@dataclass(frozen=True)
class Run:
    folder: Path
    header: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Run":
        try:
            header = json.loads((folder / "run.json").read_text(encoding="utf-8-sig"))
            version = int(header["format"])
        except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise HarnessError(f"{folder / 'run.json'} is missing or damaged: {error}") from error
        if version > FORMAT:
            raise HarnessError(
                f"{folder} has format {version}, and this harness reads up to {FORMAT}: upgrade it"
            )
        for name, kind in _HEADER_FIELDS.items():
            if not isinstance(header.get(name), kind):
                raise HarnessError(f"{folder / 'run.json'} is damaged: it has no valid {name!r}")
        if not _is_sound(header):
            raise HarnessError(f"{folder / 'run.json'} is damaged: a field has the wrong form")
        records = folder / "records.jsonl"
        if header["ops"] and not (records.is_file() and records.stat().st_size):
            raise HarnessError(f"{folder} is damaged: its records.jsonl is missing or empty")
        return cls(folder, header)

    @property
    def id(self) -> str:
        return self.header["id"]

    @property
    def vendor(self) -> str:
        return self.header["vendor"]

    @property
    def complete(self) -> bool:
        return bool(self.header.get("complete"))

    def records(
        self, warnings: list[str], parsed: dict[bytes, Any] | None = None
    ) -> list[dict[str, Any]]:
        """Every line that can be read; `warnings` is told of those that cannot.

        `parsed` carries one run's lines to the next, since most nights repeat most verdicts.
        """
        earlier, parsed = dict(parsed or {}), {} if parsed is None else parsed
        parsed.clear()
        path, records, damaged = self.folder / "records.jsonl", [], 0
        try:
            lines = path.read_bytes().splitlines()
        except OSError as error:
            warnings.append(f"cannot read {path}: {error.strerror}")
            return []
        for line in filter(bytes.strip, lines):
            try:
                parsed[line] = record = earlier.get(line) or checked(_loads(line))
                records.append(record)
            except (ValueError, RecursionError):
                damaged += 1
        if any(record["status"] == ERROR for record in records):  # a resumed run does them again
            last = {(r["measure"], r["impl"], r["case_id"]): r for r in records}
            records = [
                r
                for r in records
                if r["status"] != ERROR or last[r["measure"], r["impl"], r["case_id"]] is r
            ]
        if damaged:
            warnings.append(f"{damaged} damaged line(s) of {path} were left out")
        return records


def runs_in(store: Path, warnings: list[str]) -> list[Run]:
    """Oldest first. A run that does not open is a warning, and hides no other."""
    runs = []
    for header in store.glob("*/run.json"):
        try:
            runs.append(Run.open(header.parent))
        except HarnessError as error:
            warnings.append(str(error))
    return sorted(runs, key=lambda run: (run.header["started"], run.id))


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
    facts |= {"harness": __version__, "vendor": vendor, "complete": False, "ops": {}}
    return Run(store.resolve() / name, {**facts, **header})


class RunWriter:
    """Writes a new run, or goes on with one. Until `finish`, any death leaves it incomplete."""

    def __init__(self, run: Run) -> None:
        self.run, self.header, self._path = run, run.header, run.folder / "records.jsonl"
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
        self.records = [Record.from_json(r) for r in run.records([]) if r["status"] != ERROR]
        self.update()

    def append(self, record: Record) -> None:
        line = (json.dumps(record.to_json(), separators=(",", ":")) + "\n").encode()
        with writing_to(self._path):
            while line:
                line = line[self._file.write(line) :]
        self.records.append(record)

    def close(self) -> None:
        self._file.close()

    def update(self, **header: Any) -> None:
        self.header.update(header)
        draft = self.run.folder / "run.json.draft"
        with writing_to(self.run.folder):
            draft.write_text(json.dumps(self.header, indent=1) + "\n", encoding="utf-8")
            os.replace(draft, self.run.folder / "run.json")

    def finish(self, complete: bool = True) -> None:
        """`ops` lists what the run holds, so that choosing among runs needs no records."""
        ops: dict[str, dict[str, list[str]]] = {}
        held = ((r.impl, r.measure, r.op) for r in self.records if r.status != NOT_PROVIDED)
        for impl, measure, op in dict.fromkeys(held):
            if measure != CONFIRMATION:
                ops.setdefault(impl, {}).setdefault(measure, []).append(op)
        self.update(complete=complete, ops=ops)
