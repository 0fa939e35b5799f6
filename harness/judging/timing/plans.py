"""Trying the tiles of `ops`: all are timed briefly, and those that may win are judged and timed."""

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...model.case import Case
from ...model.faults import CaseEndedError
from ..checks.calls import Subject, attempt
from ..checks.judge import too_large
from ..problem import Problem
from .clocks import clock_for
from .measure import input_sets, series_of, time_case
from .rounds import sample_together

Fields = tuple[Any, ...]  # of a kind of problem, or of a tile
Times = dict[Fields, float | None]  # of tiles, in microseconds; a wrong or refused one has none

_BRIEF_ROUNDS = 3


@dataclass(frozen=True)
class Tried:
    """The tiles for a case, the one in force first."""

    kind: Fields
    table: Path
    plans: dict[Fields, dict[str, Any]]
    brief: Times
    judged: Times


class Candidates:
    """A subject for each tile that may serve a case. Each has been called, and so compiled."""

    def __init__(self, subject: Subject, tuning: Any, case: Case) -> None:
        self._subject, self._tuning, self.case = subject, tuning, case
        self.first = tuning.Trial(0)
        self.subjects: dict[Fields, Subject] = {}
        if too_large(subject, case) or (problem := subject.problem(case)).contract.raises:
            return
        tensors = problem.tensors(subject.adapter.device)

        def runs(each: Subject) -> bool:
            with contextlib.suppress(CaseEndedError), attempt(each):
                problem.bind(each.function, tensors)()
                return True
            return False

        runs(self._under(self.first))
        for index, tile in enumerate(self.first.plans):
            if runs(each := self._under(tuning.Trial(index))):
                self.subjects[tile] = each

    def _under(self, trial: Any) -> Subject:
        def function(*args: Any, **kwargs: Any) -> Any:
            with self._tuning.trying(trial):
                return self._subject.function(*args, **kwargs)

        return dataclasses.replace(self._subject, function=function)

    def brief_times(self) -> Times:
        times: Times = dict.fromkeys(self.first.plans)
        if self.subjects:
            times |= self._sampled(self._subject.problem(self.case))
        return times

    def _sampled(self, problem: Problem) -> Times:
        sets, rounds = input_sets(problem)[0], itertools.count()
        series = {tile: series_of(problem, s.function, sets) for tile, s in self.subjects.items()}
        with attempt(self._subject):
            sample_together(
                {str(tile): each for tile, each in series.items()},
                clock_for(problem.adapter),
                problem.adapter,
                lambda _: next(rounds) < _BRIEF_ROUNDS,
            )
        sampled = {tile: each.per_call_us("device_s") for tile, each in series.items()}
        return {tile: statistics.median(samples) for tile, samples in sampled.items() if samples}

    def judged_times(self, tiles: Sequence[Fields]) -> Times:
        named = {str(tile): self.subjects[tile] for tile in tiles if tile in self.subjects}
        timings = time_case(named, self.case) if named else {}
        right = {name: each.figures for name, each in timings.items() if "gbps" in each.figures}
        return {tile: right.get(str(tile), {}).get("time_us") for tile in tiles}


def try_plans(cases: Sequence[Candidates], tuning: Any) -> list[Tried]:
    """Of cases of one kind."""
    kind, table = cases[0].first.kind, cases[0].first.table
    if not kind:  # it has no tiles
        return []
    brief = [case.brief_times() for case in cases]
    finalists = tuning.finalists(table, kind, brief)
    judged = [case.judged_times(finalists) for case in cases]
    if not any(all(times[tile] for times in judged) for tile in finalists):
        judged = [case.judged_times([*case.subjects]) for case in cases]
    return [
        Tried(kind, table, case.first.plans, *times)
        for case, *times in zip(cases, brief, judged, strict=True)
    ]
