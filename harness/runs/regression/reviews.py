"""Choosing the runs to judge against each other, and handing the verdicts to the reports."""

import dataclasses
import datetime
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reports.review import Review

from ...model.record import Seen
from ...store.folder import Run, runs_in, unreadable_newest, writing_to
from ..results.table import title_for
from ..results.verdict import doubts_about
from .attempts import attempts_in
from .culprits import culprits_of
from .series import Key, Series
from .track import version_changes

_ACCEPTED = "accepted.jsonl"


def _identity(run: Run, impl: str) -> tuple[str, ...]:
    return run.vendor, run.header.device, run.header.evidence, impl


def nightly_runs(store: Path, warnings: list[str]) -> list[Run]:
    return [run for run in runs_in(store, warnings) if run.header.command == "nightly"]


def nights_before(runs: Sequence[Run], run: Run, impl: str) -> list[Run]:
    """Those of the same device and implementation that ended."""
    return [
        other
        for other in runs
        if other.complete
        and impl in other.header.implementations
        and _identity(other, impl) == _identity(run, impl)
        and (other.header.started, other.id) < (run.header.started, run.id)
    ]


def last_nights(runs: Sequence[Run]) -> list[tuple[Run, str]]:
    """Of each device and implementation."""
    nights = [(run, impl) for run in runs for impl in run.header.implementations]
    return list({_identity(*night): night for night in nights}.values())


def follow(runs: Sequence[Run], last: Run, impl: str, warnings: list[str]) -> Series:
    """`last`, judged against its earlier nights among `runs`. A damaged night is no baseline."""
    series, parsed = Series(of_nights=True), dict[bytes, Any]()
    for run in [*nights_before(runs, last, impl), last]:
        records, damage = run.read(warnings, parsed)
        if run is last or not damage:
            series.add(run, impl, records, _accepted(run, impl, warnings))
    own = [record for record in records if record["impl"] == impl]
    series.doubts = doubts_about(last, own, damage) or series.doubts
    return series


def pair(before: tuple[Run, str, Sequence[Seen]], now: tuple[Run, str, Sequence[Seen]]) -> Series:
    series = Series(of_nights=False)
    series.add(*before)
    series.add(*now)
    return series


def head_and_base(run: Run, warnings: list[str]) -> Series:
    head, base = run.header.implementations
    records, damage = run.read(warnings)
    series = pair((run, base, records), (run, head, records))
    series.doubts = doubts_about(run, records, damage)
    return series


def review_of(series: Series, run: Run, impl: str, against: str = "") -> Review:
    """`against` names the other side of a pair; without it, the series is of nights."""
    nights = series.nights
    if against:
        lines = [f"Judged against {against}."]
    elif len(nights) > 1:
        earlier = f"{len(nights) - 1} earlier nightly run(s), since {nights[0].started} UTC"
        lines = [f"Run {run.id}, judged against {earlier}."]
    else:
        lines = [f"Run {run.id} has no history: it is the first baseline."]
    return Review(
        title_for(impl, [run]),
        run.vendor,
        impl,
        run.id,
        earlier_runs=len(nights) - 1,
        version_changes=version_changes(nights[-2], nights[-1]) if len(nights) > 1 else "",
        lines=[*lines, *run.header.notes],
        rows=series.rows(),
        history=() if against else series.history.points(),
        steps=() if against else series.history.steps,
        doubts=series.doubts,
        notes=series.machine_notes(),
        culprits=() if against else culprits_of(run, impl),
    )


def reviews_in(store: Path, warnings: list[str], pairs: Sequence[Run] = ()) -> Iterator[Review]:
    """Of the runs of `--against` among `pairs`; and of each device's and implementation's night."""
    for run in (run for run in pairs if run.settings.against):
        head, base = run.header.implementations
        other = f"{base}, on the same cases and in the same rounds"
        yield review_of(head_and_base(run, warnings), run, head, other)
    runs = nightly_runs(store, warnings)
    dead = [attempt for attempt in attempts_in(store) if attempt.is_open(runs)]
    for run, impl in last_nights(runs):
        review = review_of(follow(runs, run, impl, warnings), run, impl)
        since = [str(attempt) for attempt in dead if attempt.is_for(run, impl, runs)]
        yield dataclasses.replace(
            review, doubts=[*since, *unreadable_newest(store), *review.doubts]
        )


def untold(store: Path) -> list[str]:
    """The nights that died, and the run that is lost, where no review says so."""
    runs = nightly_runs(store, [])
    dead = (attempt for attempt in attempts_in(store) if attempt.is_open(runs))
    alone = [str(a) for a in dead if not any(a.is_for(*night, runs) for night in last_nights(runs))]
    return alone + ([] if runs else unreadable_newest(store))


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
