"""Choosing the runs to judge against each other, and handing the verdicts to the reports."""

import datetime
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reports.review import Review

from ..store import Run, runs_in, writing_to
from .series import Key, Series, version_changes
from .times import Seen

_ACCEPTED = "accepted.jsonl"


def _identity(run: Run, impl: str) -> tuple[str, ...]:
    return run.vendor, run.header.device, run.header.evidence, impl


def nightly_runs(store: Path, warnings: list[str]) -> list[Run]:
    runs = runs_in(store, warnings)
    return [run for run in runs if run.complete and run.header.command == "nightly"]


def nights_before(runs: Sequence[Run], run: Run, impl: str) -> list[Run]:
    """Those of the same device and implementation."""
    return [
        other
        for other in runs
        if impl in other.header.implementations
        and _identity(other, impl) == _identity(run, impl)
        and (other.header.started, other.id) < (run.header.started, run.id)
    ]


def last_nights(runs: Sequence[Run]) -> list[tuple[Run, str]]:
    """Of each device and implementation."""
    nights = [(run, impl) for run in runs for impl in run.header.implementations]
    return list({_identity(*night): night for night in nights}.values())


def follow(runs: Sequence[Run], last: Run, impl: str, warnings: list[str]) -> Series:
    """`last`, judged against its earlier nights among `runs`."""
    series, parsed = Series(every_fault_gates=True), dict[bytes, Any]()
    for run in [*nights_before(runs, last, impl), last]:
        if records := run.records(warnings, parsed):
            series.add(run, impl, records, _accepted(run, impl, warnings))
    return series


def pair(before: tuple[Run, str, Sequence[Seen]], now: tuple[Run, str, Sequence[Seen]]) -> Series:
    series = Series(every_fault_gates=False)
    series.add(*before)
    series.add(*now)
    return series


def head_and_base(run: Run, warnings: list[str]) -> Series:
    head, base = run.header.implementations
    records = run.records(warnings)
    return pair((run, base, records), (run, head, records))


def review_of(series: Series, run: Run, impl: str, against: str = "") -> Review:
    """`against` names the other side of a pair; without it, the series is of nights."""
    nights = series.nights
    title = f"{impl} on {run.header.device or run.vendor} ({run.header.evidence})"
    if against:
        lines = [f"Judged against {against}."]
    elif len(nights) > 1:
        earlier = f"{len(nights) - 1} earlier nightly run(s), since {nights[0].started} UTC"
        lines = [f"Run {run.id}, judged against {earlier}."]
    else:
        lines = [f"Run {run.id} has no history: it is the first baseline."]
    changes = version_changes(nights[-2], nights[-1]) if len(nights) > 1 else ""
    past = ((), ()) if against else (series.history, series.steps)
    lines += run.header.notes
    return Review(
        title, run.vendor, impl, run.id, len(nights) - 1, changes, lines, series.rows(), *past
    )


def reviews_in(store: Path, warnings: list[str], only: Sequence[Run] = ()) -> Iterator[Review]:
    """Of the last night of each device and implementation; or of the runs in `only`."""
    runs = nightly_runs(store, warnings)
    for run, impl in last_nights([r for r in only or runs if r.header.command == "nightly"]):
        yield review_of(follow(runs, run, impl, warnings), run, impl)
    for run in only:
        if run.header.settings and run.header.settings.against:
            head, base = run.header.implementations
            other = f"{base}, on the same cases and in the same rounds"
            yield review_of(head_and_base(run, warnings), run, head, other)


def accept(run: Run, impl: str, rows: Sequence[dict[str, Any]], reason: str) -> None:
    """Kept in the run's folder, so that it travels with the run."""
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    cases = [[row["measure"], row["case_id"]] for row in rows]
    line = json.dumps({"impl": impl, "at": now, "reason": reason, "cases": cases})
    with writing_to(path := run.folder / _ACCEPTED), path.open("a", encoding="utf-8") as file:
        file.write(f"\n{line}\n")


def _accepted(run: Run, impl: str, warnings: list[str]) -> set[Key]:
    path, keys = run.folder / _ACCEPTED, set()
    for line in path.read_bytes().split(b"\n") if os.access(path, os.R_OK) else ():
        try:
            entry: Any = json.loads(line) if line.strip() else {"impl": None}
            if entry["impl"] == impl:
                keys |= {(measure, case_id) for measure, case_id in entry["cases"]}
        except (ValueError, KeyError, TypeError):
            warnings.append(f"a damaged line of {path} was left out")
    return keys
