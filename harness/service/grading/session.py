"""Calling one solution: one guarded call at a time, or a burst of calls on the worker's clock.

A solution is the code submitted for a benchmark problem. It runs in its own process, and the worker
is the process that grades it. In a guarded call its memory, streams and threads are watched. A
burst is several unguarded calls, made back to back and timed together. A `PreparedTaskCase` holds
the inputs of one call and the reference's results, and `room` is bytes of shared memory.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...devices.emulation.host import OnTheHost
from ...devices.vendors.adapters import Adapter
from ...frontends.problems.convention import ready_call
from ...frontends.problems.op import PreparedTaskCase, ProblemOp
from ...judging.oracles.bound import as_tensor, flatten
from ...model.faults import CaseEndedError, Obstacle, not_checked
from ...model.grade import SolutionSource
from . import messages
from .arena import room_for
from .gpu_turns import GpuTurns
from .inside.bursts import flush_cache
from .messages import Tensors
from .process import CheatError, SolutionProcess

# Watching makes each of PyTorch's ops slower. So a call gets this many times the reference's time
# beyond the timeout.
_WATCHING_SLOWS = 30


def secret_seed() -> int:
    """Return a random seed that a solution cannot predict."""
    return secrets.randbelow(2**31 - 2**20) + 1


def room_of(prepared: PreparedTaskCase) -> int:
    """Return the bytes of shared memory that a call needs: for its inputs, then for its results."""
    return max(
        room_for(prepared.values), room_for(map(as_tensor, prepared.device_results().values()))
    )


@dataclass
class Burst:
    """The solution's and the reference's results of a burst, and their mean seconds per call."""

    results: list[Tensors]
    expected: list[Tensors]
    solution_s: float
    reference_s: float


class Session:
    """A solution that is ready to be called. If its process dies, the next call starts another."""

    def __init__(
        self,
        start: Callable[[], SolutionProcess],
        solution: SolutionSource,
        adapter: Adapter,
        turns: GpuTurns,
    ) -> None:
        self._start, self._solution, self._adapter = start, solution, adapter
        self._turns, self._extra_s = turns, 0.0
        self.process, self._is_imported = start(), False
        self.has_kernels = self.inherits = self.reuses_memory = False

    def restart(self) -> None:
        self.process.close()
        self.process, self._is_imported = self._start(), False
        self.reuses_memory = False

    def prepare(self, spec: ProblemOp) -> None:
        """Import the solution, unless its process has done so."""
        if not self.process.is_alive:
            self.restart()
        if not self._is_imported:
            try:
                with self._turns.aside():  # it may still be starting the device
                    self.process.release_memory()
                self.process.make_room(0)
            except CaseEndedError as ended:  # none of the solution's code has run yet
                cause = ended.outcome.reason or ended.outcome.faults[0].actual
                raise not_checked(f"its process cannot start: {cause}", Obstacle.MEMORY) from None
            solution = self._solution
            entry = (solution.entry_file, solution.entry_point, solution.takes_outputs)
            reply = self.process.ask(messages.Import(*entry, spec.task.convention))
            self.has_kernels, self.inherits = reply.has_kernels, reply.inherits
            self._is_imported = True

    def _arguments(self, prepared: PreparedTaskCase) -> messages.Arguments:
        """Copy a call's input tensors into the shared memory, and return their description."""
        for leaf in prepared.call.leaves:
            if type(leaf).__module__.startswith("_harness_problem"):
                raise not_checked(
                    f"an input is a {type(leaf).__name__}, a class of the reference's"
                )
        slots = [self.process.arena.put(tensor) for tensor in prepared.values]
        destinations = prepared.spec.task.destinations(prepared.case.sizes)
        return messages.Arguments(prepared.call.described()[0], slots, destinations)

    def call(
        self, prepared: PreparedTaskCase, skips_kernels: bool
    ) -> tuple[Tensors, messages.Reply]:
        """Make one guarded call, and return its results and the process's whole reply.

        With `skips_kernels`, Triton launches do nothing. Raises CaseEndedError if the call does not
        return.
        """
        self.prepare(prepared.spec)
        self.process.make_room(room_of(prepared))
        everything = range(len(prepared.values)) if prepared.spec.task.may_change_inputs else ()
        may_change = frozenset([*prepared.contract.effects.changes, *everything])
        order = messages.Check(
            self._arguments(prepared), prepared.case.seed, may_change, skips_kernels
        )
        self._adapter.synchronize()
        self._extra_s = max(self._extra_s, _WATCHING_SLOWS * prepared.reference_s)
        reply = self.process.ask(order, self._extra_s)
        return self._results(reply, 1)[0], reply

    def _results(self, reply: messages.Reply, count: int) -> list[Tensors]:
        """Return the results of `count` calls, copied out of the shared memory."""
        if len(reply.results) != count:
            raise CheatError("it answers in place of the grader's own code")
        results = list(map(self.process.results, reply.results))
        self._adapter.synchronize()
        return results

    def _run_burst(
        self, prepared_cases: Sequence[PreparedTaskCase], room: int, seed: int
    ) -> tuple[float, messages.Reply]:
        """Call the solution once on each problem, and return the total seconds and the reply."""
        self.prepare(prepared_cases[0].spec)
        room = max(room, *(room_for(prepared.values) for prepared in prepared_cases))
        self.process.make_room(len(prepared_cases) * room)
        calls = list(map(self._arguments, prepared_cases))
        self._adapter.synchronize()
        self.process.ask(messages.Load(calls, seed))
        elapsed_s = self.process.time_burst(self._extra_s)
        reply = self.process.ask(messages.Fetch())
        self.reuses_memory |= reply.reuses_memory
        return elapsed_s, reply

    def warm_up(self, prepared_cases: Sequence[PreparedTaskCase], room: int) -> None:
        """Make unguarded calls that are neither timed nor judged."""
        self._run_burst(prepared_cases, room, 0)

    def time(self, prepared_cases: Sequence[PreparedTaskCase], room: int) -> Burst | None:
        """Run a burst through the solution and through the reference.

        Return None the first time that a call overwrites an earlier one's results. From then on,
        the process copies each result as it comes.

        Parameters:
            room: The bytes of shared memory that one call needs.
        """
        seed, was_copying = secret_seed(), self.reuses_memory
        elapsed_s, reply = self._run_burst(prepared_cases, room, seed)
        if reply.reuses_memory and not was_copying:
            return None
        results = self._results(reply, len(prepared_cases))
        device = contextlib.nullcontext() if self._adapter.on_gpu else OnTheHost()
        with self.process.frozen(), device:
            expected, reference_s = self._time_reference(prepared_cases, seed)
        return Burst(results, expected, elapsed_s / len(prepared_cases), reference_s)

    def _time_reference(
        self, prepared_cases: Sequence[PreparedTaskCase], seed: int
    ) -> tuple[list[Any], float]:
        """Call the reference on each problem, and return the results and the seconds per call."""
        task, device = prepared_cases[0].spec.task, self._adapter.device
        calls = [
            ready_call(task.function, p.call.bind(p.tensors(device))[0]) for p in prepared_cases
        ]
        self._adapter.default_generator().manual_seed(seed)
        flush_cache(self._adapter)
        began = time.perf_counter()
        returned = [call() for call in calls]
        self._adapter.synchronize()
        elapsed_s = time.perf_counter() - began
        leaves = (flatten(task.convention.named(each)).items() for each in returned)
        expected = [{name: x for name, x in each if x is not None} for each in leaves]
        return expected, elapsed_s / len(calls)
