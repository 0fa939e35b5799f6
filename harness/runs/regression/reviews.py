"""Choosing the runs to judge against each other, and handing the verdicts to the reports.

A *night* is one nightly run. A *series* is the runs of one implementation on one device, each
judged against those before it. A *review* is a series' latest verdicts, as the reports take them.
Its *doubts* are the reasons why it is inconclusive.
"""

import dataclasses
import datetime
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from reports.review import Review

from ...model.record import Record
from ...store.folder import Run, runs_in, unreadable_newest, writing_to
from ..results.table import title_for
from ..results.verdict import doubts_about
from .attempts import unresolved_attempts
from .series import CaseKey, RunSeries
from .verdicts import version_changes

_ACCEPTED = "accepted.jsonl"

PairSide = tuple[Run, str, Sequence[Record]]  # a run, an implementation in it, and the records


def _series_key(run: Run, impl: str) -> tuple[str, ...]:
    return run.vendor, run.header.device, run.header.evidence, impl


def nightly_runs(store: Path, warnings: list[str]) -> list[Run]:
    return [run for run in runs_in(store, warnings) if run.header.command == "nightly"]


def nights_before(runs: Sequence[Run], run: Run, impl: str) -> list[Run]:
    """Return the complete runs of the same device and implementation that started before `run`."""
    return [
        other
        for other in runs
        if other.complete
        and impl in other.header.implementations
        and _series_key(other, impl) == _series_key(run, impl)
        and (other.header.started, other.id) < (run.header.started, run.id)
    ]


def last_nights(runs: Sequence[Run]) -> list[tuple[Run, str]]:
    """Return the newest run of each device and implementation, with the implementation's name."""
    nights = [(run, impl) for run in runs for impl in run.header.implementations]
    return list({_series_key(*night): night for night in nights}.values())


def nightly_series(runs: Sequence[Run], last: Run, impl: str, warnings: list[str]) -> RunSeries:
    """Judge `last` against its earlier nights among `runs`. A damaged earlier night is skipped."""
    series = RunSeries(is_nightly=True)
    cache: dict[bytes, Record] = {}  # parsed records by their line, most of which nights share
    for run in [*nights_before(runs, last, impl), last]:
        records, damage = run.read(warnings, cache)
        if run is last or not damage:
            series.add(run, impl, records, _accepted(run, impl, warnings))
    last_records = [record for record in records if record.impl == impl]
    series.doubts = doubts_about(last, last_records, damage) or series.doubts
    return series


def pair_series(base: PairSide, change: PairSide) -> RunSeries:
    """Judge `change` against `base`."""
    series = RunSeries(is_nightly=False)
    series.add(*base)
    series.add(*change)
    return series


def against_series(run: Run, warnings: list[str]) -> RunSeries:
    """Judge the change in a run of `--against` against its base."""
    head, base = run.header.implementations
    records, damage = run.read(warnings)
    series = pair_series((run, base, records), (run, head, records))
    series.doubts = doubts_about(run, records, damage)
    return series


def review_of(series: RunSeries, run: Run, impl: str, against: str = "") -> Review:
    """Return a series as the reports take it. `against` names the base, if the series is a pair."""
    nights = series.nights
    if against:
        opening = f"Judged against {against}."
    elif len(nights) > 1:
        earlier = f"{len(nights) - 1} earlier nightly run(s), since {nights[0].started} UTC"
        opening = f"Run {run.id}, judged against {earlier}."
    else:
        opening = f"Run {run.id} has no history: it is the first baseline."
    return Review(
        title_for(impl, [run]),
        run.vendor,
        impl,
        run.id,
        earlier_runs=len(nights) - 1,
        version_changes=version_changes(nights[-2], nights[-1]) if len(nights) > 1 else "",
        lines=[opening, *run.header.notes],
        rows=series.rows(),
        history=() if against else series.history.points(),
        steps=() if against else series.history.steps,
        doubts=series.doubts,
        notes=series.machine_notes(),
        culprits=msgspec.to_builtins(series.culprits.of_all(series.latest)),
    )


def reviews_in(store: Path, warnings: list[str], new_runs: Sequence[Run] = ()) -> Iterator[Review]:
    """Yield a review of each `--against` run in `new_runs`, then of each series' last night."""
    for run in new_runs:
        if run.settings.against:
            head, base = run.header.implementations
            against = f"{base}, on the same cases and in the same rounds"
            yield review_of(against_series(run, warnings), run, head, against)
    runs = nightly_runs(store, warnings)
    attempts = unresolved_attempts(store, runs)
    for run, impl in last_nights(runs):
        review = review_of(nightly_series(runs, run, impl, warnings), run, impl)
        # An attempt is the note that a night has started. It `continues` a series if it was for the
        # same device and implementation.
        lost = [str(attempt) for attempt in attempts if attempt.continues(run, impl, runs)]
        yield dataclasses.replace(review, doubts=[*lost, *unreadable_newest(store), *review.doubts])


def unreviewed_failures(store: Path) -> list[str]:
    """Return a message for each problem of the store that no review would mention.

    Those are the nights that died and belong to no series and, in a store with no nights, a newest
    run that cannot be read.
    """
    runs = nightly_runs(store, [])
    failures = [
        str(attempt)
        for attempt in unresolved_attempts(store, runs)
        if not any(attempt.continues(run, impl, runs) for run, impl in last_nights(runs))
    ]
    return failures if runs else failures + unreadable_newest(store)


def accept(run: Run, impl: str, cases: Iterable[CaseKey], reason: str) -> None:
    """Mark the cases' changes as accepted, so that this run becomes their baseline.

    The mark is in the run's folder, so it is copied with the run.
    """
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    line = json.dumps({"impl": impl, "at": now, "reason": reason, "cases": list(cases)})
    with writing_to(path := run.folder / _ACCEPTED), path.open("a", encoding="utf-8") as file:
        file.write(f"\n{line}\n")


def _accepted(run: Run, impl: str, warnings: list[str]) -> set[CaseKey]:
    """Return the cases whose changes were accepted for this implementation in the run."""
    path = run.folder / _ACCEPTED
    if not os.access(path, os.R_OK):
        return set()
    keys = set()
    for line in filter(bytes.strip, path.read_bytes().split(b"\n")):
        try:
            entry = json.loads(line)
            if entry["impl"] == impl:
                keys |= {(measure, case_id) for measure, case_id in entry["cases"]}
        except (ValueError, KeyError, TypeError):
            warnings.append(f"a damaged line of {path} was left out")
    return keys
