"""The harness's engine as tests use it: a verdict or a timing for one case at a time."""

import collections
import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import pytest

from harness.cli.findings import described, finding_lines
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
from harness.runs.results.reach import reach_of
from harness.runs.stages.sweep import Sweep


@dataclass(frozen=True)
class Trial:
    impl: str
    case: Case

    def __str__(self) -> str:
        return f"{self.impl}:{self.case.id}"


class Engine(contextlib.ExitStack):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.job, self.started = self.enter_context(open_job(Plan(settings), "pytest")), False
        self._expected: list[Trial] = []
        self._timed: list[Case] = []
        self._pending: dict[Trial, Future[Outcome]] = {}
        self._findings: dict[tuple[str, str, str], list[tuple[Finding, Fault]]] = (
            collections.defaultdict(list)
        )
        self._sweep: Sweep | None = None
        self._timings: dict[Case, dict[str, Record]] = {}

    def trials(self, group: str) -> list[Trial]:
        plan, trials = self.job.plan, []
        for name in (each.name for each in plan.implementations):
            provided = self.job.executor.checker(name).provided
            ops = [op for op in plan.specs if op in provided or plan.settings.lists_if_absent(op)]
            if group == "timed":
                cases = [c for c in plan.latency_cases(self.job.executor.on_gpu) if c.op in ops]
            else:
                cases = self._accuracy_cases(name, ops, group)
            trials += [Trial(name, case) for case in cases]
        for advice in self.job.executor.missing_functions().values():
            raise HarnessError(advice)
        return trials

    def _accuracy_cases(self, name: str, ops: Sequence[str], group: str) -> list[Case]:
        """A case inside the declared inputs is in the first group that needs it."""
        checker, groups = self.job.executor.checker(name), dict[Case, str]()
        planned = self.job.plan.accuracy_groups(name, ops)
        for with_twins in (list, checker.with_twins):
            for each, cases in planned.items():
                groups |= {case: each for case in with_twins(cases) if case not in groups}
        return [case for case, each in groups.items() if each == group]

    def expect(self, judged: Sequence[Trial], timed: Sequence[Trial]) -> None:
        """Tell of the tests to come, so that workers can judge and compile ahead of them."""
        self._expected, self._timed = list(judged), list(dict.fromkeys(t.case for t in timed))

    def judge(self, trial: Trial) -> Record:
        try:
            outcome = self._outcome(trial)
            self.started = True
            return self.job.journal.record(Measure.ACCURACY, trial.impl, trial.case, outcome)
        except HarnessError as error:
            pytest.exit(f"harness: {error}", 2)

    def _outcome(self, trial: Trial) -> Outcome:
        checker = self.job.executor.checker(trial.impl)
        if trial.case.op not in checker.provided:
            pytest.skip(f"{Status.NOT_PROVIDED}: {trial.impl} has no {trial.case.op}")
        if trial not in self._pending:
            ahead = [each.case for each in self._expected if each.impl == trial.impl]
            self._expected = [each for each in self._expected if each.impl != trial.impl]
            for case in self.job.plan.spread(
                each_group_first([*dict.fromkeys([trial.case, *ahead])])
            ):
                if case.op in checker.provided:
                    self._pending[Trial(trial.impl, case)] = checker.pool.submit(
                        checker.judge, case
                    )
        return self._pending.pop(trial).result()

    def time(self, trial: Trial) -> Record:
        try:
            if self._sweep is None:
                self._pending.clear()  # the sweep ends the workers that they wait for
                self._sweep = Sweep(self.job)
                self._sweep.warm(self._timed, quietly)
            self.started = True
            if trial.case not in self._timings:
                self._timings[trial.case] = self._sweep.time_all([trial.case])[trial.case]
        except HarnessError as error:
            pytest.exit(f"harness: {error}", 2)
        if trial.impl not in self._timings[trial.case]:
            pytest.skip(f"{Status.NOT_PROVIDED}: {trial.impl} has no {trial.case.op}")
        return self._timings[trial.case][trial.impl]

    def require_pass(self, trial: Trial, record: Record) -> None:
        """Fail, xfail or skip the test, unless the case passed."""
        case, policy = trial.case, self.job.plan.policy
        if gating := [f for f in record.faults if policy.gates(case.op, case.dtype, f.kind)]:
            lines = [f"{fault.kind}: {fault}" for fault in gating]
            if record.measure == Measure.ACCURACY:
                lines += ["", "The smallest input that shows it:"]
                lines += [line for fault in gating for line in self._explain(trial, fault)]
            pytest.fail("\n".join(lines), pytrace=False)
        if record.status == Status.ERROR:
            pytest.fail(f"the harness failed on this case: {record.reason}", pytrace=False)
        if record.status in (Status.FAULT, Status.KNOWN_FAILURE):
            pytest.xfail(record.reason or f"{record.faults[0].kind} is outside --fail-on")
        if record.status != Status.PASS:
            pytest.skip(f"{record.status}: {record.reason}")

    def _explain(self, trial: Trial, fault: Fault) -> list[str]:
        case, calls = trial.case, self.job.plan.specs[trial.case.op].inputs
        known = self._findings[trial.impl, case.op, fault.kind]
        same = (
            f for f, first in known if same_cause(calls, Case.from_json(f.case), first, case, fault)
        )
        if (finding := next(same, None)) is None:
            (finding,) = explain(self.job, self.job.executor.checker(trial.impl), [(case, fault)])
            known.append((finding, fault))
        return finding_lines(described(finding, self.job.journal.run))[1:]

    def account(self) -> dict[str, Any]:
        """Return what the closing lines need, in a form that xdist can send between processes."""
        return {
            "folder": str(self.job.journal.run.folder),
            "reach": reach_of(self.job.journal.seen, self.job.plan.elements),
            "now_passing": list(
                map(str, self.job.plan.policy.now_passing(self.job.journal.records))
            ),
        }
