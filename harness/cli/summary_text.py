"""A job's summary as text: the findings, a table for each measure, the remarks and the verdict.

A measure is accuracy, latency or compile.
"""

import collections
import math
from collections.abc import Sequence

from reports.groups import abbreviated_list
from reports.verdict import counted

from ..model.faults import JUDGED, NO_BACKWARD, Flag, Obstacle, Status
from ..model.record import CHANGING, Evidence, Measure
from ..project.implementations import EAGER_ATEN
from ..runs.results.case_counts import no_kernel_lines
from . import findings
from .invariants import show_invariants
from .summary import (
    COUNT_COLUMNS,
    REASON_KEYS,
    JobSummary,
    OtherFault,
    Row,
    reason_counts,
)
from .terminal import say, show_table

_MAX_ROWS = 40  # with more ops, one row sums them up
_MAX_REASONS = 8  # for each status

# For each measure, the title and the format of each number that its table shows.
_COLUMNS = {
    Measure.ACCURACY: {
        "worst_error_ratio": ("error/bound", "{:.3g}"),
        "worst_aten_error_ratio": ("reference's", "{:.3g}"),
    },
    Measure.LATENCY: {
        "speedup": ("speedup", "{:.2f}x"),
        "worst_speedup": ("worst", "{:.2f}x"),
        "share_of_copy": ("share of copy", "{:.0%}"),
        "worst_share_of_copy": ("worst", "{:.0%}"),
        "tflops": ("TFLOP/s", "{:.3g}"),
        "share_of_roofline": ("share of roofline", "{:.0%}"),
    },
    Measure.COMPILE: {
        "worst_registers": ("most registers", "{}"),
        "worst_spill_bytes": ("spill bytes", "{}"),
        "worst_shared_bytes": ("shared bytes", "{}"),
        "worst_buffer_bytes": ("buffer bytes", "{}"),
    },
}


def show_summary(summary: JobSummary) -> None:
    """Print a run's findings, result tables, timings and closing verdict."""
    header = summary.run.header
    say(f"{header.vendor}, {header.evidence}: {header.device}", "bold")
    findings.show(summary.findings)
    _show_other_faults(summary.other_faults)
    for measure, rows in summary.rows.items():
        for impl in dict.fromkeys(row["impl"] for row in rows):
            impl_rows = [row for row in rows if row["impl"] == impl]
            if measure == Measure.ACCURACY and len(impl_rows) > _MAX_ROWS:
                _show_totals(impl, impl_rows)
            else:
                _show_ops(measure, impl, impl_rows)
        if measure == Measure.ACCURACY:
            show_invariants(summary.invariants)
    say()
    if summary.timings:
        from .timings import show_timings  # it imports pandas

        show_timings(summary.timings)
    if header.timing_method:
        caveat = "; it says nothing of a GPU" if header.evidence == Evidence.EMULATED else ""
        say(f"timing: {header.timing_method}{caveat}")
    _show_reasons(summary)
    _show_remarks(summary)
    say(f"run: {summary.run.folder}")
    _show_closing_line(summary)


def _show_other_faults(faults: Sequence[OtherFault]) -> None:
    """Print the faults from timing or compiling, once for each op, kind and error."""
    groups = collections.defaultdict(list)
    for fault in faults:
        groups[fault.op, fault.kind, fault.pattern].append(fault)
    for group in groups.values():
        first = group[0]
        say(f"\n{first.op}: {first.kind}, {len(group)} time(s) in {first.impl}", "bold red")
        say(findings.labelled("case", first.case_id))
        if first.kernel:
            say(findings.labelled("kernel", first.kernel))
            say(findings.labelled("arch", first.architecture))
        say(findings.labelled("actual", first.actual))


def _show_totals(impl: str, rows: Sequence[Row]) -> None:
    """Print one row of accuracy for all of an implementation's ops together."""
    provided = [row for row in rows if row["provided"]]
    judged = [row for row in provided if any(row[status] for status in JUDGED)]
    totals = {
        "ops judged": len(judged),
        "failing": sum(bool(row[Status.FAULT] or row[Status.KNOWN_FAILURE]) for row in judged),
        "not judged": len(provided) - len(judged),
        "not provided": len(rows) - len(provided),
        "cases pass": sum(row[Status.PASS] for row in provided),
        "fault": sum(row[Status.FAULT] for row in provided),
        "not checked": sum(row[Status.NOT_CHECKED] for row in provided),
    }
    say()
    show_table([f"{impl}: accuracy", *totals], [["all ops", *totals.values()]])
    if impl != EAGER_ATEN and (ops := [row["op"] for row in provided if row["falls_back"]]):
        say(f"in some cases these fall back on aten: {abbreviated_list(ops)}")


