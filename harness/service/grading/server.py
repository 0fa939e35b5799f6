"""Inside a worker: keep problems and their expected results, and grade solutions one at a time."""

import collections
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
from ...frontends.problems.op import ProblemOp, TaskProblem
from ...model.case import Case
from ...model.errors import BrokenReferenceError, HarnessError
from ...model.faults import CaseEndedError, Fault, FaultClass
from ...model.grade import Grade, ProblemSource, Rules, SolutionSource, Verdict, digest
from ...model.header import Place
from ...model.record import Evidence
from ...workers.setup import Setup
from .. import server
from ..requests import Environment
from . import messages
from .examination import Examination
from .gpu_turns import GpuTurns
from .process import CheatError, Launcher, SolutionProcess
from .session import Session, secret_seed
from .trials import Trials

_KEPT_PROBLEMS = 16
_KEPT_ELEMENTS = 2**26  # of the cases whose inputs and expected results stay in memory
_MOST_LOCATED_ELEMENTS = 2**20


@dataclass(frozen=True)
class GradeRequest:
    problem: ProblemSource
    solution: SolutionSource
    rules: Rules
    own_only: bool = False


@dataclass(frozen=True)
class Graded:
    """A grade, with the fault whose line the interpreter may still find."""

    grade: Grade
    to_locate: tuple[Case, Fault] | None = None
    lacked_memory: bool = False


@dataclass(frozen=True)
class LocateRequest:
    graded: GradeRequest
    case: Case
    fault: Fault


def preload() -> None:
    server.preload()
    with contextlib.suppress(Exception):
        if not hooks.is_interpreting():
            launch_calls.hash_the_compiler()


class GradingServer:
    """Its first request must be `Environment`, which shows the solutions' parent no problem."""

    def __init__(self, setup: Setup, _: object) -> None:
        warnings.simplefilter("ignore")
        np.seterr(all="ignore")
        torch.set_num_threads(1)
        self._adapter = adapter_for(setup.vendor, setup.emulate)
        self._launcher = Launcher(self._adapter)
        torch.set_num_threads(setup.threads)
        self._adapter.present()
        self._turns, self._seed = GpuTurns(self._adapter), secret_seed()
        self._specs: dict[str, ProblemOp] = {}
        self._problems = collections.OrderedDict[tuple[ProblemOp, Case], TaskProblem]()

    def answer(self, request: Environment | GradeRequest | LocateRequest) -> object:
        if isinstance(request, Environment):
            return self._adapter.environment()
        if isinstance(request, LocateRequest):
            return self._locate(request)
        began = time.monotonic()
        graded = self._grade(request)
        self._forget(_KEPT_ELEMENTS * (not graded.lacked_memory))
        self._adapter.release_memory()
        grade = graded.grade.replace(
            evidence=str(Evidence.MEASURED if self._adapter.on_gpu else Evidence.EMULATED),
            device=self._adapter.describe()["device"],
            seconds=round(time.monotonic() - began, 2),
        )
        return Graded(grade, graded.to_locate, graded.lacked_memory)

    def _session(self, request: GradeRequest, forbidden: frozenset[str]) -> Session:
        arguments = (self._launcher, self._adapter, self._turns, request.solution, request.rules)
        start = functools.partial(SolutionProcess, *arguments, forbidden)
        return Session(start, request.solution, self._adapter)

    def _grade(self, request: GradeRequest) -> Graded:
        problem = request.problem
        blank = Grade(problem.name, request.solution.name, Verdict.NOT_CHECKED)
        paths = (problem.path, problem.reference_path)
        session = self._session(request, frozenset(map(os.path.abspath, paths)))
        try:
            with self._turns.turn():
                spec = self._spec(problem)
            problem_for = functools.partial(self._problem, spec)
            trials = Trials(spec, session, self._turns, problem_for, request.rules)
            examination = Examination(trials, self._adapter.on_gpu, self._seed, request.own_only)
            return Graded(examination.grade(blank), examination.to_locate, trials.lacked_memory)
        except (HarnessError, BrokenReferenceError) as error:
            return Graded(blank.replace(reasons=(f"the problem cannot be run: {error}",)))
        finally:
            session.process.close()

    def _spec(self, problem: ProblemSource) -> ProblemOp:
        if (key := digest(problem)) not in self._specs:
            self._specs = dict(list(self._specs.items())[-_KEPT_PROBLEMS:])
            self._specs[key] = ProblemOp(problem, self._adapter.device)
        return self._specs[key]

    def _problem(self, spec: ProblemOp, case: Case) -> TaskProblem:
        """Return a case's inputs and expected results, which later solutions are judged by too."""
        if (problem := self._problems.pop((spec, case), None)) is None:
            self._forget(_KEPT_ELEMENTS)
            if spec.inputs.largest(case) > _KEPT_ELEMENTS:
                self._adapter.release_memory()
            is_small = spec.inputs.largest(case) <= _KEPT_ELEMENTS // 64
            problem = TaskProblem(spec, case, self._adapter, keep=is_small)
        self._problems[spec, case] = problem
        return problem

    def _forget(self, most_elements: int) -> None:
        """Drop the cases that were used longest ago, until the rest are small enough."""

        def size(problem: TaskProblem) -> int:
            built, forms = vars(problem).get("built"), vars(problem).get("forms", {})
            inputs = sum(tensor.numel() for tensor in built.tensors) if built else 0
            results = sum(torch.Size(form.shape).numel() for form in forms.values())
            return 2**16 + (inputs + results) * (16 if problem.keep else 1)

        while sum(map(size, self._problems.values())) > most_elements:
            _, problem = self._problems.popitem(last=False)
            problem.release()

    def _locate(self, request: LocateRequest) -> list[Place]:
        session = self._session(request.graded, frozenset())
        try:
            spec = self._spec(request.graded.problem)
            if spec.inputs.largest(request.case) > _MOST_LOCATED_ELEMENTS:
                return []
            session.prepare(spec)
            order = messages.Locate(request.graded.problem, request.case, request.fault)
            is_a_value = request.fault.kind.fault_class is FaultClass.VALUE
            return [p for p in session.process.ask(order).places[:1] if p.certain or is_a_value]
        except (CaseEndedError, CheatError, HarnessError):
            return []
        finally:
            session.process.close()
