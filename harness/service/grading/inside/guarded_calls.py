"""Calling a solution on guarded memory, while its ops, streams and threads are watched.

A solution is the code submitted for a benchmark problem. A guarded tensor lies between two bands of
known bytes, so that a stray write shows. Those bytes, which also fill new tensors, are the poison:
they read as NaN or as a huge number, so that a stray read spoils the result.
"""

import sys
from typing import Any

import torch
from msgspec.structs import replace

from ....devices.triton_internals import hooks, launch_calls
from ....devices.triton_internals.interpreting.poison import LoadPoison
from ....devices.triton_internals.precisions import watching_precisions
from ....frontends.problems.convention import ModuleCaller
from ....inputs.bits import same_bits
from ....inputs.call import Call, TensorArg, tensors_in
from ....inputs.layouts import place
from ....judging.checks.guards import HUGE, NAN, Guarded
from ....judging.checks.side_streams import SideStreams
from ....model.faults import CaseEndedError, Fault, Kind, Status
from ..messages import GuardedCall, Reply, TensorLocation, WorkSplit
from ..shared_buffer import SharedBuffer, tensor_at
from .solution import Solution, copied
from .work_tracker import WorkTracker

_LATE_STREAM = "it returns while its work is still running on another stream"


class GuardedCalls:
    """Answers the worker's `GuardedCall` requests.

    Calls of the same shapes get their inputs at the same addresses, which exposes a solution that
    caches its results by address.
    """

    def __init__(self, solution: Solution, buffer: SharedBuffer) -> None:
        self._solution, self._buffer, self._adapter = solution, buffer, solution.adapter
        self._inputs: dict[Any, list[Guarded]] = {}
        # Whether any call so far has captured a CUDA graph, and whether any has launched a kernel.
        self._has_graphs = self._has_launched = False

    def forget_inputs(self) -> None:
        self._inputs.clear()

    def call(self, request: GuardedCall) -> Reply:
        """Make one call, and reply with its results, its memory faults and what did the work."""
        solution, arguments = self._solution, request.arguments
        poison = HUGE if request.seed % 2 else NAN  # by the seed, so that a rerun gets the same
        call = Call.of(arguments.described, {})
        inputs = self._guarded(call.tensors, arguments.locations, poison.around)
        pairs = zip(inputs, call.tensors, strict=True)
        tensors = [guarded.tensor.view(getattr(torch, arg.dtype)) for guarded, arg in pairs]
        streams, precisions = SideStreams(self._adapter), set[str]()
        inputs_and_weights = list(tensors)
        if isinstance(solution.function, ModuleCaller):  # an `nn.Module`, which is built first
            with solution.attempt():
                module = solution.function.built(*call.bind(tensors)[0])
                inputs_and_weights += tensors_in(
                    [list(module.parameters()), list(module.buffers())]
                )
        tracker = WorkTracker(
            self._adapter, poison.fresh, streams.note_op, inputs_and_weights, request.skips_kernels
        )
        self._adapter.default_generator().manual_seed(request.seed)
        # In the interpreter, a masked lane reads as 0, and a load outside every tensor as poison.
        with LoadPoison(0, poison.around), solution.attempt():
            with (
                streams.watching_switches(),
                tracker,
                launch_calls.around_launches(tracker.around_launch),
                hooks.watching_launches(streams.note_work),
                watching_precisions(precisions),
                solution.tampering.holding_new_threads(),
            ):
                returned = solution.bind(arguments, tensors)()
            has_threads, results = solution.tampering.has_threads(), solution.results(returned)
            # The copy will show whether a thread changes the results after the call has returned.
            at_return = copied(results) if has_threads else results
            if not tracker.saw_graph_capture and streams.are_still_running((results, tensors)):
                solution.cheats.append(_LATE_STREAM)
        if has_threads:
            solution.note_late_threads([results], [at_return])
        if tracker.launch_error:
            self._end_if_beyond_this_machine(tracker.launch_error)
        work = tracker.work_split(results, inputs)
        self._has_graphs |= tracker.saw_graph_capture
        self._has_launched |= bool(tracker.launches)
        faults = [*tracker.faults(), *self._faults_of_inputs(request, inputs, call.tensors)]
        return Reply(
            results=self._buffer.write_results([at_return]),
            faults=faults,
            work=self._with_hidden_work(work),
            precisions=sorted(precisions),
        )

    def _with_hidden_work(self, work: WorkSplit) -> WorkSplit:
        """Correct `work` if an extension, a CUDA graph or `torch.compile` may hide some of it.

        If the solution has no kernel of its own, all the hidden work is PyTorch's, so none is
        credited to it. In a `WorkSplit`, `copies` says that a kernel only copied what PyTorch had
        computed, and `unseen` that the results depend on memory that nothing watched has written.
        """
        if self._solution.has_built_an_extension():
            # A kernel that seems to copy PyTorch's result may be copying the extension's.
            unseen = work.unseen or work.copies or self._has_graphs
            return replace(work, copies=False, unseen=unseen, has_hidden_kernels=True)
        dynamo = sys.modules.get("torch._dynamo.utils")
        if not (self._has_graphs or (dynamo and dynamo.counters["stats"]["unique_graphs"])):
            return work
        if self._has_launched or self._solution.has_kernels:
            return replace(work, unseen=work.unseen or self._has_graphs, has_hidden_kernels=True)
        return WorkSplit()

    def _guarded(
        self, described: list[TensorArg], locations: list[TensorLocation], byte: int
    ) -> list[Guarded]:
        """Copy the inputs from the shared buffer into guarded tensors, whose bands hold `byte`."""
        key = tuple((arg.shape, arg.layout, arg.dtype) for arg in described)
        if key not in self._inputs:
            self._inputs.clear()
            self._inputs[key] = [
                Guarded(place(shape, layout), _storable(dtype), self._adapter.device, byte)
                for shape, layout, dtype in key
            ]
        for guarded, location in zip(self._inputs[key], locations, strict=True):
            guarded.load(tensor_at(self._buffer.memory, location).view(guarded.tensor.dtype), byte)
        return self._inputs[key]

    def _faults_of_inputs(
        self, request: GuardedCall, inputs: list[Guarded], described: list[TensorArg]
    ) -> list[Fault]:
        """Return a fault for each input that was changed, or whose bands were written."""
        faults = []
        for index, (guarded, arg) in enumerate(zip(inputs, described, strict=True)):
            if not guarded.bands_are_intact():
                faults.append(Fault(Kind.STRAY_WRITE, f"memory beside {arg.name} was written"))
            original = tensor_at(self._buffer.memory, request.arguments.locations[index])
            if index not in request.may_change and not same_bits(guarded.view(), original):
                message = f"the input {arg.name} differs after the call"
                faults.append(Fault(Kind.INPUT_CHANGED, message))
        return faults

    def _end_if_beyond_this_machine(self, error: BaseException) -> None:
        """End the call if the solution has caught an error that is no fault of its own."""
        try:
            with self._solution.attempt():
                raise error
        except CaseEndedError as ended:
            outcome = ended.outcome
            if outcome.status is Status.NOT_CHECKED or outcome.fault(Kind.OUT_OF_MEMORY):
                raise


def _storable(name: str) -> torch.dtype:
    """Return the dtype, or bytes in place of packed 4-bit floats, which torch cannot copy."""
    return torch.uint8 if name.startswith("float4") else getattr(torch, name)
