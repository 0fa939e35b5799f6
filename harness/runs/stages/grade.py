"""Grading solutions on warm workers: `harness.Grader`, which `harness grade` uses too.

A *problem* is a task in a file or a folder: a PyTorch reference and the inputs to call it with. A
*solution* is code, often generated, that is to compute the same with its own kernels. Its *grade*
is a verdict and, if it is correct, its speedup.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import as_completed
from pathlib import Path
from typing import Any

from ...devices.vendors.adapters import adapter_for
from ...model.errors import HarnessError
from ...model.faults import PRECISIONS
from ...model.grade import Grade, Rules, SolutionSource, Verdict
from ...model.settings import Settings
from ...project.config import one_of
from ...project.pairing import Pair
from ...project.problem_files import problem_files, read_problem
from ...project.solution_files import prepared, read_solution
from ...service.grading.server import Graded, GradeRequest, LocateRequest
from ...service.requests import Environment
from ...workers.fleet.machine import Site, ThisMachine
from ...workers.pool import Pool
from ...workers.setup import Setup
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker

SERVICE = "harness.service.grading.server"
PathLike = str | os.PathLike[str]
# The GPU memory for one worker: the contexts of its two processes, and their tensors.
_GPU_BYTES_PER_JOB = 5 * 10**9
# The timeout of a request; with its waits for other workers, a solution may take 20 times this.
_PATIENCE_S = 180.0


class Grader(contextlib.ExitStack):
    """Grades solutions. Its workers stay warm, and keep each problem's expected results.

    Its methods may be called from several threads. Leaving its `with` block ends the workers.

    Example:
        with harness.Grader() as grader:
            grade = grader.grade("problems/softmax", source=generated_code)
            reward = grade.speedup if grade.verdict == "correct" else 0.0

    Parameters:
        min_share: The share of the work, from 0 to 1, that a solution's own kernels must do.
        allow: The lower precisions that a solution may compute in: "tf32", "half_accumulator".
        timeout: The seconds that one call may take, not counting compiles.
        memory: The gigabytes of host memory that a solution may use.
        untimed: Whether to give verdicts but no speedups, so that no worker waits for another.
        jobs, vendor, emulate, devices, ray: As the flags of these names.
    """

    def __init__(
        self,
        *,
        min_share: float | None = None,
        allow: Sequence[str] = (),
        timeout: float = Rules().timeout,
        memory: float = Rules().memory,
        untimed: bool = False,
        jobs: int = 0,
        vendor: str = "",
        emulate: bool = False,
        devices: str = "",
        ray: str = "",
    ) -> None:
        super().__init__()
        if not (0 <= (min_share or 0) <= 1 and 0 < timeout < 1e9 and memory > 0 and jobs >= 0):
            raise HarnessError(
                "min-share must be from 0 to 1, timeout and memory above 0, and jobs not negative"
            )
        allowed = [allow] if isinstance(allow, str) else allow
        precision = tuple(sorted({one_of("precision", name, PRECISIONS) for name in allowed}))
        self.rules = Rules(min_share, precision, timeout, memory, not untimed)
        settings = Settings(vendor=vendor, emulate=emulate, devices=devices, ray=ray)
        self._site: Site = self._cluster(settings) if ray else ThisMachine(settings, not emulate)
        self.on_gpu = not emulate and self._site.vendor.name != "cpu"
        self.jobs, self._emulate, self._lock = jobs or self._site.jobs, emulate, threading.Lock()
        if self.on_gpu and not (jobs or ray):
            self.jobs = min(self.jobs, _jobs_that_fit(self._site.vendor.name, devices))
        self._pools: dict[bool, Pool] = {}

    def _cluster(self, settings: Settings) -> Site:
        """Connect to the Ray cluster, and return its nodes of the device with the most workers."""
        from ...workers.fleet import cluster

        kinds = self.enter_context(cluster.connected(settings))
        return max(kinds, key=lambda nodes: nodes.jobs)  # one device, so that times compare

    def _pool(self, for_locating: bool = False) -> Pool:
        """Return the workers that grade, starting them on first use.

        With `for_locating`, return a smaller pool that uses Triton's interpreter, to find the
        source line of a fault that was seen on a GPU.
        """
        with self._lock:
            if for_locating not in self._pools:
                vendor, emulate = self._site.vendor.name, self._emulate or for_locating
                setup = Setup(
                    (), vendor, emulate, server=f"{SERVICE}:GradingServer", preload=SERVICE
                )
                site = ThisMachine(Settings(vendor=vendor), False) if for_locating else self._site
                size = math.ceil(self.jobs / 4) if for_locating else self.jobs
                start = functools.partial(site.workers, setup, size, False)
                self._pools[for_locating] = self.enter_context(Pool(start(), start))
            return self._pools[for_locating]

    def environment(self) -> dict[str, str]:
        """Return the name of the device, and the versions of the software."""
        return self._pool().ask(Environment())

    def grade(
        self, problem: PathLike, solution: PathLike | None = None, *, source: str | None = None
    ) -> Grade:
        """Return the grade of a solution, given as a file or as the `source` of a Python module."""
        if (solution is None) == (source is None):
            raise HarnessError("give either the path of a solution, or `source=`")
        given = [solution] if solution is not None else []
        return self.grade_all(problem, given, sources=[source] if source is not None else [])[0]

    def grade_all(
        self, problem: PathLike, solutions: Iterable[PathLike] = (), *, sources: Iterable[str] = ()
    ) -> list[Grade]:
        """Grade several solutions of one problem side by side. The grades come in their order."""
        if isinstance(solutions, str | os.PathLike) or isinstance(sources, str):
            raise HarnessError("give lists of solutions and of sources, or call `grade` for one")
        first, *others = problem_files(Path(problem))
        if others:
            raise HarnessError(f"{problem} holds {len(others) + 1} problems; give one")
        read = read_problem(first)
        given = [read_solution(Path(solution)) for solution in solutions]
        given += [
            SolutionSource(f"<source {number}>", {"solution.py": text}, "solution.py")
            for number, text in enumerate(sources, 1)
        ]
        grades = dict(self.as_they_end([(read, solution) for solution in given]))
        return [grades[index] for index in range(len(given))]

    def as_they_end(self, pairs: Sequence[Pair]) -> Iterator[tuple[int, Grade]]:
        """Grade pairs of a problem and a solution. Yield each pair's index and grade as it ends.

        A solution that may have run out of memory because of the others is graded again, alone.
        """
        # `prepared` adds the problem's helper modules to a solution, and removes any copy of the
        # reference.
        requests = [GradeRequest(p, prepared(s, p), self.rules) for p, s in pairs]
        futures = {self._pool().submit(self._grade, r): index for index, r in enumerate(requests)}
        crowded_out = []
        for future in as_completed(futures):
            graded = future.result()
            is_not_rejected = graded.grade.verdict in (Verdict.CORRECT, Verdict.NOT_CHECKED)
            if graded.lacked_memory and is_not_rejected and min(len(pairs), self.jobs) > 1:
                crowded_out.append(futures[future])
            else:
                yield futures[future], graded.grade
        for index in crowded_out:  # now it has the device's memory to itself
            yield index, self._pool().submit(self._grade, requests[index]).result().grade

    def _grade(self, worker: Worker, request: GradeRequest) -> Graded:
        """Grade one solution in a worker, and add the source lines of its fault to the reasons.

        If the worker dies or hangs, the solution is graded again, only at the sizes that the
        problem lists and at none that the harness generates.
        """
        solution = request.solution
        blank = Grade(request.problem.name, solution.name, Verdict.NOT_CHECKED)
        if solution.unreadable:
            return Graded(blank.replace(verdict=Verdict.ERROR, reasons=(solution.unreadable,)))
        if not solution.entry_file.endswith(".py"):
            reason = f"its entry point is in {solution.entry_file}, and only Python is run"
            return Graded(blank.replace(reasons=(reason,)))
        try:
            graded = _ask(worker, request)
        except WorkerLostError as lost:
            if request.listed_sizes_only:
                return Graded(
                    blank.replace(reasons=(f"the reference or the harness fails: {lost}",))
                )
            # A reference may index out of bounds at sizes that its problem should have ruled out.
            graded = self._grade(worker, GradeRequest(request.problem, solution, self.rules, True))
            if graded.grade.verdict is Verdict.NOT_CHECKED:
                return graded
            note = f"only the problem's own sizes were tried, after this in its worker: {lost}"
            return Graded(graded.grade.replace(notes=(*graded.grade.notes, note)))
        if graded.to_locate:  # the failing case and its fault
            locate = LocateRequest(request, *graded.to_locate)
            with contextlib.suppress(WorkerLostError):
                places = (
                    self._pool(True).submit(_ask, locate).result()
                    if self.on_gpu
                    else _ask(worker, locate)
                )
                lines = (f"{p.file}:{p.line}: {p.source} ({p.why})"[:400] for p in places)
                return Graded(graded.grade.replace(reasons=(*graded.grade.reasons, *lines)))
        return graded


def _jobs_that_fit(vendor: str, devices: str) -> int:
    """Return how many workers the chosen GPUs of this machine have the memory for."""
    module = adapter_for(vendor).module
    count = module.device_count() if devices == "all" else len(set(devices.split(",")))
    return count * max(1, module.get_device_properties(0).total_memory // _GPU_BYTES_PER_JOB)


def _ask(worker: Worker, request: GradeRequest | LocateRequest) -> Any:
    """Return the worker's answer to a request.

    `Environment` is always sent first. A new worker forks the parent of the solutions' processes
    during its first request, and that copy of its memory must not hold a problem.
    """
    worker.ask(Environment())
    return worker.ask(request, _PATIENCE_S)
