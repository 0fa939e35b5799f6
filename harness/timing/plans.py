"""Trying the launch plans of `ops` on one case, and picking among what was tried."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..judging.calls import Subject
from ..model.case import Case
from .measure import time_case, warm

_LEAST_GAIN = 1.02

Plan = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Tried:
    """The plans for a case, the built-in one first. A wrong or refused one has no time."""

    key: str = ""  # cases with one key share an entry of the table
    table: Path | None = None
    times_us: dict[Plan, float | None] = dataclasses.field(default_factory=dict)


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
    plans = (tuple(plan.items()) for plan in first.plans)
    return Tried(first.key, first.table, dict(zip(plans, times, strict=True)))


def pick(all_tried: Iterable[Tried]) -> dict[str, tuple[Plan, float]]:
    """For each key, the fastest plan that was right on all its cases, and its gain."""
    by_key = collections.defaultdict(list)
    for tried in all_tried:
        if tried.key:
            by_key[tried.key].append(tried.times_us)
    picked = {}
    for key, cases in by_key.items():
        means = {
            plan: statistics.geometric_mean(times[plan] or 0 for times in cases)
            for plan in cases[0]
            if all(times.get(plan) for times in cases)
        }
        if means:
            built_in, best = next(iter(cases[0])), min(means, key=lambda plan: means[plan])
            gain = means.get(built_in, means[best]) / means[best]
            keeps = built_in in means and gain < _LEAST_GAIN
            picked[key] = (built_in, 1.0) if keeps else (best, gain)
    return picked
