"""The check: each implementation's cases are judged, and its failures explained."""

from collections.abc import Callable

from ..model.case import Case
from ..model.faults import FAULT
from ..model.record import ACCURACY
from .explain import explain
from .job import Job, Progress
from .plan import require_cases

Wanted = Callable[[str, str], bool]


def check(job: Job, progress: Progress, explains: Wanted = lambda case_id, kind: True) -> None:
    """`explains` says which faults get a finding."""
    plan, journal = job.plan, job.journal
    for name in (each.name for each in plan.implementations):
        checker = job.executor.checker(name)
        require_cases(
            wanted := plan.accuracy_cases(name, [op for op in plan.specs if op in checker.provided])
        )
        job.provided(checker, ACCURACY)
        todo = [case for case in wanted if not journal.has(ACCURACY, name, case)]
        step = progress(f"check {name}", len(todo))
        for case, outcome in checker.pool.each(checker.judge, todo):
            journal.record(ACCURACY, name, case, outcome)
            step()
        failures = [
            (Case.from_json(record.case), fault)
            for record in journal.records
            if record.case
            and (record.measure, record.impl, record.status) == (ACCURACY, name, FAULT)
            for fault in record.faults
            if explains(record.case_id, fault.kind)
        ]
        explained = any(finding.impl == name for finding in journal.run.header.findings)
        if failures and name in plan.subjects and not explained:
            step = progress(f"shrink the failures of {name}", 1)
            explain(job, checker, failures)
            step()
        job.executor.stop_checkers()
