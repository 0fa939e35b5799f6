"""Writing a job's run. It begins with its first record, so a job that is refused stores nothing."""

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from ...model.case import Case
from ...model.errors import HarnessError
from ...model.faults import Outcome, Status
from ...model.header import Finding, Header
from ...model.record import Evidence, Measure, Record, Seen
from ...store.folder import Run, RunWriter
from ..results.withdrawal import withdraw_for


def _require_same(run: Run, now: Run) -> None:
    """A run is of one version of the code, on one kind of device."""

    def facts(header: Header) -> dict[str, Any]:
        named = {"device": header.device, **header.versions}
        named |= {f"the file {name}": digest for name, digest in header.files.items()}
        sources = header.implementations.items()
        return named | {f"the source of {name}": own.source_hash for name, own in sources}

    for name, value in facts(now.header).items():
        if facts(run.header).get(name) != value:
            raise HarnessError(f"cannot resume {run.id}: {name} has changed since it began")


class Journal:
    def __init__(self, preview: Callable[[], Run], resumed: Run | None = None) -> None:
        """`preview` gives the run as it would begin now."""
        self.preview, self._resumed = preview, resumed
        self._repro_names: collections.Counter[str] = collections.Counter()
        self._lock, self._withdrawn = threading.Lock(), False
        self.stopped = False  # before all of its cases were done

    @functools.cached_property
    def writer(self) -> RunWriter:
        if self._resumed:
            _require_same(self._resumed, self.preview())
        return RunWriter(self._resumed or self.preview())

    @property
    def started(self) -> bool:
        return "writer" in vars(self)

    @property
    def run(self) -> Run:
        return self.writer.run

    @property
    def records(self) -> Sequence[Record]:
        return self.writer.records

    @property
    def seen(self) -> list[Seen]:
        return msgspec.to_builtins(self.records)

    def close(self) -> None:
        if self.started:
            self.writer.close()

    @functools.cached_property
    def _done(self) -> set[tuple[str, str, str]]:
        earlier = self.records if self._resumed else ()
        return {(record.measure, record.impl, record.case_id) for record in earlier}

    def has(self, measure: str, impl: str, case: Case) -> bool:
        """Whether the run held this case when it was resumed."""
        return (measure, impl, case.id) in self._done

    def record(
        self, measure: str, impl: str, case: Case, outcome: Outcome, **figures: Any
    ) -> Record:
        record = Record.of(measure, impl, case, self.run.header.evidence, outcome, **figures)
        self.writer.append(record)
        self._withdrawn = self._withdrawn or withdraw_for(self.run, record)
        return record

    def record_absent(self, measure: Measure, impl: str, ops: Mapping[str, str]) -> None:
        """An op that had to be provided has a reason in `ops`, and is an error."""
        held = {(r.measure, r.impl, r.op) for r in self.records if r.status == Status.NOT_PROVIDED}
        evidence = Evidence(self.run.header.evidence)
        for op, reason in ops.items():
            absent = Record(measure, impl, op, op, evidence, Status.NOT_PROVIDED, reason=reason)
            if (measure, impl, op) not in held:
                self.writer.append(absent)

    def new_repro_name(self, stem: str) -> str:
        with self._lock:
            while True:
                self._repro_names[stem] += 1
                name = f"repros/{stem}-{self._repro_names[stem]}.py"
                if not (self.run.folder / name).exists():
                    return name

    def add_findings(self, findings: Iterable[Finding], in_place_of: str = "") -> None:
        """`in_place_of` names an implementation whose earlier findings go."""
        kept = (finding for finding in self.run.header.findings if finding.impl != in_place_of)
        self.writer.update(findings=(*kept, *findings))

    def add_notes(self, notes: Iterable[str]) -> None:
        self.writer.update(notes=tuple(dict.fromkeys([*self.run.header.notes, *notes])))
