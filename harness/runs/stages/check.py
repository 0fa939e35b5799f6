"""The check: each implementation's cases are judged, and its failures explained as they come.

A failure is *explained* by a *finding*: the report of one bug, with a *shrunk* (smallest failing)
case. A fault's *kind* is, for example, `wrong_value`. A *group* is a class of an op's cases, such
as "float16" or "strided inputs", and a pass needs a compared case in each. One case `explains`
another if the other has all of its unusual properties, and so probably fails for the same reason.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from ...inputs.traits import explains
from ...model.case import Case
from ...model.faults import JUDGED, Fault, Kind, Obstacle, Outcome, Status
from ...model.record import Measure, Record
from ...workers.worker import NodeLostError, Worker, start_early
from ..executing.checker import Checker
from ..executing.job import Job
from ..explaining.explain import Explainer, FaultKey
from ..planning.configs import config_cases, config_notes
from ..planning.plan import Progress, require_cases
from ..planning.schedule import Schedule, groups_by_case
from .invariants import InvariantCheck

# Called with a case's id and a kind of fault, it says whether that fault gets a finding.
FaultFilter = Callable[[str, Kind], bool]
_MANY_FAILURES = 5  # of one op and kind; after them, cases with the same cause run last
_MANY_OPS = 50  # choosing the cases of more ops takes long enough to be shown as a stage


class _Check:
    """The check of one implementation."""

    def __init__(
        self, job: Job, checker: Checker, cases: Sequence[Case], should_explain: FaultFilter
    ) -> None:
        self._job, self._checker, self._should_explain = job, checker, should_explain
        self._schedule = Schedule(cases, checker.pool.size)
        # False for the older version of `--against`, whose failures get no findings.
        self._is_under_test = checker.name in job.plan.names_under_test
        self._explainer = Explainer(job, checker)
        self._failure_counts: collections.Counter[FaultKey] = collections.Counter()
        self._unexplained: collections.deque[tuple[Case, Fault]] = collections.deque()
        self._groups = groups_by_case(cases)
        self._compared_groups: set[object] = set()
        # Cases whose grids have more programs than the interpreter runs. They are stored last.
        self._too_many_programs: dict[Case, Outcome] = {}
        self.recorded = 0  # how many cases have been stored
        self.stopped = False  # by `--exitfirst`

    def _judge_next(self, worker: Worker) -> tuple[Case, Outcome] | None:
        """Judge the worker's next case. Return it with its outcome, or None if none is to run."""
        if self.stopped or (case := self._schedule.take(worker)) is None:
            return None
        try:
            return case, self._checker.judge(worker, case)
        except NodeLostError:
            self._schedule.requeue(case)
            raise

    def judge_all(self, step: Callable[[], None]) -> None:
        """Judge and record the cases, and call `step` after each."""
        self._judge_scheduled(step)
        # If a group has no other case, its smallest is tried again with a higher limit of programs.
        retried_ops: set[str] = set()
        for case in sorted(self._too_many_programs, key=self._job.plan.elements):
            is_needed = not self._groups[case] <= self._compared_groups
            if is_needed and case.op not in retried_ops and not self.stopped:
                retried_ops.add(case.op)
                self._schedule.requeue(case)
            else:
                self._store_outcome(case, self._too_many_programs[case])
        self._checker.ops_allowed_more_programs |= retried_ops
        self._judge_scheduled(lambda: None)

    @property
    def records(self) -> list[Record]:
        """Return the records of this implementation's check, those of a resumed run too."""
        wanted = (Measure.ACCURACY, self._checker.name)
        return [r for r in self._job.journal.records if (r.measure, r.impl) == wanted]

    def judge_each_config(self, progress: Progress) -> list[Case]:
        """Judge a few cases of each user's op with every autotune config, and return them."""
        plan, journal = self._job.plan, self._job.journal
        ops = plan.ops_with_config_sweep
        autotuned = (record for record in self.records if record.op in ops and record.configs)
        # A failure outside the declarations would count only as "unsupported".
        records = [r for r in autotuned if not self._checker.declaration_against(r.to_case())]
        is_quick = plan.settings.profile == "quick"
        cases = config_cases(records, lambda case: plan.specs[case.op].inputs.work(case), is_quick)
        todo = [c for c in cases if not journal.has(Measure.ACCURACY, self._checker.name, c)]
        if todo:
            self._groups |= {case: set() for case in todo}
            self._schedule = Schedule(todo, self._checker.pool.size)
            self._too_many_programs.clear()
            self.judge_all(progress(f"run each autotune config of {self._checker.name}", len(todo)))
        return todo

    def judge_invariants(self, progress: Progress) -> list[Case]:
        """Judge properties such as determinism for each op that has returned results.

        Returns the cases that were made for that.
        """
        records, candidates = self.records, collections.defaultdict(list)
        for record in sorted(records, key=lambda record: record.case_id):
            if record.status == Status.PASS and record.compared_values:
                candidates[record.op].append(record.to_case())
        invariants = InvariantCheck(self._job, self._checker, candidates, lambda *_: True, records)
        progress(f"check the invariants of {self._checker.name}", 0)
        judged = []
        for case, outcome in invariants.judged(candidates):
            self._store_outcome(case, outcome)
            judged.append(case)
        return judged

    def _judge_scheduled(self, step: Callable[[], None]) -> None:
        """Judge cases until the schedule is empty, and explain first failures on the way."""
        pool = self._checker.pool
        pending: set[Future[Any]] = set()
        explanations: set[Future[Any]] = set()
        while True:
            while self._unexplained:
                future = pool.submit(self._explainer.explain_first, *self._unexplained.popleft())
                explanations.add(future)
                pending.add(future)
            while len(pending) <= pool.size and not self.stopped and len(self._schedule):
                pending.add(pool.submit(self._judge_next))
            if not pending:
                return
            done, pending = wait(pending, return_when=FIRST_COMPLETED)
            for finished in done:
                if finished in explanations:
                    self._explainer.announce(finding := finished.result())
                    self._postpone_same_cause(finding.op, finding.kind)
                elif judged := finished.result():
                    self._handle_outcome(*judged)
                    step()

    def _handle_outcome(self, case: Case, outcome: Outcome) -> None:
        """Record an outcome. If it compared nothing, other cases of its groups move forward."""
        uncovered_groups = self._groups[case] - self._compared_groups
        if outcome.status in JUDGED and not outcome.compared_nothing:
            self._compared_groups |= uncovered_groups
        elif uncovered_groups and outcome.obstacle not in (Obstacle.NO_BACKWARD, Obstacle.BUDGET):
            for group in uncovered_groups:
                self._schedule.bring_forward(case.op, functools.partial(self._is_in, group))
        if outcome.obstacle is Obstacle.TOO_MANY_PROGRAMS and case not in self._too_many_programs:
            self._too_many_programs[case] = outcome
        else:
            self._store_outcome(case, outcome)

    def _is_in(self, group: object, case: Case) -> bool:
        return group in self._groups[case]

    def _store_outcome(self, case: Case, outcome: Outcome) -> None:
        """Record a case's outcome, and queue the first fault of each kind to be explained."""
        plan = self._job.plan
        self._job.journal.record(
            Measure.ACCURACY, self._checker.name, case, outcome, count=plan.call_counts.get(case)
        )
        self.recorded += 1
        for fault in outcome.faults:
            if not (self._is_under_test and plan.policy.gates(case, fault)):
                continue
            self._failure_counts[case.op, fault.kind] += 1
            count = self._failure_counts[case.op, fault.kind]
            if count == 1 and self._should_explain(case.id, fault.kind) and not self.stopped:
                self._unexplained.append((case, fault))
            elif count == _MANY_FAILURES:
                self._postpone_same_cause(case.op, fault.kind)
            self.stopped |= plan.settings.exitfirst
        # Only a fault that fails the command may stand for cases that are then not run.
        if plan.settings.failed and any(plan.policy.gates(case, f) for f in outcome.faults):
            self._drop_same_cause(case)

    def _drop_same_cause(self, failing: Case) -> None:
        """With `--failed`, drop the queued cases that probably fail as `failing` still does."""
        plan = self._job.plan
        inputs, shrunk = plan.specs[failing.op].inputs, plan.failed[self._checker.name].shrunk
        self._schedule.postpone(
            failing.op, lambda c: c not in shrunk and explains(inputs, failing, c), drop=True
        )

    def _postpone_same_cause(self, op: str, kind: Kind) -> None:
        """After many such failures, move the cases that resemble the first to the queue's end."""
        # An early cause is what shrinking the first failure of this op and kind has found.
        cause = self._explainer.early_causes.get((op, kind))
        if cause and self._failure_counts[op, kind] >= _MANY_FAILURES:
            inputs = self._job.plan.specs[op].inputs
            self._schedule.postpone(op, functools.partial(explains, inputs, cause.case))

    def explain_all(self, progress: Progress) -> None:
        """Replace the early findings by final ones, for all the failures in the run."""
        name = self._checker.name
        failures = [
            (record.to_case(), fault)
            for record in self.records
            for fault in record.faults
            if record.case and not fault.known and self._should_explain(record.case_id, fault.kind)
        ]
        if failures and self._is_under_test:
            keys = {(case.op, fault.kind) for case, fault in failures}
            step = progress(f"shrink the failures of {name}", len(keys))
            self._explainer.explain_all(failures, step)


