"""The parent of the process that serves a worker's requests, which it forks afresh when asked.

It runs none of the user's code, so it is always able to report the server's death, and to kill
all that it started when the harness goes away, even by SIGKILL.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

import psutil

from .setup import Setup


def kill_descendants(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()


def die_with_parent(lifeline: int) -> None:
    def wait() -> None:
        os.read(lifeline, 1)  # nothing is ever written: this returns when the harness's end closes
        kill_descendants(psutil.Process())
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


def supervise(
    connection: Connection, lifeline: int, serve: Callable[[Connection, Setup], None]
) -> None:
    die_with_parent(lifeline)
    setup, folder = connection.recv()
    os.chdir(folder)
    while connection.recv() == "fork":
        if (pid := os.fork()) == 0:
            try:
                serve(connection, setup)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        connection.send(("died", status))
        while connection.recv() != "noted":  # a request that the server did not live to read
            pass
