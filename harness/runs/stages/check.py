"""The check: each implementation's cases are judged, and its failures explained as they come."""

import collections
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from ...inputs.shrinker import explains as accounts_for
from ...model.case import Case
from ...model.faults import JUDGED, Fault, Obstacle, Outcome, Status
from ...model.record import Measure
from ...workers.worker import NodeLostError, Worker
from ..executing.checker import Checker
from ..executing.job import Job
from ..explaining.explain import Explainer
from ..planning.plan import Progress, require_cases
from ..planning.schedule import Schedule, groups_by_case

Wanted = Callable[[str, str], bool]
_MANY_FAILURES = 5  # of one cause, after which the rest of its kind wait
_MANY_OPS = 50


class _Check:
    def __init__(self, job: Job, checker: Checker, todo: Sequence[Case], wanted: Wanted) -> None:
        self._job, self._checker, self._wanted = job, checker, wanted
        self._schedule = Schedule(todo, checker.pool.size)
        self._is_subject = checker.name in job.plan.subjects
        self._explainer = Explainer(job, checker)
        self._failures: collections.Counter[tuple[str, str]] = collections.Counter()
        self._unexplained: collections.deque[tuple[Case, Fault]] = collections.deque()
        self._groups, self._reached = groups_by_case(todo), set[object]()
        # Cases with more programs than the interpreter takes. They are recorded last.
        self._too_long: dict[Case, Outcome] = {}
        self.stopped = False

    def _next(self, worker: Worker) -> tuple[Case, Outcome] | None:
        if self.stopped or (case := self._schedule.take(worker)) is None:
            return None
        try:
            return case, self._checker.judge(worker, case)
        except NodeLostError:
            self._schedule.give_back(case)
            raise

    def judge_all(self, step: Callable[[], None]) -> None:
        self._judge_scheduled(step)
        # If a group has no other case, its smallest is tried again with room for more programs.
        plan, too_long, retried = self._job.plan, self._too_long, set[str]()
        for case in sorted(too_long, key=plan.elements):
            is_needed = not self._groups[case] <= self._reached
            if is_needed and case.op not in retried and not self.stopped:
                retried.add(case.op)
                self._schedule.give_back(case)
            else:
                self._record(case, too_long[case])
        self._checker.patient_ops |= retried
        self._judge_scheduled(lambda: None)

    def _judge_scheduled(self, step: Callable[[], None]) -> None:
        pool, flying, explaining = self._checker.pool, set[Future[Any]](), set[Future[Any]]()
        while True:
            while self._unexplained:
                first = pool.submit(self._explainer.first, *self._unexplained.popleft())
                explaining.add(first)
                flying.add(first)
            while len(flying) <= pool.size and not self.stopped and len(self._schedule):
                flying.add(pool.submit(self._next))
            if not flying:
                return
            done, flying = wait(flying, return_when=FIRST_COMPLETED)
            for future in done:
                if future in explaining:
                    self._explainer.announce(finding := future.result())
                    self._put_off(finding.op, finding.kind)
                elif judged := future.result():
                    self._note(*judged)
                    step()

    def _note(self, case: Case, outcome: Outcome) -> None:
        missed = self._groups[case] - self._reached
        if outcome.status in JUDGED and not outcome.compared_nothing:
            self._reached |= missed
        elif missed and outcome.obstacle not in (Obstacle.NO_BACKWARD, Obstacle.BUDGET):
            self._schedule.bring_forward(case.op, lambda c: not missed.isdisjoint(self._groups[c]))
        if outcome.obstacle is Obstacle.TOO_MANY_PROGRAMS and case not in self._too_long:
            self._too_long[case] = outcome
        else:
            self._record(case, outcome)

    def _record(self, case: Case, outcome: Outcome) -> None:
        job = self._job
        job.journal.record(Measure.ACCURACY, self._checker.name, case, outcome)
        for fault in (f for f in outcome.faults if self._is_subject and not f.known):
            self._failures[key := (case.op, fault.kind)] += 1
            if self._failures[key] == 1 and self._wanted(case.id, fault.kind) and not self.stopped:
                self._unexplained.append((case, fault))
            elif self._failures[key] == _MANY_FAILURES:
                self._put_off(*key)
            self.stopped |= job.plan.settings.exitfirst and job.plan.policy.gates(
                case.op, case.dtype, fault.kind
            )
        if job.plan.settings.failed and outcome.status == Status.FAULT:
            self._drop_alike(case)

    def _drop_alike(self, failing: Case) -> None:
        """A cause that still stands need not be shown again."""
        plan = self._job.plan
        calls, shrunk = plan.specs[failing.op].inputs, plan.failed[self._checker.name].shrunk
        self._schedule.put_off(
            failing.op, lambda c: c not in shrunk and accounts_for(calls, failing, c), True
        )

    def _put_off(self, op: str, kind: str) -> None:
        if self._failures[op, kind] >= _MANY_FAILURES and (
            cause := self._explainer.early.get((op, kind))
        ):
            calls = self._job.plan.specs[op].inputs
            self._schedule.put_off(op, functools.partial(accounts_for, calls, cause.case))

    def explain_all(self, progress: Progress) -> None:
        name = self._checker.name
        failures = [
            (Case.from_json(record.case), fault)
            for record in self._job.journal.records
            if record.case
            and (record.measure, record.impl, record.status)
            == (Measure.ACCURACY, name, Status.FAULT)
            for fault in record.faults
            if self._wanted(record.case_id, fault.kind)
        ]
        if failures and self._is_subject:
            kinds = {(case.op, fault.kind) for case, fault in failures if not fault.known}
            self._explainer.all(failures, progress(f"shrink the failures of {name}", len(kinds)))


def check(job: Job, progress: Progress, explains: Wanted = lambda case_id, kind: True) -> None:
    """`explains` says which faults get a finding."""
    plan, journal = job.plan, job.journal
    for name in (each.name for each in plan.implementations):
        checker = job.executor.checker(name)
        provided = [op for op in plan.specs if op in checker.provided]
        if len(provided) > _MANY_OPS:
            progress(f"choose the cases of {len(provided):,} ops", 0)
        wanted = checker.with_twins(plan.accuracy_cases(name, provided))
        require_cases(wanted)
        if (most := job.executor.configurations) and checker.implementation.path:
            said = (
                f"Each autotuner tried at most {most} configurations; `--profile long` tries all."
            )
            job.executor.notes[said] = None
        job.provided(checker, Measure.ACCURACY)
        todo = [case for case in wanted if not journal.has(Measure.ACCURACY, name, case)]
        own = _Check(job, checker, todo, explains)
        own.judge_all(progress(f"check {name}", len(todo)))
        findings = [finding for finding in journal.run.header.findings if finding.impl == name]
        if todo or not any(finding.repro_status is not None for finding in findings):
            own.explain_all(progress)
        job.executor.stop_checkers()
        if own.stopped:
            journal.stopped = True
            return
