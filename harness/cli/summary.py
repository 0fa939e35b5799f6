"""What a run came to: as one JSON object, and that object as a short text."""

import collections
import dataclasses
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from reports.groups import by_cause, falls_back, some_of

from ..model.case import GRADIENT
from ..model.faults import JUDGED, NO_BACKWARD, Flag, Obstacle, Status
from ..model.record import CHANGING, NUMBERS, Evidence, Measure, Record
from ..project.implementations import OWN_ATEN
from ..runs.results.coverage import gaps_in
from ..runs.results.reach import no_kernel_lines, ops_without_a_kernel, reach_line, reach_of
from ..runs.results.verdict import doubts_about
from . import findings
from .terminal import say, show_table

if TYPE_CHECKING:
    from ..runs.executing.job import Job

_COUNTED = (
    Status.PASS,
    Status.FAULT,
    Status.KNOWN_FAILURE,
    Flag.BOTH_RAISE,
    Flag.EMPTY,
    Status.UNSUPPORTED,
    Status.NOT_CHECKED,
)
_LABELS = {"case_id": "case", "kernel": "kernel", "architecture": "arch", "came": "actual"}
_MOST_ROWS = 40
_TIMINGS = ("impl", "case_id", "time_us", "aten_time_us", "speedup", "share_of_copy")
_ARITHMETIC = ("tflops", "share_of_roofline")
_WORST = (
    "error_ratio",
    "aten_error_ratio",
    "registers",
    "spill_bytes",
    "shared_bytes",
    "buffer_bytes",
)


def _present(records: Iterable[Record], name: str) -> list[float]:
    return [value for record in records if (value := getattr(record, name)) is not None]


def _counted_as(record: Record) -> str:
    """A case that compared no value is counted apart from those that pass."""
    apart = [flag for flag in (Flag.BOTH_RAISE, Flag.EMPTY) if flag in record.flags]
    return apart[0] if apart and record.status == Status.PASS else record.status


def _is_gradient(record: Record) -> bool:
    return (record.case or {}).get("scenario") == GRADIENT


def _row(records: Sequence[Record]) -> dict[str, Any]:
    counts = collections.Counter(map(_counted_as, records))
    row: dict[str, Any] = {status: counts[status] for status in _COUNTED}
    right = [record for record in records if record.status == Status.PASS]
    for name in _WORST:
        if values := _present(records, name):
            row[f"worst_{name}"] = max(values) if math.isfinite(max(values)) else "inf"
    for name in ("speedup", "share_of_copy", *_ARITHMETIC):
        if values := _present(right, name):
            row[name], row[f"worst_{name}"] = statistics.geometric_mean(values), min(values)
    row |= {name: value for name in CHANGING for value in _present(right, name)}
    row["gradients"] = sum(record.compared_values for record in filter(_is_gradient, records))
    row[Flag.NO_WORSE] = sum(Flag.NO_WORSE in record.flags for record in right)
    row["dispatches"] = sorted({name for record in records for name in record.dispatches})
    row["falls_back"] = falls_back(records[0].op, row["dispatches"])
    return {**row, "provided": not counts[Status.NOT_PROVIDED]}


def _workload(records: Sequence[Record]) -> list[dict[str, Any]]:
    if not (
        counted := [r for r in records if r.measure == Measure.LATENCY and r.count is not None]
    ):
        return []
    import pandas as pd

    from reports import tables, text

    table = pd.DataFrame(map(msgspec.structs.asdict, counted)).astype(dict.fromkeys(NUMBERS, float))
    return [
        {**r, "summary": text.workload_line(r)} for r in tables.workload(table).to_dict("records")
    ]


def _gradients_not_checked(records: Sequence[Record]) -> list[dict[str, str]]:
    """The ops whose reference has a gradient, and whose implementation showed none."""
    gradients = list(filter(_is_gradient, records))
    judged = {(r.impl, r.op) for r in gradients if r.status in JUDGED and r.error_ratio is not None}
    reasons = {
        (r.impl, r.op): r.reason for r in gradients[::-1] if r.obstacle is Obstacle.NO_BACKWARD
    }
    return [
        {"impl": impl, "op": op, "reason": reason.removeprefix(f"{NO_BACKWARD}: ")}
        for (impl, op), reason in sorted(reasons.items())
        if (impl, op) not in judged
    ]


