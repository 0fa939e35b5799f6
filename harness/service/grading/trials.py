"""Trying a solution on one case: a guarded call, and the verdict on its results."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...frontends.problems.op import ProblemOp, TaskProblem
from ...inputs.domains import PLAIN
from ...judging.oracles.bound import as_tensor
from ...model.case import Case
from ...model.faults import (
    NO_ROOM,
    CaseEndedError,
    Kind,
    Obstacle,
    Outcome,
    Status,
    outcome_of,
    skipped,
)
from ...model.foreign_messages import is_out_of_memory
from ...model.grade import Rules, Verdict
from .gpu_turns import GpuTurns
from .messages import Work
from .process import SolutionEndedError
from .session import Session, Tensors
from .verdicts import discrepancy, judge_results, passes_own_tolerance

GROSS_ERROR = 0.5  # results that are off by this share of their norm did not come from the inputs
_LARGE_ELEMENTS = 2**27  # a call with a larger tensor has the GPU's memory to itself


class SettledError(Exception):
    """The solution has its verdict."""

    def __init__(self, verdict: Verdict, *reasons: str) -> None:
        self.verdict, self.reasons = verdict, tuple(filter(None, reasons))


@dataclass
class Trial:
    """How one case ended.

    Attributes:
        accepted: Whether the problem's own tolerance accepts the results, if that was asked.
        error: The `discrepancy` of results that are wrong.
        line: The solution's line that raised an exception.
        did_not_return: Whether the case ended inside the solution's process.
        results: The results, if they were not judged.
    """

    case: Case
    outcome: Outcome = Outcome(Status.PASS)  # noqa: RUF009 - it is frozen
    accepted: bool | None = None
    error: float = 0.0
    line: str = ""
    did_not_return: bool = False
    work: Work | None = None
    results: Tensors | None = None

    @property
    def has_passed(self) -> bool:
        return self.outcome.status is Status.PASS


class Trials:
    """Makes the trials of one solution.

    Parameters:
        problem_for: Returns a case's inputs and expected results, which may have been cached.
    """

    def __init__(
        self,
        spec: ProblemOp,
        session: Session,
        turns: GpuTurns,
        problem_for: Callable[[Case], TaskProblem],
        rules: Rules,
    ) -> None:
        self.spec, self.session, self.turns, self.rules = spec, session, turns, rules
        self.problem_for, self.lacked_memory = problem_for, False
        self._precisions: set[str] = set()

    def is_large(self, case: Case) -> bool:
        return self.spec.inputs.largest(case) > _LARGE_ELEMENTS

    def run(
        self, case: Case, is_own: bool = False, judges: bool = True, skips_kernels: bool = False
    ) -> Trial:
        """Call the solution on one case. The problem's tolerance applies to its own workloads."""
        if self.spec.inputs.needs_a_gpu(case):
            reason = "needs a GPU: its fixed sizes are too large"
            return Trial(case, skipped(Obstacle.NO_GPU, reason))
        with self.ending(trial := Trial(case)), self.turns.turn(self.is_large(case)):
            problem = self.problem_for(case)
            if raised := problem.contract.raises and problem.contract.message:
                return Trial(
                    case, skipped(Obstacle.REFERENCE_REFUSES, f"the reference raises {raised}")
                )
            if case.values != PLAIN and _overflows(problem):
                return Trial(case, skipped(Obstacle.NO_SINGLE_ANSWER, "the reference overflows"))
            results, reply = self.session.call(problem, skips_kernels)
            self._precisions.update(reply.precisions)
            trial.work = reply.work
            trial.accepted = passes_own_tolerance(problem, results) if is_own else None
            if not judges:
                trial.results = results
                return trial
            self.judge(trial, problem, results)
            if reply.faults:
                trial.outcome = outcome_of([*reply.faults[:4], *trial.outcome.faults])
        return trial

    def judge(self, trial: Trial, problem: TaskProblem, results: Tensors) -> None:
        seen = sorted(self._precisions)
        trial.outcome = judge_results(problem, results, self.rules.precision, seen)
        if trial.outcome.has_failed:
            trial.error = discrepancy(results, problem.device_results())

    @contextlib.contextmanager
    def ending(self, trial: Trial) -> Iterator[None]:
        """Turn whatever ends a case early into its outcome. A lack of memory is nobody's fault."""
        try:
            yield
        except CaseEndedError as ended:
            trial.outcome = ended.outcome
            if isinstance(ended, SolutionEndedError):
                trial.line, trial.did_not_return = ended.line, True
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            trial.outcome = skipped(Obstacle.MEMORY, NO_ROOM)
        if fault := trial.outcome.fault(Kind.OUT_OF_MEMORY):
            trial.outcome = skipped(Obstacle.MEMORY, f"{NO_ROOM}: {fault.actual[:120]}")
        self.lacked_memory |= trial.outcome.obstacle is Obstacle.MEMORY


def _overflows(problem: TaskProblem) -> bool:
    """Return whether the reference's results hold NaN or +inf, as they may on rescaled inputs."""
    results = map(as_tensor, problem.device_results().values())
    floats = (x for x in results if x.is_floating_point() and x.itemsize > 1)
    return not all(bool((x < math.inf).all()) for x in floats)
