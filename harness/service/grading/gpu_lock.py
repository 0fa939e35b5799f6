"""A lock on a GPU, which any number of workers may share to check, or one may hold alone to time.

A worker is a process that grades solutions. One that wants to time first locks a byte of a second
file, the pause file. The others see that and pause wherever they are, within milliseconds, so that
nobody stands idle until the longest check has ended. A solution's call pauses only if it is slow,
and only where it runs Python code.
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

_UNLOCKED, _SHARED, _EXCLUSIVE = fcntl.LOCK_UN, fcntl.LOCK_SH, fcntl.LOCK_EX
_PAUSE = signal.SIGUSR2  # never sent: `interrupt_main` runs this signal's handler
_POLL_EVERY_S, _TRY_EVERY_S = 0.01, 0.002
# If one worker's slow call has not paused after `_PATIENCE_S`, the workers that have paused may go
# on, and are asked to pause again every `_ASK_EVERY_S`. After `_INSIST_AFTER_S` they stay paused
# until that call ends, since otherwise nothing might ever be timed.
_PATIENCE_S, _ASK_EVERY_S, _INSIST_AFTER_S = 1.0, 4.0, 20.0


def lock_file(adapter: Adapter, purpose: str) -> IO[str]:
    """Open a file that all of this user's graders on the current GPU have in common."""
    properties = adapter.module.get_device_properties(adapter.module.current_device())
    cache_folder().mkdir(parents=True, exist_ok=True)
    name = f"gpu-{digest(str(getattr(properties, 'uuid', '')))}.{purpose}"
    return (cache_folder() / name).open("a+")


class GpuLock:
    """One worker's hold on the lock. Use it in the main thread. With no GPU it does nothing."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._held, self._may_pause = adapter, _UNLOCKED, True
        self._waited_s, self._waiting_since = 0.0, 0.0
        if adapter.on_gpu:
            self._pause_file, self._lock = lock_file(adapter, "pause"), lock_file(adapter, "lock")
            signal.signal(_PAUSE, self._pause)
            threading.Thread(target=self._watch_for_pauses, daemon=True).start()

    def clock(self) -> float:
        """Return a time in seconds, which stands still while this worker waits for the lock."""
        return (self._waiting_since or time.monotonic()) - self._waited_s

    def is_wanted_alone(self) -> bool:
        """Return whether this worker shares a GPU that another wants to time on."""
        try:
            if self._held == _SHARED:
                os.lockf(self._pause_file.fileno(), os.F_TEST, 0)
        except OSError:
            return True
        return False

    def shared(self) -> contextlib.AbstractContextManager[None]:
        """Use the GPU in a block, along with other workers that are not timing."""
        return self._holding(_SHARED)

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """Have the GPU to this worker alone for a block, in order to time."""
        return self._holding(_EXCLUSIVE)

    def released(self) -> contextlib.AbstractContextManager[None]:
        """Release the lock for a block that does not use the GPU, such as a compile."""
        return self._holding(_UNLOCKED)

    @contextlib.contextmanager
    def without_pauses(self) -> Iterator[None]:
        """Keep the lock in a block, as while the solution's process is using the GPU."""
        before, self._may_pause = self._may_pause, False
        try:
            yield
        finally:
            self._may_pause = before

    @contextlib.contextmanager
    def _holding(self, mode: int) -> Iterator[None]:
        """Hold the lock in `mode` for a block, and then go back to the mode before."""
        before = self._held
        try:
            self._take(mode)
            yield
        finally:
            self._take(before)

    def _take(self, mode: int) -> None:
        """Wait for the GPU to be idle, release the lock, and take it anew in `mode`."""
        if not self._adapter.on_gpu or mode == self._held:
            return
        with self.without_pauses():
            try:
                self._adapter.synchronize()
            finally:
                self._held = _UNLOCKED
                fcntl.flock(self._lock, fcntl.LOCK_UN)
                fcntl.lockf(self._pause_file, fcntl.LOCK_UN)
            self._waiting_since = time.monotonic()
            try:
                self._wait_for(mode)
            finally:
                waited_s, self._waiting_since = time.monotonic() - self._waiting_since, 0.0
                self._waited_s += waited_s
            self._held = mode

    def _wait_for(self, mode: int) -> None:
        """Block until the lock is held in `mode`.

        A worker that wants to time first asks the others to pause. One that wants to share the GPU
        first waits until nobody is asking that.
        """
        if mode == _EXCLUSIVE:
            deadline = time.monotonic() + _INSIST_AFTER_S
            fcntl.lockf(self._pause_file, fcntl.LOCK_EX, 1, os.getpid())
            while time.monotonic() < deadline and not self._try_exclusive_briefly():
                fcntl.lockf(self._pause_file, fcntl.LOCK_UN)
                time.sleep(-time.monotonic() % _ASK_EVERY_S)  # all who wait then ask together
                fcntl.lockf(self._pause_file, fcntl.LOCK_EX, 1, os.getpid())
        elif mode == _SHARED:
            fcntl.lockf(self._pause_file, fcntl.LOCK_SH)
            fcntl.lockf(self._pause_file, fcntl.LOCK_UN)
        fcntl.flock(self._lock, mode)

    def _try_exclusive_briefly(self) -> bool:
        """Take the lock exclusively, unless workers that share it keep it for `_PATIENCE_S`."""
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            if self._try(_EXCLUSIVE):
                return True
            if not self._try(_SHARED):  # another worker is timing, so everyone has paused
                deadline = time.monotonic() + _PATIENCE_S
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            time.sleep(_TRY_EVERY_S)
        return False

    def _try(self, mode: int) -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self._lock, mode | fcntl.LOCK_NB)
            return True
        return False

    def _watch_for_pauses(self) -> None:
        """Poll forever, and pause the main thread if it shares a GPU that another wants alone."""
        while True:
            time.sleep(_POLL_EVERY_S)
            if self.is_wanted_alone():
                _thread.interrupt_main(_PAUSE)

    def _pause(self, *_: object) -> None:
        """Release a shared lock and take it again, which waits until the timing has ended."""
        if self._may_pause and self._held == _SHARED:
            with self.released():
                pass
