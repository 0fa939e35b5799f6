"""Catching a call that returns while its work is still running on another stream.

Its caller would read a result that is not yet written. Whether that goes wrong is a matter of luck,
so each other stream that the call puts work on is held up for a while first. If the call waits for
that stream, as it must, the caller's own stream ends after it.
"""

from typing import Any

import torch

from ...devices.vendors.adapters import Adapter, Gpu
from ...model.faults import Fault, Kind
from ..oracles.steps import UNWRITTEN

UNJOINED_STREAM = Fault(
    Kind.STREAM,
    "the call returns while its work is still running on another stream",
    "the current stream waits for that one, as with `current_stream().wait_stream(side)`",
)
_HOLD_CYCLES = 60_000_000  # some 30 ms


class SideStreams:
    """The streams other than the caller's that one call uses. With no GPU there are none."""

    def __init__(self, adapter: Adapter) -> None:
        self._gpu = adapter if isinstance(adapter, Gpu) else None
        self._callers = self._gpu and self._gpu.module.current_stream()
        self._held: list[Any] = []

    def note_op(self, func: Any, args: Any) -> None:
        """Call this before an op is dispatched."""
        if self._gpu is None or func.is_view:
            return
        if func.overloadpacket.__name__ not in (*UNWRITTEN, "record_stream", "set_"):
            device = self._gpu.device.type
            if any(torch.is_tensor(x) and x.device.type == device and x.numel() for x in args):
                self.note_work()

    def note_work(self) -> None:
        """Call this before work is put on the current stream."""
        if self._gpu is None or (stream := self._gpu.module.current_stream()) == self._callers:
            return
        if stream not in self._held and not self._gpu.module.is_current_stream_capturing():
            self._held.append(stream)
            self._gpu.hold(_HOLD_CYCLES)

    def are_still_running(self) -> bool:
        """Call this when the call has returned."""
        if not (self._held and self._callers):
            return False
        self._callers.synchronize()
        return not all(stream.query() for stream in self._held)
