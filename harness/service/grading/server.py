"""Inside a worker: keep problems and their expected results, and grade solutions one at a time.

A problem is a benchmark task with a PyTorch reference, and a solution is code that was submitted
for it. A workload is an input that the problem lists.
"""

import contextlib
import functools
import os
import time
import warnings
from dataclasses import dataclass

import numpy as np
import torch

from ...devices.triton_internals import hooks, launch_calls
from ...devices.vendors.adapters import adapter_for
from ...frontends.problems.op import ProblemOp
from ...isolation.time_limits import NoProgressError, time_limit
from ...model.case import Case
from ...model.errors import BrokenReferenceError, HarnessError, root_cause
from ...model.faults import CaseEndedError, Fault, FaultClass
from ...model.foreign_messages import is_out_of_memory
from ...model.grade import Grade, ProblemSource, Rules, SolutionSource, Verdict
from ...model.header import Place
from ...model.record import Evidence
from ...workers.setup import Setup
from .. import server
from ..requests import Environment
from . import messages
from .case_runner import CaseRunner
from .examination import Examination
from .gpu_lock import GpuLock
from .gpu_memory import GpuMemory
from .launcher import Launcher
from .problem_cache import ProblemCache
from .process import CheatError, SolutionProcess
from .solution_runner import SolutionRunner, secret_seed

_LOADING_TIMEOUTS = 4  # loading may make all of a problem's inputs, so it gets this many timeouts
_MOST_LOCATED_ELEMENTS = 2**20  # no faulty line is sought for a case with a larger tensor


@dataclass(frozen=True)
class GradeRequest:
    """Asks to grade a solution. `listed_sizes_only` leaves out sizes that no workload has."""

    problem: ProblemSource
    solution: SolutionSource
    rules: Rules
    listed_sizes_only: bool = False


@dataclass(frozen=True)
class Graded:
    """A grade, with the fault whose line the interpreter may still find.

    `to_locate` is the smallest failing case and its fault. `lacked_memory` says that a case ran out
    of GPU memory, perhaps because of other workers.
    """

    grade: Grade
    to_locate: tuple[Case, Fault] | None = None
    lacked_memory: bool = False


@dataclass(frozen=True)
class LocateRequest:
    """Asks for the source line that causes `fault` in a solution that has been graded."""

    graded: GradeRequest
    case: Case
    fault: Fault


def preload() -> None:
    """Import what every grading worker needs, in the process that they are forked from."""
    server.preload()
    with contextlib.suppress(Exception):
        if not hooks.is_interpreting():
            launch_calls.hash_the_compiler()


class GradingServer:
    """Answers the requests of `harness grade` in one worker.

    Its first request must be `Environment`. The process that starts solutions is forked when this
    server is made, and must not inherit a request that holds a problem.
    """

    def __init__(self, setup: Setup, _: object) -> None:
        warnings.simplefilter("ignore")
        np.seterr(all="ignore")
        torch.set_num_threads(1)
        # On a GPU, even a fake one, transformers would swap a model's layers for kernels that it
        # downloads. Those are neither the problem's PyTorch nor the solution's own work.
        os.environ.setdefault("USE_HUB_KERNELS", "NO")
        self._adapter = adapter_for(setup.vendor, setup.emulate)
        self._launcher = Launcher(self._adapter)
        torch.set_num_threads(setup.threads)
        self._adapter.present()
        self._gpu_lock, self._seed = GpuLock(self._adapter), secret_seed()
        self._memory = GpuMemory(self._adapter, self._gpu_lock)
        self._problems = ProblemCache(self._adapter)

    def answer(self, request: Environment | GradeRequest | LocateRequest) -> object:
        if isinstance(request, Environment):
            return self._adapter.environment()
        if isinstance(request, LocateRequest):
            return self._locate(request)
        began = time.monotonic()
        # Other workers may use the GPU meanwhile. One that times a call takes this lock alone.
        with self._gpu_lock.shared():
            graded = self._grade(request)
            self._problems.forget(everything=graded.lacked_memory)
            self._adapter.release_memory()
        grade = graded.grade.replace(
            evidence=str(Evidence.MEASURED if self._adapter.on_gpu else Evidence.EMULATED),
            device=self._adapter.describe()["device"],
            seconds=round(time.monotonic() - began, 2),
        )
        return Graded(grade, graded.to_locate, graded.lacked_memory)

    def _start_solution(self, request: GradeRequest, forbidden: frozenset[str]) -> SolutionRunner:
        """Start a process for the solution. Opening a file in `forbidden` counts as cheating."""
        arguments = (self._launcher, self._adapter, self._gpu_lock, request.solution, request.rules)
        start = functools.partial(SolutionProcess, *arguments, forbidden)
        return SolutionRunner(start, request.solution, self._adapter, self._gpu_lock)

    def _grade(self, request: GradeRequest) -> Graded:
        """Examine the solution. The grade is `not_checked` if the problem itself cannot be run."""
        problem = request.problem
        blank = Grade(problem.name, request.solution.name, Verdict.NOT_CHECKED)
        paths = (problem.path, problem.reference_path)
        solution = self._start_solution(request, frozenset(map(os.path.abspath, paths)))
        try:
            spec = self._spec(request)
            runner = CaseRunner(
                spec, solution, self._gpu_lock, self._memory, self._problems, request.rules
            )
            examination = Examination(runner, self._seed, request.listed_sizes_only)
            return Graded(examination.grade(blank), examination.to_locate, runner.lacked_memory)
        except (HarnessError, BrokenReferenceError, NoProgressError) as error:
            reason = f"the problem cannot be run: {error}"
            lacked_memory = any(map(is_out_of_memory, (error, root_cause(error))))
            return Graded(blank.replace(reasons=(reason,)), lacked_memory=lacked_memory)
        finally:
            with self._gpu_lock.released():
                solution.process.close()

    def _spec(self, request: GradeRequest) -> ProblemOp:
        """Return the request's problem, loaded within a time limit."""
        with time_limit(_LOADING_TIMEOUTS * request.rules.timeout, self._gpu_lock.clock):
            spec = self._problems.spec(request.problem)
            spec.inputs.workload_cases  # noqa: B018 - sorting them may run the generator
        return spec

    def _locate(self, request: LocateRequest) -> list[Place]:
        """Return a list of the one line that is likeliest to cause the fault, or an empty list.

        A line that is only a guess is given for a wrong value, and for no other class of fault.
        """
        solution = self._start_solution(request.graded, frozenset())
        try:
            spec = self._spec(request.graded)
            if spec.inputs.largest(request.case) > _MOST_LOCATED_ELEMENTS:
                return []
            solution.prepare(spec)  # which imports it, in its own process
            locate = messages.LocateFault(request.graded.problem, request.case, request.fault)
            is_value_fault = request.fault.kind.fault_class is FaultClass.VALUE
            return [
                p for p in solution.process.ask(locate).places[:1] if p.certain or is_value_fault
            ]
        except (CaseEndedError, CheatError, HarnessError, NoProgressError):
            return []
        finally:
            solution.process.close()