def describe(job: "Job") -> dict[str, Any]:
    run, records = job.journal.run, job.journal.records
    groups = collections.defaultdict(list)
    places = {op: at for at, op in enumerate(job.plan.specs)}
    for record in sorted(records, key=lambda r: (r.impl, places[r.op])):
        if record.status != Status.NOT_PROVIDED or job.plan.settings.lists_if_absent(record.op):
            groups[record.measure, record.impl, record.op, record.architecture].append(record)
    answer: dict[str, Any] = {
        **{
            "run": run.id,
            "folder": str(run.folder),
            "vendor": run.vendor,
            "complete": run.complete,
        },
        **{
            name: getattr(run.header, name)
            for name in ("device", "evidence", "timing_method", "notes")
        },
        **{measure: [] for measure in (Measure.ACCURACY, Measure.LATENCY, Measure.COMPILE)},
        "timings": [
            {name: getattr(record, name) for name in (*_TIMINGS, *_ARITHMETIC)}
            for record in records
            if record.measure == Measure.LATENCY and record.time_us and job.plan.settings.shape
        ],
    }
    for (measure, impl, op, architecture), group in groups.items():
        where = {"architecture": architecture} if measure == Measure.COMPILE else {}
        answer.get(measure, []).append({"impl": impl, "op": op, **where, **_row(group)})

    def reasons(*statuses: str) -> dict[str, int]:
        return dict(collections.Counter(r.reason for r in records if r.status in statuses))

    explained, seen = run.header.explained, job.journal.seen
    gaps = gaps_in(seen, run.settings)
    others = [
        {"impl": r.impl, "op": r.op, "kind": f.kind, "case_id": r.case_id, "came": str(f)}
        | ({"kernel": r.kernel, "architecture": r.architecture} if r.kernel else {})
        for r in records
        for f in r.faults
        if r.status == Status.FAULT
        and r.measure != Measure.ACCURACY
        and (r.impl, r.op, f.kind) not in explained
        if r.impl in job.plan.subjects and not f.known
    ]
    return {
        **answer,
        "faults": [findings.described(finding, run) for finding in run.header.findings],
        "causes": by_cause(msgspec.to_builtins(run.header.findings)),
        "coverage": reach_of(seen, job.plan.elements),
        "inconclusive": [] if job.journal.stopped else doubts_about(run, seen),
        "gaps": list(map(dataclasses.asdict, gaps)),
        "nothing_compared": [
            {"impl": gap.impl, "op": gap.op, "reason": gap.reason} for gap in gaps if not gap.missed
        ],
        "no_own_kernel": ops_without_a_kernel(seen),
        "gradients_not_checked": _gradients_not_checked(records),
        "other_faults": others,
        "workload": _workload(records),
        "flags": dict(
            collections.Counter(
                flag
                for record in records
                for flag in record.flags
                if flag not in (Flag.BOTH_RAISE, Flag.EMPTY, Flag.NO_WORSE)
            )
        ),
        "not_checked": reasons(Status.NOT_CHECKED),
        "unsupported": reasons(Status.UNSUPPORTED),
        "known_failures": reasons(Status.KNOWN_FAILURE),
        "errors": reasons(Status.ERROR),
        "now_passing": [str(entry) for entry in job.plan.policy.now_passing(records)],
    }


