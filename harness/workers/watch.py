"""Following one request by the events that its worker sends, to tell slow work from a hang.

A request usually asks the worker to check a case, by calling the implementation and the reference.
If the worker hangs or dies, the case's `Outcome` depends on whose code was running.
"""

import contextlib
import enum
import math
import signal
import time
from collections.abc import Iterator, Sequence

import psutil

from ..isolation.compilers import LONGEST_BUILD_S, includes_a_compiler
from ..model.faults import NO_ROOM, Fault, Kind, Obstacle, Outcome, Status, failed, skipped
from .events import Event

HARNESS_WORK_S = 600.0  # the time limit for the harness's own code
# A request that keeps making progress may take this many times its `timeout_s`.
_MAX_TIMEOUTS_WITH_PROGRESS = 20
# A process that uses fewer CPU seconds between two checks is idle.
_BUSY_CPU_S = 0.025


class Phase(enum.Enum):
    """Whose code the worker is running."""

    HARNESS = enum.auto()
    IMPLEMENTATION = enum.auto()
    SMALL_REFERENCE = enum.auto()  # a user's reference, on input so small that it should be quick
    LARGE_REFERENCE = enum.auto()  # a reference on input so large that it may be slow


_PHASE_AFTER = {
    Event.CALLING: Phase.IMPLEMENTATION,
    Event.CALLING_SMALL_REFERENCE: Phase.SMALL_REFERENCE,
    Event.CALLING_LARGE_REFERENCE: Phase.LARGE_REFERENCE,
    Event.RETURNED: Phase.HARNESS,
}


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # most real-time signals have no name
        return f"signal {number}"


class WorkerLostError(Exception):
    """The request ended the worker's process. The next request starts a new process.

    Parameters:
        outcome: What the loss means for the case.
        is_certain: False if an earlier request or another process may be to blame. The request is
            then worth trying again.
    """

    def __init__(self, outcome: Outcome, is_certain: bool = True) -> None:
        super().__init__(outcome, is_certain)
        self.outcome, self.is_certain = outcome, is_certain

    def __str__(self) -> str:
        return self.outcome.reason or self.outcome.faults[0].actual


