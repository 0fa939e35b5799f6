"""The summary of a finished job, and its JSON. `summary_text` prints it for a terminal.

A job makes one run on one kind of device. A record holds the result of one case by one measure:
accuracy, latency or compile.
"""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from reports.groups import by_cause, falls_back

from ..model.faults import (
    JSON_KEYS,
    JUDGED,
    NO_BACKWARD,
    NOTHING_COMPARED,
    Flag,
    Kind,
    Obstacle,
    Status,
)
from ..model.record import CHANGING, NUMERIC_FIELDS, Measure, Record
from ..runs.results.case_counts import count_cases, ops_without_a_kernel
from ..runs.results.invariants import invariant_results
from ..runs.results.verdict import RunVerdict
from .findings import findings_of

if TYPE_CHECKING:
    from ..runs.executing.job import Job

Row = dict[str, Any]

MEASURES = (Measure.ACCURACY, Measure.LATENCY, Measure.COMPILE)
# What the cases of an op are counted under. A pass that compared no value counts under its flag.
COUNT_COLUMNS = (
    Status.PASS,
    Status.FAULT,
    Status.KNOWN_FAILURE,
    Flag.BOTH_RAISE,
    Flag.EMPTY,
    Status.UNSUPPORTED,
    Status.NOT_CHECKED,
)
_COUNTED_FLAGS = (*NOTHING_COMPARED, Flag.NO_WORSE, Flag.OTHER_ROUNDING, Flag.PROMISED)
TIMING_FIELDS = ("impl", "case_id", "time_us", "aten_time_us", "speedup", "share_of_copy")
ARITHMETIC_FIELDS = ("tflops", "share_of_roofline")
_PROFILING_FIELDS = (
    *("limit", "limit_evidence", "launches", "kernels", "extra_bytes", "aten_extra_bytes"),
    *("graph_time_us", "aten_graph_time_us", "graph_note", "profile_note"),
)
_HIGHER_IS_BETTER = ("speedup", "share_of_copy", *ARITHMETIC_FIELDS)
_LOWER_IS_BETTER = (
    "error_ratio",
    "aten_error_ratio",
    "registers",
    "spill_bytes",
    "shared_bytes",
    "buffer_bytes",
)
# The statuses whose reasons are listed, each under its JSON key.
REASON_KEYS = {
    Status.NOT_CHECKED: "not_checked",
    Status.UNSUPPORTED: "unsupported",
    Status.KNOWN_FAILURE: "known_failures",
    Status.ERROR: "errors",
}


class OtherFault(msgspec.Struct, frozen=True, omit_defaults=True, rename=JSON_KEYS):
    """A fault that came while timing or compiling, and that no finding covers."""

    impl: str
    op: str
    kind: Kind
    case_id: str
    actual: str
    kernel: str = ""
    architecture: str = ""
    pattern: str = ""  # the error's text without its numbers and quoted names


class UncheckedGradients(msgspec.Struct, frozen=True):
    """An op whose reference has a gradient, and whose implementation showed none."""

    impl: str
    op: str
    reason: str


