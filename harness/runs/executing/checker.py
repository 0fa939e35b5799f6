"""Checking one implementation: its workers, and the verdict on a case.

The implementation's *declarations* (`SUPPORTS`, or `[tool.harness.supports]`) say which inputs each
op takes, and which invariants, such as determinism, it *promises*. An op's *budget* is the time
that its cases may take together.
"""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...devices.vendors.facts import Vendor
from ...judging.oracles.oracle import Tolerance
from ...model.case import (
    CUDA_GRAPH,
    DETERMINISTIC,
    HUGE,
    NEW_PROCESS,
    OTHER_DEVICE,
    STREAMS,
    Case,
)
from ...model.errors import HarnessError
from ...model.faults import (
    NO_ROOM,
    CaseEndedError,
    Fault,
    Flag,
    Kind,
    Obstacle,
    Outcome,
    Status,
    not_checked,
    skipped,
)
from ...project.implementations import Implementation
from ...service.requests import Environment, Judge, Offers, Request
from ...workers.pool import Pool
from ...workers.watch import WorkerLostError
from ...workers.worker import Worker
from ..planning.large_sizes import excuse_unrealistic_sizes
from ..planning.plan import Plan
from ..planning.policy import is_promised
from ..planning.refusals import is_grid_over_heads, nearest_declared_case, refusal_in
from ..planning.selection import of_chosen_dtypes
from ..planning.supports import moved_inside_declarations, parse_supports
from .call_log import CallLog
from .memory_lock import MemoryLock
from .processes import compare_processes

INTERPRETER_ELEMENTS = 2**21  # a larger case needs a GPU
_HANGS_UNTIL_SHORT_TIMEOUT = 2  # after this many hangs, an op's timeout is shortened
_MAX_HANGS = 8  # after this many, the op's other cases are not checked
_MIN_CASE_S = 30.0  # one case may take this long, or a quarter of its op's budget if that is more
_OVERRUN_S = 3.0  # a case may overrun the budget by this, since stopping it costs a new process
_BUILT_IN_SUPPORTS = {"*": {"invariants": [DETERMINISTIC]}}  # what the built-in kernels promise
_UNDECLARED_INPUT = "it refuses input that was never shown or declared"


def ask_verdict(
    worker: Worker, request: Judge, timeout_s: float, budget_s: float = math.inf
) -> Outcome:
    """Return a worker's verdict on a case.

    If the worker dies or hangs and the case may not be to blame, the case is tried once more. After
    a crash, a lack of memory or a failed CUDA graph capture, the worker is restarted, because its
    device may be unusable.
    """
    for last_try in (False, True):
        try:
            outcome: Outcome = worker.ask(request, timeout_s, budget_s=budget_s)
        except WorkerLostError as lost:
            if lost.is_certain or last_try:
                return lost.outcome
        else:
            break
    # A worker sets this flag only for a call that cannot be captured in a CUDA graph.
    has_failed_to_capture = Flag.DOES_NOT_HOLD in outcome.flags
    if outcome.fault(Kind.CRASH) or outcome.fault(Kind.OUT_OF_MEMORY) or has_failed_to_capture:
        worker.restart()
    return outcome


def lacked_memory(outcome: Outcome) -> bool:
    """Return whether memory ran out, in the implementation or in the harness's own work."""
    return outcome.obstacle is Obstacle.MEMORY or bool(outcome.fault(Kind.OUT_OF_MEMORY))


def needs_gpu_features(case: Case) -> bool:
    """Return whether the case runs on side streams, on a second GPU or in a CUDA graph."""
    return case.scenario in (STREAMS, OTHER_DEVICE) or case.invariant == CUDA_GRAPH


