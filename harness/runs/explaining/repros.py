"""Running each repro script once, before it is offered."""

import contextlib
import io
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from ...model.header import Finding
from ...service.requests import RunScript, Script
from ...workers.pool import Pool
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.checker import Checker
from ..executing.job import Job

LENT_POOLS: dict[str, Pool] = {}  # by implementation


def tried(
    job: Job, written: Sequence[tuple[Finding, Script]], warm: Checker | None
) -> list[Finding]:
    """No script starts a Python of its own here, which would spend seconds importing torch.

    With `warm`, those that use the harness do not import the implementation again either.
    """
    if job.plan.settings.ray or not written:  # this machine may not have the device
        return [finding for finding, _ in written]
    paths = [str(job.journal.run.folder / finding.repro) for finding, _ in written]
    guarded = [path for path, (_, s) in zip(paths, written, strict=True) if s.needs_harness]
    LENT_POOLS.update({warm.name: warm.pool} if warm else {})
    try:
        statuses = _in_this_process(guarded, job.executor.jobs)
    finally:
        LENT_POOLS.clear()
    if alone := [path for path in paths if path not in guarded]:
        size = min(job.executor.jobs, len(alone))
        with job.executor.pool([], size, server="harness.service.scripts:ScriptRunner") as pool:
            statuses.update(pool.each(_in_a_worker, alone))
    return [replace(f, repro_status=statuses[p]) for p, (f, _) in zip(paths, written, strict=True)]


def _in_a_worker(worker: Worker, path: str) -> int:
    try:
        return worker.ask(RunScript(path))
    except WorkerLostError:
        return 2


def _in_this_process(paths: Sequence[str], jobs: int) -> dict[str, int]:
    """Such a script runs the user's code in a worker."""

    def status_of(path: str) -> int:
        try:
            with open(path, "rb") as script:
                exec(compile(script.read(), path, "exec"), {"__name__": "__main__"})
        except SystemExit as ended:
            return int(ended.code or 0)
        return 0

    search, silence = list(sys.path), io.StringIO()
    threads = ThreadPoolExecutor(jobs)
    try:
        with contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
            return dict(zip(paths, threads.map(status_of, paths), strict=True))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        sys.path[:] = search
