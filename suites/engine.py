"""The harness's engine as tests use it: a verdict or a timing for one case at a time.

The `job` is one run of the harness. Its `plan` lists the cases, its `executor` has a checker (a
pool of worker processes) for each implementation, and its `journal` stores a record for each
result. A `Sweep` times cases.
"""

import collections
import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import msgspec
import pytest

from harness.cli.findings import detail_lines, with_absolute_repro
from harness.model.case import Case
from harness.model.errors import HarnessError
from harness.model.faults import Fault, Outcome, Status
from harness.model.header import Finding
from harness.model.record import Measure, Record
from harness.model.settings import Settings
from harness.runs.executing.job import open_job
from harness.runs.explaining.explain import explain
from harness.runs.explaining.findings import same_cause
from harness.runs.planning.plan import Plan, quietly
from harness.runs.planning.schedule import each_group_first
from harness.runs.results.case_counts import count_cases
from harness.runs.stages.invariants import InvariantCheck
from harness.runs.stages.sweep import Sweep
from harness.workers.worker import Worker


@dataclass(frozen=True)
class SuiteCase:
    """The parameter of one test: a case for one implementation."""

    impl: str
    case: Case

    def __str__(self) -> str:
        return f"{self.impl}:{self.case.id}"


class SuiteOp(SuiteCase):
    """The parameter of a test of an op's invariants. Its case gives only the op's name."""

    def __str__(self) -> str:
        return f"{self.impl}:{self.case.op}"


