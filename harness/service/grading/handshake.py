"""Starting and stopping the worker's clock around a loop of calls in the solution's process.

The worker is the process that grades, and the solution is the submitted code. A message would have
to wake the other process, which can take as long as the loop. So both processes poll flags in
shared memory, and are awake when the clock starts and when it stops.
"""

import enum
import math
import mmap
import os
import time

_POLLS_BETWEEN_YIELDS = 1000


class Flag(enum.IntEnum):
    READY = 0  # set by the solution's process
    START = 1  # set by the worker, just after it has read its clock
    DONE = 2  # set by the solution's process, once the device is idle


class Handshake:
    """One process's view of the flags, which lie in the memory file `file`."""

    def __init__(self, file: int) -> None:
        os.ftruncate(file, mmap.PAGESIZE)
        self._flags = mmap.mmap(file, mmap.PAGESIZE)

    def clear(self) -> None:
        self._flags[: len(Flag)] = bytes(len(Flag))

    def set(self, flag: Flag) -> None:
        self._flags[flag] = 1

    def spin_until(self, flag: Flag, longest_s: float = math.inf) -> bool:
        """Poll until the flag is set, and return False if `longest_s` seconds pass first."""
        flags, deadline = self._flags, time.monotonic() + longest_s
        while time.monotonic() < deadline:
            for _ in range(_POLLS_BETWEEN_YIELDS):
                if flags[flag]:
                    return True
            os.sched_yield()  # the other process may be waiting for this core
        return False

    def close(self) -> None:
        self._flags.close()
