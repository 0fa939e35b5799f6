"""The loop inside a worker: it passes each request to the server, and sends back the answer.

The server is the object that answers requests. `Setup.server` names its class.
"""

import contextlib
import faulthandler
import os
import pkgutil
import traceback
from multiprocessing.connection import Connection

from ..model.errors import BrokenReferenceError, HarnessError
from ..model.faults import Obstacle, Outcome, Status
from ..model.foreign_messages import is_out_of_gpu_memory
from .events import URGENT, Event, EventFile
from .setup import Setup


def describe_with_line(error: BaseException) -> str:
    """Return one line with the error's type, its message, and the line that raised it."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    last = [f for f in traceback.extract_tb(error.__traceback__) if f.filename[0] != "<"][-1]
    message = next(iter(str(error).strip().splitlines()), "")[:400]
    return f"{type(error).__name__}: {message} ({last.filename}, line {last.lineno})"


def serve(connection: Connection, setup: Setup, events: EventFile) -> None:
    """Answer requests until this process is killed. The first request starts the server.

    A HarnessError is sent back as REFUSED, which ends the command. Any other error is sent as
    FAILED, with an `Outcome` that says why this one request has no result.
    """
    faulthandler.enable()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # when memory runs out, Linux kills this process first
    connection.send((Event.STARTED, os.getpid()))
    server, server_class = None, pkgutil.resolve_name(setup.server)

    def report(event: Event) -> None:
        """Tell the harness of an event, such as the start of a call or of a compile."""
        events.append(event)
        if event in URGENT:  # the harness times compiles, and must hear of them at once
            connection.send((None, None))  # only to wake the harness

    while True:
        (request,) = connection.recv()
        try:
            server = server or server_class(setup, report)
            connection.send((Event.ANSWERED, server.answer(request)))
        except HarnessError as error:
            connection.send((Event.REFUSED, str(error)))
        except BrokenReferenceError as error:
            connection.send((Event.FAILED, Outcome(Status.ERROR, reason=str(error))))
        except Exception as error:
            obstacle = Obstacle.MEMORY if is_out_of_gpu_memory(error) else None
            outcome = Outcome(Status.ERROR, reason=describe_with_line(error), obstacle=obstacle)
            connection.send((Event.FAILED, outcome))
