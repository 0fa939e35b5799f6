"""Making sure that no process outlives the one that started it."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Become the parent of each descendant whose parent dies, so that it can still be killed."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill(process: psutil.Process) -> None:
    """Kill `process`, and remove the lock of any torch extension that it was building.

    torch would leave that file behind, and every later load of the extension would wait for ever.
    """
    locks = []
    with contextlib.suppress(psutil.Error, OSError):
        locks = [Path(file.path) for file in process.open_files() if file.path.endswith("/lock")]
    with contextlib.suppress(psutil.Error):
        process.kill()
    for lock in locks:
        with contextlib.suppress(OSError):
            if lock.with_name("build.ninja").exists():
                lock.unlink()


def kill_descendants(process: psutil.Process | None = None) -> None:
    """Kill every process that `process`, or by default this process, has started."""
    with contextlib.suppress(psutil.Error):
        for child in (process or psutil.Process()).children(recursive=True):
            kill(child)


def die_with_parent(lifeline: int, clean_up: Callable[[], None] = lambda: None) -> None:
    """End this process, its group and its descendants when the parent closes the pipe `lifeline`.

    The pipe closes however the parent ends, even by SIGKILL. `clean_up` runs just before the end.
    This process must lead its own process group.
    """

    def wait() -> None:
        os.read(lifeline, 1)  # nothing is ever written
        kill_descendants()
        clean_up()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()
