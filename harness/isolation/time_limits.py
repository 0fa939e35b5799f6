"""Time limits on users' code that runs in the command's own process."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

import psutil

from .compilers import LONGEST_BUILD_S, CompilerDetector, includes_a_compiler
from .import_hooks import on_each_import

_CHECK_EVERY_S = 0.25


class NoProgressError(BaseException):
    """The time limit has passed. It is not an `Exception`, so the user's code won't catch it."""


@contextlib.contextmanager
def time_limit(timeout_s: float, clock: Callable[[], float] = time.monotonic) -> Iterator[None]:
    """Raise NoProgressError after `timeout_s` in which nothing was imported or compiled.

    Only the main thread can be interrupted, so there is no limit in any other.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    began = progressed = clock()
    detector = CompilerDetector()

    def note_progress() -> None:
        nonlocal progressed
        progressed = clock()

    def check(signal_number: int, frame: FrameType | None) -> None:
        """Raise if the limit has passed, and otherwise set the timer for the next check."""
        if clock() - began < LONGEST_BUILD_S and (
            detector.is_compiling([frame])
            or includes_a_compiler(psutil.Process().children(recursive=True))
        ):
            note_progress()
        elif clock() - progressed > timeout_s:
            raise NoProgressError(
                f"no return after {timeout_s:g} s; if it needs longer, raise --timeout"
            )
        signal.setitimer(signal.ITIMER_REAL, min(_CHECK_EVERY_S, timeout_s))

    outer_handler = signal.signal(signal.SIGALRM, check)
    outer_timer = signal.setitimer(signal.ITIMER_REAL, min(_CHECK_EVERY_S, timeout_s))
    try:
        with on_each_import(note_progress):
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *outer_timer)
        signal.signal(signal.SIGALRM, outer_handler)
