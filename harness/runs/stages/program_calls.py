"""Judging a program's captured calls, in the order of their priority, until the budget is spent.

Each call's recorded results are judged, since they are what the program really computed. Some calls
are also made again by a worker, under the memory guards: those of a spec's function, with their
gradients; the first of each op that a library such as FlagGems replaces; and those that draw random
numbers, of which one result says next to nothing.

A call's error ratio is its worst error divided by the bound on that error. The calls of least
margin are those that pass with the highest ratios. The tracer gives each call a `Priority`, and a
lower number is judged sooner.
"""

import dataclasses
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...frontends.captured.aten import CapturedAtenOp
from ...frontends.captured.inputs import CapturedInputs
from ...frontends.tracer.harness_capture.sampling import OVER_BUDGET, Priority
from ...judging.oracles.oracle import Tolerance
from ...model.case import ATEN, GRADIENT, Case
from ...model.errors import HarnessError
from ...model.faults import JUDGED, Kind, Obstacle, Outcome, Status, failed, skipped
from ...service.recorded import JudgeRecorded
from ...workers.pool import Pool
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.checker import Checker
from ..executing.job import Job
from ..planning.plan import Progress
from ..planning.supports import parse_supports
from ..workloads.capture import Capture, LoggedCall

# Calls of each priority are judged until this share of the budget is spent.
_BUDGET_SHARES = (math.inf, 1.0, 0.8, 0.2, 0.15)
_EARLIER_SHARE = 0.5  # a further share, for calls that came before the first wrong one
_REPLAY_SHARE = 0.5  # a further share, for the calls that are made again
_MARGIN_SHARE = 0.1  # a further share, for the calls that seem nearest to their bounds
_MARGIN_COST = 2  # an exact error ratio takes at least this many times as long as a verdict
SHOWN_MARGINS = 5  # the number of ops in the table of least margins
_ENOUGH_FAILURES = 3  # of one op; its later calls are then left alone
# Calls of a spec's function are made again if their priority is this or comes before it.
_LAST_PRIORITY_TO_REPLAY = Priority.UNUSUAL_VALUES
_RANDOM_ELEMENTS = 2**14  # a random call is made again at this size, and many times over
INTERPRETED_ELEMENTS = 2**14  # with no GPU, any other call is made again at this size


class JudgedCall(NamedTuple):
    """The outcome of one case that stands for a call."""

    call: LoggedCall
    case: Case
    outcome: Outcome


def passing_error_ratio(outcome: Outcome) -> float:
    """Return the error ratio of a pass that has no flag or remark, and 0 for any other outcome."""
    is_plain = outcome.status == Status.PASS and not (outcome.flags or outcome.faults)
    return (outcome.error_ratio or 0.0) if is_plain else 0.0


def is_judged_quickly(call: LoggedCall) -> bool:
    """Return whether the call is judged in the quick way, which overstates its error ratio.

    That way asks only for a verdict. It is for all but the two most pressing priorities.
    """
    return call.priority > Priority.NEW_SIGNATURE


