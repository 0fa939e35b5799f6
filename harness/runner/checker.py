"""Checking one implementation: its workers, and the verdict on a case."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping

from ..errors import HarnessError
from ..implementations import OURS, Implementation
from ..model.case import HUGE, OTHER_DEVICE, STREAMS, Case
from ..model.faults import ERROR, FAULT, NO_ROOM, NOT_CHECKED, UNSUPPORTED, CaseEndedError, Outcome
from ..oracles.oracle import Tolerance
from ..service.requests import Environment, Judge, Offers
from ..vendors.facts import Vendor
from ..workers.pool import Pool
from ..workers.worker import Worker, WorkerLostError
from .history import CallLog
from .memory_lock import MemoryLock
from .plan import Plan
from .policy import parse_supports

INTERPRETER_ELEMENTS = 2**21
_PATIENT_HANGS, _MOST_HANGS = 2, 8  # for each op: the wait shortens, and then its cases are left


def ask_verdict(worker: Worker, request: Judge, timeout_s: float) -> Outcome:
    for last_try in (False, True):
        try:
            outcome: Outcome = worker.ask(request, timeout_s)
        except WorkerLostError as lost:
            # A death outside the user's code may be the work of an earlier case: try afresh.
            if last_try and not lost.called and lost.fault.kind != ERROR:
                return Outcome(NOT_CHECKED, reason=f"in the reference, {lost.fault.actual}")
            if lost.in_users_code or last_try:
                return lost_outcome(lost)
        else:
            break
    if outcome.fault("crash") or outcome.fault("out_of_memory"):
        worker.restart()
    return outcome


def lost_outcome(lost: WorkerLostError) -> Outcome:
    if lost.fault.kind in (ERROR, NOT_CHECKED):
        return Outcome(lost.fault.kind, reason=lost.fault.actual)
    return Outcome(FAULT, (lost.fault,))


def lacked_memory(outcome: Outcome) -> bool:
    """In the implementation, or in the harness's own work."""
    own = outcome.status == ERROR and "out of memory" in outcome.reason.lower()
    return own or outcome.reason.startswith(NO_ROOM) or bool(outcome.fault("out_of_memory"))


class Checker:
    def __init__(
        self, plan: Plan, implementation: Implementation, pool: Pool, vendor: Vendor, on_card: bool
    ) -> None:
        self.implementation, self.name, self.pool = implementation, implementation.name, pool
        self._plan, self._vendor, self.on_card = plan, vendor, on_card
        offer = pool.ask(Offers(self.name), plan.settings.timeout)
        self.provided, self.absent_names, declared = offer
        if not isinstance(declared, Mapping):
            raise HarnessError(f"SUPPORTS of {self.name} must be a dict, not {declared!r}")
        configured = {} if self.name == OURS else plan.settings.supports
        self._supports = parse_supports({**declared, **configured}, plan.all_specs)
        self._memory, self.log = MemoryLock(), CallLog()
        self._spent_s: dict[str, float] = collections.defaultdict(float)
        self._started: set[Worker] = set()
        self._hangs: collections.Counter[str] = collections.Counter()

    def notes(self) -> Iterator[str]:
        for op in (op for op in self._plan.specs if op in self.provided):
            if precision := " and ".join(self._supports[op].precision):
                yield f"The bound of {op} allows for {precision}, which {self.name} declares."

    def tolerance(self, case: Case) -> Tolerance:
        return self._plan.policy.tolerance(self._supports[case.op], case)

    def cannot_run(self, case: Case) -> Outcome | None:
        calls = self._plan.all_specs[case.op].calls
        dtypes = case.dtypes
        with contextlib.suppress(CaseEndedError):  # the worker then says why there is no call
            tensors = calls.call(case).tensors if self._vendor.missing_dtypes else ()
            dtypes |= {tensor.dtype for tensor in tensors}
        if missing := dtypes.intersection(self._vendor.missing_dtypes):
            return Outcome(UNSUPPORTED, reason=f"{self._vendor.name} has no {min(missing)}")
        if self.on_card:
            return None
        if case.scenario in (STREAMS, OTHER_DEVICE):
            return Outcome(NOT_CHECKED, reason="needs a card: streams and devices")
        if (elements := calls.elements(case)) > INTERPRETER_ELEMENTS:
            what = "offsets past 2^31 and rare draws" if elements >= HUGE else "very large grids"
            what = "" if self._plan.settings.own_cases else f" ({what})"
            return Outcome(NOT_CHECKED, reason=f"needs a card: over 2^21 elements{what}")
        return None

    def settle(self, case: Case, outcome: Outcome) -> Outcome:
        """The outcome in the light of what the user has declared."""
        spec = self._plan.all_specs[case.op]
        return self._plan.policy.apply(spec, self._supports[case.op], case, outcome)

    def judge(self, worker: Worker, case: Case) -> Outcome:
        if self._hangs[case.op] >= _MOST_HANGS:
            return Outcome(NOT_CHECKED, reason=f"{case.op} has hung {_MOST_HANGS} times")
        if self._spent_s[case.op] > (budget_s := self._plan.budget_s(case.op, self.on_card)):
            return Outcome(
                NOT_CHECKED, reason=f"the op's {budget_s:g} s were spent; --budget gives more"
            )
        if worker not in self._started:  # its start is no op's time
            self._started.add(worker)
            with contextlib.suppress(WorkerLostError):
                worker.ask(Environment(starts_device=True), self._plan.settings.timeout)
        began = time.monotonic()
        outcome = self.judge_again(worker, case)
        self._spent_s[case.op] += time.monotonic() - began
        self._hangs[case.op] += bool(outcome.fault("hang"))
        return outcome

    def judge_again(self, worker: Worker, case: Case, impatient: bool = False) -> Outcome:
        """As `judge`, however often the op has hung."""
        if refusal := self.cannot_run(case):
            return refusal
        timeout_s, huge = self._plan.settings.timeout, self._plan.elements(case) >= HUGE
        if impatient or self._hangs[case.op] >= _PATIENT_HANGS:
            timeout_s = min(timeout_s, max(timeout_s / 6, 2.0))
        request = Judge(self.name, case, self.tolerance(case))
        with self._memory.shared(huge):
            outcome = ask_verdict(worker, request, timeout_s)
        if self.on_card and lacked_memory(outcome):
            with self._memory.alone():  # other workers may have had the memory
                outcome = ask_verdict(worker, request, timeout_s)
            if outcome.status == ERROR and lacked_memory(outcome):
                outcome = Outcome(NOT_CHECKED, reason=NO_ROOM)
        outcome = self.settle(case, outcome)
        self.log.note(worker, case, outcome, huge)
        return outcome
