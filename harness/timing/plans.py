"""Trying the tiles of `ops` on one case."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..judging.calls import Subject
from ..model.case import Case
from .measure import time_case, warm

Fields = tuple[Any, ...]  # of a kind of problem, or of a tile


@dataclass(frozen=True)
class Tried:
    """The tiles for a case, the one in force first. A wrong or refused one has no time."""

    kind: Fields = ()
    table: Path | None = None
    times_us: dict[Fields, float | None] = dataclasses.field(default_factory=dict)
    plans: dict[Fields, dict[str, Any]] = dataclasses.field(default_factory=dict)


def try_plans(subject: Subject, tuning: Any, case: Case, timed: bool) -> Tried:
    """Judge and time each plan; if not `timed`, only compile them."""

    def under(trial: Any) -> Subject:
        def function(*args: Any, **kwargs: Any) -> Any:
            with tuning.trying(trial):
                return subject.function(*args, **kwargs)

        return dataclasses.replace(subject, function=function)

    warm(under(first := tuning.Trial(0)), case)
    subjects = {str(index): under(tuning.Trial(index)) for index in range(len(first.plans))}
    if not (timed and subjects):
        for each in subjects.values():
            warm(each, case)
        return Tried()
    timings = time_case(subjects, case)
    figures = (timings[name].figures for name in subjects)
    times = (each["time_us"] if "gbps" in each else None for each in figures)
    return Tried(first.kind, first.table, dict(zip(first.plans, times, strict=True)), first.plans)
