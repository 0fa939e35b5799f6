"""Calling a solution several times back to back, with nothing watching, while the worker times it.

This runs in the solution's process. The worker, which grades it, is another process.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ....devices.triton_internals.interpreting.budget import ProgramBudget
from ....devices.triton_internals.interpreting.poison import LoadPoison
from ....inputs.call import Call
from ....inputs.layouts import lay_out
from ..fair_timing import ready_to_time, unshare_heap
from ..handshake import Flag, Handshake, Round
from ..messages import Arguments, PrepareLoop, Reply, Tensors
from ..shared_buffer import SharedBuffer, tensor_at
from .solution import Solution, copied


@dataclass
class _Calls:
    """Calls that are ready to be made, once each source has been copied into its destination."""

    functions: list[Callable[[], Any]]
    copies: list[tuple[torch.Tensor, torch.Tensor]]  # a destination and its source


class CallLoops:
    """Makes loops of calls. Each takes three steps: `prepare`, `run` and `fetch`."""

    def __init__(self, solution: Solution, buffer: SharedBuffer, handshake: Handshake) -> None:
        self._solution, self._buffer, self._handshake = solution, buffer, handshake
        self._adapter, self._inputs = solution.adapter, torch.empty(0)
        # It is looked up now, so that the solution cannot put another function in its place.
        self._synchronize = self._adapter.module.synchronize
        self._rounds: dict[Round, _Calls] = {}
        self._seed, self._shares_its_heap = 0, True
        # The last loop's results: the tensors themselves, and their values when the calls
        # returned. The two differ only if the solution has left threads running.
        self._live = self._at_return = list[Tensors]()
        self._copies_results = False  # set once a call has overwritten an earlier call's results

    def forget_inputs(self) -> None:
        self._inputs = torch.empty(0)

    def prepare(self, request: PrepareLoop) -> Reply:
        """Allocate the inputs of the warm-up calls and of the timed ones, and bind the calls."""
        if request.is_timed and self._shares_its_heap:
            unshare_heap()
            self._shares_its_heap = False
        size = self._end_of([*request.warm_ups, *request.calls])
        if len(self._inputs) != size:  # otherwise the addresses stay, and only the values change
            self.forget_inputs()
            self._inputs = torch.empty(size, dtype=torch.uint8, device=self._adapter.device)
        with self._solution.attempt():
            warm_ups, calls = self._bind(request.warm_ups), self._bind(request.calls)
        self._rounds, self._seed = {Round.WARM_UP: warm_ups, Round.TIMED: calls}, request.seed
        return Reply()

    def _end_of(self, calls: Sequence[Arguments]) -> int:
        """Return the byte offset in the shared buffer at which the inputs of these calls end."""
        locations = [location for arguments in calls for location in arguments.locations]
        ends = (each.offset + tensor_at(self._buffer.memory, each).nbytes for each in locations)
        return max(ends, default=0)

    def _bind(self, calls: Sequence[Arguments]) -> _Calls:
        """Return these calls on inputs that have their own storages, but not yet their values."""
        end = self._end_of(calls)
        ready = _Calls([], [(self._inputs[:end], self._buffer.memory[:end])])
        for arguments in calls:
            tensors, described = [], Call.of(arguments.described, {}).tensors
            for arg, location in zip(described, arguments.locations, strict=True):
                view, start = tensor_at(self._inputs, location), location.offset
                storage = self._inputs.untyped_storage()[start : start + view.nbytes]
                tensor = view.new_empty(0).set_(storage, 0, view.shape, view.stride())
                if arg.layout != "contiguous":
                    tensor = lay_out(tensor, arg.layout)
                    ready.copies.append((_copyable(tensor), _copyable(view)))
                tensors.append(tensor)
            ready.functions.append(self._solution.bind(arguments, tensors))
        return ready

    def run(self) -> Reply:
        """Make the prepared calls, and keep their results as they are when the clock stops.

        In each round, this process signals READY, spins until the worker signals START, makes the
        calls, and signals DONE once the device is idle.

        The timed inputs get their values last, so that a warm-up call cannot start to work on them.
        """
        solution, rounds, self._rounds = self._solution, self._rounds, {}
        # The interpreter puts no poison in loads here, and sets no limit on the number of programs.
        with LoadPoison(0, 0), solution.attempt(), ProgramBudget():
            for each_round, calls in rounds.items():
                returned = []  # which frees the warm-up's results before the clock starts
                for destination, source in calls.copies:
                    destination.copy_(source)
                with ready_to_time(self._adapter, self._seed):
                    self._handshake.set(Flag.READY, each_round)
                    self._handshake.spin_until(Flag.START, each_round)
                    if self._copies_results:
                        returned = [copied(solution.results(call())) for call in calls.functions]
                    else:
                        returned = [call() for call in calls.functions]
                    self._synchronize()
                    self._handshake.set(Flag.DONE, each_round)
        live = returned if self._copies_results else list(map(solution.results, returned))
        self._live = live
        self._at_return = list(map(copied, live)) if solution.tampering.has_threads() else live
        return Reply()

    def fetch(self) -> Reply:
        """Write the loop's results for the worker, and say whether any calls shared an output."""
        live, at_return, self._live, self._at_return = self._live, self._at_return, [], []
        if at_return is not live:
            self._solution.note_late_threads(live, at_return)
        addresses = [{x.data_ptr() for x in each.values() if x.numel()} for each in live]
        reuses_memory = sum(map(len, addresses)) > len(set().union(*addresses))
        self._copies_results |= reuses_memory
        return Reply(results=self._buffer.write_results(at_return), reuses_memory=reuses_memory)


def _copyable(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, as bytes if it may hold packed 4-bit floats, which torch cannot copy."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
