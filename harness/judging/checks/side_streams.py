"""Catching a call that returns while its work is still running on another stream.

Its caller would read a result that is not yet written. Whether that goes wrong is a matter of luck,
so each other stream that the call puts work on is held up for a while first. If the call waits for
that stream, as it must, the caller's own stream ends after it.

The launches of an extension or of CuPy cannot be hooked. So a stream is also held as soon as the
call switches to it or makes it wait. That alone does not prove that the stream has work, so it is a
fault only if a result then changes after the call has returned.

To hold a stream is to queue a delay on it, so that the work behind the delay starts late.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...devices.vendors.adapters import Adapter, Gpu
from ...inputs.bits import exact_copy, same_bits
from ...model.faults import Fault, Kind
from ..oracles.steps import UNWRITTEN
from .kernel_writes import is_dense

UNJOINED_STREAM = Fault(
    Kind.STREAM,
    "the call returns while its work is still running on another stream",
    "the current stream waits for that one, as with `current_stream().wait_stream(side)`",
)


class SideStreams:
    """The streams other than the caller's that one call uses. With no GPU there are none."""

    def __init__(self, adapter: Adapter) -> None:
        self._gpu = adapter if isinstance(adapter, Gpu) else None
        self._callers_stream = self._gpu and self._gpu.module.current_stream()
        self._with_work: list[Any] = []
        self._prepared: list[Any] = []  # these may have been given work that no hook sees

    def note_op(self, func: Any, args: Any) -> None:
        """Hold the current stream if the aten op that is about to run puts work on it."""
        if self._gpu is None or func.is_view:
            return
        if func.overloadpacket.__name__ not in (*UNWRITTEN, "record_stream", "set_"):
            device = self._gpu.device.type
            if any(torch.is_tensor(x) and x.device.type == device and x.numel() for x in args):
                self.note_work()

    def note_work(self) -> None:
        """Hold the current stream, on which work is about to be put, unless it is the caller's."""
        self._hold_current(self._with_work)

    def _hold_current(self, held: list[Any]) -> None:
        """Hold the current stream and add it to `held`, unless it is there or is the caller's."""
        if self._gpu is None:
            return
        stream = self._gpu.module.current_stream()
        if stream == self._callers_stream or stream in held:
            return
        if not self._gpu.module.is_current_stream_capturing():
            held.append(stream)
            self._gpu.hold()

    @contextlib.contextmanager
    def watching_switches(self) -> Iterator[None]:
        """Hold each stream that the block switches to, or makes wait for another."""
        module: Any = self._gpu and self._gpu.module
        if not hasattr(module, "set_stream"):
            yield
            return
        set_stream, wait_event = module.set_stream, module.Stream.wait_event

        def set_and_hold(stream: Any) -> None:
            set_stream(stream)
            self._hold_current(self._prepared)

        def wait_and_hold(stream: Any, event: Any) -> None:
            wait_event(stream, event)
            current = module.current_stream()
            if stream.device == current.device:
                set_and_hold(stream)
                set_stream(current)

        module.set_stream, module.Stream.wait_event = set_and_hold, wait_and_hold
        try:
            yield
        finally:
            module.set_stream, module.Stream.wait_event = set_stream, wait_event

    def are_still_running(self, outputs: Any = ()) -> bool:
        """Return whether the call has left work running. `outputs` are the tensors it may write."""
        if not (self._gpu and self._callers_stream and (self._with_work or self._prepared)):
            return False
        self._callers_stream.synchronize()
        if not all(stream.query() for stream in self._with_work):
            return True
        if all(stream.query() for stream in self._prepared):
            return False
        tensors = [leaf.detach() for leaf in tree_leaves(outputs) if is_dense(leaf)]
        at_return = [exact_copy(tensor) for tensor in tensors]
        self._gpu.synchronize()
        return not all(map(same_bits, tensors, at_return))