class Engine(contextlib.ExitStack):
    """One job that all the tests of a pytest process share."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.job = self.enter_context(open_job(Plan(settings), "pytest"))
        self.started = False  # whether any test has stored a record
        self._unsubmitted: list[SuiteCase] = []  # announced, but not yet sent to a worker
        self._unjudged: set[SuiteCase] = set()  # announced, but their tests have not yet run
        self._cases_to_time: list[Case] = []
        self._pending: dict[SuiteCase, Future[Outcome]] = {}
        # By implementation, op and kind of fault: each finding, with its first fault.
        self._findings: dict[tuple[str, str, str], list[tuple[Finding, Fault]]] = (
            collections.defaultdict(list)
        )
        self._sweep: Sweep | None = None
        self._timings: dict[Case, dict[str, Record]] = {}

    def suite_cases(self, group: str) -> list[SuiteCase]:
        """Return the tests' parameters for a group, such as fixed, gradient or timed.

        A group is here one sort of test. "invariant" has one test for each op, and the others have
        one for each case. Raise HarnessError if no implementation has an op that was asked for.
        """
        plan, suite_cases = self.job.plan, list[SuiteCase]()
        for name in (impl.name for impl in plan.implementations):
            provided = self.job.executor.checker(name).provided
            # An op that is not provided may still get tests, which are skipped and say so.
            ops = [op for op in plan.specs if op in provided or plan.settings.lists_if_absent(op)]
            if group == "invariant":
                with_invariants = [op for op in ops if op in provided and plan.checks_invariants]
                suite_cases += [SuiteOp(name, Case(op, ())) for op in with_invariants]
                continue
            if group == "timed":
                cases = [c for c in plan.latency_cases(self.job.executor.on_gpu) if c.op in ops]
            else:
                cases = self._accuracy_cases(name, ops, group)
            suite_cases += [SuiteCase(name, case) for case in cases]
        if missing := self.job.executor.missing_functions():
            raise HarnessError(next(iter(missing.values())))
        return suite_cases

    def _accuracy_cases(self, name: str, ops: Sequence[str], group: str) -> list[Case]:
        """Return the cases of one group, such as "fixed", for the implementation `name`.

        Where the user has declared a case unsupported, a supported variant of it is added too,
        unless a group already has that variant.
        """
        checker = self.job.executor.checker(name)
        planned = self.job.plan.accuracy_groups(name, ops)
        group_of = {
            case: planned_group for planned_group, cases in planned.items() for case in cases
        }
        for planned_group, cases in planned.items():
            for case in checker.inside_declarations(cases):
                group_of.setdefault(case, planned_group)
        return [case for case in group_of if group_of[case] == group]

    def expect(self, judged: Sequence[SuiteCase], timed: Sequence[SuiteCase]) -> None:
        """Announce the tests to come, so that workers can judge and compile ahead of them."""
        self._unsubmitted, self._unjudged = list(judged), set(judged)
        self._cases_to_time = list(dict.fromkeys(suite_case.case for suite_case in timed))

    def judge(self, suite_case: SuiteCase) -> Record:
        """Judge a case, store its record and return it. Skip the test if the op is not provided."""
        self._unjudged.discard(suite_case)
        try:
            outcome = self._outcome(suite_case)
            self.started = True
            return self.job.journal.record(
                Measure.ACCURACY, suite_case.impl, suite_case.case, outcome
            )
        except HarnessError as error:
            pytest.exit(f"harness: {error}", 2)

    def _outcome(self, suite_case: SuiteCase) -> Outcome:
        """Return a case's outcome, submitting its implementation's other cases ahead of time."""
        checker = self.job.executor.checker(suite_case.impl)
        if suite_case.case.op not in checker.provided:
            pytest.skip(f"{Status.NOT_PROVIDED}: {suite_case.impl} has no {suite_case.case.op}")
        if suite_case not in self._pending:
            ahead = [later.case for later in self._unsubmitted if later.impl == suite_case.impl]
            self._unsubmitted = [
                later for later in self._unsubmitted if later.impl != suite_case.impl
            ]
            # A case of each dtype, layout and so on goes first, and huge ones are spread out.
            cases = each_group_first(list(dict.fromkeys([suite_case.case, *ahead])))
            for case in self.job.plan.spread(cases):
                if case.op in checker.provided:
                    future = checker.pool.submit(checker.judge, case)
                    self._pending[SuiteCase(suite_case.impl, case)] = future
        return self._pending.pop(suite_case).result()

    def require_invariants(self, suite_op: SuiteCase) -> None:
        """Judge an op's invariants, store their records, and fail the test if one is a fault.

        An invariant is tested on ordinary ("plain") cases that the implementation passes. With none
        of those, the test is skipped.
        """
        job, impl, op = self.job, suite_op.impl, suite_op.case.op
        checker = job.executor.checker(impl)
        cases = checker.inside_declarations(job.plan.accuracy_cases(impl, [op]))
        outcomes: dict[Case, Outcome] = {}

        def passes(worker: Worker, case: Case) -> bool:
            outcome = outcomes[case] = outcomes.get(case) or checker.judge_again(worker, case)
            return outcome.status is Status.PASS and not outcome.compared_nothing

        try:
            judged = list(InvariantCheck(job, checker, {op: cases}, passes).judged([op]))
        except HarnessError as error:
            pytest.exit(f"harness: {error}", 2)
        if not judged:
            pytest.skip(f"{Status.NOT_CHECKED}: {impl} passes no plain case of {op}")
        self.started = True
        # If the other tests are deselected, the plain cases are the only values that are compared.
        # This test then stores them, and answers for their faults.
        stored = {record.case_id for record in job.journal.records if record.impl == impl}
        if not any(case.id in stored for case in cases):
            judged = [*outcomes.items(), *judged]
        records = [job.journal.record(Measure.ACCURACY, impl, case, x) for case, x in judged]
        # The first of these ends the test, so an expected failure must come after any other.
        for record in (
            *(r for r in records if r.gates(job.plan.settings.fail_on)),
            *(r for r in records if r.status is Status.ERROR),
            *(r for r in records if r.failures),
        ):
            self.require_pass(SuiteCase(impl, record.to_case()), record)

    def time(self, suite_case: SuiteCase) -> Record:
        """Return the record of a case's timing, which is made once for all implementations."""
        try:
            if self._sweep is None:
                self._pending.clear()  # the sweep ends the workers that they wait for
                self._sweep = Sweep(self.job)
                # This fills the compile cache, and shows no progress bar.
                self._sweep.warm(self._cases_to_time, quietly)
            self.started = True
            if suite_case.case not in self._timings:
                timings = self._sweep.time_all([suite_case.case])
                self._timings[suite_case.case] = timings[suite_case.case]
        except HarnessError as error:
            pytest.exit(f"harness: {error}", 2)
        if suite_case.impl not in self._timings[suite_case.case]:
            pytest.skip(f"{Status.NOT_PROVIDED}: {suite_case.impl} has no {suite_case.case.op}")
        return self._timings[suite_case.case][suite_case.impl]

    @property
    def timed_ids(self) -> set[str]:
        """Return the ids of the cases that have been timed so far."""
        return {case.id for case in self._timings}

    def require_pass(self, suite_case: SuiteCase, record: Record) -> None:
        """Fail, xfail or skip the test, unless the case passed.

        It fails on a fault that gates, or on an error of the harness. Any other fault is an
        expected failure, and a case with no verdict is skipped.
        """
        case, policy = suite_case.case, self.job.plan.policy
        if gating := [f for f in record.faults if policy.gates(case, f)]:
            lines = [f"{fault.kind}: {fault}" for fault in gating]
            if record.measure == Measure.ACCURACY:
                lines += ["", "The smallest input that shows it:"]
                lines += [line for fault in gating for line in self._explain(suite_case, fault)]
            pytest.fail("\n".join(lines), pytrace=False)
        if record.status == Status.ERROR:
            pytest.fail(f"the harness failed on this case: {record.reason}", pytrace=False)
        if record.status in (Status.FAULT, Status.KNOWN_FAILURE):
            pytest.xfail(record.reason or f"{record.faults[0].kind} is outside --fail-on")
        if record.status != Status.PASS:
            pytest.skip(f"{record.status}: {record.reason}")

    def _explain(self, suite_case: SuiteCase, fault: Fault) -> list[str]:
        """Return the lines of the fault's finding. Tests that fail for one cause share it."""
        case, op_inputs = suite_case.case, self.job.plan.specs[suite_case.case.op].inputs
        known = self._findings[suite_case.impl, case.op, fault.kind]
        for finding, first_fault in known:
            if same_cause(op_inputs, Case.from_json(finding.case), first_fault, case, fault):
                break
        else:
            (finding,) = explain(
                self.job, self.job.executor.checker(suite_case.impl), [(case, fault)]
            )
            known.append((finding, fault))
        return list(detail_lines(with_absolute_repro(finding, self.job.journal.run.folder)))

    def process_summary(self) -> dict[str, Any]:
        """Return what the closing lines need, in a form that xdist can send between processes.

        That is the run's folder, the counts of the cases that were and were not compared, and the
        known failures that now pass.
        """
        plan, journal = self.job.plan, self.job.journal
        case_counts = count_cases(journal.records, plan.elements, len(self._unjudged))
        return {
            "folder": str(journal.run.folder),
            "case_counts": msgspec.to_builtins(case_counts),
            "now_passing": list(map(str, plan.policy.now_passing(journal.records))),
        }
