"""Timing each op on changing shapes, that is, with a new shape in each call.

Each op is timed in a process that has made no call, so that loading its kernels counts too.
"""

import contextlib
import functools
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
    """Return the timings on changing shapes, by implementation and by the first case of each op.

    `ops` lists the ops that each implementation has. Each timing holds fields of a `Record`.
    Nothing is timed without a GPU, if the user chose the cases, or in a step of a bisection. Aten's
    operators are left out, and so is an implementation with no source file.
    """
    plan = job.plan
    if not job.executor.on_gpu or plan.settings.has_users_cases or plan.only_reruns:
        return {}

    def ask(name: str, worker: Worker, first_case: Case) -> dict[str, Any]:
        # The shapes change from that of the op's first small timed case.
        start = plan.specs[first_case.op].timed_cases(0, True)[0].replace(dtype=first_case.dtype)
        worker.restart()
        with contextlib.suppress(WorkerLostError):
            return worker.ask(TimeChanging(name, start), plan.settings.timeout)
        return {}

    first_cases = {case.op: case for case in reversed(cases) if not case.op.startswith(ATEN)}
    timings = {}
    for name in (impl.name for impl in plan.implementations if impl.path):
        todo = [first_cases[op] for op in ops[name] if op in first_cases]
        step = progress(f"time {name} on changing shapes", 2 * len(todo))
        if not todo:
            continue
        # The first pass fills the compile cache, and the second has the GPU to itself.
        for is_timed_pass in (False, True):
            with job.executor.pool(
                [name], min(job.executor.jobs, len(todo)), is_timed_pass
            ) as pool:
                for first_case, measured in pool.each(functools.partial(ask, name), todo):
                    timings[name, first_case] = measured
                    step()
    return timings
