"""Tuning the built-in ops: all candidate tiles are timed briefly, and the best few in full.

A tile is one entry of the device's tuning table: a choice of tile sizes, warps and so on. A plan is
the launch configuration that a tile gives for one case. `tuning` is the module `ops.tuning`, whose
`TileTrial(i)` makes calls use candidate `i`, and collects every candidate's plan.

A `FunctionUnderTest` is the function under test, and a `PreparedCase` is one case with its tensors.
To judge a tile is to check its results against the reference's.
"""

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...model.case import Case
from ...model.faults import CaseEndedError
from ..checks.calls import FunctionUnderTest, attempt
from ..checks.judge import too_large
from ..prepared_case import PreparedCase
from .clocks import clock_for
from .measure import input_sets, time_case, timed_function_of
from .rounds import sample_together

Fields = tuple[Any, ...]  # a tile, as the tuple of its settings
Times = dict[Fields, float | None]  # microseconds by tile; None if it is wrong or refused

_BRIEF_ROUNDS = 3


@dataclass(frozen=True)
class TileTimes:
    """The times of all the tiles for one case. The tile that is in use now comes first."""

    plans: dict[Fields, dict[str, Any]]
    brief: Times  # rough times, of results that were not checked
    judged: Times  # full timings of the finalists, whose results were checked


class Candidates:
    """Holds a subject for each tile that may serve a case. Each has been compiled by one call.

    `first` is the trial of the tile that is in use now. One call fills it in with the candidates'
    plans, the tuning table's path, and the `kind` of call, which is the key into that table. With
    `only_first`, no other call is made.
    """

    def __init__(
        self, under_test: FunctionUnderTest, tuning: Any, case: Case, only_first: bool = False
    ) -> None:
        self._under_test, self._tuning, self.case = under_test, tuning, case
        self.first = tuning.TileTrial(0)
        self.functions_under_test: dict[Fields, FunctionUnderTest] = {}
        if too_large(under_test, case) or (prepared := under_test.prepared(case)).contract.raises:
            return
        tensors = prepared.tensors(under_test.adapter.device)

        def runs(candidate: FunctionUnderTest) -> bool:
            with contextlib.suppress(CaseEndedError), attempt(candidate):
                prepared.bind(candidate.function, tensors)()
                return True
            return False

        runs(self._under_test_with(self.first))
        for index, tile in enumerate(() if only_first else self.first.plans):
            if runs(candidate := self._under_test_with(tuning.TileTrial(index))):
                self.functions_under_test[tile] = candidate

    def _under_test_with(self, trial: Any) -> FunctionUnderTest:
        """Return the subject, made to use the tile that `trial` chooses."""

        def function(*args: Any, **kwargs: Any) -> Any:
            with self._tuning.trying(trial):
                return self._under_test.function(*args, **kwargs)

        return dataclasses.replace(self._under_test, function=function)

    def brief_times(self) -> Times:
        """Return a rough time for each tile, without judging its results."""
        times: Times = dict.fromkeys(self.first.plans)
        if self.functions_under_test:
            times |= self._sample_briefly(self._under_test.prepared(self.case))
        return times

    def _sample_briefly(self, prepared: PreparedCase) -> Times:
        """Return each tile's median time over a few shared rounds."""
        sets, rounds = input_sets(prepared)[0], itertools.count()
        by_tile = {
            tile: timed_function_of(prepared, s.function, sets)
            for tile, s in self.functions_under_test.items()
        }
        with attempt(self._under_test):
            sample_together(
                by_tile.values(),
                clock_for(prepared.adapter),
                prepared.adapter,
                lambda _: next(rounds) < _BRIEF_ROUNDS,
            )
        sampled = {tile: timed.per_call_us("device_s") for tile, timed in by_tile.items()}
        return {tile: statistics.median(samples) for tile, samples in sampled.items() if samples}

    def judged_times(self, tiles: Sequence[Fields]) -> Times:
        """Judge and time these tiles in full. One that is wrong or implausibly fast gets None."""
        functions_under_test = {
            str(tile): self.functions_under_test[tile]
            for tile in tiles
            if tile in self.functions_under_test
        }
        timings = time_case(functions_under_test, self.case) if functions_under_test else {}
        valid = {
            name: timing.figures for name, timing in timings.items() if "gbps" in timing.figures
        }
        return {tile: valid.get(str(tile), {}).get("time_us") for tile in tiles}


def try_plans(cases: Sequence[Candidates], tuning: Any) -> list[TileTimes]:
    """Return the tiles' times on each of `cases`, which share one entry of the tuning table.

    The finalists are the tiles that do best in the brief timing. If none of them is correct in
    every case, all tiles are timed in full. The list is empty if these calls have no tiles to tune.
    """
    kind, table = cases[0].first.kind, cases[0].first.table
    if not kind:  # it has no tiles
        return []
    brief = [case.brief_times() for case in cases]
    finalists = tuning.finalists(table, kind, brief)
    judged = [case.judged_times(finalists) for case in cases]
    if not any(all(times[tile] for times in judged) for tile in finalists):
        judged = [case.judged_times([*case.functions_under_test]) for case in cases]
    return [
        TileTimes(case.first.plans, *times)
        for case, *times in zip(cases, brief, judged, strict=True)
    ]
