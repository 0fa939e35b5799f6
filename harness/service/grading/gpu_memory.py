"""Sharing a GPU's memory among workers, so that large calls wait for each other and do not fail.

A worker is a process that grades solutions. The memory is divided into 16 equal shares, and a
worker reserves a share by locking one byte of a file.
"""

import contextlib
import fcntl
import math
import time
from collections.abc import Callable, Iterator

from ...devices.vendors.adapters import Adapter
from .gpu_lock import GpuLock, lock_file

ALL_SHARES = 16
_CHOOSING_BYTE = ALL_SHARES  # the byte that a worker locks while it looks for free shares
_TRY_EVERY_S = 0.02
_OVERTAKEN_S = 3.0  # for so long, smaller calls may overtake one that is waiting


def _share_bytes(adapter: Adapter) -> int:
    module = adapter.module  # `torch.cuda`, or the vendor's counterpart
    return module.get_device_properties(module.current_device()).total_memory // ALL_SHARES


def release_if_much_is_cached(adapter: Adapter) -> None:
    """Give back what torch's allocator has cached, if that is over a quarter of a share."""
    if adapter.on_gpu and adapter.module.memory_reserved() > _share_bytes(adapter) // 4:
        adapter.release_memory()


def peak_bytes(adapter: Adapter, work: Callable[[], object]) -> int:
    """Call `work`, and return the most GPU memory that it had allocated at once."""
    if not adapter.on_gpu:
        work()
        return 0
    before = adapter.module.memory_allocated()
    adapter.module.reset_peak_memory_stats()
    work()
    return adapter.module.max_memory_allocated() - before


class GpuMemory:
    """One worker's claim on the memory of its GPU. With no GPU, no call is large."""

    def __init__(self, adapter: Adapter, gpu_lock: GpuLock) -> None:
        self._gpu_lock = gpu_lock
        self.share_bytes = _share_bytes(adapter) if adapter.on_gpu else math.inf
        if adapter.on_gpu:
            self._file = lock_file(adapter, "memory")

    def shares_for(self, size: float) -> int:
        """Return how many shares hold `size` bytes. A small call needs none."""
        return min(round(size / self.share_bytes), ALL_SHARES)

    @contextlib.contextmanager
    def reserved(self, shares: int) -> Iterator[None]:
        """Wait until so many shares are free, and keep them for the block.

        During the wait this worker releases the GPU's lock, so that another may time its calls.
        """
        try:
            with self._gpu_lock.released():
                began = time.monotonic()
                while not self._try_to_take(shares, time.monotonic() - began > _OVERTAKEN_S):
                    time.sleep(_TRY_EVERY_S)
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)

    def _try_to_take(self, count: int, blocks_others: bool) -> bool:
        """Lock `count` shares or none, and return whether that many were free.

        With `blocks_others`, no other worker can take a share until this one has succeeded.
        """
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _CHOOSING_BYTE)
        for share in range(ALL_SHARES):
            with contextlib.suppress(BlockingIOError, PermissionError):
                if count:
                    fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, share)
                    count -= 1
        if count:
            fcntl.lockf(self._file, fcntl.LOCK_UN, ALL_SHARES, 0)
        if not (count and blocks_others):
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _CHOOSING_BYTE)
        return not count
