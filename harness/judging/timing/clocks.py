"""Ways to time a batch of calls."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...devices.vendors.adapters import Adapter, Gpu

# How each clock is named in a record's `method`.
EVENTS = "device events behind a held stream, cold cache"
WALL = "synchronised wall time, cold cache (events failed)"
INTERPRETER = "wall time in Triton's interpreter"


@dataclass(frozen=True)
class BatchTime:
    """The times of one whole batch of calls, in seconds."""

    device_s: float
    host_s: float  # how long the host took to queue the calls
    starved: bool = False  # the device began the batch before the host had queued all of it
    hidden_s: float = 0.0  # how long the device went on working after the batch's last event


class WallClock:
    """Times a batch between two waits for the device. It serves where events are missing."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self.method = WALL if adapter.on_gpu else INTERPRETER

    def time(self, batch: Callable[[], object], host_s: float) -> BatchTime:
        """Time `batch`. `host_s` is unused, and is there to match `EventClock.time`."""
        self._adapter.synchronize()
        began = time.perf_counter()
        batch()
        queued = time.perf_counter()
        self._adapter.synchronize()
        return BatchTime(time.perf_counter() - began, queued - began)


class EventClock:
    """Times a batch between two device events.

    If the device had to wait for each launch, the events would time the host. So `gpu.hold` keeps
    the stream busy with dummy work until the host has queued the whole batch.
    """

    method = EVENTS

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._start, self._end = (gpu.module.Event(enable_timing=True) for _ in range(2))
        cycles = 4_000_000
        for _ in range(2):  # the first pass loads the kernel and wakes the clocks
            self._start.record()
            gpu.hold(cycles)
            self._end.record()
            self._end.synchronize()
        self._cycles_per_s = cycles / (self._start.elapsed_time(self._end) / 1e3)

    def time(self, batch: Callable[[], object], host_s: float) -> BatchTime:
        """Time `batch`. `host_s` is how long the host is expected to need to queue it."""
        self._gpu.hold(int((1.5 * host_s + 2e-4) * self._cycles_per_s))
        self._start.record()
        began = time.perf_counter()
        batch()
        queued = time.perf_counter()
        self._end.record()
        starved = self._start.query()
        self._end.synchronize()
        ended = time.perf_counter()
        self._gpu.synchronize()
        hidden_s = time.perf_counter() - ended
        return BatchTime(
            self._start.elapsed_time(self._end) / 1e3, queued - began, starved, hidden_s
        )


Clock = WallClock | EventClock


@functools.cache
def clock_for(adapter: Adapter) -> Clock:
    """Return the event clock if the device's events work, and otherwise the wall clock."""
    if isinstance(adapter, Gpu):
        try:
            return EventClock(adapter)
        except (AttributeError, RuntimeError, TypeError, ZeroDivisionError):
            pass
    return WallClock(adapter)
