"""Making a burst of unguarded calls of a solution, on the worker's clock.

A solution is the code submitted for a benchmark problem. It runs in this process, and the worker is
the process that grades it. A burst is several calls made back to back, with nothing watching them,
and timed together. Tensors come and go through the `Arena`, a block of shared memory.
"""

from collections.abc import Callable
from typing import Any

import torch

from ....devices.triton_internals.interpreting.budget import ProgramBudget
from ....devices.triton_internals.interpreting.poison import LoadPoison
from ....devices.vendors.adapters import Adapter, Gpu
from ....inputs.call import Call
from ....inputs.layouts import lay_out
from ..arena import Arena, tensor_at
from ..handshake import Flag, Handshake
from ..messages import Arguments, Load, Reply, Tensors
from .solution import Solution, copied


def flush_cache(adapter: Adapter) -> None:
    """Push the inputs out of the GPU's L2 cache, and wait until the device is idle."""
    if isinstance(adapter, Gpu):
        torch.zeros(2 * adapter.cache_bytes(), dtype=torch.uint8, device=adapter.device)
    adapter.synchronize()


class Bursts:
    """Carries out the orders `Load`, `Go` and `Fetch`, which come in that order."""

    def __init__(self, solution: Solution, arena: Arena, handshake: Handshake) -> None:
        self._solution, self._arena, self._handshake = solution, arena, handshake
        self._adapter, self._inputs = solution.adapter, torch.empty(0)
        # It is looked up now, so that the solution cannot put another function in its place.
        self._synchronize = self._adapter.module.synchronize
        self._calls: list[Callable[[], Any]] = []
        # The last burst's results: the tensors themselves, and their values when the calls
        # returned. The two differ only if the solution has left threads running.
        self._live = self._at_return = list[Tensors]()
        self._copies_results = False  # set once a call has overwritten an earlier call's results

    def forget_inputs(self) -> None:
        self._inputs = torch.empty(0)

    def load(self, order: Load) -> Reply:
        """Copy the burst's inputs out of the shared memory, and prepare a call on each set."""
        memory = self._arena.memory
        slots = [slot for arguments in order.calls for slot in arguments.slots]
        size = max((slot.offset + tensor_at(memory, slot).nbytes for slot in slots), default=0)
        if len(self._inputs) != size:  # otherwise the addresses stay, and only the values change
            self.forget_inputs()
            self._inputs = torch.empty(size, dtype=torch.uint8, device=self._adapter.device)
        self._inputs.copy_(memory[:size])
        with self._solution.attempt():
            self._calls = [self._solution.bound(each, self._tensors(each)) for each in order.calls]
        self._adapter.default_generator().manual_seed(order.seed)
        flush_cache(self._adapter)
        return Reply()

    def _tensors(self, arguments: Arguments) -> list[torch.Tensor]:
        """Return one call's inputs, each with a storage of its own size and the wanted layout."""
        tensors, described = [], Call.of(arguments.described, {}).tensors
        for arg, slot in zip(described, arguments.slots, strict=True):
            view = tensor_at(self._inputs, slot)
            storage = self._inputs.untyped_storage()[slot.offset : slot.offset + view.nbytes]
            tensor = view.new_empty(0).set_(storage, 0, view.shape, view.stride())
            tensors.append(tensor if arg.layout == "contiguous" else lay_out(tensor, arg.layout))
        return tensors

    def go(self) -> Reply:
        """Make the loaded calls, and take their results as they are when the clock stops."""
        solution, calls, self._calls = self._solution, self._calls, []
        with LoadPoison(0, 0), solution.attempt(), ProgramBudget():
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
        """Hand the burst's results to the worker, and say whether any calls shared an output."""
        live, at_return, self._live, self._at_return = self._live, self._at_return, [], []
        if at_return is not live:
            self._solution.note_late_threads(live, at_return)
        addresses = [{x.data_ptr() for x in each.values() if x.numel()} for each in live]
        reuses_memory = sum(map(len, addresses)) > len(set().union(*addresses))
        self._copies_results |= reuses_memory
        return Reply(results=self._arena.hand_over(at_return), reuses_memory=reuses_memory)
