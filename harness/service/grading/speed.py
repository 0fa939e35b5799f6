"""Timing a solution in bursts of calls, each call on new inputs and each result compared.

Every other worker on the GPU waits while one times. So the inputs are made beforehand, the oracle
judges afterwards, and all the workloads are timed in one turn.

A solution is the code submitted for a benchmark problem, and a workload is one of the input sizes
that the problem lists. A burst is several calls made back to back and timed together, first of the
solution and then of the reference; those are the two sides. A `PreparedTaskCase` holds the inputs
of one call, and the oracle decides whether its results are within the error bound.
"""

import contextlib
import math
from collections.abc import Callable, Sequence

from ...frontends.problems.op import PreparedTaskCase
from ...model.case import Case
from ...model.faults import Outcome, Status
from ...model.grade import Verdict, WorkloadTime
from .messages import Tensors
from .session import secret_seed
from .trials import SettledError, Trial, Trials
from .verdicts import discrepancies, passes_own_tolerance

_BURSTS = 3  # after a first call, which shows how many calls a burst should have
_MOST_CALLS, _MOST_BYTES = 16, 2**28  # of one burst; the bytes are of shared memory
# A burst should last `_WANTED_S` on the quicker side, but at most `_LONGEST_S` on the slower side.
_WANTED_S, _LONGEST_S = 0.004, 0.04
_UNTIMED_S = 0.3  # of a burst that only shows whether the calls stay right
_MAKING_INPUTS_S = 2.0  # the time limit for making a workload's inputs in advance
# Slow calls get fewer bursts. Once the calls so far have taken 0.25 s, no further burst is run,
# except that the first of the `_BURSTS` is skipped only after 4 s.
_ENOUGH_S = (0.25, 4.0)


class WorkloadBursts:
    """The bursts of one workload.

    Attributes:
        trial: The verdict on the call that differs most from the reference's.
    """

    def __init__(self, trials: Trials, case: Case) -> None:
        self._trials, self._case, self.trial = trials, case, Trial(case)
        # The bytes of shared memory that one call needs for its inputs or its results.
        self._room = trials.rooms[case.replace(seed=0)]
        self._most_calls = max(1, min(_MOST_BYTES // max(self._room, 1), _MOST_CALLS))
        self._unused: list[PreparedTaskCase] = []  # inputs that were made in advance
        # The relative error, inputs and results of the call that differs most from the reference.
        self._worst: tuple[float, PreparedTaskCase, Tensors] | None = None
        self._times: list[tuple[float, float]] = []  # of the solution and of the reference

    def _new_call(self) -> PreparedTaskCase:
        return self._trials.new_prepared_case(self._case.replace(seed=secret_seed()))

    def prepare(self) -> None:
        """Warm the solution up, and make the inputs of the bursts unless they are large."""
        trials = self._trials
        trials.session.warm_up([self._new_call()] * min(2, self._most_calls), self._room)
        if self._room <= _MOST_BYTES:
            deadline = trials.turns.clock() + _MAKING_INPUTS_S
            while len(self._unused) <= _BURSTS * self._most_calls:
                self._unused.append(self._new_call())
                if trials.turns.clock() > deadline:
                    break
            self._most_calls = max(1, (len(self._unused) - 1) // _BURSTS)
            trials.session.process.make_room(self._most_calls * self._room)

    def measure(self) -> None:
        """Time one call, choose from its time how many calls a burst has, and run the bursts."""
        times = self._burst(1)
        wanted = min(_WANTED_S / min(times), _LONGEST_S / max(times))
        count, spent_s = min(math.ceil(wanted), self._most_calls), sum(times)
        for number in range(_BURSTS):
            if spent_s > _ENOUGH_S[number == 0]:
                break
            spent_s += count * sum(self._burst(count))
        self._unused.clear()

    def run_untimed(self) -> None:
        """Run two bursts, only to see whether the results stay right in repeated calls."""
        slower_s = max(self._burst(min(2, self._most_calls)))
        self._burst(min(math.ceil(_UNTIMED_S / slower_s), self._most_calls))

    def _burst(self, count: int) -> tuple[float, float]:
        """Run `count` calls, and return the solution's and the reference's seconds per call.

        The call that differs most from the reference so far is remembered for `judge`.
        """
        # `time` returns None when it first sees that the solution reuses its output's memory. The
        # burst is then repeated, with each result copied as it comes.
        burst = None
        while burst is None:
            calls = [self._unused.pop() if self._unused else self._new_call() for _ in range(count)]
            burst = self._trials.session.time(calls, self._room)
        errors = discrepancies(burst.results, burst.expected)
        if (error := max(errors)) > (self._worst[0] if self._worst else 0):
            index = errors.index(error)
            self._worst = error, calls[index], burst.results[index]
        self._times.append((burst.solution_s, burst.reference_s))
        return self._times[-1]

    def judge(self) -> None:
        """Judge the call that differed most from the reference, if any did, and update `trial`.

        If the oracle cannot judge that call, the problem's own tolerance decides.
        """
        if not self._worst:
            return
        (_, prepared, results), trial, self._worst = self._worst, self.trial, None
        trial.case = prepared.case
        self._trials.judge(trial, prepared, results)
        if trial.outcome.status is Status.NOT_CHECKED and not prepared.is_random:
            if not passes_own_tolerance(prepared, results):
                reason = f"a timed call fails the problem's tolerance, and {trial.outcome.reason}"
                raise SettledError(Verdict.NOT_CHECKED, reason)
            trial.outcome = Outcome(Status.PASS)
        prepared.release()

    def time(self) -> WorkloadTime | None:
        """Return each side's shortest time, or None if no burst ran or the trial did not pass."""
        if not (self._times and self.trial.has_passed):
            return None
        sides = zip(*self._times, strict=True)
        solution_us, reference_us = (round(1e6 * min(side), 2) for side in sides)
        return WorkloadTime(self._case.shape_text, solution_us, reference_us)


def run_bursts(trials: Trials, cases: Sequence[Case], is_timed: bool) -> list[WorkloadBursts]:
    """Run and judge the bursts of some workloads that have already passed in single calls."""
    workloads = [WorkloadBursts(trials, case) for case in cases]

    def for_each(step: Callable[[WorkloadBursts], None]) -> None:
        for workload in workloads:
            if workload.trial.has_passed and not any(w.trial.outcome.has_failed for w in workloads):
                with trials.ending(workload.trial):
                    step(workload)

    with trials.memory_for(cases):
        if is_timed:
            for_each(WorkloadBursts.prepare)
        with trials.turns.alone() if is_timed else contextlib.nullcontext():
            for_each(WorkloadBursts.measure if is_timed else WorkloadBursts.run_untimed)
        for_each(WorkloadBursts.judge)
    return workloads
