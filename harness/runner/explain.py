"""From failing cases to findings: group them by cause, shrink each, and write its repro script."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import HarnessError
from ..implementations import ROOT
from ..model.case import Case
from ..model.faults import NOT_CHECKED, Fault, Outcome
from ..model.header import Finding
from ..service.requests import Script, WriteRepro
from ..store import writing_to
from ..workers.worker import Worker, WorkerLostError
from . import found
from .checker import Checker
from .findings import Cause, find_causes
from .history import calls_needed
from .job import Job
from .repros import tried


def explain(job: Job, checker: Checker, failures: Iterable[tuple[Case, Fault]]) -> list[Finding]:
    plan = job.plan
    groups: dict[tuple[str, str], dict[Case, Fault]] = collections.defaultdict(dict)
    for case, fault in failures:
        if not plan.policy.known_as(case.op, case.dtype, fault.kind):
            groups[case.op, fault.kind][case] = fault

    def findings_of(worker: Worker, key: tuple[str, str]) -> list[tuple[Finding, Script]]:
        op, kind = key

        def judge(case: Case) -> Outcome:
            if plan.policy.known_as(op, case.dtype, kind):
                return Outcome(NOT_CHECKED)
            return checker.judge_again(worker, case, impatient=kind == "hang")

        causes = find_causes(plan.all_specs[op].calls, groups[key], judge)
        for cause in causes if kind != "hang" else ():  # each of those has had a new process
            _try_afresh(checker, worker, cause)
        return [_with_repro(job, checker, worker, cause) for cause in causes]

    explained = dict(checker.pool.each(findings_of, groups))
    order = sorted(groups, key=lambda key: (list(plan.all_specs).index(key[0]), key[1]))
    findings = tried(job, [each for key in order for each in explained[key]])
    job.journal.add_findings(findings)
    found.remember(plan.settings, checker.name, (Case.from_json(f.case) for f in findings))
    return findings


def _try_afresh(checker: Checker, worker: Worker, cause: Cause) -> None:
    """A repro script starts a new process, where the fault may take earlier calls to show."""

    def tries_after(calls: Iterable[Case]) -> Iterator[bool]:
        worker.restart()
        checker.log.forget(worker)
        for call in calls:
            checker.judge_again(worker, call)
        while True:
            yield bool(checker.judge_again(worker, cause.case).showing(cause.fault.kind))

    cause.after = calls_needed(cause.case, checker.log.before(cause.case), tries_after)


def _with_repro(job: Job, checker: Checker, worker: Worker, cause: Cause) -> tuple[Finding, Script]:
    plan, case = job.plan, cause.case
    name = job.journal.new_repro_name(f"{case.op}-{cause.fault.kind}")
    finding = cause.finding(checker.name, plan.all_specs[case.op].calls, name)
    places = (checker.implementation, plan.spec_files, str(ROOT), str(Path.cwd()))
    path = job.journal.run.folder / name
    try:
        script = worker.ask(
            WriteRepro(
                finding,
                checker.tolerance(case),
                plan.settings.timeout,
                *places,
                tuple(cause.after or ()),
            )
        )
    except WorkerLostError as lost:
        raise HarnessError(f"cannot write {path}: {lost}") from lost
    with writing_to(path):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(script.text)
    return finding, script
