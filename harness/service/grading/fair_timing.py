"""The conditions under which both a solution and its reference are timed.

They run in different processes, and a call of a few microseconds mostly costs CPU time. So each
must find the CPU and the GPU in the same state, or the speedup would compare the processes.
"""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from ...devices.vendors.adapters import Adapter, Gpu


@contextlib.contextmanager
def ready_to_time(adapter: Adapter, seed: int) -> Iterator[None]:
    """Start a block with a flushed L2 cache and an idle GPU, and collect no garbage in it."""
    adapter.default_generator().manual_seed(seed)
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        if isinstance(adapter, Gpu):
            torch.zeros(2 * adapter.cache_bytes(), dtype=torch.uint8, device=adapter.device)
        adapter.synchronize()
        yield
    finally:
        if was_enabled:
            gc.enable()


class TimingCore:
    """The CPU core on which the solution, and then the reference, make their timed calls.

    The worker polls a flag while the solution runs. On the other hyperthread of the solution's
    core, that would slow the solution down, so the worker moves to another core meanwhile.

    Parameters:
        pins: Whether to pin anything. Calls that are not timed run wherever the system puts them.
    """

    def __init__(self, pins: bool) -> None:
        self._allowed, core = os.sched_getaffinity(0), psutil.Process().cpu_num()
        self._core, self._others = {core}, self._allowed - _hyperthreads_of(core)
        self._pins = pins and bool(self._others)

    @contextlib.contextmanager
    def for_solution(self, pid: int) -> Iterator[None]:
        """Give the core to the process `pid` for a block, and keep this process off it."""
        with self._pinned(0, self._others), self._pinned(pid, self._core):
            yield

    def for_reference(self) -> contextlib.AbstractContextManager[None]:
        """Run this process on the core for a block."""
        return self._pinned(0, self._core)

    @contextlib.contextmanager
    def _pinned(self, pid: int, cores: set[int]) -> Iterator[None]:
        """Restrict a process's main thread to these cores for a block. 0 is this process."""
        self._set_affinity(pid, cores)
        try:
            yield
        finally:
            self._set_affinity(pid, self._allowed)

    def _set_affinity(self, pid: int, cores: set[int]) -> None:
        if self._pins:
            with contextlib.suppress(OSError):  # the solution's process may have died
                os.sched_setaffinity(pid, cores)


def _hyperthreads_of(cpu: int) -> set[int]:
    """Return the logical CPUs that share a physical core with `cpu`, as far as Linux tells."""
    with contextlib.suppress(OSError, ValueError):
        text = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings").read_text()
        mask = int(text.replace(",", ""), 16)
        return {number for number in range(mask.bit_length()) if mask >> number & 1}
    return {cpu}