def _cell(value: float | str | None, template: str) -> str:
    if value is None:
        return "-"
    return template.format(math.inf if value == "inf" else value)


def _show_ops(measure: Measure, impl: str, rows: Sequence[Row]) -> None:
    """Print a table with a row for each op, leaving out the columns that are empty.

    Lines below it name the ops that are not provided. For accuracy, they also name those that pass
    only by a concession, and those that compute with aten's ops (`dispatches`).
    """
    counts = [
        column
        for column in COUNT_COLUMNS
        if column in (Status.PASS, Status.FAULT) or any(row[column] for row in rows)
    ]
    metrics = {
        key: title_and_format
        for key, title_and_format in _COLUMNS[measure].items()
        if any(key in r for r in rows)
    }
    titles = [column.replace("_", " ") for column in counts]
    titles += [title for title, _ in metrics.values()]
    lines = [
        [
            f"{row['op']} {row.get('architecture', '')}".strip(),
            *(row[column] for column in counts),
            *(_cell(row.get(key), template) for key, (_, template) in metrics.items()),
        ]
        for row in rows
        if row["provided"]
    ]
    say()
    show_table([f"{impl}: {measure}", *titles], lines)
    # These ops were timed with a new shape in each call. `builds` counts their compiles.
    if changing := [row for row in rows if "builds" in row]:
        titles = ["on changing shapes", "host (us)", "aten's", "first call (us)", "builds"]
        show_table(titles, [[r["op"], *(f"{r[n]:,.0f}" for n in CHANGING)] for r in changing])
    if absent := [row["op"] for row in rows if not row["provided"]]:
        say(f"not provided: {abbreviated_list(absent, 12)}")
    if measure != Measure.ACCURACY:
        return
    for row in rows:
        if row[Flag.NO_WORSE]:
            say(
                f"{row['op']}: in {row[Flag.NO_WORSE]} case(s) the reference is itself outside the "
                "bound in its own dtype, and the implementation passes as it is no worse"
            )
        if row[Flag.OTHER_ROUNDING]:
            say(
                f"{row['op']}: in {counted(row[Flag.OTHER_ROUNDING], 'case')} it rounds otherwise "
                "than the reference, and passes as it is as precise as its inputs"
            )
        if row["dispatches"] and impl != EAGER_ATEN:
            say(f"{row['op']} computes with aten: {', '.join(row['dispatches'])}")


def _show_reasons(summary: JobSummary) -> None:
    """Print the commonest flags, and the commonest reasons of each status that has them."""
    records = summary.records
    if summary.unchecked_gradients:  # they get lines of their own
        records = [record for record in records if record.obstacle is not Obstacle.NO_BACKWARD]
    counts = {"flags": summary.flag_counts()}
    counts |= {key: reason_counts(records, status) for status, key in REASON_KEYS.items()}
    for key, reasons in counts.items():
        for reason, count in reasons.most_common(_MAX_REASONS):
            say(f"{key.replace('_', ' ')}: {count} x {reason}")


def _show_remarks(summary: JobSummary) -> None:
    """Print the workload's summary, the run's warnings, and why it is inconclusive if it is.

    The workload's summary is each implementation's total time, if a cases file counts the calls.
    """
    for row in summary.workload:
        say(row["summary"], "bold")
    for line in (
        *summary.run.header.notes,
        *(f"this known failure now passes: {entry}" for entry in summary.now_passing),
        *(f"{g.op} of {g.impl}: {NO_BACKWARD}: {g.reason}" for g in summary.unchecked_gradients),
        *no_kernel_lines(summary.without_a_kernel),
    ):
        say(line, "yellow")
    for doubt in summary.doubts:
        say(f"{doubt}.", "bold red")


def _show_closing_line(summary: JobSummary) -> None:
    """Print the verdict: the number of faults, or that the run is inconclusive."""
    counted_findings = [f for f in summary.findings if not f.is_remark]  # severity `info`
    if summary.exit_status == 1:
        counted_findings = [finding for finding in counted_findings if finding.gates]
    faults = len(counted_findings) + len(summary.other_faults)
    if summary.exit_status == 2:
        line = "Inconclusive."
    elif not faults:
        line = "No faults."
    elif summary.exit_status:
        line = f"{counted(faults, 'fault')}."
    else:
        line = f"{counted(faults, 'fault')}, none of a class in --fail-on."
    if summary.run.header.evidence != Evidence.COMPILED:
        line += f" {summary.case_counts}"
    say(line, "bold red" if faults or summary.exit_status else "bold green")
