"""The parent of the process that serves a worker's requests, which it forks afresh when asked.

It runs none of the user's code, so it is always able to report the server's death, and to kill
all that it started when the harness goes away, even by SIGKILL.
"""

import contextlib
import os
import shutil
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from ..isolation import scratch
from ..isolation.processes import adopt_orphans, die_with_parent, kill_descendants
from .events import Event, EventFile
from .setup import Setup


def supervise(
    connection: Connection, lifeline: int, serve: Callable[[Connection, Setup, EventFile], None]
) -> None:
    """Fork a process that runs `serve` whenever the harness asks, and report when it dies.

    Parameters:
        connection: Leads to the harness. The serving process shares it.
        lifeline: A pipe that closes when the harness ends.
        serve: The loop that answers requests.

    The harness first sends the worker's setup, its working folder and its scratch home. It sends
    "fork" for each new process, and "noted" once it has heard of that process's death.
    """
    setup, folder, home = connection.recv()
    adopt_orphans()
    die_with_parent(lifeline, clean_up=lambda: shutil.rmtree(home, ignore_errors=True))
    os.chdir(folder)
    scratch.use_environment(scratch.make_home(Path(home)))
    events = EventFile(home)
    with contextlib.suppress(EOFError, OSError):
        while connection.recv() == "fork":
            if (pid := os.fork()) == 0:
                try:
                    serve(connection, setup, events)
                finally:
                    os._exit(1)
            while (ended := os.wait())[0] != pid:  # it was an adopted child of the server
                pass
            kill_descendants()
            connection.send((Event.DIED, os.waitstatus_to_exitcode(ended[1])))
            while connection.recv() != "noted":  # skip any request that the server left unread
                pass
    kill_descendants()
    shutil.rmtree(home, ignore_errors=True)