class JobSummary:
    """What the command reports of one finished job. docs/reference/cli.md describes its JSON.

    Attributes:
        records: The job's records, without those that test an invariant and do not fail.
        rows: For each measure, a row of counts and statistics for each implementation and op.
        timings: The timed records, if the user gave `--shape`.
        doubts: Why the run is inconclusive.
        gaps: The ops that cannot pass, since no value was compared in some group of their cases.
        case_counts: How many cases were compared, and the largest of them.
        now_passing: The user's known failures that no longer fail.
        workload: Each implementation's total time, if a cases file says how often each case runs.
        without_a_kernel: Each implementation and op that launched no kernel of its own.
    """

    def __init__(self, job: "Job", verdict: RunVerdict) -> None:
        journal, plan = job.journal, job.plan
        self.run, self.invariants = journal.run, list(invariant_results(journal.records))
        self.records = [
            record for record in journal.records if record.failures or not record.invariant
        ]
        self.exit_status, self.gaps = verdict.exit_status, verdict.gaps
        self.doubts = [] if journal.stopped else verdict.doubts  # stopped by `--exitfirst`
        self.findings = findings_of(self.run)
        self.other_faults = _other_faults(job)
        self.rows = _rows(job, self.records)
        latencies = [record for record in self.records if record.measure == Measure.LATENCY]
        self.timings = [r for r in latencies if r.time_us] if plan.settings.shape else []
        self.workload = _workload_totals(
            [record for record in latencies if record.count is not None]
        )
        self.case_counts = count_cases(self.records, plan.elements, journal.unreached)
        self.without_a_kernel = ops_without_a_kernel(self.records)
        self.unchecked_gradients = _unchecked_gradients(self.records)
        self.now_passing = list(map(str, plan.policy.now_passing(journal.records)))

    def flag_counts(self) -> collections.Counter[str]:
        """Count the records with each flag, except for flags that `rows` already counts."""
        flags = (flag for record in self.records for flag in record.flags)
        return collections.Counter(f for f in flags if f not in _COUNTED_FLAGS)

    def to_json(self) -> dict[str, Any]:
        """Return the summary as the dict that `--json` prints."""
        run, header = self.run, self.run.header
        findings = msgspec.to_builtins(self.findings)
        timing_fields = (*TIMING_FIELDS, *ARITHMETIC_FIELDS, *_PROFILING_FIELDS)
        return {
            "run": run.id,
            "folder": str(run.folder),
            "vendor": run.vendor,
            "complete": run.complete,
            "device": header.device,
            "evidence": header.evidence,
            "timing_method": header.timing_method,
            "notes": header.notes,
            **{str(measure): rows for measure, rows in self.rows.items()},
            "timings": [
                {name: msgspec.to_builtins(getattr(record, name)) for name in timing_fields}
                for record in self.timings
            ],
            "faults": findings,
            "causes": by_cause(findings),
            "invariants": msgspec.to_builtins(self.invariants),
            "coverage": msgspec.to_builtins(self.case_counts),
            "inconclusive": self.doubts,
            "gaps": list(map(dataclasses.asdict, self.gaps)),
            "nothing_compared": [
                {"impl": gap.impl, "op": gap.op, "reason": gap.reason}
                for gap in self.gaps
                if not gap.missed  # a gap names no group if no value at all was compared
            ],
            "no_own_kernel": [{"impl": impl, "op": op} for impl, op in self.without_a_kernel],
            "gradients_not_checked": msgspec.to_builtins(self.unchecked_gradients),
            "other_faults": msgspec.to_builtins(self.other_faults),
            "workload": self.workload,
            "flags": self.flag_counts(),
            **{key: reason_counts(self.records, status) for status, key in REASON_KEYS.items()},
            "now_passing": self.now_passing,
            **({"program": msgspec.to_builtins(header.program)} if header.program else {}),
            "exit_status": self.exit_status,
        }


def reason_counts(records: Iterable[Record], status: Status) -> collections.Counter[str]:
    """Count the records of this status by the reason that they give for it."""
    return collections.Counter(record.reason for record in records if record.status == status)


def _values(records: Iterable[Record], field: str) -> list[float]:
    return [value for record in records if (value := getattr(record, field)) is not None]


def _count_column(record: Record) -> str:
    """Return the entry of `COUNT_COLUMNS` that the record counts under, or else its status."""
    if record.status == Status.PASS:
        for flag in (Flag.BOTH_RAISE, Flag.EMPTY):
            if flag in record.flags:
                return flag
    return record.status


