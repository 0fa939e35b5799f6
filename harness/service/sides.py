"""Timing several implementations in the same rounds, each in a process of its own.

Two versions of a library have the same modules and register the same ops, so no process can hold
both. The processes take turns, round by round: only one of them is ever at work.
"""

import dataclasses
import os
import signal
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from ..judging.timing.measure import Timing
from ..model.errors import HarnessError
from ..workers.serving import located
from ..workers.setup import Setup
from .requests import Time
from .server import Server


class _Side:
    def __init__(self, setup: Setup, tell: Callable[[str], None]) -> None:
        self.names = [each.name for each in setup.implementations]
        self.timings: dict[str, Timing] = {}
        self.wants_round: bool | None = None  # None unless it waits between two rounds
        self._connection, theirs = Pipe()
        if (pid := os.fork()) == 0:
            try:
                self._connection.close()
                _serve(theirs, setup, tell)
            finally:
                os._exit(1)
        theirs.close()
        self._pid = pid

    def resume(self, message: Time | bool) -> None:
        """Let it work until its next pause."""
        try:
            self._connection.send(message)
            answer = self._connection.recv()
        except (EOFError, OSError):  # the harness is to see its death as the worker's own
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            if status < 0:
                signal.raise_signal(-status)
            os._exit(status)
        if isinstance(answer, Exception):
            raise answer
        self.wants_round = answer if isinstance(answer, bool) else None
        self.timings = answer if isinstance(answer, dict) else {}


def _serve(connection: Connection, setup: Setup, tell: Callable[[str], None]) -> None:
    def meet(wants_round: bool) -> bool:
        connection.send(wants_round)
        return connection.recv()

    server = None
    while True:
        request = connection.recv()
        try:
            server = server or Server(setup, tell)
            connection.send(server.time(request, meet))
        except HarnessError as error:
            connection.send(HarnessError(str(error)))
        except Exception as error:
            connection.send(RuntimeError(located(error)))


class Sides:
    """Answers `Time`. It imports none of the user's code, and starts no device."""

    def __init__(self, setup: Setup, tell: Callable[[str], None]) -> None:
        alone = (dataclasses.replace(setup, implementations=(i,)) for i in setup.implementations)
        self._sides = [_Side(each, tell) for each in alone]

    def answer(self, request: Time) -> dict[str, Any]:
        sides = [side for side in self._sides if side.names[0] in request.tolerances]
        for side in sides:
            side.resume(Time(request.case, {n: request.tolerances[n] for n in side.names}))
        waiting = [side for side in sides if side.wants_round is not None]
        while waiting:
            another = any(side.wants_round for side in waiting)
            for side in waiting:
                side.resume(another)
            # Each takes its turn at following each other's writes.
            waiting = [side for side in (*waiting[1:], waiting[0]) if side.wants_round is not None]
        return {name: timing for side in sides for name, timing in side.timings.items()}
