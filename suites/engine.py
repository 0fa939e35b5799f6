"""The harness's engine as tests use it: a verdict or a timing for one case at a time."""

import collections
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import pytest

from harness.cli.summary import finding_lines
from harness.config import Settings
from harness.errors import HarnessError
from harness.model.case import Case
from harness.model.faults import ERROR, FAULT, KNOWN, NOT_PROVIDED, PASS, Fault, Outcome
from harness.model.record import ACCURACY, Record
from harness.runner import selection
from harness.runner.findings import same_cause
from harness.runner.sweep import Sweep
from harness.session import Session


@dataclass(frozen=True)
class Trial:
    impl: str
    case: Case
    gradient: bool = False

    def __str__(self) -> str:
        return f"{self.impl}:{self.case.id}"


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.session, self.started = Session(settings, "pytest"), False
        self._expected: list[Trial] = []
        self._timed: list[Case] = []
        self._pending: dict[Trial, Future[Outcome]] = {}
        self._findings: dict[tuple[str, str, str], list[Any]] = collections.defaultdict(list)
        self._sweep: Sweep | None = None
        self._timings: dict[Case, dict[str, Record]] = {}

    def trials(self, group: str) -> list[Trial]:
        session, settings, cases = self.session, self.session.settings, []
        for spec in session.specs.values():
            if group == "timed":
                cases += selection.latency_cases(settings, spec, session.on_card)
            elif group == "gradient":
                cases += selection.gradient_cases(settings, spec)
            elif settings.own_cases:
                cases += selection.accuracy_cases(settings, spec) if group == "fixed" else []
            elif group == "fixed":
                cases += selection.fixed_cases(settings, spec)
            else:
                fixed = set(selection.fixed_cases(settings, spec))
                cases += [c for c in selection.generated_cases(settings, spec) if c not in fixed]
        names = [each.name for each in session.implementations]
        return [Trial(name, case, group == "gradient") for name in names for case in cases]

    def expect(self, judged: Sequence[Trial], timed: Sequence[Trial]) -> None:
        """Tell of the tests to come, so that workers can judge and compile ahead of them."""
        self._expected, self._timed = list(judged), list(dict.fromkeys(t.case for t in timed))

    def judge(self, trial: Trial) -> Record:
        try:
            outcome = self._outcome(trial)
            self.started = True
            return self.session.record(ACCURACY, trial.impl, trial.case, outcome)
        except HarnessError as error:
            pytest.exit(f"harness: {error}", 2)

    def judge_gradient(self, trial: Trial) -> Record:
        """Not stored: a run holds the verdicts on the ops themselves."""
        try:
            outcome = self._outcome(trial)
        except HarnessError as error:
            pytest.exit(f"harness: {error}", 2)
        return Record.of("gradient", trial.impl, trial.case, self.session.evidence, outcome)

    def _outcome(self, trial: Trial) -> Outcome:
        checker = self.session.checker(trial.impl)
        if trial.case.op not in checker.provided:
            pytest.skip(f"{NOT_PROVIDED}: {trial.impl} has no {trial.case.op}")
        if trial not in self._pending:
            alike = (trial.impl, trial.gradient)
            ahead = [t.case for t in self._expected if (t.impl, t.gradient) == alike]
            self._expected = [t for t in self._expected if (t.impl, t.gradient) != alike]
            judge = checker.judge_gradient if trial.gradient else checker.judge
            for case in selection.spread(list(dict.fromkeys([trial.case, *ahead]))):
                if case.op in checker.provided:
                    self._pending[replace(trial, case=case)] = checker.pool.submit(judge, case)
        return self._pending.pop(trial).result()

    def time(self, trial: Trial) -> Record:
        try:
            if self._sweep is None:
                self._pending.clear()  # the sweep ends the workers that they wait for
                self._sweep = Sweep(self.session)
                self._sweep.warm(self._timed, lambda title, steps: lambda: None)
            self.started = True
            if trial.case not in self._timings:
                self._timings[trial.case] = self._sweep.time_all([trial.case])[trial.case]
        except HarnessError as error:
            pytest.exit(f"harness: {error}", 2)
        if trial.impl not in self._timings[trial.case]:
            pytest.skip(f"{NOT_PROVIDED}: {trial.impl} has no {trial.case.op}")
        return self._timings[trial.case][trial.impl]

    def require_pass(self, trial: Trial, record: Record) -> None:
        """Fail, xfail or skip the test, unless the case passed."""
        case = trial.case
        gating = [
            f for f in record.faults if self.session.policy.gates(case.op, case.dtype, f.kind)
        ]
        if gating:
            lines = [f"{fault.kind}: {fault}" for fault in gating]
            if record.measure == ACCURACY:
                lines += ["", "The smallest input that shows it:"]
                lines += [line for fault in gating for line in self._explain(trial, fault)]
            pytest.fail("\n".join(lines), pytrace=False)
        if record.status == ERROR:
            pytest.fail(f"the harness failed on this case: {record.reason}", pytrace=False)
        if record.status in (FAULT, KNOWN):
            pytest.xfail(record.reason or f"{record.faults[0].kind} is outside --fail-on")
        if record.status != PASS:
            pytest.skip(f"{record.status}: {record.reason}")

    def _explain(self, trial: Trial, fault: Fault) -> list[str]:
        case, spec = trial.case, self.session.all_specs[trial.case.op]
        known = self._findings[trial.impl, case.op, fault.kind]
        for found in known:
            shrunk, its_fault = Case.from_json(found["case"]), Fault(fault.kind, found["came"])
            if same_cause(spec, shrunk, its_fault, case, fault):
                break
        else:
            (found,) = self.session.checker(trial.impl).findings([(case, Outcome(FAULT, (fault,)))])
            known.append(found)
        repro = self.session.writer.run.folder / found["repro"]
        return finding_lines({**found, "repro": repro})[1:]