_FIGURES: dict[str, Any] = {
    Measure.ACCURACY: {
        "worst_error_ratio": ("error/bound", "{:.3g}"),
        "worst_aten_error_ratio": ("aten's", "{:.3g}"),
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


def _show_coverage(impl: str, rows: list[dict[str, Any]]) -> None:
    """In place of a row for each of many ops."""
    own = [row for row in rows if row["provided"]]
    judged = [
        row for row in own if row[Status.PASS] or row[Status.FAULT] or row[Status.KNOWN_FAILURE]
    ]
    failing = sum(bool(row[Status.FAULT] or row[Status.KNOWN_FAILURE]) for row in judged)
    counts = [len(judged), failing, len(own) - len(judged), len(rows) - len(own)]
    cases = [sum(row[status] for row in own) for status in (Status.PASS, Status.FAULT)]
    say()
    titles = ["ops judged", "failing", "not checked", "not provided", "cases pass", "fault"]
    show_table([f"{impl}: accuracy", *titles], [["all ops", *counts, *cases]])
    if impl != OWN_ATEN and (lent := [row["op"] for row in own if row["falls_back"]]):
        say(f"in some cases these fall back on aten: {some_of(lent)}")


def _show_measure(measure: str, impl: str, rows: list[dict[str, Any]]) -> None:
    if measure == Measure.ACCURACY and len(rows) > _MOST_ROWS:
        _show_coverage(impl, rows)
        return
    counts = [
        status
        for status in _COUNTED
        if status in (Status.PASS, Status.FAULT) or any(r[status] for r in rows)
    ]
    figures = {
        key: how for key, how in _FIGURES[measure].items() if any(key in row for row in rows)
    }
    lines = []
    for row in filter(lambda row: row["provided"], rows):
        cells = [
            f.format(float(row[k]) if row[k] == "inf" else row[k]) if k in row else "-"
            for k, (_, f) in figures.items()
        ]
        name = f"{row['op']} {row.get('architecture', '')}".strip()
        lines.append([name, *(row[status] for status in counts), *cells])
    say()
    titles = [*(status.replace("_", " ") for status in counts), *(t for t, _ in figures.values())]
    show_table([f"{impl}: {measure}", *titles], lines)
    if changing := [row for row in rows if "builds" in row]:
        titles = ["on changing shapes", "host (us)", "aten's", "first call (us)", "builds"]
        show_table(titles, [[r["op"], *(f"{r[n]:,.0f}" for n in CHANGING)] for r in changing])
    if absent := [row["op"] for row in rows if not row["provided"]]:
        say(f"not provided: {some_of(absent, 12)}")
    for row in rows if measure == Measure.ACCURACY else ():
        if row[Flag.NO_WORSE]:
            say(
                f"{row['op']}: in {row[Flag.NO_WORSE]} case(s) the reference is itself outside the "
                "bound in its own dtype, and the implementation passes as it is no worse"
            )
        if row["dispatches"] and row["impl"] != OWN_ATEN:
            say(f"{row['op']} computes with aten: {', '.join(row['dispatches'])}")


def show(answer: dict[str, Any]) -> None:
    say(f"{answer['vendor']}, {answer['evidence']}: {answer['device']}", "bold")
    findings.show(answer["faults"])
    alike = collections.defaultdict(list)
    for found in answer["other_faults"]:
        alike[found["op"], found["kind"], re.sub(r"[\d,]+", "", found["came"])].append(found)
    for first, *more in alike.values():
        say(
            f"\n{first['op']}: {first['kind']}, {len(more) + 1} time(s) in {first['impl']}",
            "bold red",
        )
        for part, label in _LABELS.items():
            if part in first:
                say(f"  {label:<9}{first[part]}")
    for measure in (Measure.ACCURACY, Measure.LATENCY, Measure.COMPILE):
        for impl in dict.fromkeys(row["impl"] for row in answer[measure]):
            _show_measure(measure, impl, [row for row in answer[measure] if row["impl"] == impl])
    say()
    if answer["timings"]:
        from reports.text import cell_text, title_of

        names = [*_TIMINGS, *(n for n in _ARITHMETIC if any(row[n] for row in answer["timings"]))]
        cells = [[cell_text(n, row[n] or math.nan) for n in names] for row in answer["timings"]]
        show_table(list(map(title_of, names)), cells, 2)
    if answer["timing_method"]:
        caveat = "; it says nothing of a GPU" if answer["evidence"] == Evidence.EMULATED else ""
        say(f"timing: {answer['timing_method']}{caveat}")
    for name in ("flags", "not_checked", "unsupported", "known_failures", "errors"):
        reasons = [
            each
            for each in answer[name].items()
            if not each[0].startswith(NO_BACKWARD) or not answer["gradients_not_checked"]
        ]
        for reason, count in sorted(reasons, key=lambda each: -each[1])[:8]:
            say(f"{name.replace('_', ' ')}: {count} x {reason}")
    for row in answer["workload"]:
        say(row["summary"], "bold")
    for line in answer["notes"]:
        say(line, "yellow")
    for entry in answer["now_passing"]:
        say(f"this known failure now passes: {entry}", "yellow")
    for entry in answer["gradients_not_checked"]:
        say(f"{entry['op']} of {entry['impl']}: {NO_BACKWARD}: {entry['reason']}", "yellow")
    for line in no_kernel_lines(answer["no_own_kernel"]):
        say(line, "yellow")
    for line in answer["inconclusive"]:
        say(f"{line}.", "bold red")
    say(f"run: {answer['folder']}")
    _show_closing_line(answer)


def _show_closing_line(answer: dict[str, Any]) -> None:
    count = len(answer["faults"]) + len(answer["other_faults"])
    if answer["exit_status"] == 2:
        verdict = "Inconclusive."
    elif count:
        gate = "" if answer["exit_status"] else ", none of a class in --fail-on"
        verdict = f"{count} fault{'s' if count > 1 else ''}{gate}."
    else:
        verdict = "No faults."
    reach = "" if answer["evidence"] == Evidence.COMPILED else f" {reach_line(answer['coverage'])}"
    say(verdict + reach, "bold red" if count or answer["exit_status"] else "bold green")
