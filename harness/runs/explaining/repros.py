"""Running each repro script once, so that the user is told if it does not show the fault.

A repro script reproduces one *finding*, the report of a bug. It exits with 1 if the fault shows.
"""

import contextlib
import io
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from ...model.header import Finding
from ...service.requests import RunScript, Script, WriteRepro
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..executing.checker import Checker
from ..executing.job import Job

# By implementation, the running checker whose workers `harness.replay` uses in place of its own.
LENT_CHECKERS: dict[str, Checker] = {}


def ask_for_script(worker: Worker, request: WriteRepro) -> Script:
    """Have a worker write a finding's script, and return it.

    The worker may run drafts of the script. If it crashes or hangs in doing so, it is asked again
    for a script that calls the kernel through the harness.
    """
    try:
        script: Script = worker.ask(request, request.timeout_s)
    except WorkerLostError:
        return worker.ask(replace(request, needs_harness=True))
    if script.lost_device:  # running a draft has left the GPU unusable in that process
        worker.restart()
    return script


def try_scripts(
    job: Job, written: Sequence[tuple[Finding, Script]], checker: Checker | None
) -> list[Finding]:
    """Return the findings, each with the exit status of its script.

    No script gets a new Python, which would spend seconds importing torch. If `checker` is given,
    the scripts that use the harness run on its workers, which have the implementation loaded, and a
    script that has shown its fault while being written is not run again.
    """
    # With `--ray` no script is run, and the findings are returned as they are.
    if job.plan.settings.ray or not written:  # this machine may not have the device
        return [finding for finding, _ in written]

    def path_of(finding: Finding) -> str:
        return str(job.journal.run.folder / finding.repro)

    with_harness = [path_of(finding) for finding, script in written if script.needs_harness]
    already_failed = {
        path_of(finding): 1 for finding, s in written if s.has_shown_fault and checker
    }
    standalone = [path_of(finding) for finding, script in written if not script.needs_harness]
    standalone = [path for path in standalone if path not in already_failed]
    if checker:
        LENT_CHECKERS[checker.name] = checker
    try:
        statuses = already_failed | _run_here(with_harness, job.executor.jobs)
    finally:
        LENT_CHECKERS.clear()
    if standalone:
        size = min(job.executor.jobs, len(standalone))
        with job.executor.pool([], size, server="harness.service.scripts:ScriptRunner") as pool:
            statuses.update(pool.each(_run_in_worker, standalone))
    return [replace(finding, repro_status=statuses[path_of(finding)]) for finding, _ in written]


def _run_in_worker(worker: Worker, path: str) -> int:
    """Run a script in the worker, and return its exit status, or 2 if the worker is lost."""
    try:
        return worker.ask(RunScript(path))
    except WorkerLostError:
        return 2
    finally:
        worker.restart()  # the script may have imported the implementation, or started the device


def _run_here(paths: Sequence[str], jobs: int) -> dict[str, int]:
    """Run the scripts in this process, and return each one's exit status by its path.

    That is safe, because these scripts call kernels only in a worker.
    """

    def status_of(path: str) -> int:
        try:
            with open(path, "rb") as script:
                exec(
                    compile(script.read(), path, "exec"), {"__name__": "__main__", "__file__": path}
                )
        except SystemExit as ended:
            return int(ended.code or 0)
        return 0

    original_path, silence = list(sys.path), io.StringIO()
    threads = ThreadPoolExecutor(jobs)
    try:
        with contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
            return dict(zip(paths, threads.map(status_of, paths), strict=True))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        sys.path[:] = original_path