class CallJudge:
    """Judges the calls of one capture.

    Attributes:
        why_no_replay: Why no worker can compute as the program did, if that is so.
        random: The calls that draw random numbers.
        cases: The case that stands for each call that the settings select.
        recorded: The outcome of each call's recorded results.
        replayed: The verdicts on the calls that were made again.
        with_true_margin: The calls whose bounds were worked out in full.
    """

    def __init__(self, job: Job, logged: Capture, budget_s: float, why_no_replay: str) -> None:
        self._job, self._budget_s, self.why_no_replay = job, budget_s, why_no_replay
        plan = job.plan
        self.impl = plan.implementations[0].name
        self._supports = parse_supports(plan.settings.supports, plan.all_specs)
        by_key = {case.arg("call"): case for case in plan.call_counts}
        self.cases = {call: by_key[call.key] for call in logged.calls if call.key in by_key}
        self.random = {
            call
            for call, case in self.cases.items()
            if isinstance(spec := plan.specs[call.op], CapturedAtenOp) and spec.is_random(case)
        }
        self._has_library = any(call.kernels for call in logged.calls)
        self._loading = threading.Lock()
        self.recorded: dict[LoggedCall, Outcome] = {}
        self.replayed: list[JudgedCall] = []
        self.with_true_margin: set[LoggedCall] = set()
        self._failed: list[LoggedCall] = []  # those whose recorded results fail the check
        self._seconds: dict[LoggedCall, float] = {}  # that judging each call's results took

    def inputs_of(self, call: LoggedCall) -> CapturedInputs:
        inputs = self._job.plan.specs[call.op].inputs
        assert isinstance(inputs, CapturedInputs)
        return inputs

    def checker(self) -> Checker | None:
        """Return workers with the implementation loaded, or None; `why_no_replay` then says why."""
        with self._loading:
            try:
                return None if self.why_no_replay else self._job.executor.checker(self.impl)
            except HarnessError as error:
                self.why_no_replay = str(error)
                return None

    def would_replay_another_kernel(self, call: LoggedCall) -> bool:
        """Return whether a worker would repeat a random call with a kernel other than its own.

        Weights are drawn on the CPU, for example, and often before a library is enabled.
        """
        if call.kernels or call not in self.random:
            return False
        is_on_host = self._job.executor.on_gpu and call.signature.devices == ["cpu"]
        return is_on_host or self._has_library

    def verdicts(self) -> list[JudgedCall]:
        """Return every verdict so far, in the order of the program."""
        recorded = [JudgedCall(call, self.cases[call], o) for call, o in self.recorded.items()]
        return sorted([*recorded, *self.replayed], key=lambda verdict: verdict.call.moment.time)

    def judge_all(self, progress: Progress) -> None:
        """Judge the captured calls' stored results, then rerun some calls under guard."""
        for call in self.cases:
            # `why_left_out` is set for an overload that the catalogue does not judge.
            if reason := getattr(self._job.plan.specs[call.op], "why_left_out", ""):
                self.recorded[call] = skipped(Obstacle.HARNESS, reason)
        calls = [call for call in self.cases if call not in self.recorded]
        calls.sort(key=lambda call: call.priority)
        has_results = [c for c in calls if (c.results or c.raised) and c not in self.random]
        self._judge_recorded(has_results, progress)
        # The first call of each op, dtype and device, with a library's kernel and without one.
        firsts: dict[object, LoggedCall] = {}
        for call in calls:
            kind_of_call = (
                call.op,
                self.cases[call].dtype,
                bool(call.kernels),
                *call.signature.devices,
            )
            firsts.setdefault(kind_of_call, call)
        of_aten = {call for call in firsts.values() if call.kernels or call in self.random}
        again = [
            call
            for call in calls
            if call not in self._failed
            and not self.would_replay_another_kernel(call)
            and (
                call in of_aten
                if call.op.startswith(ATEN)
                else call.priority <= _LAST_PRIORITY_TO_REPLAY
            )
        ]
        if again and (checker := self.checker()):
            self._replay(checker, again, progress)

    # The recorded results.

    def _judge_recorded(self, calls: Sequence[LoggedCall], progress: Progress) -> None:
        """Judge the calls' stored results, within the budget.

        If one is wrong, more of the calls before it are judged, to find the first that went wrong.
        Otherwise the margins are measured.
        """
        executor = self._job.executor
        size = max(min(executor.jobs, len(calls) // 20), 1)
        with executor.recorded_pool(size) as pool:
            step = progress("judge the program's calls", len(calls))
            began = time.monotonic()
            self._judge_each(
                pool, calls, lambda c: began + _BUDGET_SHARES[c.priority] * self._budget_s, step
            )
            if first := min(self._failed, key=lambda call: call.moment.time, default=None):
                left = [c for c in calls if c not in self.recorded]
                earlier = [c for c in left if c.moment.time < first.moment.time]
                deadline = time.monotonic() + _EARLIER_SHARE * self._budget_s
                earlier.sort(key=lambda call: call.op != first.op)
                self._judge_each(pool, earlier, lambda call: deadline, lambda: None)
            else:
                self._measure_margins(pool)

    def _measure_margins(self, pool: Pool) -> None:
        """Judge the calls that seem nearest to their bounds again, to get their true margins.

        A bound comes from the spread of several *shadows*, which are float64 runs of the reference
        with noise that imitates rounding. Normally no more are run once a call passes, which leaves
        some element's bound too small by chance, so most large calls seem to pass only just. Here
        all the shadows are run. The ops take turns, and a call is skipped if even its first figure
        would not get it into the table.
        """
        by_op: dict[str, list[LoggedCall]] = {}
        for call, outcome in sorted(
            self.recorded.items(), key=lambda item: -passing_error_ratio(item[1])
        ):
            if passing_error_ratio(outcome):
                by_op.setdefault(call.op, []).append(call)
        deadline = time.monotonic() + _MARGIN_SHARE * self._budget_s
        highest: dict[str, float] = {}  # the true margins so far, by op

        def measure(worker: Worker, call: LoggedCall) -> None:
            shown = sorted(highest.values())[-SHOWN_MARGINS:]
            to_beat = max(highest.get(call.op, 0), shown[0] if len(shown) == SHOWN_MARGINS else 0)
            has_time = time.monotonic() + _MARGIN_COST * self._seconds[call] < deadline
            if has_time and passing_error_ratio(self.recorded[call]) > to_beat:
                outcome = self._outcome_of(worker, call, runs_all_shadows=True)
                if outcome.status in JUDGED:
                    self.recorded[call] = outcome
                    self._failed += [call] if self._gates(call, outcome) else []
                    self.with_true_margin.add(call)
                    highest[call.op] = max(highest.get(call.op, 0), passing_error_ratio(outcome))

        turns = itertools.zip_longest(*by_op.values())
        list(pool.each(measure, (call for turn in turns for call in turn if call)))

    def _judge_each(
        self,
        pool: Pool,
        calls: Iterable[LoggedCall],
        deadline_of: Callable[[LoggedCall], float],
        step: Callable[[], None],
    ) -> None:
        """Judge the calls in the pool, skipping any past its deadline or after enough failures."""

        def judge(worker: Worker, call: LoggedCall) -> None:
            began = time.monotonic()
            if began < deadline_of(call) and not self.comes_after_enough_failures(call):
                self.recorded[call] = outcome = self._outcome_of(worker, call)
                self._seconds[call] = time.monotonic() - began
                self._failed += [call] if self._gates(call, outcome) else []

        for _ in pool.each(judge, calls):
            step()

    def _gates(self, call: LoggedCall, outcome: Outcome) -> bool:
        """Return whether the outcome makes the command fail. `fail-on` may leave its faults out."""
        policy, case = self._job.plan.policy, self.cases[call]
        return outcome.has_failed and any(policy.gates(case, fault) for fault in outcome.faults)

    def comes_after_enough_failures(self, call: LoggedCall) -> bool:
        """Return whether enough earlier calls of its op have failed, or any with `--exitfirst`."""
        earlier = [other for other in self._failed if other.moment.time < call.moment.time]
        if earlier and self._job.plan.settings.exitfirst:
            return True
        return sum(other.op == call.op for other in earlier) >= _ENOUGH_FAILURES

    def _outcome_of(
        self, worker: Worker, call: LoggedCall, runs_all_shadows: bool = False
    ) -> Outcome:
        """Judge one call's stored results, allowing for known failures and declared inputs.

        With `runs_all_shadows`, the bound is worked out in full, as `_measure_margins` describes.
        """
        plan, case, support = self._job.plan, self.cases[call], self._supports[call.op]
        results = call.results and str(Path(plan.captured or "", "spool", call.results))

        def judged(tolerance: Tolerance) -> Outcome:
            if is_judged_quickly(call) and not runs_all_shadows:
                tolerance = dataclasses.replace(tolerance, verdict_only=True)
            request = JudgeRecorded(case, tolerance, results, tuple(call.shared), runs_all_shadows)
            try:
                outcome = worker.ask(request, plan.settings.timeout, budget_s=self._budget_s)
            except WorkerLostError as lost:  # none of the user's kernels ran there
                if lost.outcome.obstacle is Obstacle.BUDGET:
                    return skipped(Obstacle.BUDGET, OVER_BUDGET)
                return skipped(Obstacle.HARNESS, f"the harness failed on it: {lost}")
            return _with_exception(call, outcome)

        outcome = judged(tolerance := plan.policy.tolerance(support, case))
        # `call.kernels` has the functions of a library, such as FlagGems, that ran in place of
        # aten.
        is_users = call.kernels or not call.op.startswith(ATEN)
        # The implementation's own declarations are known only once it has been imported.
        if outcome.has_failed and is_users and (checker := self.checker()):
            if (declared := checker.tolerance(case)) != tolerance:
                outcome = judged(declared)
            return checker.apply_policy(case, outcome)
        return plan.policy.apply(plan.specs[call.op], support, case, outcome)

    # The calls that are made again.

    def _replay(self, checker: Checker, calls: Sequence[LoggedCall], progress: Progress) -> None:
        """Rerun the calls, and their gradients, under guard until the replay budget is spent."""
        todo = []
        for call in calls:
            case, spec = self.cases[call], self._job.plan.specs[call.op]
            # `fitted` shrinks a case so that no tensor has more than this many elements.
            if call in self.random:
                case = self.inputs_of(call).fitted(case, _RANDOM_ELEMENTS)
            elif not checker.on_gpu:
                case = self.inputs_of(call).fitted(case, INTERPRETED_ELEMENTS)
            todo.append((call, case))
            if spec.has_gradient(case):
                todo.append((call, case.replace(scenario=GRADIENT)))
        # Gradients and random calls come first, since no stored result has judged them.
        todo.sort(key=lambda pair: not (pair[1].scenario or pair[0] in self.random))
        deadline = functools.cache(lambda: time.monotonic() + _REPLAY_SHARE * self._budget_s)

        def replay(worker: Worker, pair: tuple[LoggedCall, Case]) -> None:
            if (left_s := deadline() - time.monotonic()) > 0:
                outcome = checker.judge_again(
                    worker, pair[1], left_s=max(left_s, self._budget_s / 2)
                )
                self.replayed.append(JudgedCall(*pair, outcome))

        step = progress("make some calls again, under guard", len(todo))
        for _ in checker.pool.each(replay, todo):
            step()


def _with_exception(call: LoggedCall, outcome: Outcome) -> Outcome:
    """Return `outcome`, or a fault if the call raised although the reference accepts its input.

    A lack of memory, or an exception with tensors on several devices, is "not checked" instead.
    """
    if not (call.raised and outcome.status == Status.PASS):
        return outcome
    exception = call.raised.partition(":")[0]
    if len(call.signature.devices) > 1 or exception == "OutOfMemoryError":
        return skipped(Obstacle.HARNESS, f"it raised {exception}, which need be no fault")
    return failed(Kind.RAISED, call.raised, "a result", exception=exception)