class Checker:
    """Judges cases of one implementation in its pool of workers, within each op's budget.

    Parameters:
        interpreter: Returns workers that use Triton's interpreter, for when `pool` uses a GPU.

    Attributes:
        provided: The ops that the implementation has.
        absent_names: The ops whose entry in `[tool.harness.names]` names no function of it.
        functions: The names of all its functions, for suggesting one.
        aten_kernels: The aten ops that it registers, whether or not they are chosen.
        supports: What it declares about each op.
        ops_allowed_more_programs: The ops whose launches may have more programs than the
            interpreter's usual limit.
    """

    def __init__(
        self,
        plan: Plan,
        implementation: Implementation,
        pool: Pool,
        vendor: Vendor,
        on_gpu: bool,
        interpreter: Callable[[], Pool],
    ) -> None:
        self._interpreter = interpreter
        self.implementation, self.name, self.pool = implementation, implementation.name, pool
        self._plan, self._vendor, self.on_gpu = plan, vendor, on_gpu
        offer = pool.ask(Offers(self.name), plan.settings.timeout)
        self.provided, self.absent_names, declared, self.functions, self.aten_kernels = offer
        if not isinstance(declared, Mapping):
            raise HarnessError(f"SUPPORTS of {self.name} must be a dict, not {declared!r}")
        # `[tool.harness.supports]` describes the user's code, and not the built-in kernels.
        configured = _BUILT_IN_SUPPORTS if implementation.is_default else plan.settings.supports
        self.supports = parse_supports(declared, plan.all_specs, configured)
        # The lock lets only one huge case run at a time, or gives one case the GPU to itself. The
        # log has the cases that each worker has run.
        self._memory, self.log = MemoryLock(), CallLog()
        self._spent_s: dict[str, float] = collections.defaultdict(float)
        self._started: set[Worker] = set()
        self._hangs: collections.Counter[str] = collections.Counter()
        self.ops_allowed_more_programs: set[str] = set()
        self._users_cases: set[Case] = set()  # the cases that the user has chosen
        self._has_declared_case: dict[str, bool] = {}  # by op: is any case inside `supports`?
        # The exception, or None, of each case that `_is_exception_excused` has run for comparison.
        self._refusals: dict[Case, Fault | None] = {}

    def notes(self) -> Iterator[str]:
        """Yield a note for each declaration that makes a check more lenient, or has no effect."""
        for op in (op for op in self._plan.users_ops if op in self.provided):
            support, signatures = self.supports[op], self._plan.specs[op].inputs.signatures
            sizes = dict.fromkeys(n for signature in signatures for n in signature.case().names)
            declared = {*support.sizes, *(n for equal in support.equal_sizes for n in equal)}
            if unknown := " or ".join(sorted(declared - sizes.keys())):
                yield (
                    f"{op} has no size named {unknown}, so `supports` has no effect there. "
                    f"Its named sizes are: {', '.join(sizes) or 'none'}."
                )
        for op in (op for op in self._plan.specs if op in self.provided):
            if precision := " and ".join(self.supports[op].precision):
                yield f"The bound of {op} allows for {precision}, which {self.name} declares."
            if names := " and ".join(self.supports[op].overwrites):
                yield f"{op} may overwrite {names}, as {self.name} declares."
            if self.supports[op].masked_lanes_are_zero:
                yield f"In {op}, a masked load with no `other` gives 0, as {self.name} declares."

    def tolerance(self, case: Case) -> Tolerance:
        """Return what the user's settings and declarations allow in judging this case."""
        return self._plan.policy.tolerance(self.supports[case.op], case)

    def inside_declarations(self, cases: Sequence[Case]) -> list[Case]:
        """Return the cases, each moved to the nearest input that the implementation declares.

        A few stay outside, to see how they are refused. The user's own cases stay as given, and so
        do those that a bisection runs again.
        """
        plan = self._plan
        if plan.settings.cases or plan.settings.shape:
            self._users_cases.update(cases)
        if plan.settings.has_users_cases or plan.only_reruns:
            return list(cases)
        moved = list(moved_inside_declarations(cases, self.supports, plan.all_specs))
        for case in moved:
            if not self._has_declared_case.get(case.op):
                self._has_declared_case[case.op] = not self.declaration_against(case)
        return of_chosen_dtypes(plan.settings, moved)

    def declaration_against(self, case: Case) -> str:
        """Return the name of a declaration that the case falls outside, or an empty string."""
        return self.supports[case.op].excludes(self._plan.all_specs[case.op], case)

    def cannot_run(self, case: Case) -> Outcome | None:
        """Return the outcome of a case that this device cannot run, or None if it can run it."""
        inputs = self._plan.all_specs[case.op].inputs
        dtypes = case.dtypes
        with contextlib.suppress(CaseEndedError):  # the worker then says why there is no call
            tensors = inputs.call(case).tensors if self._vendor.missing_dtypes else ()
            dtypes |= {tensor.dtype for tensor in tensors}
        if missing := dtypes.intersection(self._vendor.missing_dtypes):
            return Outcome(Status.UNSUPPORTED, reason=f"{self._vendor.name} has no {min(missing)}")
        if self.on_gpu or case.tests_overflow:  # the latter's huge tensors take no memory
            return None
        if needs_gpu_features(case):
            return skipped(Obstacle.NO_GPU, "needs a GPU: streams, devices and CUDA graphs")
        # The user's traced program has already made its calls on this machine, whatever their size.
        elements = inputs.elements(case)
        if elements > INTERPRETER_ELEMENTS and not self._plan.is_capturing:
            reason = "needs a GPU: over 2^21 elements"
            if not self._plan.settings.has_users_cases:
                purpose = (
                    "offsets past 2^31 and rare draws" if elements >= HUGE else "very large grids"
                )
                reason += f" ({purpose})"
            return skipped(Obstacle.NO_GPU, reason)
        return None

    def apply_policy(self, case: Case, outcome: Outcome) -> Outcome:
        """Return the outcome after the user's declared inputs and known failures are applied.

        If all of an op's cases lie outside its declarations, none of them counts as a pass, since
        none could have failed the check.
        """
        is_ruled_out = self._has_declared_case.get(case.op) is False
        if is_ruled_out and outcome.status is Status.PASS:
            reason = f"no case lies inside the declared {self.declaration_against(case)}"
            return Outcome(Status.UNSUPPORTED, reason=reason)
        spec = self._plan.all_specs[case.op]
        return self._plan.policy.apply(spec, self.supports[case.op], case, outcome)

    def judge(self, worker: Worker, case: Case) -> Outcome:
        """Return the verdict on a case, within what is left of its op's budget."""
        if unrunnable := self.cannot_run(case):
            return unrunnable
        if self._hangs[case.op] >= _MAX_HANGS:
            return skipped(Obstacle.HANGS, f"{case.op} has hung {_MAX_HANGS} times")
        budget_s = self._plan.budget_s(case.op, self.on_gpu)
        if (left_s := budget_s - self._spent_s[case.op]) < 0:
            return skipped(Obstacle.BUDGET, f"the op's budget of {budget_s:g} s was spent")
        if worker not in self._started:  # starting it up counts against no op's budget
            self._started.add(worker)
            with self._memory.shared(huge=False), contextlib.suppress(WorkerLostError):
                worker.ask(Environment(starts_device=True), self._plan.settings.timeout)
                worker.ask(Offers(self.name), self._plan.settings.timeout)  # this imports it
        began = time.monotonic()
        outcome = self.judge_again(worker, case, left_s=left_s)
        self._spent_s[case.op] += time.monotonic() - began
        if outcome.fault(Kind.HANG) or outcome.obstacle is Obstacle.HANGS:
            self._hangs[case.op] += 1
        if outcome.obstacle is Obstacle.BUDGET or any(map(outcome.fault, (Kind.HANG, Kind.CRASH))):
            self._started.discard(worker)  # its process has been ended
        return outcome

    def judge_again(
        self, worker: Worker, case: Case, expects_hang: bool = False, left_s: float = math.inf
    ) -> Outcome:
        """Return the verdict on a case, even if its op has hung too often or spent its budget.

        `expects_hang` shortens the timeout, for a case that is expected to hang. `left_s` limits
        the time that the case may take in all. On a GPU, a case that runs out of memory is tried
        again while no other runs.
        """
        if unrunnable := self.cannot_run(case):
            return unrunnable
        if case.tests_overflow:
            return self._judge_large_sizes(worker, case)
        if case.invariant == NEW_PROCESS:
            return self.compare_processes(worker, [case])[case]
        timeout_s = self._plan.settings.timeout
        huge = self._plan.elements(case) >= HUGE
        if expects_hang or self._hangs[case.op] >= _HANGS_UNTIL_SHORT_TIMEOUT:
            timeout_s = min(timeout_s, max(timeout_s / 6, 2.0))
        case_limit_s = max(self._plan.budget_s(case.op, self.on_gpu) / 4, _MIN_CASE_S)
        budget_s = min(case_limit_s, max(left_s, _OVERRUN_S))
        allows_more_programs = case.op in self.ops_allowed_more_programs or self.is_promised(case)
        request = Judge(self.name, case, self.tolerance(case), allows_more_programs)
        with self._memory.shared(huge):
            outcome = ask_verdict(worker, request, timeout_s, budget_s)
        if self.on_gpu and lacked_memory(outcome):
            with self._memory.exclusive():  # other workers may have had the memory
                outcome = ask_verdict(worker, request, timeout_s, budget_s)
            if outcome.status == Status.ERROR and lacked_memory(outcome):
                outcome = skipped(Obstacle.MEMORY, NO_ROOM)
        outcome = self.apply_policy(case, outcome)
        self.log.add(worker, case, outcome, is_repeatable=not (huge or case.invariant))
        if case.invariant:
            return outcome
        if (refusal := refusal_in(outcome)) and self._is_exception_excused(worker, case, refusal):
            return Outcome(Status.UNSUPPORTED, (refusal.replace(excused=True),), _UNDECLARED_INPUT)
        return outcome

    def is_promised(self, case: Case) -> bool:
        """Return whether the user has promised the invariant that the case tests."""
        return is_promised(self._plan.all_specs[case.op], self.supports[case.op], case.invariant)

    def compare_processes(self, worker: Worker, cases: Sequence[Case]) -> dict[Case, Outcome]:
        """Return the verdict on cases that must give the same bits in a new process."""

        def ask(other: Worker, case: Case) -> Outcome:
            request = Judge(self.name, case, self.tolerance(case))
            return ask_verdict(other, request, self._plan.settings.timeout)

        varies_hashes = self.implementation.is_users and any(map(self.is_promised, cases))
        outcomes = compare_processes(worker, cases, ask, varies_hashes)
        self.log.forget(worker)
        return {case: self.apply_policy(case, outcome) for case, outcome in outcomes.items()}

    @property
    def interpreting_pool(self) -> Pool:
        """The workers that run kernels in Triton's interpreter. With no GPU, those are `pool`."""
        return self._interpreter() if self.on_gpu else self.pool

    def ask_interpreter(self, worker: Worker, request: Request) -> Any:
        """Send a request to a worker that uses Triton's interpreter, and return its answer.

        With no GPU, that is `worker` itself. If no answer comes, this raises CaseEndedError with
        the status "not checked", since the implementation is not to blame.
        """

        def ask(interpreter: Worker) -> Any:
            return interpreter.ask(request, self._plan.settings.timeout, budget_s=_MIN_CASE_S)

        if self.on_gpu and self._plan.settings.ray:  # its workers hold the cluster's devices
            raise not_checked("it needs the interpreter, which --ray does not start beside a GPU")
        try:
            return self.interpreting_pool.submit(ask).result() if self.on_gpu else ask(worker)
        except (WorkerLostError, HarnessError) as error:
            raise not_checked(f"in the interpreter, {error}") from error

    def _judge_large_sizes(self, worker: Worker, case: Case) -> Outcome:
        """Return the verdict on a case that looks for overflowing offsets and grids.

        Its tensors are *hollow*: they span many GB of addresses but take no memory, so only the
        interpreter can run it.
        """
        try:
            outcome = self.ask_interpreter(worker, Judge(self.name, case, self.tolerance(case)))
        except CaseEndedError as ended:
            return ended.outcome
        spec, support = self._plan.all_specs[case.op], self.supports[case.op]
        return excuse_unrealistic_sizes(
            spec, support, self._vendor.limits, case, self.apply_policy(case, outcome)
        )

    def _is_exception_excused(self, worker: Worker, case: Case, refusal: Fault) -> bool:
        """Return whether an exception comes only with input that the user never asked to work.

        `refusal` is the exception or the rejected launch. The case is moved to the nearest input
        that the spec's example has or that the user declares. The refusal is excused unless that
        input gives the same error message, apart from its numbers and names (the same `pattern`).
        """
        plan = self._plan
        if case in self._users_cases:
            return False
        spec, support = plan.all_specs[case.op], self.supports[case.op]
        if spec.shown_dtypes(case) is None:  # aten's and the built-in ops must take every case
            return False
        if is_grid_over_heads(spec, case, refusal, self._vendor.limits):
            # The grid was too long in a call with heads, which real models seldom make so large.
            # Treat it like the function's own `assert`, which moves the sizes to the example's.
            refusal = refusal.replace(deliberate=True)
        nearest = nearest_declared_case(spec, support, case, refusal, plan.settings.dtype)
        if nearest is None or nearest == case:
            return nearest is None
        if nearest not in self._refusals:
            request = Judge(self.name, nearest, self.tolerance(nearest))
            self._refusals[nearest] = refusal_in(
                ask_verdict(worker, request, plan.settings.timeout)
            )
        nearest_refusal = self._refusals[nearest]
        return nearest_refusal is None or nearest_refusal.pattern != refusal.pattern
