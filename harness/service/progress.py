"""A worker's reports on what it is doing, by which the harness tells slow work from a hang."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from ..isolation.compilers import CompilerDetector
from ..workers.events import Event

_PROGRESS_EVERY_S = 0.25
_POLL_EVERY_S = 0.2  # shorter than the harness waits for an event, so no compile looks like a hang


class ProgressReporter:
    """Sends events to the harness through `send`.

    While the user's code runs, a thread also looks for compilers that do not announce themselves.
    """

    def __init__(self, send: Callable[[Event], None]) -> None:
        self._send, self._pid = send, os.getpid()
        self._lock = threading.RLock()
        self._last_progress = self._call_began = 0.0
        self.is_in_implementation = False
        threading.Thread(target=self._look_for_compilers, daemon=True).start()

    def report(self, event: Event) -> None:
        # A library's forked child shares the connection, and may be killed in mid-compile.
        if os.getpid() == self._pid:
            with self._lock:
                self._send(event)

    def note_progress(self) -> None:
        """Report progress, but at most a few times a second."""
        if time.monotonic() - self._last_progress > _PROGRESS_EVERY_S:
            self._last_progress = time.monotonic()
            self.report(Event.PROGRESSED)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        self.report(Event.COMPILE_BEGAN)
        try:
            yield
        finally:
            self.report(Event.COMPILE_ENDED)

    @contextlib.contextmanager
    def running_implementation(self, event: Event) -> Iterator[None]:
        """Report that the block imports or calls the implementation, as `event` says."""
        self.report(event)
        self.is_in_implementation, self._call_began = True, time.monotonic()
        try:
            yield
        finally:
            self.is_in_implementation = False
            self.report(Event.RETURNED)

    def _look_for_compilers(self) -> None:
        """Poll forever, and report whenever a slow call of the implementation is compiling."""
        detector = CompilerDetector()
        while True:
            time.sleep(_POLL_EVERY_S)
            is_slow = (
                self.is_in_implementation and time.monotonic() - self._call_began > _POLL_EVERY_S
            )
            if is_slow and detector.is_compiling(_calling_frames()):
                with self._lock:
                    if self.is_in_implementation:  # or this could cut into the request's answer
                        self._send(Event.COMPILER_SEEN)


def _calling_frames() -> list[FrameType]:
    """Return the innermost frames of the main thread and of threads that C++ has started.

    Those are the threads that may run the user's call, since autograd starts its threads in C++.
    """
    background = {
        thread.ident
        for thread in threading.enumerate()
        if thread is not threading.main_thread() and not isinstance(thread, threading._DummyThread)
    }
    return [frame for ident, frame in sys._current_frames().items() if ident not in background]
