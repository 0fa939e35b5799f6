"""Timing several implementations in the same rounds, each in a process of its own.

Two versions of a library have the same modules and register the same ops, so no process can hold
both. The processes take turns, round by round: only one of them is ever at work.

Each such process is a side. A round takes one more batch of timing samples. Before each round the
sides vote, and all of them run it if any one still wants more samples.
"""

import dataclasses
import os
import signal
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from ..model.errors import HarnessError
from ..workers.events import Event
from ..workers.serving import describe_with_line
from ..workers.setup import Setup
from .requests import Profile, Time
from .server import Server


class _SideProcess:
    """The process that times the one implementation of `setup`."""

    def __init__(self, setup: Setup, send: Callable[[Event], None]) -> None:
        self.name = setup.implementations[0].name
        self.answer: dict[str, Any] = {}  # to the last request, once that has ended
        self.wants_round: bool | None = None  # None unless it waits between two rounds
        self._connection, theirs = Pipe()
        if (pid := os.fork()) == 0:
            try:
                self._connection.close()
                _serve(theirs, setup, send)
            finally:
                os._exit(1)
        theirs.close()
        self._pid = pid

    def resume(self, message: Time | Profile | bool) -> None:
        """Send a request or the result of a vote, and wait until the process pauses or ends."""
        try:
            self._connection.send(message)
            answer = self._connection.recv()
        except (EOFError, OSError):  # die in the same way, so that the harness sees the cause
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            if status < 0:
                signal.raise_signal(-status)
            os._exit(status)
        if isinstance(answer, Exception):
            raise answer
        self.wants_round = answer if isinstance(answer, bool) else None
        self.answer = answer if isinstance(answer, dict) else {}


def _serve(connection: Connection, setup: Setup, send: Callable[[Event], None]) -> None:
    """Answer requests in a side's process. A timing pauses before each round for the vote."""

    def vote(wants_round: bool) -> bool:
        connection.send(wants_round)
        return connection.recv()

    server = None
    while True:
        request = connection.recv()
        try:
            server = server or Server(setup, send)
            is_timing = isinstance(request, Time)
            connection.send(server.time(request, vote) if is_timing else server.answer(request))
        except HarnessError as error:
            connection.send(HarnessError(str(error)))
        except Exception as error:
            connection.send(RuntimeError(describe_with_line(error)))


class Sides:
    """A server for `Time` and `Profile` only. It imports no user's code and starts no device."""

    def __init__(self, setup: Setup, send: Callable[[Event], None]) -> None:
        self._sides = [
            _SideProcess(dataclasses.replace(setup, implementations=(implementation,)), send)
            for implementation in setup.implementations
        ]

    def answer(self, request: Time | Profile) -> dict[str, Any]:
        if isinstance(request, Time):
            return self._time(request)
        (side,) = (side for side in self._sides if side.name == request.impl)
        side.resume(request)
        return side.answer

    def _time(self, request: Time) -> dict[str, Any]:
        """Let each side judge the case, then run rounds for as long as any side wants one."""
        # The keys of `tolerances` are the names of the implementations to time.
        sides = [side for side in self._sides if side.name in request.tolerances]
        for side in sides:
            side.resume(Time(request.case, {side.name: request.tolerances[side.name]}))
        waiting = [side for side in sides if side.wants_round is not None]
        while waiting:
            another_round = any(side.wants_round for side in waiting)
            for side in waiting:
                side.resume(another_round)
            # The order rotates, so that no side always runs after the same one.
            waiting = [side for side in (*waiting[1:], waiting[0]) if side.wants_round is not None]
        return {name: timing for side in sides for name, timing in side.answer.items()}
