"""Calling a solution several times back to back, with nothing watching, while the worker times it.

This runs in the solution's process. The worker, which grades it, is another process.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....devices.triton_internals.interpreting.budget import ProgramBudget
from ....devices.triton_internals.interpreting.poison import LoadPoison
from ....inputs.call import Call
from ....inputs.layouts import lay_out
from ..fair_timing import ready_to_time
from ..handshake import Flag, Handshake
from ..messages import Arguments, PrepareLoop, Reply, Tensors
from ..shared_buffer import SharedBuffer, tensor_at
from .solution import Solution, copied


class CallLoops:
    """Makes loops of calls. Each takes three steps: `prepare`, `run` and `fetch`."""

    def __init__(self, solution: Solution, buffer: SharedBuffer, handshake: Handshake) -> None:
        self._solution, self._buffer, self._handshake = solution, buffer, handshake
        self._adapter, self._inputs = solution.adapter, torch.empty(0)
        # It is looked up now, so that the solution cannot put another function in its place.
        self._synchronize = self._adapter.module.synchronize
        self._calls: list[Callable[[], Any]] = []
        self._seed = 0
        # The last loop's results: the tensors themselves, and their values when the calls
        # returned. The two differ only if the solution has left threads running.
        self._live = self._at_return = list[Tensors]()
        self._copies_results = False  # set once a call has overwritten an earlier call's results

    def forget_inputs(self) -> None:
        self._inputs = torch.empty(0)

    def prepare(self, request: PrepareLoop) -> Reply:
        """Make the warm-up calls, and then get the timed calls ready.

        The timed inputs are copied in last, so that a warm-up call cannot start to work on them.
        """
        size = self._end_of([*request.warm_ups, *request.calls])
        if len(self._inputs) != size:  # otherwise the addresses stay, and only the values change
            self.forget_inputs()
            self._inputs = torch.empty(size, dtype=torch.uint8, device=self._adapter.device)
        for call in self._bound(request.warm_ups):
            with LoadPoison(0, 0), self._solution.attempt():
                call()
        self._calls, self._seed = self._bound(request.calls), request.seed
        return Reply()

    def _end_of(self, calls: Sequence[Arguments]) -> int:
        """Return the byte offset in the shared buffer at which the inputs of these calls end."""
        locations = [location for arguments in calls for location in arguments.locations]
        ends = (each.offset + tensor_at(self._buffer.memory, each).nbytes for each in locations)
        return max(ends, default=0)

    def _bound(self, calls: Sequence[Arguments]) -> list[Callable[[], Any]]:
        """Copy some calls' inputs out of the shared buffer, and return a function for each call."""
        end = self._end_of(calls)
        self._inputs[:end].copy_(self._buffer.memory[:end])
        with self._solution.attempt():
            return [self._solution.bound(each, self._tensors(each)) for each in calls]

    def _tensors(self, arguments: Arguments) -> list[torch.Tensor]:
        """Return one call's inputs, each with a storage of its own size and the wanted layout."""
        tensors, described = [], Call.of(arguments.described, {}).tensors
        for arg, location in zip(described, arguments.locations, strict=True):
            view, start = tensor_at(self._inputs, location), location.offset
            storage = self._inputs.untyped_storage()[start : start + view.nbytes]
            tensor = view.new_empty(0).set_(storage, 0, view.shape, view.stride())
            tensors.append(tensor if arg.layout == "contiguous" else lay_out(tensor, arg.layout))
        return tensors

    def run(self) -> Reply:
        """Make the prepared calls, and keep their results as they are when the clock stops."""
        solution, calls, self._calls = self._solution, self._calls, []
        ready = ready_to_time(self._adapter, self._seed)
        with LoadPoison(0, 0), solution.attempt(), ProgramBudget(), ready:
            self._handshake.set(Flag.READY)
            self._handshake.spin_until(Flag.START)
            if self._copies_results:
                returned = [copied(solution.results(call())) for call in calls]
            else:
                returned = [call() for call in calls]
            self._synchronize()
            self._handshake.set(Flag.DONE)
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
