"""Tuning the built-in ops: all candidate tiles are timed briefly, and the best few in full.

A tile is one entry of the device's tuning table: a choice of tile sizes, warps and so on. A plan is
the launch configuration that a tile gives for one case. `tuning` is the module `ops.tuning`, whose
`TileTrial(i)` makes calls use candidate `i`, and collects every candidate's plan.
"""

import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...model.case import Case
from ...model.faults import CaseEndedError
from ..checks.calls import FunctionUnderTest, attempt
from ..checks.judge import too_large
from ..prepared_case import META, PreparedCase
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
    judged: Times  # the times of the finalists, on which the choice rests


class Candidates:
    """The tiles that may serve one case, each as a version of the function that uses that tile.

    Attributes:
        first: The trial of the tile that is in use now. It holds the candidates' plans, the tuning
            table's path, and the `kind` of shape, which is the key into that table.
        by_tile: The function under test for each tile, of which there are at most `most`.
    """

    def __init__(
        self, under_test: FunctionUnderTest, tuning: Any, case: Case, most: int | None = None
    ) -> None:
        self._under_test, self._tuning, self.case = under_test, tuning, case
        self.first = tuning.TileTrial(0, most)
        if not too_large(under_test, case):
            self._dry_run([self._under_test_with(self.first)], compiles=False)
        self.by_tile = {
            tile: self._under_test_with(tuning.TileTrial(index, most))
            for index, tile in enumerate(self.first.plans)
        }

    def _under_test_with(self, trial: Any) -> FunctionUnderTest:
        """Return the function under test, made to use the tile that `trial` chooses."""

        def function(*args: Any, **kwargs: Any) -> Any:
            with self._tuning.trying(trial):
                return self._under_test.function(*args, **kwargs)

        return dataclasses.replace(self._under_test, function=function)

    def _dry_run(self, versions: Iterable[FunctionUnderTest], compiles: bool) -> None:
        """Call each version on uninitialised inputs, with no kernel running on the GPU."""
        from ...devices.triton_internals.dry_run import skipping_launches

        prepared, device = self._under_test.prepared(self.case), self._under_test.adapter.device
        tensors = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
            for x in prepared.tensors(META)
        ]
        with skipping_launches(compiles):
            for version in versions:
                _runs(version, prepared, tensors)

    def compile(self) -> None:
        """Fill Triton's cache for every tile. Another process may time kernels meanwhile."""
        self._dry_run(self.by_tile.values(), compiles=True)

    def brief_times(self) -> Times:
        """Return each tile's median time over a few shared rounds, without checking its results."""
        prepared, rounds = self._under_test.prepared(self.case), itertools.count()
        sets = input_sets(prepared)[0]
        self.by_tile = {
            tile: version
            for tile, version in self.by_tile.items()
            if _runs(version, prepared, sets[0])
        }
        timed = {
            tile: timed_function_of(prepared, version.function, sets)
            for tile, version in self.by_tile.items()
        }
        if timed:
            with attempt(self._under_test):
                sample_together(
                    timed.values(),
                    clock_for(prepared.adapter),
                    prepared.adapter,
                    lambda _: next(rounds) < _BRIEF_ROUNDS,
                )
        sampled = {tile: function.per_call_us("device_s") for tile, function in timed.items()}
        medians = {tile: statistics.median(times) for tile, times in sampled.items() if times}
        return dict.fromkeys(self.first.plans) | medians

    def judged_times(self, tiles: Sequence[Fields]) -> Times:
        """Check and time these tiles in full. One that is wrong or implausibly fast gets None."""
        versions = {str(tile): self.by_tile[tile] for tile in tiles if tile in self.by_tile}
        timings = time_case(versions, self.case) if versions else {}
        valid = {
            name: timing.figures for name, timing in timings.items() if "gbps" in timing.figures
        }
        return {tile: valid.get(str(tile), {}).get("time_us") for tile in tiles}


def _runs(version: FunctionUnderTest, prepared: PreparedCase, tensors: Sequence[Any]) -> bool:
    """Call `version` once, and return whether it raised no error."""
    with contextlib.suppress(CaseEndedError), attempt(version):
        prepared.bind(version.function, tensors)()
        return True
    return False


def try_plans(cases: Sequence[Candidates], tuning: Any) -> list[TileTimes]:
    """Return the tiles' times on each of `cases`, which share one entry of the tuning table.

    The finalists are the current tile and those that rival it in the brief timing. With no rival,
    the brief time stands. If no finalist is correct in every case, all tiles are timed in full. The
    list is empty if these calls have no tiles to tune.
    """
    kind, table = cases[0].first.kind, cases[0].first.table
    if not kind:  # it has no tiles
        return []
    brief = [case.brief_times() for case in cases]
    finalists = tuning.finalists(table, kind, brief)
    if len(finalists) > 1:
        judged = [case.judged_times(finalists) for case in cases]
    else:
        judged = [{tile: times.get(tile) for tile in finalists} for times in brief]
    if not any(all(times[tile] for times in judged) for tile in finalists):
        judged = [case.judged_times([*case.by_tile]) for case in cases]
    return [
        TileTimes(case.first.plans, *times)
        for case, *times in zip(cases, brief, judged, strict=True)
    ]
