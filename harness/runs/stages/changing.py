"""Timing each op on changing shapes, in a process that has made no call."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from ...model.case import ATEN, Case
from ...service.requests import TimeChanging
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.job import Job
from ..planning.plan import Progress


def time_changing(
    job: Job, ops: Mapping[str, Sequence[str]], cases: Sequence[Case], progress: Progress
) -> dict[tuple[str, Case], dict[str, Any]]:
    """The figures of each implementation's `ops`, under the first of that op's `cases`."""
    plan, figures = job.plan, {}
    if not job.executor.on_gpu or plan.settings.own_cases or plan.only_again:
        return {}
    firsts = {case.op: case for case in reversed(cases) if not case.op.startswith(ATEN)}
    for name in (each.name for each in plan.implementations if each.path):

        def ask(worker: Worker, first: Case, name: str = name) -> dict[str, Any]:
            start = next(plan.specs[first.op].timed_cases(0, True)).replace(dtype=first.dtype)
            worker.restart()
            with contextlib.suppress(WorkerLostError):
                return worker.ask(TimeChanging(name, start), plan.settings.timeout)
            return {}

        todo = [firsts[op] for op in ops[name] if op in firsts]
        step = progress(f"time {name} on changing shapes", 2 * len(todo))
        # The first pass fills the compile cache, and the second has the card to itself.
        for timing in (False, True) if todo else ():
            with job.executor.pool([name], min(job.executor.jobs, len(todo)), timing) as pool:
                for first, own in pool.each(ask, todo):
                    figures[name, first] = own
                    step()
    return figures
