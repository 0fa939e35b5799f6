"""Starting and stopping the worker's clock around a loop of calls in the solution's process.

The worker is the process that grades, and the solution is the submitted code. A message would have
to wake the other process, which can take as long as the loop. So both processes poll flags in
shared memory, and are awake when the clock starts and when it stops.

The flags are used twice: first around the warm-up calls, whose time is dropped, and then around the
timed ones. The code that starts and stops the clock is then in the CPU's caches too.
"""

import contextlib
import ctypes
import enum
import math
import mmap
import os
import threading
import time
from collections.abc import Iterator

_POLLS_BETWEEN_YIELDS = 1000
_SPIN_LOCK_OFFSET = 64  # in the file, after the flags


class Flag(enum.IntEnum):
    READY = 0  # set by the solution's process
    START = 1  # set by the worker, just after it has read its clock
    DONE = 2  # set by the solution's process, once the device is idle


class Round(enum.IntEnum):
    """The value that a flag is set to. A flag at a later value has passed the earlier ones."""

    WARM_UP = 1
    TIMED = 2


class Handshake:
    """One process's view of the flags, which lie in the memory file `file`."""

    def __init__(self, file: int) -> None:
        os.ftruncate(file, mmap.PAGESIZE)
        self._flags = mmap.mmap(file, mmap.PAGESIZE)
        # Polling in Python slows down a hyperthread of the same core by half. Waiting for a spin
        # lock does not, so the worker does that, and the lock is released when `DONE` is set.
        libc = ctypes.CDLL(None)
        self._lock, self._unlock = libc.pthread_spin_lock, libc.pthread_spin_unlock
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._flags))
        self._spin_lock = ctypes.c_void_p(start + _SPIN_LOCK_OFFSET)
        self._waits_on_the_lock = False

    def clear(self) -> None:
        self._flags[: len(Flag)] = bytes(len(Flag))

    def set(self, flag: Flag, value: Round) -> None:
        self._flags[flag] = value
        if flag is Flag.DONE:
            self._unlock(self._spin_lock)

    @contextlib.contextmanager
    def waiting_gently(self, longest_s: float) -> Iterator[None]:
        """Make `spin_until` wait for `DONE` on the spin lock in the block, and not by polling.

        A thread releases the lock every `longest_s` seconds, in case the other process never does.
        """
        has_ended = threading.Event()

        def release_now_and_then() -> None:
            while not has_ended.wait(longest_s):
                self._unlock(self._spin_lock)

        (thread := threading.Thread(target=release_now_and_then)).start()
        self._waits_on_the_lock = True
        try:
            yield
        finally:
            self._waits_on_the_lock = False
            has_ended.set()
            thread.join()

    def spin_until(self, flag: Flag, value: Round, longest_s: float = math.inf) -> bool:
        """Poll until the flag has the value, and return False if `longest_s` seconds pass first."""
        flags, deadline = self._flags, time.monotonic() + longest_s
        if flag is Flag.DONE and self._waits_on_the_lock:
            while flags[flag] < value and time.monotonic() < deadline:
                self._lock(self._spin_lock)
            return flags[flag] >= value
        while time.monotonic() < deadline:
            for _ in range(_POLLS_BETWEEN_YIELDS):
                if flags[flag] >= value:
                    return True
            os.sched_yield()  # the other process may be waiting for this core
        return False

    def close(self) -> None:
        self._flags.close()
