"""Inside a worker: pass each request to the service, and its answer or its failure back."""

import contextlib
import faulthandler
import os
import pkgutil
import traceback
from multiprocessing.connection import Connection

from ..model.errors import BrokenReferenceError, HarnessError
from .setup import Setup


def located(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    last = [f for f in traceback.extract_tb(error.__traceback__) if f.filename[0] != "<"][-1]
    said = next(iter(str(error).strip().splitlines()), "")[:400]
    return f"{type(error).__name__}: {said} ({last.filename}, line {last.lineno})"


def serve(connection: Connection, setup: Setup) -> None:
    faulthandler.enable()
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # when memory runs out, the kernel takes this process first
    connection.send(("pid", os.getpid()))
    server, service = None, pkgutil.resolve_name(setup.server)
    while True:
        (request,) = connection.recv()
        try:
            server = server or service(setup, lambda event: connection.send((event, None)))
            connection.send(("result", server.answer(request)))
        except HarnessError as error:
            connection.send(("refused", str(error)))
        except BrokenReferenceError as error:
            connection.send(("broke", str(error)))
        except Exception as error:
            connection.send(("broke", located(error)))
