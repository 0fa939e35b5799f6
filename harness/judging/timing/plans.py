"""Tuning the built-in ops: all candidate configs are timed briefly, and the best few in full.

A config is one entry of the device's tuning table: tile sizes, warps and so on, as in a
`triton.Config`. Names that are shared with `tuning`, the module `ops.tuning`, call it a tile. A
plan is what a config launches for one case. `tuning.TileTrial(i)` makes calls use candidate `i`,
and collects every candidate's plan. The *finalists* are the current config and its closest rivals.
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
from ...model.faults import CaseEndedError, Status
from ..checks.calls import FunctionUnderTest, attempt
from ..checks.judge import judge, too_large
from ..prepared_case import META, PreparedCase
from .clocks import clock_for
from .measure import input_sets, prepare_shared_case, timed_function_of
from .rounds import sample_together

Fields = tuple[Any, ...]  # a config, as the tuple of its settings
Times = dict[Fields, float | None]  # microseconds by config; None if it is wrong or refused

_BRIEF_ROUNDS = 3
_MOST_ROUNDS = 15  # for a finalist


@dataclass(frozen=True)
class TileTimes:
    """The times of all the configs for one case. The config that is in use now comes first."""

    plans: dict[Fields, dict[str, Any]]
    brief: Times  # rough times, of results that were not checked
    judged: Times  # the times of the finalists, on which the choice rests


class Candidates:
    """The configs that may serve one case, each as a version of the function that uses that config.

    Attributes:
        first: The trial of the config that is in use now. It holds the candidates' plans, the
            tuning table's path, and the `kind` of shape, which is the key into that table.
        by_config: The function under test for each config, of which there are at most `most`.
    """

    def __init__(
        self, under_test: FunctionUnderTest, tuning: Any, case: Case, most: int | None = None
    ) -> None:
        self._under_test, self._tuning, self.case = under_test, tuning, case
        self.first = tuning.TileTrial(0, most)
        if not too_large(under_test, case):
            self._dry_run([self._under_test_with(self.first)], compiles=False)
        self.by_config = {
            config: self._under_test_with(tuning.TileTrial(index, most))
            for index, config in enumerate(self.first.plans)
        }

    def _under_test_with(self, trial: Any) -> FunctionUnderTest:
        """Return the function under test, made to use the config that `trial` chooses."""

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
        """Fill Triton's cache for every config. Another process may time kernels meanwhile."""
        self._dry_run(self.by_config.values(), compiles=True)

    def brief_times(self) -> Times:
        """Return a rough time for each config, without checking its results."""
        prepared = self._under_test.prepared(self.case)
        times = (
            self._median_times(prepared, self.by_config, _BRIEF_ROUNDS) if self.by_config else {}
        )
        return dict.fromkeys(self.first.plans) | times

    def judged_times(self, configs: Sequence[Fields]) -> Times:
        """Check these configs, and time the correct ones with more samples. The others get None."""
        prepared = prepare_shared_case(self._under_test, self.case)

        def is_correct(config: Fields) -> bool:
            version = dataclasses.replace(self.by_config[config], shared=prepared)
            return judge(version, self.case).status == Status.PASS

        correct = [config for config in configs if config in self.by_config and is_correct(config)]
        return dict.fromkeys(configs) | self._median_times(prepared, correct, _MOST_ROUNDS)

    def _median_times(
        self, prepared: PreparedCase, configs: Iterable[Fields], most_rounds: int
    ) -> Times:
        """Return the median time of each of these configs that runs, sampled in shared rounds."""
        # `sets` has copies of the inputs, over which the calls rotate to keep the cache cold.
        sets, rounds = input_sets(prepared)[0], itertools.count()
        timed = {
            config: timed_function_of(prepared, self.by_config[config].function, sets)
            for config in configs
            if _runs(self.by_config[config], prepared, sets[0])
        }
        if timed:
            with attempt(self._under_test):
                sample_together(
                    timed.values(),
                    clock_for(prepared.adapter),
                    prepared.adapter,
                    lambda wanted: wanted and next(rounds) < most_rounds,
                )
        sampled = {config: function.per_call_us("device_s") for config, function in timed.items()}
        return {config: statistics.median(times) for config, times in sampled.items() if times}


def _runs(version: FunctionUnderTest, prepared: PreparedCase, tensors: Sequence[Any]) -> bool:
    """Call `version` once, and return whether it raised no error."""
    with contextlib.suppress(CaseEndedError), attempt(version):
        prepared.bind(version.function, tensors)()
        return True
    return False


def try_plans(cases: Sequence[Candidates], tuning: Any) -> list[TileTimes]:
    """Return the configs' times on each of `cases`, which share one entry of the tuning table.

    The finalists are the current config and those that rival it in the brief timing. With no rival,
    the brief time stands. If no finalist is correct in every case, all configs are timed in full.
    The list is empty if these calls have no configs to tune.
    """
    kind, table = cases[0].first.kind, cases[0].first.table
    if not kind:  # it has no configs
        return []
    brief = [case.brief_times() for case in cases]
    finalists = tuning.finalists(table, kind, brief)
    if len(finalists) > 1:
        judged = [case.judged_times(finalists) for case in cases]
    else:
        judged = [{config: times.get(config) for config in finalists} for times in brief]
    if not any(all(times[config] for times in judged) for config in finalists):
        runnable = [config for config, time_us in brief[0].items() if time_us]
        judged = [case.judged_times(runnable or finalists) for case in cases]
    return [
        TileTimes(case.first.plans, *times)
        for case, *times in zip(cases, brief, judged, strict=True)
    ]
