"""Following one request by the events that its worker sends, to tell slow work from a hang."""

import contextlib
import enum
import math
import signal
import time

import psutil

from ..model.faults import NO_ROOM, Fault, Kind, Obstacle, Outcome, Status, failed, skipped

OWN_WORK_S = 600.0
_PATIENCE = 20  # a request may take this many time limits, if it compiles or makes progress
_COMPILERS = (
    *("ptxas", "nvcc", "cicc", "cc1", "gcc", "g++", "c++", "clang", "ninja", "hipcc", "bisheng"),
)


class Phase(enum.Enum):
    """Whose code the worker is running."""

    HARNESS = enum.auto()
    IMPLEMENTATION = enum.auto()
    SMALL_REFERENCE = enum.auto()  # a user's reference, on input that needs no time to speak of
    LARGE_REFERENCE = enum.auto()


_PHASE_AFTER = {
    "calling": Phase.IMPLEMENTATION,
    "small reference": Phase.SMALL_REFERENCE,
    "large reference": Phase.LARGE_REFERENCE,
    "returned": Phase.HARNESS,
}


class WorkerLostError(Exception):
    """The request ended the worker. The next one starts another.

    Parameters:
        outcome: What the loss means for the case.
        is_certain: False if an earlier request may be to blame, so that a new process should try.
    """

    def __init__(self, outcome: Outcome, is_certain: bool = True) -> None:
        super().__init__(outcome, is_certain)
        self.outcome, self.is_certain = outcome, is_certain

    def __str__(self) -> str:
        return self.outcome.reason or self.outcome.faults[0].actual


class Watch:
    """The limits of one request, in seconds.

    Parameters:
        server: The process that works on the request.
        timeout_s: For users' code between two signs of progress.
        budget_s: For the whole request, less its compiles.
        compiling_s: For its compiles.
        imports_too: Whether importing the implementation counts as a call of it.
    """

    def __init__(
        self,
        server: psutil.Process,
        timeout_s: float,
        budget_s: float = math.inf,
        compiling_s: float = math.inf,
        imports_too: bool = False,
    ) -> None:
        self._server, self._timeout_s, self._budget_s = server, timeout_s, budget_s
        self._compiling_s, self._imports_too = compiling_s, imports_too
        self._began = self._progressed = self._checked = time.monotonic()
        self._phase, self._has_called = Phase.HARNESS, False
        self._compiles, self._compiled_s, self._cpu_s = 0, 0.0, 0.0

    def check(self, event: str | None) -> None:
        """Take in an event, or None after a wait with none. Raise WorkerLostError past a limit."""
        now = time.monotonic()
        if self._compiles:
            self._compiled_s += now - self._checked
        self._checked = now
        if event:
            self._note(event, now)
        if event or self._is_at_work():
            self._progressed = now
            # Only a request that is at work is cut short, so that the budget hides no hang.
            if now - self._began - self._compiled_s > self._budget_s:
                reason = "it took longer than one case may of the op's budget"
                raise WorkerLostError(skipped(Obstacle.BUDGET, reason))
        if self._compiles and self._compiled_s > self._compiling_s:
            reason = f"it was still compiling after {self._compiling_s:g} s"
            raise WorkerLostError(skipped(Obstacle.BUDGET, reason))
        longest_s = _PATIENCE * self._timeout_s
        if self._compiles or self._phase is not Phase.IMPLEMENTATION:
            longest_s = max(longest_s, OWN_WORK_S)
        if now - self._progressed > self._timeout_s or now - self._began > longest_s:
            raise self._hang(now)

    def _note(self, event: str, now: float) -> None:
        if event == "importing":
            self._began = now
            event = "calling" if self._imports_too else "returned"
        self._phase = _PHASE_AFTER.get(event, self._phase)
        self._has_called |= self._phase is Phase.IMPLEMENTATION
        self._compiles += {"compiling": 1, "compiled": -1}.get(event, 0)

    def _is_at_work(self) -> bool:
        if self._phase is Phase.HARNESS or self._compiles:
            return True
        with contextlib.suppress(psutil.Error):
            if self._phase is Phase.LARGE_REFERENCE:  # it is slow if it computes, and hung if idle
                before, self._cpu_s = self._cpu_s, sum(self._server.cpu_times()[:2])
                if self._cpu_s - before > 0.025:
                    return True
            children = self._server.children(recursive=True)
            return any(child.name().startswith(_COMPILERS) for child in children)
        return False

    def _hang(self, now: float) -> WorkerLostError:
        said = f"no return after {now - self._began:.0f} s"
        if self._phase is Phase.IMPLEMENTATION:
            return WorkerLostError(failed(Kind.HANG, said, "a result"))
        if now - self._progressed > self._timeout_s:
            said = f"the reference hangs: no return after {self._timeout_s:g} s"
            return WorkerLostError(Outcome(Status.ERROR, reason=said, obstacle=Obstacle.HANGS))
        return WorkerLostError(skipped(Obstacle.HARNESS, f"in the reference, {said}"))

    def death(self, status: int) -> WorkerLostError:
        """Return what it means that the server has ended with this exit status."""
        if status == -signal.SIGKILL:
            fault = Fault(Kind.OUT_OF_MEMORY, "the process was killed, as when memory runs out")
        elif status >= 0:
            fault = Fault(Kind.CRASH, f"the process exits, with status {status}")
        else:
            fault = Fault(Kind.CRASH, f"the process dies of {signal.Signals(-status).name}")
        outcome, said = failed(fault.kind, fault.actual), f"in the reference, {fault.actual}"
        if self._phase is Phase.IMPLEMENTATION:
            return WorkerLostError(outcome)
        in_reference = self._phase is not Phase.HARNESS
        if status == -signal.SIGKILL and self._phase is not Phase.SMALL_REFERENCE:
            outcome = skipped(Obstacle.MEMORY, f"{NO_ROOM}: {said}")
        elif in_reference and (status >= 0 or status == -signal.SIGKILL):
            outcome = Outcome(Status.ERROR, reason=said)
        elif not self._has_called:  # some of PyTorch's own kernels crash on rare input
            outcome = skipped(Obstacle.HARNESS, said)
        return WorkerLostError(outcome, is_certain=False)
