"""Sharing a GPU's memory among workers, so that large calls wait for each other and do not fail.

The memory is divided into parts, and each part is a byte of a file that a worker can lock.

A worker is a process that grades submitted solutions, and several may share one GPU.
"""

import contextlib
import fcntl
import time
from collections.abc import Iterator

from ...devices.vendors.adapters import Adapter
from .gpu_turns import GpuTurns, lock_file

_PARTS = 16
_CHOOSING = _PARTS  # the byte that a worker locks while it looks for free parts
_TRY_EVERY_S = 0.02
# The memory that the solution, the reference and their comparison need together, for each element
# of a call's largest tensor.
_BYTES_PER_ELEMENT = 48


def _part_bytes(adapter: Adapter) -> int:
    module = adapter.module
    return module.get_device_properties(module.current_device()).total_memory // _PARTS


def release_if_much_is_cached(adapter: Adapter) -> None:
    """Give back what torch's allocator has cached, if other processes might miss it."""
    if adapter.on_gpu and adapter.module.memory_reserved() > _part_bytes(adapter) // 4:
        adapter.release_memory()


class GpuMemory:
    """One worker's claim on the memory of its GPU. With no GPU, no call is large."""

    def __init__(self, adapter: Adapter, turns: GpuTurns) -> None:
        self._adapter, self._turns = adapter, turns
        if adapter.on_gpu:
            self._file = lock_file(adapter, "memory")

    def parts_for(self, elements: int) -> int:
        """Return the parts that a call needs, given its largest tensor. A small one needs none."""
        if not self._adapter.on_gpu:
            return 0
        return min(round(elements * _BYTES_PER_ELEMENT / _part_bytes(self._adapter)), _PARTS)

    @contextlib.contextmanager
    def reserved(self, parts: int) -> Iterator[None]:
        """Wait until so many parts are free, and keep them for the block."""
        try:
            with self._turns.aside():
                while not self._try_to_take(parts):
                    time.sleep(_TRY_EVERY_S)
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)

    def _try_to_take(self, count: int) -> bool:
        """Lock `count` parts, and return whether that many were free.

        It takes all of them or none, so that smaller calls can overtake one that has to wait.
        """
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _CHOOSING)
        for part in range(_PARTS):
            with contextlib.suppress(BlockingIOError, PermissionError):
                if count:
                    fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, part)
                    count -= 1
        fcntl.lockf(self._file, fcntl.LOCK_UN, 0, 0 if count else _CHOOSING)
        return not count