class Watch:
    """Holds one request to its time limits, which are in seconds.

    Parameters:
        server: The process that works on the request.
        timeout_s: The longest that users' code may run between two signs of progress.
        budget_s: The longest that the whole request may take, without its compiles and imports.
        compiling_s: The longest that its compiles may take together.
        imports_too: Whether importing the implementation is held to `timeout_s`, as a call is.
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
        self._compiling_s, self._imports_too = min(compiling_s, LONGEST_BUILD_S), imports_too
        # The times of the request's start, the latest sign of progress, and the latest `check`.
        self._began = self._progressed = self._checked = time.monotonic()
        self._phase, self._has_run_implementation = Phase.HARNESS, False
        self._open_compiles, self._is_importing = 0, False
        # The seconds spent on compiling so far, and the process's CPU time when it was last read.
        self._compiled_s = self._cpu_s = 0.0

    def check(self, events: Sequence[Event]) -> None:
        """Take in the events since the last check, and raise WorkerLostError past a time limit.

        A request that makes progress but exceeds `budget_s` or `compiling_s` is left unchecked.
        One with no progress for `timeout_s`, or with no end in many times that, has hung.
        """
        now = time.monotonic()
        was_compiling = self._was_compiling(events)
        if was_compiling:
            self._compiled_s += now - self._checked
            self._began += now - self._checked  # so no other limit counts this time
        self._checked = now
        for event in events:
            self._note(event, now)
        if events or was_compiling or self._is_at_work():
            self._progressed = now
            # Only a request that is at work is cut short, so that the budget hides no hang.
            if now - self._began > self._budget_s and not self._is_importing:
                reason = "it took longer than one case may of the op's budget"
                raise WorkerLostError(skipped(Obstacle.BUDGET, reason))
        if was_compiling and self._compiled_s > self._compiling_s:
            reason = f"it was still compiling after {self._compiling_s:g} s"
            raise WorkerLostError(skipped(Obstacle.BUDGET, reason))
        longest_s = _MAX_TIMEOUTS_WITH_PROGRESS * self._timeout_s
        # A call that has compiled for long gets more time too: it is probably an autotuner, which
        # runs trials between its compiles.
        if self._phase is not Phase.IMPLEMENTATION or self._compiled_s > self._timeout_s:
            longest_s = max(longest_s, HARNESS_WORK_S)
        if now - self._progressed > self._timeout_s or now - self._began > longest_s:
            raise self._hang(now)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Count the time of a block against no limit."""
        before = time.monotonic()
        yield
        stopped_s = time.monotonic() - before
        self._began += stopped_s
        self._progressed += stopped_s
        self._checked += stopped_s

    def _was_compiling(self, events: Sequence[Event]) -> bool:
        """Return whether the time since the last check was spent on compiling."""
        if self._open_compiles or Event.COMPILER_SEEN in events:
            return True
        if not events:
            with contextlib.suppress(psutil.Error):
                return includes_a_compiler(self._server.children(recursive=True))
        return False

    def _note(self, event: Event, now: float) -> None:
        """Update whose code is running, and how many compiles are open."""
        # An import counts against no budget. If it did, a worker that was restarted for one slow
        # case could be cut short while importing, and so on for every later case.
        if self._is_importing and event is Event.RETURNED:
            self._began, self._is_importing = now, False
        if event is Event.IMPORTING:
            self._began, self._is_importing = now, not self._imports_too
            event = Event.CALLING if self._imports_too else Event.RETURNED
        self._phase = _PHASE_AFTER.get(event, self._phase)
        self._has_run_implementation |= self._phase is Phase.IMPLEMENTATION
        if event is Event.COMPILE_BEGAN:
            self._open_compiles += 1
        elif event is Event.COMPILE_ENDED:
            self._open_compiles -= 1

    def _is_at_work(self) -> bool:
        """Return whether the worker is making progress although it has sent no event."""
        if self._phase is Phase.LARGE_REFERENCE:  # it is slow if it computes, and hung if idle
            with contextlib.suppress(psutil.Error):
                before, self._cpu_s = self._cpu_s, sum(self._server.cpu_times()[:2])
                return self._cpu_s - before > _BUSY_CPU_S
        return self._phase is Phase.HARNESS

    def _hang(self, now: float) -> WorkerLostError:
        """Return the error for a request past its time limit, by whose code was running."""
        message = f"no return after {now - self._began:.0f} s"
        if self._phase is Phase.IMPLEMENTATION:
            return WorkerLostError(failed(Kind.HANG, message, "a result"))
        if now - self._progressed > self._timeout_s:
            message = f"the reference hangs: no return after {self._timeout_s:g} s"
            return WorkerLostError(Outcome(Status.ERROR, reason=message, obstacle=Obstacle.HANGS))
        return WorkerLostError(skipped(Obstacle.HARNESS, f"in the reference, {message}"))

    def death(self, status: int, last_events: Sequence[Event]) -> WorkerLostError:
        """Return the error to raise now that the worker's process has ended with this exit status.

        A negative status is the number of the signal that killed the process. The outcome depends
        on whose code was running, which `last_events` brings up to date:

        - In the implementation, any death is a fault.
        - Elsewhere, SIGKILL is a lack of memory, and the case is not checked.
        - But a reference that exits, or that is killed on small input, is an error of its spec.
        - Any other death is a fault if the implementation has run in this request, since it may
          have corrupted memory. If it has not run, the case is not checked.
        """
        for event in last_events:
            self._note(event, time.monotonic())
        if status == -signal.SIGKILL:
            fault = Fault(Kind.OUT_OF_MEMORY, "the process was killed, as when memory runs out")
        elif status >= 0:
            fault = Fault(Kind.CRASH, f"the process exits, with status {status}")
        else:
            fault = Fault(Kind.CRASH, f"the process dies of {_signal_name(-status)}")
        outcome, reason = failed(fault.kind, fault.actual), f"in the reference, {fault.actual}"
        if self._phase is Phase.IMPLEMENTATION:
            # The memory may have been taken by another process, so a kill gets a second try.
            return WorkerLostError(outcome, is_certain=status != -signal.SIGKILL)
        in_reference = self._phase is not Phase.HARNESS
        if status == -signal.SIGKILL and self._phase is not Phase.SMALL_REFERENCE:
            outcome = skipped(Obstacle.MEMORY, f"{NO_ROOM}: {reason}")
        elif in_reference and (status >= 0 or status == -signal.SIGKILL):
            outcome = Outcome(Status.ERROR, reason=reason)
        elif not self._has_run_implementation:  # some of PyTorch's own kernels crash on rare input
            outcome = skipped(Obstacle.HARNESS, reason)
        return WorkerLostError(outcome, is_certain=False)
