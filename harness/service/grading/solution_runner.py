"""Calling a solution from the worker: one guarded call, or a timed loop of calls.

The worker is the process that grades, and the solution runs in a process of its own. In a guarded
call, the solution's memory, streams and threads are watched. In a loop, nothing is.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...devices.emulation.host import on_the_host_unless
from ...devices.vendors.adapters import Adapter
from ...frontends.problems.convention import ready_call
from ...frontends.problems.objects import is_defined_by_a_problem, opened
from ...frontends.problems.op import PreparedProblemCase, ProblemOp
from ...inputs.layouts import lay_out
from ...judging.checks.guards import HUGE, NAN
from ...judging.oracles.bound import as_tensor, flatten
from ...model.faults import CaseEndedError, Obstacle, not_checked
from ...model.grade import SolutionSource
from . import messages
from .fair_timing import TimingCore, ready_to_time
from .gpu_lock import GpuLock
from .messages import Tensors
from .process import CheatError, SolutionProcess
from .shared_buffer import aligned_bytes
from .verdicts import discrepancy

# Watching makes each of PyTorch's ops slower. So a call gets this many times the reference's time
# beyond the timeout.
_WATCHING_SLOWS = 30


def secret_seed() -> int:
    """Return a random seed that a solution cannot predict."""
    return secrets.randbelow(2**31 - 2**20) + 1


def buffer_bytes_for(prepared: PreparedProblemCase) -> int:
    """Return the bytes of the shared buffer that a call needs, for its inputs or its results."""
    return max(
        aligned_bytes(prepared.values),
        aligned_bytes(map(as_tensor, prepared.device_results().values())),
    )


def _with_poisoned_buffers(prepared: PreparedProblemCase) -> list[torch.Tensor]:
    """Return the inputs' values, with poison in the output buffers that are among them.

    The problem only allocates those, so a solution may not count on finding zeros there. They keep
    their zeros if the reference's own results depend on them.
    """
    if not prepared.built.buffers:
        return prepared.values
    # `buffers` holds indices of inputs, and a poison's `fresh` is its byte for unwritten memory.
    byte, poisoned = (HUGE if prepared.case.seed % 2 else NAN).fresh, list(prepared.values)
    for index in prepared.built.buffers:
        poisoned[index] = torch.empty_like(poisoned[index])
        poisoned[index].untyped_storage().fill_(byte)
    pairs = zip(poisoned, prepared.call.tensors, strict=True)
    copies = [lay_out(values, arg.layout) for values, arg in pairs]
    # With no GPU, `OnTheHost` sends the reference's `device="cuda"` to the CPU.
    device = on_the_host_unless(prepared.adapter.on_gpu)
    with contextlib.suppress(Exception), device:
        returned = flatten(prepared.bind(prepared.spec.problem.reference, copies)())
        results = {name: as_tensor(returned[name]) for name in prepared.result_types}
        if not discrepancy(results, prepared.device_results()):
            return poisoned
    return prepared.values


@dataclass
class LoopResult:
    """The solution's and the reference's results of a loop, and their mean seconds per call."""

    results: list[Tensors]
    expected: list[Tensors]
    solution_s: float
    reference_s: float


class SolutionRunner:
    """A solution that is ready to be called. If its process dies, the next call starts another.

    Attributes:
        has_kernels: Whether it defines a Triton kernel.
        inherits: Whether its class derives from the reference's `Model`.
        reuses_memory: Whether a later call of a loop has overwritten an earlier call's results.
    """

    def __init__(
        self,
        start: Callable[[], SolutionProcess],
        solution: SolutionSource,
        adapter: Adapter,
        gpu_lock: GpuLock,
    ) -> None:
        self._start, self._solution, self._adapter = start, solution, adapter
        self._gpu_lock, self._extra_s = gpu_lock, 0.0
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
                with self._gpu_lock.released():  # it may still be starting the device
                    self.process.release_memory()
                self.process.grow_buffer(0)
            except CaseEndedError as ended:  # none of the solution's code has run yet
                cause = ended.outcome.reason or ended.outcome.faults[0].actual
                raise not_checked(f"its process cannot start: {cause}", Obstacle.MEMORY) from None
            solution = self._solution
            entry = (solution.entry_file, solution.entry_point, solution.takes_outputs)
            reply = self.process.ask(messages.ImportSolution(*entry, spec.problem.convention))
            self.has_kernels, self.inherits = reply.has_kernels, reply.inherits
            self._is_imported = True

    def _arguments(
        self, prepared: PreparedProblemCase, is_guarded: bool = False
    ) -> messages.Arguments:
        """Copy a call's input tensors into the shared memory, and return their description."""
        for leaf in filter(is_defined_by_a_problem, prepared.call.leaves):  # such as a function
            raise not_checked(
                f"an input of the type {type(leaf).__name__} needs the problem's code"
            )
        values = _with_poisoned_buffers(prepared) if is_guarded else prepared.values
        locations = [self.process.buffer.put(tensor) for tensor in values]
        # The shape and dtype of each output, for a solution that is handed its output tensors.
        destinations = prepared.spec.problem.destinations(prepared.case.sizes)
        # These are the positional arguments, with placeholders for tensors. `opened` takes apart
        # objects of the problem's classes, so that the solution's process can rebuild them.
        described = opened(prepared.call.described()[0], for_solution=True)
        return messages.Arguments(described, locations, destinations)

    def call(
        self, prepared: PreparedProblemCase, skips_kernels: bool
    ) -> tuple[Tensors, messages.Reply]:
        """Make one guarded call, and return its results and the process's whole reply.

        With `skips_kernels`, Triton launches do nothing. Raises CaseEndedError if the call does not
        return.
        """
        self.prepare(prepared.spec)
        self.process.grow_buffer(buffer_bytes_for(prepared))
        everything = range(len(prepared.values)) if prepared.spec.problem.may_change_inputs else ()
        may_change = frozenset([*prepared.contract.effects.changes, *everything])
        arguments = self._arguments(prepared, is_guarded=True)
        request = messages.GuardedCall(arguments, prepared.case.seed, may_change, skips_kernels)
        self._adapter.synchronize()
        self._extra_s = max(self._extra_s, _WATCHING_SLOWS * prepared.reference_s)
        reply = self.process.ask(request, self._extra_s)
        return self._results(reply, 1)[0], reply

    def _results(self, reply: messages.Reply, count: int) -> list[Tensors]:
        """Return the results of `count` calls, copied out of the shared memory."""
        if len(reply.results) != count:
            raise CheatError("it answers in place of the grader's own code")
        results = list(map(self.process.results, reply.results))
        self._adapter.synchronize()
        return results

    def _run_solution(
        self,
        calls: Sequence[PreparedProblemCase],
        warm_ups: Sequence[PreparedProblemCase],
        call_bytes: int,
        seed: int,
        core: TimingCore,
    ) -> tuple[float, messages.Reply]:
        """Run a loop of the solution, and return its seconds and the reply with its results.

        `core` is the CPU core on which both the solution and the reference make their timed calls.
        """
        self.prepare(calls[0].spec)
        every_call = [*warm_ups, *calls]
        call_bytes = max(call_bytes, *(aligned_bytes(prepared.values) for prepared in every_call))
        self.process.grow_buffer(len(every_call) * call_bytes)
        request = messages.PrepareLoop(
            list(map(self._arguments, warm_ups)),
            list(map(self._arguments, calls)),
            seed,
            core.is_timed,
        )
        self._adapter.synchronize()
        with core.for_solution(self.process.pid):
            elapsed_s = self.process.time_loop(request, self._extra_s, core.pins)
        reply = self.process.ask(messages.FetchResults())
        self.reuses_memory |= reply.reuses_memory
        return elapsed_s, reply

    def warm_up(self, calls: Sequence[PreparedProblemCase], call_bytes: int) -> None:
        """Make calls as if they were timed, and drop their times and results."""
        self._run_solution(calls, [], call_bytes, 0, TimingCore(is_timed=True))

    def run_loop(
        self,
        calls: Sequence[PreparedProblemCase],
        warm_ups: Sequence[PreparedProblemCase],
        call_bytes: int,
        is_timed: bool,
    ) -> LoopResult | None:
        """Make the same calls of the solution and then of the reference, and time both.

        Return None the first time that a call overwrites an earlier one's results. From then on,
        the solution's process copies each result as it comes.

        Parameters:
            warm_ups: Calls that come first, and are neither timed nor judged.
            call_bytes: The bytes of the shared buffer that one call needs.
            is_timed: Whether the times will be reported.
        """
        seed, was_copying, core = secret_seed(), self.reuses_memory, TimingCore(is_timed)
        solution_s, reply = self._run_solution(calls, warm_ups, call_bytes, seed, core)
        if reply.reuses_memory and not was_copying:
            return None
        results = self._results(reply, len(calls))
        device = on_the_host_unless(self._adapter.on_gpu)
        # The solution's process is stopped meanwhile, so that it cannot slow the reference down.
        with self.process.frozen(), core.for_reference(), device:
            expected, reference_s = self._run_reference(calls, warm_ups, seed)
        return LoopResult(results, expected, solution_s / len(calls), reference_s / len(calls))

    def _run_reference(
        self,
        calls: Sequence[PreparedProblemCase],
        warm_ups: Sequence[PreparedProblemCase],
        seed: int,
    ) -> tuple[list[Tensors], float]:
        """Run a loop of the reference, and return each call's results and the total seconds."""
        problem, device = calls[0].spec.problem, self._adapter.device
        synchronize = self._adapter.module.synchronize

        def bind(prepared: PreparedProblemCase) -> Callable[[], Any]:
            return ready_call(problem.function, prepared.call.bind(prepared.tensors(device))[0])

        # These are the same steps as in the solution's process.
        for functions in [list(map(bind, warm_ups)), list(map(bind, calls))]:
            returned = []
            with ready_to_time(self._adapter, seed):
                began = time.perf_counter()
                returned = [call() for call in functions]
                synchronize()
                elapsed_s = time.perf_counter() - began
        leaves = (flatten(problem.convention.named(each)).items() for each in returned)
        return [{name: x for name, x in each if x is not None} for each in leaves], elapsed_s
