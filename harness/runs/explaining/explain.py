"""From failing cases to findings: for each cause, a shrunk case, line and script."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from ...inputs.shrinker import needs
from ...model.case import ATEN, Case
from ...model.errors import HarnessError
from ...model.faults import Fault, Kind, Outcome, Status
from ...model.header import Finding
from ...project.implementations import ROOT
from ...service.requests import Script, WriteRepro
from ...store.folder import writing_to
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.call_log import calls_needed
from ..executing.checker import Checker
from ..executing.job import Job
from ..planning import found
from ..planning.schedule import are_many
from .findings import Cause, find_causes
from .locating import located
from .merging import merged
from .repros import tried

Key = tuple[str, str]  # an op, and a kind of fault
# Seconds of shrinking for one key: while the check goes on, after it, in the quick profile, and
# among many ops.
_EARLY_S, _GROUP_S, _QUICK_S, _BRIEF_S = 4.0, 45.0, 10.0, 1.5


class Explainer:
    def __init__(self, job: Job, checker: Checker) -> None:
        self._job, self._checker = job, checker
        # Among many ops, no finding may cost a new process.
        self._brief = are_many(len({*checker.provided} & {*job.plan.specs}), checker.pool.size)
        self.early: dict[Key, Cause] = {}
        self._outcomes: dict[Case, Outcome] = {}
        self._written: dict[tuple[Case, str], tuple[Finding, Script]] = {}
        last = job.plan.failed.get(checker.name)
        self._shrunk_before = last.shrunk if last else {}

    def _causes(
        self, worker: Worker, key: Key, failures: dict[Case, Fault], seconds: float
    ) -> list[Cause]:
        (op, kind), plan = key, self._job.plan

        def judge(case: Case) -> Outcome:
            if plan.policy.known_as(op, case.dtype, kind):
                return Outcome(Status.NOT_CHECKED)
            if case not in self._outcomes:
                self._outcomes[case] = self._checker.judge_again(worker, case, kind == Kind.HANG)
            return self._outcomes[case]

        again = any(case in self._shrunk_before for case in failures)
        return find_causes(plan.all_specs[op].inputs, failures, judge, 0 if again else seconds)

    def first(self, worker: Worker, case: Case, fault: Fault) -> Finding:
        """For the first failure of its kind, while other cases are still to come."""
        key, calls = (case.op, fault.kind), self._job.plan.all_specs[case.op].inputs
        if self._brief:
            return Cause(case, fault, needs(calls, case), [case]).finding(
                self._checker.name, calls, ""
            )
        (self.early[key],) = self._causes(
            worker, key, {case: fault}, 0 if fault.kind == Kind.HANG else _EARLY_S
        )
        return self._finding(worker, self.early[key])[0]

    def announce(self, finding: Finding) -> None:
        if not self._brief:  # each rewrites the run's header
            self._job.journal.add_findings([finding])
        self._job.announce(finding)

    def all(
        self, failures: Iterable[tuple[Case, Fault]], step: Callable[[], None], beside: bool = False
    ) -> list[Finding]:
        """They take the place of the implementation's findings so far, unless `beside`."""
        job, plan = self._job, self._job.plan
        groups: dict[Key, dict[Case, Fault]] = collections.defaultdict(dict)
        for case, fault in failures:
            if not plan.policy.known_as(case.op, case.dtype, fault.kind):
                groups[case.op, fault.kind][case] = fault
        explained = {}
        explain_group = functools.partial(self._findings, groups)
        try:
            for key, own in self._checker.pool.each(explain_group, groups):
                explained[key] = own
                step()
        except KeyboardInterrupt:  # a library's findings take minutes
            job.journal.add_findings([own[0][0] for own in explained.values() if own])
            raise
        places = {op: at for at, op in enumerate(plan.all_specs)}
        written = [
            each
            for key in sorted(groups, key=lambda k: (places[k[0]], k[1]))
            for each in explained[key]
        ]
        scripts = {finding.repro: script for finding, script in written}
        distinct = merged([finding for finding, _ in written], plan.all_specs)
        warm = self._checker if self._brief or plan.settings.failed else None
        findings = tried(job, [(finding, scripts[finding.repro]) for finding in distinct], warm)
        job.journal.add_findings(findings, "" if beside else self._checker.name)
        for unused in {f.repro for f, _ in self._written.values()} - {f.repro for f in findings}:
            (job.journal.run.folder / unused).unlink(missing_ok=True)
        found.remember(
            plan.settings, self._checker.name, (Case.from_json(f.case) for f in findings)
        )
        return findings

    def _findings(
        self, groups: dict[Key, dict[Case, Fault]], worker: Worker, key: Key
    ) -> list[tuple[Finding, Script]]:
        early, failures = self.early.get(key), groups[key]
        is_quick = self._job.plan.settings.profile == "quick"
        seconds = _BRIEF_S if self._brief else _QUICK_S if is_quick else _GROUP_S
        causes = self._causes(
            worker, key, {**({early.case: early.fault} if early else {}), **failures}, seconds
        )
        for cause in causes:
            cause.cases = [case for case in cause.cases if case in failures]
        causes = [cause for cause in causes if cause.cases]
        for cause in causes:
            # Each hang has had a new process.
            if not (self._brief or key[1] == Kind.HANG or cause.case in self._shrunk_before):
                self._try_afresh(worker, cause)
        return [self._finding(worker, cause) for cause in causes]

    def _try_afresh(self, worker: Worker, cause: Cause) -> None:
        """A repro script starts a new process, where the fault may take earlier calls to show."""
        checker = self._checker

        def tries_after(calls: Iterable[Case]) -> Iterator[bool]:
            worker.restart()
            checker.log.forget(worker)
            for call in calls:
                checker.judge_again(worker, call)
            while True:
                yield bool(checker.judge_again(worker, cause.case).showing(cause.fault.kind))

        cause.after = calls_needed(cause.case, checker.log.before(cause.case), tries_after)

    def _finding(self, worker: Worker, cause: Cause) -> tuple[Finding, Script]:
        job, checker, case = self._job, self._checker, cause.case
        before = self._written.get(key := (case, cause.fault.kind))
        stem = f"{case.op.replace(ATEN, 'aten.')}-{cause.fault.kind}"
        name = before[0].repro if before else job.journal.new_repro_name(stem)
        finding = cause.finding(checker.name, job.plan.all_specs[case.op].inputs, name)
        where, note = (
            (before[0].where, before[0].where_note)
            if before
            else located(job, checker, worker, cause)
        )
        finding, path = (
            replace(finding, where=where, where_note=note),
            job.journal.run.folder / name,
        )
        if before and (before[0].actual, before[0].suggests) == (finding.actual, finding.suggests):
            return finding, before[1]
        places = (checker.implementation, job.plan.spec_files, str(ROOT), str(Path.cwd()))
        tolerance, timeout_s = checker.tolerance(case), job.plan.settings.timeout
        try:
            script = worker.ask(
                WriteRepro(finding, tolerance, timeout_s, *places, tuple(cause.after or ()))
            )
        except WorkerLostError as lost:
            raise HarnessError(f"cannot write {path}: {lost}") from lost
        with writing_to(path):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(script.text)
        self._written[key] = finding, script
        return finding, script


