"""Catching a call that returns while its work is still running on another stream.

Its caller would read a result that is not yet written. Whether that goes wrong is a matter of luck,
so a delay is first queued on each other stream that the call puts work on. If the call waits for
that stream, as it must, the caller's own stream ends after it.

The launches of an extension or of CuPy cannot be hooked. So a stream is also delayed as soon as the
call switches to it or makes it wait. That alone does not prove that the stream has work, so it is a
fault only if a result then changes after the call has returned.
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
        self._maybe_with_work: list[Any] = []  # these may have work that no hook sees

    def note_op(self, func: Any, args: Any) -> None:
        """Delay the current stream if the aten op that is about to run puts work on it."""
        if self._gpu is None or func.is_view:
            return
        # `UNWRITTEN` has the ops, such as `empty`, that only allocate.
        if func.overloadpacket.__name__ not in (*UNWRITTEN, "record_stream", "set_"):
            device = self._gpu.device.type
            if any(torch.is_tensor(x) and x.device.type == device and x.numel() for x in args):
                self.note_work()

    def note_work(self) -> None:
        """Delay the current stream, on which work is about to be put, unless it is the caller's."""
        self._delay_current(self._with_work)

    def _delay_current(self, delayed: list[Any]) -> None:
        """Delay the current stream and add it to `delayed`, unless it is there or the caller's."""
        if self._gpu is None:
            return
        stream = self._gpu.module.current_stream()
        if stream == self._callers_stream or stream in delayed:
            return
        if not self._gpu.module.is_current_stream_capturing():
            delayed.append(stream)
            self._gpu.hold()  # queues work that keeps the stream busy for a while

    @contextlib.contextmanager
    def watching_switches(self) -> Iterator[None]:
        """Delay each stream that the block switches to, or makes wait for another."""
        module: Any = self._gpu and self._gpu.module
        if not hasattr(module, "set_stream"):
            yield
            return
        set_stream, wait_event = module.set_stream, module.Stream.wait_event

        def set_and_delay(stream: Any) -> None:
            set_stream(stream)
            self._delay_current(self._maybe_with_work)

        def wait_and_delay(stream: Any, event: Any) -> None:
            wait_event(stream, event)
            current = module.current_stream()
            if stream.device == current.device:
                set_and_delay(stream)
                set_stream(current)

        module.set_stream, module.Stream.wait_event = set_and_delay, wait_and_delay
        try:
            yield
        finally:
            module.set_stream, module.Stream.wait_event = set_stream, wait_event

    def are_still_running(self, outputs: Any = ()) -> bool:
        """Return whether the call has left work running. `outputs` are the tensors it may write."""
        if not (self._gpu and self._callers_stream and (self._with_work or self._maybe_with_work)):
            return False
        self._callers_stream.synchronize()
        if not all(stream.query() for stream in self._with_work):
            return True
        if all(stream.query() for stream in self._maybe_with_work):
            return False
        tensors = [leaf.detach() for leaf in tree_leaves(outputs) if is_dense(leaf)]
        at_return = [exact_copy(tensor) for tensor in tensors]
        self._gpu.synchronize()
        return not all(map(same_bits, tensors, at_return))
