"""Checking a solution on one case: a guarded call, and the verdict on its results.

A solution is the code submitted for a benchmark problem. In a guarded call its memory, streams and
threads are watched. On a workload, which is an input that the problem itself lists, the verdict of
the problem's own tolerance is reported beside the oracle's.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...frontends.problems.op import PreparedProblemCase, ProblemOp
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
from .gpu_lock import GpuLock
from .gpu_memory import ALL_SHARES, GpuMemory, peak_bytes, release_if_much_is_cached
from .messages import Tensors, WorkSplit
from .precedents import Precedents
from .problem_cache import ProblemCache
from .process import SolutionEndedError
from .solution_runner import SolutionRunner, buffer_bytes_for
from .verdicts import discrepancy, judge_results, passes_own_tolerance

GROSS_ERROR = 0.5  # results that are off by this share of their norm did not come from the inputs
# The GPU memory that the solution, the reference and their comparison need together is at least
# this much for each element of a call's largest tensor.
_BYTES_PER_ELEMENT = 48
_SMALLEST_RELIABLE_PEAK = 2**29  # bytes; a smaller peak may be mostly libraries' workspaces


class VerdictReachedError(Exception):
    """Ends the grading of a solution early, because its verdict is known."""

    def __init__(self, verdict: Verdict, *reasons: str) -> None:
        self.verdict, self.reasons = verdict, tuple(filter(None, reasons))


@dataclass
class CheckedCase:
    """How one case ended.

    Attributes:
        passes_own_tolerance: The verdict of the problem's own tolerance, if that was asked.
        error: The error of wrong results, as a share of the norm of the right ones.
        line: The solution's line that raised an exception.
        did_not_return: Whether the case ended inside the solution's process.
        work: How much the solution's own kernels, and PyTorch's ops, computed.
        results: The results, if neither the oracle nor the problem's tolerance judged them.
    """

    case: Case
    outcome: Outcome = Outcome(Status.PASS)  # noqa: RUF009 - it is frozen
    passes_own_tolerance: bool | None = None
    error: float = 0.0
    line: str = ""
    did_not_return: bool = False
    work: WorkSplit | None = None
    results: Tensors | None = None

    @property
    def has_passed(self) -> bool:
        return self.outcome.status is Status.PASS


class CaseRunner:
    """Checks one solution on one case after another.

    Attributes:
        buffer_bytes: The size of shared buffer that each case has needed. Keys have a seed of 0.
        lacked_memory: Whether a case ran out of GPU memory, perhaps because of other workers.
        precedents: The solution's calls with a long trace that the oracle has passed.
    """

    def __init__(
        self,
        spec: ProblemOp,
        solution: SolutionRunner,
        gpu_lock: GpuLock,
        memory: GpuMemory,
        problems: ProblemCache,
        rules: Rules,
    ) -> None:
        self.spec, self.solution, self.gpu_lock, self.rules = spec, solution, gpu_lock, rules
        self._memory, self._problems, self.adapter = memory, problems, problems.adapter
        self.buffer_bytes, self.lacked_memory = dict[Case, int](), False
        self.precedents = Precedents()
        self._precisions: set[str] = set()  # such as tf32, that its kernels were seen to use
        self._holds_shares, self._bytes_per_element = False, float(_BYTES_PER_ELEMENT)

    def prepared_case(self, case: Case) -> PreparedProblemCase:
        """Return a case's inputs and the reference's results, which may have been kept.

        A large peak of the reference's GPU memory updates the estimate that `memory_for` uses.
        """
        prepared = self._problems.get(self.spec, case)
        with time_limit(self.rules.timeout, self.gpu_lock.clock):
            peak = peak_bytes(self.adapter, lambda: prepared.contract)  # which runs the reference
        # Intermediate tensors, such as attention scores, may be far larger than any input. The
        # solution's process is taken to need as much as the reference.
        if peak > _SMALLEST_RELIABLE_PEAK:
            per_element = 2 * peak / self.spec.inputs.largest(case)
            self._bytes_per_element = max(per_element, _BYTES_PER_ELEMENT)
        # What torch's allocator has kept of the reference's memory is of no use to another process.
        if peak > self._memory.share_bytes:
            self.adapter.release_memory()
        return prepared

    def new_prepared_case(self, case: Case) -> PreparedProblemCase:
        """Return a case that is not kept, with its inputs already made."""
        prepared = PreparedProblemCase(self.spec, case, self.adapter)
        prepared.values  # noqa: B018 - this runs the generator
        return prepared

    @contextlib.contextmanager
    def memory_for(self, cases: Sequence[Case], at_least: int = 0) -> Iterator[None]:
        """If the cases are large, reserve GPU memory for them during the block, and free it after.

        Workers reserve that memory in shares, which are sixteenths of it. `at_least` is the least
        number of shares to reserve. A nested block reserves nothing more.
        """
        largest = max(map(self.spec.inputs.largest, cases), default=0)
        shares = max(self._memory.shares_for(largest * self._bytes_per_element), at_least)
        if self._holds_shares or not shares:
            yield
            release_if_much_is_cached(self.adapter)
            return
        with self._memory.reserved(shares):
            self._holds_shares = True
            try:
                yield
            finally:
                self._holds_shares = False
            self._free_memory()

    def _free_memory(self) -> None:
        """Give back the GPU memory that this worker and the solution's process do not need."""
        self._problems.forget()  # the least recently used cases, until the rest fit the cache
        with contextlib.suppress(CaseEndedError):
            self.solution.process.release_memory()
        self.adapter.release_memory()

    def run(
        self,
        case: Case,
        is_workload: bool = False,
        judges: bool = True,
        skips_kernels: bool = False,
    ) -> CheckedCase:
        """Call the solution on one case, and return how that ended.

        With `is_workload`, the problem's own tolerance is applied too. Without `judges`, the oracle
        is not asked. With `skips_kernels`, the solution's Triton launches do nothing. A case that
        runs out of GPU memory is tried once more, while other workers' large calls wait.
        """
        if self.spec.inputs.needs_a_gpu(case):
            reason = "needs a GPU: its fixed sizes are too large"
            return CheckedCase(case, skipped(Obstacle.NO_GPU, reason))
        may_retry = self.adapter.on_gpu and not (self._holds_shares or self.lacked_memory)
        with self.memory_for([case]), self.catching_failures(checked := CheckedCase(case)):
            self._run(checked, is_workload, judges, skips_kernels)
        if may_retry and self.lacked_memory:
            self.lacked_memory = False
            self._free_memory()
            with self.memory_for([case], ALL_SHARES):
                return self.run(case, is_workload, judges, skips_kernels)
        return checked

    def _run(
        self, checked: CheckedCase, is_workload: bool, judges: bool, skips_kernels: bool
    ) -> None:
        """Make the call of `run`, and fill in `checked`. Raises CaseEndedError if it ends early."""
        prepared = self.prepared_case(checked.case)
        if prepared.contract.raises:
            reason = f"the reference raises {prepared.contract.message}"
            raise not_checked(reason, Obstacle.REFERENCE_REFUSES)
        if not prepared.result_types:
            raise not_checked("the reference returns no tensor", Obstacle.REFERENCE_REFUSES)
        has_changed_values = checked.case.values != PLAIN  # from those that the generator makes
        if has_changed_values and _overflows(prepared):
            raise not_checked("the reference overflows", Obstacle.NO_SINGLE_ANSWER)
        self.buffer_bytes[checked.case.replace(seed=0)] = buffer_bytes_for(prepared)
        results, reply = self.solution.call(prepared, skips_kernels)
        self._precisions.update(reply.precisions)
        checked.work = reply.work
        checked.passes_own_tolerance = (
            passes_own_tolerance(prepared, results) if is_workload else None
        )
        if not judges:
            checked.results = None if is_workload else results
            return
        self.judge(checked, prepared, results)
        if reply.faults:
            checked.outcome = outcome_of([*reply.faults[:4], *checked.outcome.faults])

    def judge(self, checked: CheckedCase, prepared: PreparedProblemCase, results: Tensors) -> None:
        """Set the case's outcome by the oracle and, if the results are wrong, its `error`."""
        allowed, seen = self.rules.precision, sorted(self._precisions)
        checked.outcome = judge_results(prepared, results, allowed, seen, self.precedents)
        if checked.outcome.has_failed:
            checked.error = discrepancy(results, prepared.device_results())

    @contextlib.contextmanager
    def catching_failures(self, checked: CheckedCase) -> Iterator[None]:
        """Turn whatever ends a case early into its outcome. A lack of memory is nobody's fault."""
        try:
            yield
        except CaseEndedError as ended:
            checked.outcome = ended.outcome
            if isinstance(ended, SolutionEndedError):
                checked.line, checked.did_not_return = ended.line, True
        except NoProgressError as error:
            checked.outcome = skipped(Obstacle.HANGS, f"in the reference, {error}")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            checked.outcome = skipped(Obstacle.MEMORY, NO_ROOM)
        if fault := checked.outcome.fault(Kind.OUT_OF_MEMORY):
            checked.outcome = skipped(Obstacle.MEMORY, f"{NO_ROOM}: {fault.actual[:120]}")
        self.lacked_memory |= checked.outcome.obstacle is Obstacle.MEMORY


def _overflows(prepared: PreparedProblemCase) -> bool:
    """Return whether the reference's results hold NaN or +inf, as they may on rescaled inputs."""
    results = map(as_tensor, prepared.device_results().values())
    floats = (x for x in results if x.is_floating_point() and x.itemsize > 1)
    return not all(bool((x < math.inf).all()) for x in floats)
