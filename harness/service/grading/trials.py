"""Trying a solution on one case: a guarded call, and the verdict on its results.

A solution is the code submitted for a benchmark problem, and a case is one input. In a guarded call
the solution's memory, streams and threads are watched. A `PreparedTaskCase` holds a case's tensors
and the reference's results. Results are judged by the oracle, which applies the harness's derived
error bound. On the workloads, the inputs that the problem itself lists, the problem's own tolerance
is reported as well.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...frontends.problems.op import PreparedTaskCase, ProblemOp
from ...inputs.domains import PLAIN
from ...isolation.time_limits import NoProgressError, time_limit
from ...judging.oracles.bound import as_tensor
from ...model.case import Case
from ...model.faults import (
    NO_ROOM,
    CaseEndedError,
    Kind,
    Obstacle,
    Outcome,
    Status,
    not_checked,
    outcome_of,
    skipped,
)
from ...model.foreign_messages import is_out_of_memory
from ...model.grade import Rules, Verdict
from .gpu_memory import GpuMemory, release_if_much_is_cached
from .gpu_turns import GpuTurns
from .kept_problems import KeptProblems
from .messages import Tensors, Work
from .process import SolutionEndedError
from .session import Session, room_of
from .verdicts import discrepancy, judge_results, passes_own_tolerance

GROSS_ERROR = 0.5  # results that are off by this share of their norm did not come from the inputs


class SettledError(Exception):
    """Ends the grading of a solution early, because its verdict is known."""

    def __init__(self, verdict: Verdict, *reasons: str) -> None:
        self.verdict, self.reasons = verdict, tuple(filter(None, reasons))


@dataclass
class Trial:
    """How one case ended.

    Attributes:
        accepted: Whether the problem's own tolerance accepts the results, if that was asked.
        error: The error of wrong results, as a share of the norm of the right ones.
        line: The solution's line that raised an exception.
        did_not_return: Whether the case ended inside the solution's process.
        work: How much the solution's own kernels, and PyTorch's ops, computed.
        results: The results, if neither the oracle nor the problem's tolerance judged them.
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

    Attributes:
        rooms: The bytes of shared memory that a call has needed, by its case with a seed of 0.
        lacked_memory: Whether a trial has run out of memory, which others may have been using.
    """

    def __init__(
        self,
        spec: ProblemOp,
        session: Session,
        turns: GpuTurns,
        memory: GpuMemory,
        problems: KeptProblems,
        rules: Rules,
    ) -> None:
        self.spec, self.session, self.turns, self.rules = spec, session, turns, rules
        self._memory, self._problems, self.adapter = memory, problems, problems.adapter
        self.rooms, self.lacked_memory = dict[Case, int](), False
        self._precisions: set[str] = set()  # such as tf32, that its kernels were seen to use
        self._has_memory = False

    def prepared_case(self, case: Case) -> PreparedTaskCase:
        """Return a case's inputs and the reference's results, which may have been kept."""
        prepared = self._problems.get(self.spec, case)
        with time_limit(self.rules.timeout, self.turns.clock):
            prepared.contract  # noqa: B018 - this runs the generator and the reference
        return prepared

    def new_prepared_case(self, case: Case) -> PreparedTaskCase:
        """Return a case that is not kept, with its inputs already made."""
        prepared = PreparedTaskCase(self.spec, case, self.adapter)
        prepared.values  # noqa: B018 - this runs the generator
        return prepared

    @contextlib.contextmanager
    def memory_for(self, cases: Sequence[Case]) -> Iterator[None]:
        """If the cases are large, wait for their share of the GPU's memory, and free it after."""
        parts = self._memory.parts_for(max(map(self.spec.inputs.largest, cases), default=0))
        if self._has_memory or not parts:
            yield
            release_if_much_is_cached(self.adapter)
            return
        with self._memory.reserved(parts):
            self._has_memory = True
            try:
                yield
            finally:
                self._has_memory = False
            self._problems.forget()
            with contextlib.suppress(CaseEndedError):
                self.session.process.release_memory()
            self.adapter.release_memory()

    def run(
        self, case: Case, is_own: bool = False, judges: bool = True, skips_kernels: bool = False
    ) -> Trial:
        """Call the solution on one case, and return how that ended.

        With `is_own`, the case is one of the problem's workloads, so the problem's tolerance is
        applied too. Without `judges`, the oracle is not asked. With `skips_kernels`, the solution's
        Triton launches do nothing.
        """
        if self.spec.inputs.needs_a_gpu(case):
            reason = "needs a GPU: its fixed sizes are too large"
            return Trial(case, skipped(Obstacle.NO_GPU, reason))
        with self.memory_for([case]), self.ending(trial := Trial(case)):
            self._run(trial, is_own, judges, skips_kernels)
        return trial

    def _run(self, trial: Trial, is_own: bool, judges: bool, skips_kernels: bool) -> None:
        """Make the call of `run`, and fill in `trial`. Raises CaseEndedError if it ends early."""
        prepared = self.prepared_case(trial.case)
        if prepared.contract.raises:
            reason = f"the reference raises {prepared.contract.message}"
            raise not_checked(reason, Obstacle.REFERENCE_REFUSES)
        if not prepared.result_types:
            raise not_checked("the reference returns no tensor", Obstacle.REFERENCE_REFUSES)
        if trial.case.values != PLAIN and _overflows(prepared):
            raise not_checked("the reference overflows", Obstacle.NO_SINGLE_ANSWER)
        self.rooms[trial.case.replace(seed=0)] = room_of(prepared)
        results, reply = self.session.call(prepared, skips_kernels)
        self._precisions.update(reply.precisions)
        trial.work = reply.work
        trial.accepted = passes_own_tolerance(prepared, results) if is_own else None
        if not judges:
            trial.results = None if is_own else results
            return
        self.judge(trial, prepared, results)
        if reply.faults:
            trial.outcome = outcome_of([*reply.faults[:4], *trial.outcome.faults])

    def judge(self, trial: Trial, prepared: PreparedTaskCase, results: Tensors) -> None:
        """Set the trial's outcome by the oracle and, if the results are wrong, its `error`."""
        seen = sorted(self._precisions)
        trial.outcome = judge_results(prepared, results, self.rules.precision, seen)
        if trial.outcome.has_failed:
            trial.error = discrepancy(results, prepared.device_results())

    @contextlib.contextmanager
    def ending(self, trial: Trial) -> Iterator[None]:
        """Turn whatever ends a case early into its outcome. A lack of memory is nobody's fault."""
        try:
            yield
        except CaseEndedError as ended:
            trial.outcome = ended.outcome
            if isinstance(ended, SolutionEndedError):
                trial.line, trial.did_not_return = ended.line, True
        except NoProgressError as error:
            trial.outcome = skipped(Obstacle.HANGS, f"in the reference, {error}")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            trial.outcome = skipped(Obstacle.MEMORY, NO_ROOM)
        if fault := trial.outcome.fault(Kind.OUT_OF_MEMORY):
            trial.outcome = skipped(Obstacle.MEMORY, f"{NO_ROOM}: {fault.actual[:120]}")
        self.lacked_memory |= trial.outcome.obstacle is Obstacle.MEMORY


def _overflows(prepared: PreparedTaskCase) -> bool:
    """Return whether the reference's results hold NaN or +inf, as they may on rescaled inputs."""
    results = map(as_tensor, prepared.device_results().values())
    floats = (x for x in results if x.is_floating_point() and x.itemsize > 1)
    return not all(bool((x < math.inf).all()) for x in floats)
