"""Timing a solution and its reference in loops of calls, with new secret inputs for each call.

A workload is one of the input sizes that a benchmark problem lists. Every other worker on the GPU
waits while one times. So the inputs are made beforehand, the results are judged afterwards, and all
the workloads are timed under one lock.
"""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence

from ...frontends.problems.op import PreparedProblemCase
from ...model.case import Case
from ...model.faults import Outcome, Status
from ...model.grade import Verdict, WorkloadTime
from .case_runner import CaseRunner, CheckedCase, VerdictReachedError
from .messages import Tensors
from .solution_runner import secret_seed
from .verdicts import discrepancies, passes_own_tolerance

# A first call shows how many calls a loop should have. The CPU's speed varies from moment to
# moment, so loops go on until their times are steady, or the inputs made for them are used up.
_FEWEST_LOOPS, _MOST_LOOPS = 3, 10
_STEADY_RATIO = 1.03  # times are steady if the slowest loop's over the quickest's is below this
_MOST_CALLS, _MOST_BYTES = 8, 2**28  # of one loop; the bytes are of the shared buffer
_FULL_LOOPS = 5  # the inputs that are made in advance have at most the bytes of so many loops
# The quicker function's loop should last `_WANTED_S`, and the slower one's at most `_LONGEST_S`.
_WANTED_S, _LONGEST_S = 0.0005, 0.02
_UNTIMED_S = 0.3  # of a loop that only shows whether the calls stay right
_MAKING_INPUTS_S = 2.0  # the time limit for making a workload's inputs in advance
# Slow calls get fewer loops. No further one is run once the calls have taken so many seconds.
_BEFORE_FIRST_LOOP_S, _BEFORE_LATER_LOOPS_S = 4.0, 0.25


