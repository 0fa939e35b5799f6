"""Writing the results of one command (a *job*) to the store, as a run.

The run's folder is created at the first write, so a job that is refused stores nothing.
"""

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ...model.case import Case
from ...model.errors import HarnessError
from ...model.faults import Outcome, Status
from ...model.header import Finding, Header
from ...model.record import Evidence, Measure, Record
from ...store.folder import Run, RunWriter
from ..results.withdrawal import withdraw_report_if_failing


def _identity(header: Header) -> dict[str, Any]:
    """Return what must not change when a run is resumed, keyed by its name in an error message."""
    identity: dict[str, Any] = {"device": header.device, **header.versions}
    for name, digest in header.files.items():
        identity[f"the file {name}"] = digest
    for name, version in header.implementations.items():
        identity[f"the source of {name}"] = version.source_hash
    return identity


def _require_same(run: Run, now: Run) -> None:
    """Refuse to resume `run` if the code, the files or the device have changed."""
    original = _identity(run.header)
    for name, value in _identity(now.header).items():
        if original.get(name) != value:
            raise HarnessError(f"cannot resume {run.id}: {name} has changed since it began")


class Journal:
    """Writes a job's records, findings and notes. The run is created at the first write.

    Parameters:
        preview: Returns the run as it would begin now, without writing it.
        resumed: An unfinished run to continue, in place of a new one.
    """

    def __init__(self, preview: Callable[[], Run], resumed: Run | None = None) -> None:
        self.preview, self._resumed = preview, resumed
        self._repro_names: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()
        # Whether a failure has replaced the store's report by a notice that it is out of date.
        self._report_withdrawn = False
        self.stopped = False  # `--exitfirst` has ended the job early
        self.unreached = 0  # how many cases it then had not reached

    @functools.cached_property
    def writer(self) -> RunWriter:
        if self._resumed:
            _require_same(self._resumed, self.preview())
        return RunWriter(self._resumed or self.preview())

    @property
    def started(self) -> bool:
        """Whether the run has been opened for writing."""
        return "writer" in vars(self)

    @property
    def run(self) -> Run:
        return self.writer.run

    @property
    def records(self) -> Sequence[Record]:
        return self.writer.records

    def close(self) -> None:
        if self.started:
            self.writer.close()

    @functools.cached_property
    def _already_recorded(self) -> set[tuple[str, str, str]]:
        """The measure, implementation and case id of each record that a resumed run had."""
        earlier = self.records if self._resumed else ()
        return {(record.measure, record.impl, record.case_id) for record in earlier}

    def has(self, measure: Measure, impl: str, case: Case) -> bool:
        """Return whether the run held this case when it was resumed."""
        return (measure, impl, case.id) in self._already_recorded

    def record(
        self, measure: Measure, impl: str, case: Case, outcome: Outcome, **fields: Any
    ) -> Record:
        """Store a case's outcome as a record with these further `fields`, and return the record.

        The first failure also replaces the store's HTML report by a notice that it is out of date.
        """
        # Overflows are looked for in the interpreter, even in a run on a GPU.
        evidence = Evidence.EMULATED if case.tests_overflow else self.run.header.evidence
        record = Record.of(measure, impl, case, evidence, outcome, **fields)
        self.writer.append(record)
        self._report_withdrawn = self._report_withdrawn or withdraw_report_if_failing(
            self.run, record
        )
        return record

    def record_absent(self, measure: Measure, impl: str, ops: Mapping[str, str]) -> None:
        """Record the ops that the implementation does not provide.

        `ops` maps each to a reason or to "". An op with a reason makes the run inconclusive. Such a
        record has no case, so the op's name serves as its case id.
        """
        recorded = {
            (r.measure, r.impl, r.op) for r in self.records if r.status == Status.NOT_PROVIDED
        }
        evidence = Evidence(self.run.header.evidence)
        for op, reason in ops.items():
            absent = Record(measure, impl, op, op, evidence, Status.NOT_PROVIDED, reason=reason)
            if (measure, impl, op) not in recorded:
                self.writer.append(absent)

    def new_repro_name(self, stem: str) -> str:
        """Return an unused path for a repro script, relative to the run's folder."""
        with self._lock:
            while True:
                self._repro_names[stem] += 1
                name = f"repros/{stem}-{self._repro_names[stem]}.py"
                if not (self.run.folder / name).exists():
                    return name

    def add_findings(self, findings: Iterable[Finding], replacing: str = "") -> None:
        """Add findings to the run, dropping the earlier ones of the implementation `replacing`."""
        kept = (finding for finding in self.run.header.findings if finding.impl != replacing)
        self.writer.update(findings=(*kept, *findings))

    def add_notes(self, notes: Iterable[str]) -> None:
        self.writer.update(notes=tuple(dict.fromkeys([*self.run.header.notes, *notes])))