def check(
    job: Job, progress: Progress, should_explain: FaultFilter = lambda case_id, kind: True
) -> None:
    """Check each implementation in turn. `should_explain` says which faults get a finding."""
    plan, journal = job.plan, job.journal
    if job.executor.on_gpu:
        # These ops skip autotuning and use their first config, since `judge_each_config` tries all.
        job.executor.one_config_ops = plan.ops_with_config_sweep
        if plan.checks_invariants and not plan.settings.ray:
            start_early(interpreted=True)  # large sizes are tried in the interpreter
    for number, implementation in enumerate(plan.implementations, 1):
        name = implementation.name
        checker = job.executor.checker(name)
        provided = job.provided_ops(checker)
        if len(provided) > _MANY_OPS:
            progress(f"choose the cases of {len(provided):,} ops", 0)
        cases = checker.inside_declarations(plan.accuracy_cases(name, provided))
        require_cases(cases)
        if (limit := job.executor.configurations) and implementation.path:
            job.executor.notes.append(
                f"Each autotuner tried at most {limit} configurations; `--profile long` tries all."
            )
        job.record_absent_ops(checker, Measure.ACCURACY)
        # This notes why each aten op that the implementation registers but has no case is left out.
        job.record_left_out(checker, {case.op for case in cases})
        todo = [case for case in cases if not journal.has(Measure.ACCURACY, name, case)]
        impl_check = _Check(job, checker, todo, should_explain)
        impl_check.judge_all(progress(f"check {name}", len(todo)))
        if not impl_check.stopped:
            todo += impl_check.judge_each_config(progress)
        if plan.checks_invariants and not impl_check.stopped:
            todo += impl_check.judge_invariants(progress)
        job.executor.notes += config_notes(impl_check.records)
        findings = [finding for finding in journal.run.header.findings if finding.impl == name]
        # A resumed run with no case left may already have its final findings, with tried scripts.
        if todo or all(finding.repro_status is None for finding in findings):
            impl_check.explain_all(progress)
        job.executor.stop_checkers()
        if impl_check.stopped:
            # The later implementations were never loaded, and are taken to have as many cases.
            of_later_ones = len(cases) * (len(plan.implementations) - number)
            journal.stopped = True
            journal.unreached = len(todo) - impl_check.recorded + of_later_ones
            return