def explain(job: Job, checker: Checker, failures: Iterable[tuple[Case, Fault]]) -> list[Finding]:
    """Beside the findings so far."""
    return Explainer(job, checker).all(failures, lambda: None, beside=True)


def note_unexplained(job: Job) -> None:
    """In a run that is cut short, each kind of failure has a finding, shrunk or not."""
    early = {(f.impl, f.op, f.kind): f for f in job.journal.run.header.findings}
    done = {found.impl for found in early.values() if found.repro_status is not None}
    groups = collections.defaultdict(list)
    for record in job.journal.records:
        if record.case and record.impl in job.plan.subjects and record.impl not in done:
            for fault in (fault for fault in record.faults if not fault.known):
                failure = Case.from_json(record.case), fault
                groups[record.impl, record.op, fault.kind].append(failure)
    findings = collections.defaultdict(list)
    for (impl, op, kind), failures in groups.items():
        calls = job.plan.all_specs[op].inputs
        case, fault = min(failures, key=lambda failure: calls.work(failure[0]))
        unshrunk = Cause(case, fault, [], [case for case, _ in failures]).finding(impl, calls, "")
        own = early.get((impl, op, kind), unshrunk)
        findings[impl].append(replace(own, cases=unshrunk.cases, dtypes=unshrunk.dtypes))
    for impl, own_findings in findings.items():
        job.journal.add_findings(own_findings, impl)
