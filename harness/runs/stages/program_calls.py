"""Judging a program's captured calls, the most pressing first, until the budget is spent.

Each call's recorded results are judged, since they are what the program really computed. Some calls
are also made again by a worker, under the memory guards: those of a spec's function, with their
gradients; the first of each op that a library provides; and those that draw random numbers, of
which one result says next to nothing.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ...frontends.captured.aten import CapturedAtenOp
from ...frontends.captured.inputs import CapturedInputs
from ...frontends.tracer.harness_capture.sampling import Priority
from ...judging.oracles.oracle import Tolerance
from ...model.case import ATEN, GRADIENT, Case
from ...model.errors import HarnessError
from ...model.faults import JUDGED, Kind, Obstacle, Outcome, Status, failed, skipped
from ...model.record import Measure
from ...service.requests import JudgeRecorded
from ...workers.pool import Pool
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.checker import Checker
from ..executing.job import Job
from ..planning.plan import Progress
from ..planning.supports import parse_supports
from ..workloads.capture import Capture, SeenCall

# Calls of each priority are judged until this share of the budget is spent.
_BUDGET_SHARES = (math.inf, 1.0, 0.8, 0.4, 0.25)
_EARLIER_SHARE = 0.5  # more of the budget, for calls that came before the first wrong one
_REPLAY_SHARE = 0.5  # and for the guarded calls
_ENOUGH_FAILURES = 3  # of one op; its later calls are then left alone
_RANDOM_ELEMENTS = 2**14  # a random call is made again at this size, and many times over
INTERPRETED_ELEMENTS = 2**14  # with no GPU, so is any other call


class Verdict(NamedTuple):
    """The outcome of one case that stands for a call."""

    call: SeenCall
    case: Case
    outcome: Outcome


class CallJudge:
    """Judges the calls of one capture.

    Attributes:
        no_replay: Why no worker can compute as the program did, if that is so.
        recorded: The outcome of each call's recorded results.
        replayed: The verdicts on the calls that were made again.
    """

    def __init__(self, job: Job, found: Capture, budget_s: float, no_replay: str) -> None:
        self._job, self._budget_s, self.no_replay = job, budget_s, no_replay
        plan = job.plan
        self.impl = plan.implementations[0].name
        self._supports = parse_supports(plan.settings.supports, plan.all_specs)
        by_key = {case.arg("call"): case for case in plan.calls}
        self.cases = {call: by_key[call.key] for call in found.calls if call.key in by_key}
        self._has_library = any(call.kernels for call in found.calls)
        self._loading = threading.Lock()
        self.recorded: dict[SeenCall, Outcome] = {}
        self.replayed: list[Verdict] = []
        self._failed: list[SeenCall] = []

    def inputs_of(self, call: SeenCall) -> CapturedInputs:
        inputs = self._job.plan.specs[call.op].inputs
        assert isinstance(inputs, CapturedInputs)
        return inputs

    def checker(self) -> Checker | None:
        """Return workers with the implementation, or None if it cannot be loaded."""
        with self._loading:
            try:
                return None if self.no_replay else self._job.executor.checker(self.impl)
            except HarnessError as error:
                self.no_replay = str(error)
                return None

    def is_random(self, call: SeenCall) -> bool:
        spec = self._job.plan.specs[call.op]
        return isinstance(spec, CapturedAtenOp) and spec.is_random(self.cases[call])

    def is_drawn_elsewhere(self, call: SeenCall) -> bool:
        """Return whether a worker would make a random call with another kernel than it had.

        Weights are drawn on the CPU, for example, and often before a library is enabled.
        """
        if call.kernels or not self.is_random(call):
            return False
        is_on_host = self._job.executor.on_gpu and call.signature.devices == ["cpu"]
        return is_on_host or self._has_library

    def verdicts(self) -> list[Verdict]:
        """Return every verdict so far, in the order of the program."""
        recorded = [Verdict(call, self.cases[call], o) for call, o in self.recorded.items()]
        return sorted([*recorded, *self.replayed], key=lambda verdict: verdict.call.moment.time)

    def judge_all(self, progress: Progress) -> None:
        """Judge the captured calls' stored results, then rerun some calls under guard."""
        for call in self.cases:
            if reason := getattr(self._job.plan.specs[call.op], "why_left_out", ""):
                self.recorded[call] = skipped(Obstacle.HARNESS, reason)
        calls = [call for call in self.cases if call not in self.recorded]
        calls.sort(key=lambda call: call.priority)
        fixed = [call for call in calls if not self.is_random(call)]
        self._judge_recorded(fixed, progress)
        firsts = set(
            {
                (c.op, self.cases[c].dtype, bool(c.kernels), *c.signature.devices): c
                for c in calls[::-1]
            }.values()
        )
        again = [
            call
            for call in calls
            if not self.recorded.get(call, Outcome(Status.PASS)).has_failed
            if not self.is_drawn_elsewhere(call)
            if (
                call in firsts and (call.kernels or self.is_random(call))
                if call.op.startswith(ATEN)
                else call.priority <= Priority.UNUSUAL_VALUES
            )
        ]
        if again and (checker := self.checker()):
            self._replay(checker, again, progress)

    # The recorded results.

    def _judge_recorded(self, calls: Sequence[SeenCall], progress: Progress) -> None:
        """Judge stored results within the budget, then more calls from before the first fault."""
        executor = self._job.executor
        size = max(min(executor.jobs, len(calls) // 20), 1)
        with executor.recorded_pool(size) as pool:
            step = progress("judge the program's calls", len(calls))
            began = time.monotonic()
            self._each(
                pool, calls, lambda c: began + _BUDGET_SHARES[c.priority] * self._budget_s, step
            )
            wrong = [call for call, outcome in self.recorded.items() if outcome.has_failed]
            if first := min(wrong, key=lambda call: call.moment.time, default=None):
                left = [c for c in calls if c not in self.recorded]
                earlier = [c for c in left if c.moment.time < first.moment.time]
                deadline = time.monotonic() + _EARLIER_SHARE * self._budget_s
                earlier.sort(key=lambda call: call.op != first.op)
                self._each(pool, earlier, lambda call: deadline, lambda: None)

    def _each(
        self,
        pool: Pool,
        calls: Iterable[SeenCall],
        deadline_of: Callable[[SeenCall], float],
        step: Callable[[], None],
    ) -> None:
        """Judge the calls in the pool, skipping any past its deadline or after enough failures."""

        def judge(worker: Worker, call: SeenCall) -> None:
            if time.monotonic() < deadline_of(call) and not self.is_past_failures(call):
                self.recorded[call] = outcome = self._outcome_of(worker, call)
                self._failed += [call] if outcome.status == Status.FAULT else []

        for _ in pool.each(judge, calls):
            step()

    def is_past_failures(self, call: SeenCall) -> bool:
        """Return whether enough earlier calls of its op have failed, or any with `--exitfirst`."""
        earlier = [other for other in self._failed if other.moment.time < call.moment.time]
        if earlier and self._job.plan.settings.exitfirst:
            return True
        return sum(other.op == call.op for other in earlier) >= _ENOUGH_FAILURES

    def _outcome_of(self, worker: Worker, call: SeenCall) -> Outcome:
        """Judge one call's stored results, and return the outcome with the policy applied."""
        plan, case = self._job.plan, self.cases[call]
        support = self._supports[call.op]
        tolerance = plan.policy.tolerance(support, case)
        outcome = self._ask(worker, call, tolerance)
        if outcome.has_failed and (call.kernels or not call.op.startswith(ATEN)):
            # The implementation's own declarations are known only once it has been imported.
            if (declared := self._declared(case)) not in (None, tolerance):
                outcome = self._ask(worker, call, declared or tolerance)
            if checker := self.checker():
                return checker.apply_policy(case, self._with_exception(call, outcome))
        outcome = self._with_exception(call, outcome)
        return plan.policy.apply(plan.specs[call.op], support, case, outcome)

    def _declared(self, case: Case) -> Tolerance | None:
        checker = self.checker()
        return checker.tolerance(case) if checker else None

    def _with_exception(self, call: SeenCall, outcome: Outcome) -> Outcome:
        """Return a fault for a call that ended the program, if the reference takes its input."""
        if not (call.raised and outcome.status == Status.PASS):
            return outcome
        exception = call.raised.partition(":")[0]
        if len(call.signature.devices) > 1 or exception == "OutOfMemoryError":
            return skipped(Obstacle.HARNESS, f"it raised {exception}, which need be no fault")
        return failed(Kind.RAISED, call.raised, "a result", exception=exception)

    def _ask(self, worker: Worker, call: SeenCall, tolerance: Tolerance) -> Outcome:
        assert self._job.plan.captured
        results = call.results and str(self._job.plan.captured / "spool" / call.results)
        request = JudgeRecorded(self.cases[call], tolerance, results, tuple(call.shared))
        try:
            return worker.ask(request, self._job.plan.settings.timeout, budget_s=self._budget_s)
        except WorkerLostError as lost:  # none of the user's kernels ran there
            return skipped(Obstacle.HARNESS, f"the harness failed on it: {lost}")

    # The calls that are made again.

    def _replay(self, checker: Checker, calls: Sequence[SeenCall], progress: Progress) -> None:
        """Rerun the calls, and their gradients, under guard until the replay budget is spent."""
        todo = []
        for call in calls:
            case, spec = self.cases[call], self._job.plan.specs[call.op]
            if self.is_random(call):
                case = self.inputs_of(call).fitted(case, _RANDOM_ELEMENTS)
            elif not checker.on_gpu:
                case = self.inputs_of(call).fitted(case, INTERPRETED_ELEMENTS)
            todo.append((call, case))
            if spec.has_gradient(case):
                todo.append((call, case.replace(scenario=GRADIENT)))
        # Only these judge a gradient or a random call at all, so they come first.
        todo.sort(key=lambda pair: not (pair[1].scenario or self.is_random(pair[0])))
        deadline = functools.cache(lambda: time.monotonic() + _REPLAY_SHARE * self._budget_s)

        def replay(worker: Worker, pair: tuple[SeenCall, Case]) -> None:
            if (left_s := deadline() - time.monotonic()) > 0:
                outcome = checker.judge_again(
                    worker, pair[1], left_s=max(left_s, self._budget_s / 2)
                )
                self.replayed.append(Verdict(*pair, outcome))

        step = progress("make some calls again, under guard", len(todo))
        for _ in checker.pool.each(replay, todo):
            step()

    # The run's records.

    def record_outcomes(self) -> None:
        """Store a record for each case that can be replayed.

        A call that the harness cannot judge is counted in the summary, and is no gap in the
        verdict: unlike a spec's cases, it is not the user's to change.
        """
        worst: dict[Case, Verdict] = {}
        for verdict in self.verdicts():
            call, case, outcome = verdict
            is_wanted = outcome.faults or call.priority <= Priority.UNUSUAL_VALUES
            is_told = outcome.status in (*JUDGED, Status.UNSUPPORTED) or not call.op.startswith(
                ATEN
            )
            if is_wanted and is_told and _rank(verdict) < _rank(worst.get(case)):
                worst[case] = verdict
        counts = self.counts(verdict.call for verdict in worst.values())
        for case, (call, _, outcome) in worst.items():
            count = counts[call] if case == self.cases[call] else None
            self._job.journal.record(Measure.ACCURACY, self.impl, case, outcome, count=count)

    def counts(self, calls: Iterable[SeenCall]) -> dict[SeenCall, int]:
        """Return how many of the program's calls each of these stands for.

        The first of a signature stands for all of that signature's calls but the others here.
        """
        counts, firsts = {}, dict[object, SeenCall]()
        for call in sorted(set(calls), key=lambda call: call.moment.time):
            first = firsts.setdefault(call.signature, call)
            counts[call] = call.signature.calls if first is call else 1
            counts[first] -= first is not call
        return counts


def _rank(verdict: Verdict | None) -> tuple[bool, ...]:
    """Return a key by which a failure comes first, then a remark, a pass, and no verdict."""
    if verdict is None:
        return (True,) * 4
    outcome = verdict.outcome
    return False, not outcome.has_failed, not outcome.faults, outcome.status not in JUDGED
