"""The conditions under which both a solution and its reference are timed.

They run in different processes, and a call of a few microseconds mostly costs CPU time. So each
must find the CPU and the GPU in the same state, or the speedup would compare the processes.
"""

import contextlib
import ctypes
import gc
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from ...devices.vendors.adapters import Adapter, Gpu

_MADV_POPULATE_WRITE = 23  # from Linux 5.14 on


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


def unshare_heap() -> None:
    """Give a forked process its own copy of every page of its heap, where Linux can.

    Otherwise each page is copied when `malloc` first hands out a part of it. Those page faults go
    on for hundreds of calls, and each takes about as long as launching a kernel.
    """
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith("[heap]"):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            region = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*region, _MADV_POPULATE_WRITE)


class TimingCore:
    """The CPU core on which the solution, and then the reference, make their timed calls.

    Cores differ in speed, as when another program uses a hyperthread of one. The worker stays awake
    while the solution runs, so it moves to another core meanwhile.

    Parameters:
        is_timed: Whether the calls are timed. If not, they run wherever the system puts them.

    Attributes:
        pins: Whether the processes are pinned to cores, which takes timed calls and a second core.
    """

    def __init__(self, is_timed: bool) -> None:
        self._allowed, core = os.sched_getaffinity(0), psutil.Process().cpu_num()
        self._core = {core}
        self._others = self._allowed - _hyperthreads_of(core) or self._allowed - self._core
        self.is_timed, self.pins = is_timed, is_timed and bool(self._others)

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
        if self.pins:
            with contextlib.suppress(OSError):  # the solution's process may have died
                os.sched_setaffinity(pid, cores)


def _hyperthreads_of(cpu: int) -> set[int]:
    """Return the logical CPUs that share a physical core with `cpu`, as far as Linux tells."""
    with contextlib.suppress(OSError, ValueError):
        text = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings").read_text()
        mask = int(text.replace(",", ""), 16)
        return {number for number in range(mask.bit_length()) if mask >> number & 1}
    return {cpu}