class WorkloadLoops:
    """The loops of calls on one workload.

    Attributes:
        checked: The verdict on the call that differs most from the reference's.
    """

    def __init__(self, runner: CaseRunner, case: Case, is_timed: bool) -> None:
        self._runner, self._case, self.checked = runner, case, CheckedCase(case)
        self._is_timed = is_timed
        # The bytes of the shared buffer that one call needs for its inputs or its results.
        self._call_bytes = runner.buffer_bytes[case.replace(seed=0)]
        self._most_calls = max(1, min(_MOST_BYTES // max(self._call_bytes, 1), _MOST_CALLS))
        self._unused: list[PreparedProblemCase] = []  # inputs that were made in advance
        self._warm_ups: list[PreparedProblemCase] = []  # of the untimed call before each loop
        # The relative error, inputs and results of the call that differs most from the reference.
        self._worst: tuple[float, PreparedProblemCase, Tensors] | None = None
        # For each loop, the seconds per call of the solution and of the reference.
        self._times: list[tuple[float, float]] = []

    def _new_inputs(self) -> PreparedProblemCase:
        return self._runner.new_prepared_case(self._case.replace(seed=secret_seed()))

    def prepare(self) -> None:
        """Warm the solution up, and make the inputs of the loops unless they are large."""
        runner, first = self._runner, self._new_inputs()
        runner.solution.warm_up([first] * min(2, self._most_calls), self._call_bytes)
        if self._call_bytes > _MOST_BYTES:
            return
        self._warm_ups, deadline = [first], runner.gpu_lock.clock() + _MAKING_INPUTS_S
        that_fit = _FULL_LOOPS * _MOST_BYTES // max(self._call_bytes, 1)
        for _ in range(1 + min(_MOST_LOOPS * self._most_calls, that_fit)):
            self._unused.append(self._new_inputs())
            if runner.gpu_lock.clock() > deadline:
                break
        self._most_calls = max(1, min(self._most_calls, len(self._unused) // _FULL_LOOPS))
        runner.solution.process.grow_buffer((self._most_calls + 1) * self._call_bytes)

    def measure(self) -> None:
        """Time one call and then the loops, each as long as the times before it suggest."""
        times = self._run_loop(1, [])
        spent_s = sum(times)
        # A process that has slept is slow in its first call, which matters if calls are short.
        warm_ups = self._warm_ups if max(times) < _LONGEST_S else []
        for number in range(_MOST_LOOPS):
            if spent_s > (_BEFORE_LATER_LOOPS_S if number else _BEFORE_FIRST_LOOP_S):
                break
            wanted = min(_WANTED_S / min(times), _LONGEST_S / max(times))
            count = min(math.ceil(wanted), self._most_calls)
            if number >= _FEWEST_LOOPS and (len(self._unused) < count or self._is_steady()):
                break
            times = self._run_loop(count, warm_ups)
            spent_s += (count + len(warm_ups)) * sum(times)
        self._unused, self._warm_ups = [], []

    def _times_by_function(self) -> list[list[float]]:
        """Return each function's sorted times. The first call's counts only if no loop followed."""
        return [sorted(times) for times in zip(*self._times[1:] or self._times, strict=True)]

    def _is_steady(self) -> bool:
        return all(times[-1] < _STEADY_RATIO * times[0] for times in self._times_by_function())

    def run_untimed(self) -> None:
        """Run two loops, only to see whether the results stay right in repeated calls."""
        slower_s = max(self._run_loop(min(2, self._most_calls), []))
        self._run_loop(min(math.ceil(_UNTIMED_S / slower_s), self._most_calls), [])

    def _run_loop(self, count: int, warm_ups: list[PreparedProblemCase]) -> tuple[float, float]:
        """Make `count` calls, and return the solution's and the reference's seconds per call.

        The call that differs most from the reference so far is remembered for `judge`.
        """
        # `run_loop` returns None when it first sees that the solution reuses its output's memory.
        # The loop is then repeated, with each result copied as it comes.
        loop = None
        while loop is None:
            calls = [
                self._unused.pop() if self._unused else self._new_inputs() for _ in range(count)
            ]
            loop = self._runner.solution.run_loop(calls, warm_ups, self._call_bytes, self._is_timed)
        # For each call, this is the largest error of any of its results, as a share of its norm.
        errors = discrepancies(loop.results, loop.expected)
        if (error := max(errors)) > (self._worst[0] if self._worst else 0):
            index = errors.index(error)
            self._worst = error, calls[index], loop.results[index]
        self._times.append((loop.solution_s, loop.reference_s))
        return self._times[-1]

    def judge(self) -> None:
        """Judge the call that differed most from the reference, if any did, and update `checked`.

        If the oracle cannot judge that call, the problem's own tolerance decides.
        """
        if not self._worst:
            return
        (_, prepared, outputs), checked, self._worst = self._worst, self.checked, None
        checked.case = prepared.case
        self._runner.judge(checked, prepared, outputs)
        if checked.outcome.status is Status.NOT_CHECKED and not prepared.is_random:
            if not passes_own_tolerance(prepared, outputs):
                reason = f"a timed call fails the problem's tolerance, and {checked.outcome.reason}"
                raise VerdictReachedError(Verdict.NOT_CHECKED, reason)
            checked.outcome = Outcome(Status.PASS)
        prepared.release()

    def time(self) -> WorkloadTime | None:
        """Return each function's mean over the quicker half of its loops, if all calls passed."""
        if not (self._times and self.checked.has_passed):
            return None
        halves = (times[: math.ceil(len(times) / 2)] for times in self._times_by_function())
        solution_us, reference_us = (round(1e6 * statistics.fmean(half), 2) for half in halves)
        return WorkloadTime(self._case.shape_text, solution_us, reference_us)


def run_loops(runner: CaseRunner, cases: Sequence[Case], is_timed: bool) -> list[WorkloadLoops]:
    """Run and judge the loops of some workloads that have already passed in single calls."""
    workloads = [WorkloadLoops(runner, case, is_timed) for case in cases]

    def for_each(step: Callable[[WorkloadLoops], None]) -> None:
        """Take the step on each workload that has passed so far, until any workload fails."""
        for workload in workloads:
            has_a_fault = any(each.checked.outcome.has_failed for each in workloads)
            if workload.checked.has_passed and not has_a_fault:
                with runner.catching_failures(workload.checked):
                    step(workload)

    with runner.memory_for(cases):
        if is_timed:
            for_each(WorkloadLoops.prepare)
        with runner.gpu_lock.exclusive() if is_timed else contextlib.nullcontext():
            for_each(WorkloadLoops.measure if is_timed else WorkloadLoops.run_untimed)
        for_each(WorkloadLoops.judge)
    return workloads