def _op_statistics(records: Sequence[Record]) -> Row:
    """Return one op's counts of cases, and the mean and worst of each error, time or resource.

    `CHANGING` are the timings on shapes that change from call to call. `dispatches` are the aten
    ops that the implementation computed with.
    """
    counts = collections.Counter(map(_count_column, records))
    row: Row = {column: counts[column] for column in COUNT_COLUMNS}
    passing = [record for record in records if record.status == Status.PASS]
    for field in _LOWER_IS_BETTER:
        if values := _values(records, field):
            row[f"worst_{field}"] = max(values) if math.isfinite(max(values)) else "inf"
    for field in _HIGHER_IS_BETTER:
        if values := _values(passing, field):
            row[field] = statistics.geometric_mean(values)
            row[f"worst_{field}"] = min(values)
    row |= {field: value for field in CHANGING for value in _values(passing, field)}
    row["gradients"] = sum(
        record.is_gradient and record.status in JUDGED and NOTHING_COMPARED.isdisjoint(record.flags)
        for record in records
    )
    # These passed although outside the bound: by being no worse than the reference's own result, or
    # by being within the leeway for another algorithm.
    for flag in (Flag.NO_WORSE, Flag.OTHER_ROUNDING):
        row[flag] = sum(flag in record.flags for record in passing)
    row["dispatches"] = sorted({name for record in records for name in record.dispatches})
    row["falls_back"] = falls_back(records[0].op, row["dispatches"])
    row["provided"] = not counts[Status.NOT_PROVIDED]
    return row


def _rows(job: "Job", all_records: Sequence[Record]) -> dict[Measure, list[Row]]:
    """Return each measure's summary rows, one per implementation, op and architecture."""
    groups = collections.defaultdict(list)
    op_order = {op: index for index, op in enumerate(job.plan.specs)}
    for record in sorted(all_records, key=lambda r: (r.impl, op_order.get(r.op, len(op_order)))):
        # A missing op gets a row too, unless it is a built-in one and only `--spec` chose the ops.
        if record.status != Status.NOT_PROVIDED or job.plan.settings.lists_if_absent(record.op):
            groups[record.measure, record.impl, record.op, record.architecture].append(record)
    rows: dict[Measure, list[Row]] = {measure: [] for measure in MEASURES}
    for (measure, impl, op, architecture), records in groups.items():
        if measure in rows:
            target = {"architecture": architecture} if measure == Measure.COMPILE else {}
            rows[measure].append({"impl": impl, "op": op, **target, **_op_statistics(records)})
    return rows


def _other_faults(job: "Job") -> list[OtherFault]:
    """Return the faults found outside accuracy checks that no known failure or finding covers."""
    explained = job.journal.run.header.explained
    return [
        OtherFault(
            r.impl,
            r.op,
            fault.kind,
            r.case_id,
            str(fault),
            r.kernel,
            r.kernel and r.architecture,
            fault.pattern or "",
        )
        for r in job.journal.records
        if r.status == Status.FAULT
        and r.measure != Measure.ACCURACY
        and r.impl in job.plan.names_under_test
        for fault in r.faults
        if not fault.known and (r.impl, r.op, fault.kind) not in explained
    ]


def _workload_totals(counted_records: Sequence[Record]) -> list[Row]:
    """Return each implementation's total time for a cases file that counts its calls."""
    if not counted_records:
        return []
    import pandas as pd

    from reports import tables, text

    table = pd.DataFrame(map(msgspec.structs.asdict, counted_records))
    totals = tables.workload(table.astype(dict.fromkeys(NUMERIC_FIELDS, float)))
    return [{**row, "summary": text.workload_line(row)} for row in totals.to_dict("records")]


def _unchecked_gradients(records: Sequence[Record]) -> list[UncheckedGradients]:
    """Return the ops that have no backward pass, so that none of their gradients was checked."""
    checked = set()
    reasons: dict[tuple[str, str], str] = {}
    for record in (record for record in records if record.is_gradient):
        if record.status in JUDGED and record.error_ratio is not None:
            checked.add((record.impl, record.op))
        elif record.obstacle is Obstacle.NO_BACKWARD:
            reasons.setdefault((record.impl, record.op), record.reason)
    return [
        UncheckedGradients(impl, op, reason.removeprefix(f"{NO_BACKWARD}: "))
        for (impl, op), reason in sorted(reasons.items())
        if (impl, op) not in checked
    ]
