"""Making sure that no process outlives the one that started it."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keep a process among this one's descendants when its parent dies, as a daemon's does."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(process: psutil.Process | None = None) -> None:
    """Kill all that `process`, or else this process, has started."""
    with contextlib.suppress(psutil.Error):
        for child in (process or psutil.Process()).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def die_with_parent(lifeline: int, clean_up: Callable[[], None] = lambda: None) -> None:
    """End this process, its group and its descendants when the other end of a pipe closes.

    That happens however the parent ends, even by SIGKILL. This process must lead its own group.
    """

    def wait() -> None:
        os.read(lifeline, 1)  # nothing is ever written
        kill_descendants()
        clean_up()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()
