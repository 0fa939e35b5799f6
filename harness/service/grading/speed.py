"""Timing a solution on one workload, in bursts of calls whose results are all compared."""

import math

from ...frontends.problems.op import TaskProblem
from ...model.case import Case
from ...model.faults import Outcome, Status
from ...model.grade import Verdict, WorkloadTime
from .session import Burst, Tensors, room_of
from .trials import SettledError, Trial, Trials
from .verdicts import discrepancy, passes_own_tolerance

_BURSTS = 3
_MOST_CALLS, _MOST_BYTES = 32, 2**29  # of one burst
_WANTED_S, _LONGEST_S = 0.016, 0.1  # of the solution's burst, and of the slower side's
_IN_THE_INTERPRETER_S = 0.3


class WorkloadTimer:
    """Runs the bursts of one workload. With no GPU, they only show whether its calls stay right.

    Example:
        trial, time = WorkloadTimer(trials, case, on_gpu=True).run()
    """

    def __init__(self, trials: Trials, case: Case, on_gpu: bool) -> None:
        self._trials, self._case, self._on_gpu = trials, case, on_gpu
        self._worst: tuple[float, TaskProblem, Tensors] | None = None

    def run(self) -> tuple[Trial, WorkloadTime | None]:
        """Return the verdict on the call that differs most from the reference, and the time."""
        trials, times = self._trials, []
        with (
            trials.ending(trial := Trial(self._case)),
            trials.turns.turn(trials.is_large(self._case)),
        ):
            times = self._times()
            if self._worst:
                self._judge(trial, *self._worst[1:])
        if not (self._on_gpu and trial.has_passed):
            return trial, None
        solution_us, reference_us = (round(1e6 * min(side), 2) for side in zip(*times, strict=True))
        return trial, WorkloadTime(self._case.shape_text, solution_us, reference_us)

    def _times(self) -> list[tuple[float, float]]:
        trials, session = self._trials, self._trials.session
        room, is_large = room_of(trials.problem_for(self._case)), trials.is_large(self._case)
        if is_large:
            trials.problem_for(self._case).release()

        def new_burst(count: int) -> Burst:
            return session.new_burst(trials.spec, self._case, count, room)

        fitting = max(1, _MOST_BYTES // max(room, 1))
        first = self._compared(session.time(new_burst(min(2, fitting))))
        wanted = min(_WANTED_S / first[0], _LONGEST_S / max(first))
        wanted = wanted if self._on_gpu else _IN_THE_INTERPRETER_S / first[0]
        count = max(1, min(math.ceil(wanted), fitting, _MOST_CALLS))
        if is_large or not self._on_gpu:
            rounds = range(_BURSTS if self._on_gpu else 1)
            return [self._compared(session.time(new_burst(count))) for _ in rounds]
        bursts = [new_burst(count) for _ in range(_BURSTS)]
        with trials.turns.turn(alone=True):
            bursts = list(map(session.time, bursts))
        return list(map(self._compared, bursts))

    def _compared(self, burst: Burst) -> tuple[float, float]:
        """Remember the worst call so far, and return the burst's two times."""
        for problem, results, expected in zip(
            burst.problems, burst.results, burst.expected, strict=True
        ):
            if (error := discrepancy(results, expected)) > (self._worst[0] if self._worst else 0):
                self._worst = error, problem, results
            else:
                problem.release()
        return burst.solution_s, burst.reference_s

    def _judge(self, trial: Trial, problem: TaskProblem, results: Tensors) -> None:
        trial.case = problem.case
        self._trials.judge(trial, problem, results)
        if trial.outcome.status is Status.NOT_CHECKED and not problem.is_random:
            if not passes_own_tolerance(problem, results):
                reason = f"a timed call fails the problem's tolerance, and {trial.outcome.reason}"
                raise SettledError(Verdict.NOT_CHECKED, reason)
            trial.outcome = Outcome(Status.PASS)
        problem.release()
