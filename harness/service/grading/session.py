"""Calling one solution: one guarded call at a time, or a burst of calls on the worker's clock."""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...devices.emulation.host import OnTheHost
from ...devices.vendors.adapters import Adapter
from ...frontends.problems.convention import ready_call
from ...frontends.problems.op import ProblemOp, TaskProblem
from ...judging.oracles.bound import as_tensor, flatten
from ...model.case import Case
from ...model.faults import CaseEndedError, Obstacle, not_checked
from ...model.grade import SolutionSource
from . import messages
from .arena import room_for
from .process import CheatError, SolutionProcess
from .solution import flush_cache

Tensors = dict[str, torch.Tensor]
_PINGS = 30


def secret_seed() -> int:
    return secrets.randbelow(2**31 - 2**20) + 1


def room_of(problem: TaskProblem) -> int:
    """Return the bytes of shared memory that a call needs: for its inputs, then for its results."""
    return max(
        room_for(problem.values), room_for(map(as_tensor, problem.device_results().values()))
    )


@dataclass
class Burst:
    """A burst of calls, each on inputs that no process has seen before. Times are for one call."""

    problems: list[TaskProblem]
    room: int  # the bytes of shared memory for one call
    results: list[Tensors] = field(default_factory=list)
    expected: list[Tensors] = field(default_factory=list)
    solution_s: float = 0.0
    reference_s: float = 0.0


class Session:
    """A solution that is ready to be called. If its process dies, the next call starts another."""

    def __init__(
        self,
        start: Callable[[], SolutionProcess],
        solution: SolutionSource,
        adapter: Adapter,
    ) -> None:
        self._start, self._solution, self._adapter = start, solution, adapter
        self.process, self._is_imported = start(), False
        self.has_kernels = self.inherits = self.reuses_memory = False

    def restart(self) -> None:
        self.process.close()
        self.process, self._is_imported = self._start(), False

    def prepare(self, spec: ProblemOp) -> None:
        """Import the solution, unless its process has done so."""
        if not self.process.is_alive:
            self.restart()
        if not self._is_imported:
            try:
                self.process.make_room(0)
                self._round_trip_s = min(self._ping() for _ in range(_PINGS))
            except CaseEndedError as ended:  # none of the solution's code has run yet
                cause = ended.outcome.reason or ended.outcome.faults[0].actual
                raise not_checked(f"its process cannot start: {cause}", Obstacle.MEMORY) from None
            solution = self._solution
            entry = (solution.entry_file, solution.entry_point, solution.takes_outputs)
            reply = self.process.ask(messages.Import(*entry, spec.task.convention))
            self.has_kernels, self.inherits, self._is_imported = (
                reply.has_kernels,
                reply.inherits,
                True,
            )

    def _ping(self) -> float:
        """Time a burst of no calls, while the process runs none of the solution's code."""
        self.process.ask(messages.Go())
        return self.process.answered_at - self.process.asked_at

    def _arguments(self, problem: TaskProblem) -> messages.Arguments:
        for leaf in problem.call.leaves:
            if type(leaf).__module__.startswith("_harness_problem"):
                raise not_checked(
                    f"an input is a {type(leaf).__name__}, a class of the reference's"
                )
        slots = [self.process.arena.put(tensor) for tensor in problem.values]
        destinations = problem.spec.task.destinations(problem.case.sizes)
        return messages.Arguments(problem.call.described()[0], slots, destinations)

    def call(self, problem: TaskProblem, skips_kernels: bool) -> tuple[Tensors, messages.Reply]:
        """Make one call under guard. Raises CaseEndedError if it does not return."""
        self.prepare(problem.spec)
        self.process.make_room(room_of(problem))
        everything = range(len(problem.values)) if problem.spec.task.may_change_inputs else ()
        may_change = frozenset([*problem.contract.effects.changes, *everything])
        order = messages.Check(
            self._arguments(problem), problem.case.seed, may_change, skips_kernels
        )
        self._adapter.synchronize()
        reply = self.process.ask(order)
        return self._results(reply, 1)[0], reply

    def _results(self, reply: messages.Reply, count: int) -> list[Tensors]:
        if len(reply.results) != count:
            raise CheatError("it answers in place of the grader's own code")
        results = list(map(self.process.results, reply.results))
        self._adapter.synchronize()
        return results

    def new_burst(self, spec: ProblemOp, case: Case, count: int, room: int) -> Burst:
        cases = [case.replace(seed=secret_seed()) for _ in range(count)]
        problems = [TaskProblem(spec, each, self._adapter) for each in cases]
        # The inputs are made now, so that no other worker waits for that.
        return Burst(problems, max(room, *(room_for(each.values) for each in problems)))

    def time(self, burst: Burst, may_repeat: bool = True) -> Burst:
        """Run a burst through the solution and through the reference, and fill in its fields."""
        first, count, seed = burst.problems[0], len(burst.problems), secret_seed()
        self.prepare(first.spec)
        (process := self.process).make_room(count * burst.room)
        calls = list(map(self._arguments, burst.problems))
        self._adapter.synchronize()
        process.ask(messages.Load(calls, seed))
        process.ask(messages.Go())
        elapsed_s = process.answered_at - process.asked_at
        reply = process.ask(messages.Fetch())
        if reply.reuses_memory and may_repeat:  # from now on, it copies each result as it comes
            self.reuses_memory = True
            return self.time(self.new_burst(first.spec, first.case, count, burst.room), False)
        burst.results = self._results(reply, count)
        # A round trip may be quicker than it was, but a burst is not made to look much shorter.
        burst.solution_s = max(elapsed_s - self._round_trip_s, elapsed_s / 2) / count
        with process.frozen(), contextlib.nullcontext() if self._adapter.on_gpu else OnTheHost():
            burst.expected, burst.reference_s = self._time_reference(burst.problems, seed)
        return burst

    def _time_reference(
        self, problems: Sequence[TaskProblem], seed: int
    ) -> tuple[list[Any], float]:
        task, device = problems[0].spec.task, self._adapter.device
        calls = [ready_call(task.function, p.call.bind(p.tensors(device))[0]) for p in problems]
        self._adapter.default_generator().manual_seed(seed)
        flush_cache(self._adapter)
        began = time.perf_counter()
        returned = [call() for call in calls]
        self._adapter.synchronize()
        elapsed_s = time.perf_counter() - began
        leaves = (flatten(task.convention.named(each)).items() for each in returned)
        expected = [{name: x for name, x in each if x is not None} for each in leaves]
        return expected, elapsed_s / len(calls)
