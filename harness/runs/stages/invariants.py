"""Judging each op's invariants, after its other cases have shown which calls it gets right.

An *invariant* is a property beyond the values of one call, such as determinism, or that offsets do
not overflow at large sizes. It is *promised* if the user has declared that it holds.
"""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ...judging.invariants.large_sizes import Footprint
from ...judging.invariants.rows import IndependentSizes
from ...model.case import ATEN, GRADIENT, ISOLATION, NEW_PROCESS, PROMISES, TRAINING, Case
from ...model.faults import CaseEndedError, Kind, Obstacle, Outcome, Status, skipped
from ...model.record import Record
from ...service.requests import FindIndependentSizes, TakeFootprint
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.checker import Checker
from ..executing.job import Job
from ..planning.configs import configs_with_other_bits
from ..planning.invariants import InvariantCases
from ..planning.large_sizes import LargeCases

Judged = tuple[Case, Outcome]
Passes = Callable[[Worker, Case], bool]


class InvariantCheck:
    """Judges the invariants of one implementation's ops.

    Parameters:
        candidates: For each op, the ordinary cases from which to make the cases of its invariants.
        passes: Says whether the implementation gets one of those right.
        records: The records of the implementation's check so far.
    """

    def __init__(
        self,
        job: Job,
        checker: Checker,
        candidates: Mapping[str, Sequence[Case]],
        passes: Passes,
        records: Sequence[Record] = (),
    ) -> None:
        self._job, self._checker, self._candidates, self._passes = job, checker, candidates, passes
        # The cases in which an autotune config gave other bits than the first config did.
        self._other_configs = configs_with_other_bits(records)
        self._ops_past_launch_limit = {
            r.op for r in records if any(fault.kind is Kind.LAUNCH_LIMIT for fault in r.failures)
        }
        # The cases with wrong results, by op. They can still show an overflow or changing bits,
        # since those tests need no reference.
        self._failed: dict[str, list[Case]] = collections.defaultdict(list)
        for record in sorted(records, key=lambda record: record.case_id):
            if record.compared_values and record.status is not Status.PASS:
                self._failed[record.op].append(record.to_case())
        self._always_wrong = {op for op in self._failed if not candidates.get(op)}
        self._spent_s: dict[str, float] = collections.defaultdict(float)
        # The ids of the cases that are judged already, as in a resumed run.
        self._done = {record.case_id for record in records if record.invariant}

    def _chooser(self, worker: Worker, op: str) -> InvariantCases:
        """Return the object that chooses the op's invariant cases, with `worker` to help it.

        It starts from the cases that the op has passed or, if there are none, from its wrong ones.
        """

        @functools.cache
        def independent_sizes(case: Case) -> IndependentSizes:
            try:
                return worker.ask(FindIndependentSizes(case), self._job.plan.settings.timeout)
            except WorkerLostError:
                return IndependentSizes()

        return InvariantCases(
            self._job.plan.specs[op],
            self._checker.supports[op],
            self._checker.on_gpu,
            self._candidates.get(op) or self._failed.get(op, ()),
            lambda case: op in self._always_wrong or self._passes(worker, case),
            independent_sizes,
            [case for case in self._other_configs if case.op == op],
        )

    def _large_sizes(self, worker: Worker, op: str) -> list[Judged]:
        """Judge cases whose offsets may pass 2^31, or whose grids may pass the device's limit.

        They are made for each way of calling the op. Their tensors are *hollow*: they have
        addresses, but take no memory. If a case cannot be run, its alternative is tried. A
        *footprint* is the tensors' shapes and the grids that a call is seen to have.
        """
        checker, judged, failed = self._checker, dict[Case, Outcome](), self._failed.get(op, [])
        from_passing = self._chooser(worker, op)
        chooser = dataclasses.replace(
            from_passing,
            candidates=[*from_passing.candidates, *failed],
            passes=lambda case: case in failed or from_passing.passes(case),
        )

        def footprint(case: Case) -> Footprint:
            try:
                return checker.ask_interpreter(worker, TakeFootprint(checker.name, case))
            except CaseEndedError as ended:
                return Footprint(failure=ended.outcome.reason)

        for number, variant in enumerate(chooser.call_variants):
            # A gradient case is preferred, since it launches the backward kernels too.
            with_backward = chooser.multi_tile_case(variant, GRADIENT)
            for plain in with_backward or chooser.multi_tile_case(variant):
                plain = next(iter(chooser.in_half_precision([plain])), plain)
                limits = self._job.executor.vendor.limits
                large = LargeCases(chooser.spec, chooser.support, limits, plain, footprint)
                if failure := large.plain_footprint.failure:
                    reason = f"it does not run on hollow tensors: {failure}"
                    judged[large.plain_case] = skipped(Obstacle.NOT_EMULATED, reason)
                # The commonest way of calling an op gets the most cases, unless it is aten's op.
                if number == 0 and not op.startswith(ATEN):
                    tries = list(large.offset_overflow_cases())
                else:
                    tries = list(large.offset_overflow_cases(max_count=2))
                if number == 0 and not tries and large.plain_footprint.grids:
                    reason = "no sizes that it takes, and that a GPU holds, give 2^31 elements"
                    judged[large.plain_case] = skipped(Obstacle.HARNESS, reason)
                if op not in self._ops_past_launch_limit:
                    tries += ([case] for case in large.grid_overflow_cases())
                # Each entry lists cases for one test. The first that the interpreter can run is
                # enough.
                for alternatives in tries:
                    for case in (case for case in alternatives if case.id not in self._done):
                        judged[case] = judged.get(case) or checker.judge_again(worker, case)
                        if judged[case].obstacle is not Obstacle.NOT_EMULATED:
                            break
        return list(judged.items())

    def _judge(self, worker: Worker, case: Case) -> list[Judged]:
        """Judge a case, and return it with its outcome, as a list of one.

        An op's invariants share a time budget as large as that of its other cases. A promised
        invariant is judged even when that is spent.
        """
        # These two invariants need right values to start from.
        if case.op in self._always_wrong and case.invariant in (ISOLATION, TRAINING):
            return [(case, skipped(Obstacle.HARNESS, "the op gets no ordinary case right"))]
        checker, began = self._checker, time.monotonic()
        budget_s = self._job.plan.budget_s(case.op, checker.on_gpu)
        left_s = math.inf if checker.is_promised(case) else budget_s - self._spent_s[case.op]
        if left_s < 0:
            return [(case, skipped(Obstacle.BUDGET, f"the budget of {budget_s:g} s was spent"))]
        outcome = checker.judge_again(worker, case, left_s=left_s)
        self._spent_s[case.op] += time.monotonic() - began
        return [(case, outcome)]

    def _in_new_processes(self, worker: Worker, cases: Sequence[Case]) -> list[Judged]:
        return list(self._checker.compare_processes(worker, cases).items())

    def _untested_promises(self, op: str, chosen: Sequence[Case]) -> Iterator[Judged]:
        """Yield a case that is "not checked" for each promise that no chosen case tests."""
        checker, known = self._checker, self._candidates.get(op) or self._failed.get(op)
        # The default implementation is the built-in `ops`, whose promises are not the user's.
        if not known or checker.implementation.is_default:
            return
        reason = "it passes no case with contiguous tensors and ordinary values to start from"
        for invariant in sorted({*PROMISES.values()} - {case.invariant for case in chosen}):
            case = known[0].replace(invariant=invariant)
            if checker.is_promised(case) and case.id not in self._done:
                yield case, checker.apply_policy(case, skipped(Obstacle.HARNESS, reason))

    def judged(self, ops: Iterable[str]) -> Iterator[Judged]:
        """Yield each case of these ops with its verdict, as the workers get to it."""
        pool, ops = self._checker.pool, list(dict.fromkeys([*ops, *self._failed]))
        chosen = dict(pool.each(lambda worker, op: self._chooser(worker, op).cases(), ops))
        for op in ops:
            yield from self._untested_promises(op, chosen[op])
        cases = [case for op in ops for case in chosen[op] if case.id not in self._done]
        tasks: list[Callable[[Worker], list[Judged]]] = [
            *(functools.partial(self._large_sizes, op=op) for op in ops),
            *(functools.partial(self._judge, case=c) for c in cases if c.invariant != NEW_PROCESS),
        ]
        # One new process serves many ops, since the implementation must be imported there again.
        new_process_cases = [case for case in cases if case.invariant == NEW_PROCESS]
        processes = min(pool.size, len(new_process_cases) // 16 + 1) if new_process_cases else 0
        tasks += (
            functools.partial(self._in_new_processes, cases=new_process_cases[i::processes])
            for i in range(processes)
        )
        for _, judged in pool.each(lambda worker, task: task(worker), tasks):
            yield from judged
