"""Taking turns on a GPU: any number of workers may check on it, or one may time.

A worker that wants to time shuts a gate. The others then pause wherever they are, within
milliseconds, so that nobody stands idle until the longest check has ended.

A worker is a process that grades submitted solutions. Its turn is a shared or an exclusive lock on
one file. The gate is a second file, which is shut while any of its bytes is locked.
"""

import _thread
import contextlib
import fcntl
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import IO

from ...devices.vendors.adapters import Adapter
from ...model.grade import digest
from ...project.config import cache_folder

_NO_TURN, _SHARED, _ALONE = fcntl.LOCK_UN, fcntl.LOCK_SH, fcntl.LOCK_EX
_PAUSE = signal.SIGUSR2  # it only names the handler, and is never sent
_LOOK_EVERY_S = 0.01


def lock_file(adapter: Adapter, purpose: str) -> IO[str]:
    """Open a file that all of this user's graders on the current GPU have in common."""
    properties = adapter.module.get_device_properties(adapter.module.current_device())
    cache_folder().mkdir(parents=True, exist_ok=True)
    name = f"gpu-{digest(str(getattr(properties, 'uuid', '')))}.{purpose}"
    return (cache_folder() / name).open("a+")


class GpuTurns:
    """One worker's turns. Create and use it in the main thread. With no GPU it does nothing."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._held, self._may_pause = adapter, _NO_TURN, True
        self._waited_s, self._waiting_since = 0.0, 0.0
        if adapter.on_gpu:
            self._gate, self._lock = lock_file(adapter, "gate"), lock_file(adapter, "lock")
            signal.signal(_PAUSE, self._pause)
            threading.Thread(target=self._watch_the_gate, daemon=True).start()

    def clock(self) -> float:
        """Return a time in seconds, which stands still while this worker waits for its turn."""
        return (self._waiting_since or time.monotonic()) - self._waited_s

    def shared(self) -> contextlib.AbstractContextManager[None]:
        """Use the GPU in a block, along with other workers that are not timing."""
        return self._holding(_SHARED)

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Have the GPU to this worker alone for a block, in order to time."""
        return self._holding(_ALONE)

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Give up the turn for a block that does not use the GPU, such as a compile."""
        return self._holding(_NO_TURN)

    @contextlib.contextmanager
    def without_pauses(self) -> Iterator[None]:
        """Keep the turn in a block, as while the solution's process is using the GPU."""
        before, self._may_pause = self._may_pause, False
        try:
            yield
        finally:
            self._may_pause = before

    @contextlib.contextmanager
    def _holding(self, turn: int) -> Iterator[None]:
        """Hold `turn` for a block, and then go back to the turn that was held before."""
        before = self._held
        try:
            self._take(turn)
            yield
        finally:
            self._take(before)

    def _take(self, turn: int) -> None:
        """Wait for the GPU to be idle, give up the current turn, and wait until `turn` is held."""
        if not self._adapter.on_gpu or turn == self._held:
            return
        with self.without_pauses():
            try:
                self._adapter.synchronize()
            finally:
                self._held = _NO_TURN
                fcntl.flock(self._lock, fcntl.LOCK_UN)
                fcntl.lockf(self._gate, fcntl.LOCK_UN)
            self._waiting_since = time.monotonic()
            try:
                self._wait_for(turn)
            finally:
                waited_s, self._waiting_since = time.monotonic() - self._waiting_since, 0.0
                self._waited_s += waited_s
            self._held = turn

    def _wait_for(self, turn: int) -> None:
        """Block until `turn` is held.

        A worker that wants to time shuts the gate first. One that wants to share the GPU waits
        until the gate is open.
        """
        if turn == _ALONE:
            fcntl.lockf(self._gate, fcntl.LOCK_EX, 1, os.getpid())
        elif turn == _SHARED:
            fcntl.lockf(self._gate, fcntl.LOCK_SH)
            fcntl.lockf(self._gate, fcntl.LOCK_UN)
        fcntl.flock(self._lock, turn)

    def _watch_the_gate(self) -> None:
        """Poll forever, and make the main thread pause if it shares the GPU and the gate shuts."""
        while True:
            time.sleep(_LOOK_EVERY_S)
            try:
                if self._held == _SHARED:
                    os.lockf(self._gate.fileno(), os.F_TEST, 0)
            except OSError:
                _thread.interrupt_main(_PAUSE)

    def _pause(self, *_: object) -> None:
        """Give up a shared turn and take it again, which waits until the timing has ended."""
        if self._may_pause and self._held == _SHARED:
            with self.aside():
                pass
