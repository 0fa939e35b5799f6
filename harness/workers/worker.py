"""The harness's handle on one worker: send a request, and tell an answer from a death or a hang."""

import contextlib
import math
import os
import signal
import socket
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import psutil

from ..isolation.processes import kill_descendants
from ..model.errors import HarnessError
from ..model.faults import Outcome, Status
from .fork_server import fork_server, start_supervisor
from .setup import Setup
from .watch import OWN_WORK_S, Watch, WorkerLostError

# Workers are the pool: none starts one of its own, or spins while it waits for a core.
_SHARING_CORES = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
_SILENCE: tuple[Any, Any] = None, None  # no event, and no payload


class NodeLostError(Exception):
    """The machine that a worker ran on is gone, through no fault of the request."""


def _environment(interpreted: bool) -> dict[str, str]:
    return {**_SHARING_CORES, **os.environ, "TRITON_INTERPRET": str(int(interpreted))}


def start_early(interpreted: bool) -> None:
    """The fork server then imports torch while this process does."""
    fork_server(Setup.preload, _environment(interpreted))


class Worker:
    def __init__(self, setup: Setup) -> None:
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        environment = _environment(setup.interpreted) | dict(setup.environment)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the worker
        try:
            pid = start_supervisor(
                setup.preload, environment, (theirs.fileno(), lifeline, self._output.fileno())
            )
        finally:
            theirs.close()
            os.close(lifeline)
        self._process = psutil.Process(pid)
        self._connection = Connection(ours.detach())
        self._home = tempfile.TemporaryDirectory(prefix="harness-home-", ignore_cleanup_errors=True)
        self._connection.send((setup, os.getcwd(), self._home.name))
        self._server: psutil.Process | None = None
        self._compiling_s = setup.compiling_s

    def ask(
        self,
        request: Any,
        timeout_s: float = OWN_WORK_S,
        imports_too: bool = False,
        budget_s: float = math.inf,
    ) -> Any:
        """Return the answer, or raise WorkerLostError. `Watch` describes the limits."""
        try:
            if self._server is None:
                self._connection.send("fork")
                self._server = psutil.Process(self._connection.recv()[1])
            self._output.seek(0)
            self._output.truncate()
            self._connection.send((request,))
            return self._await(
                Watch(self._server, timeout_s, budget_s, self._compiling_s, imports_too)
            )
        except (EOFError, OSError, psutil.NoSuchProcess) as error:
            raise HarnessError(f"a worker process was lost. {self._last_words()}") from error

    def _await(self, watch: Watch) -> Any:
        while True:
            event, payload = self._connection.recv() if self._connection.poll(0.25) else _SILENCE
            if event == "result":
                return payload
            if event == "refused":
                raise HarnessError(payload)
            if event == "died":
                self._note_death()
                raise watch.death(payload)
            try:
                if event == "broke":
                    raise WorkerLostError(Outcome(Status.ERROR, reason=payload), is_certain=False)
                watch.check(event)
            except WorkerLostError:
                self.restart()
                raise

    def _last_words(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            self._output.seek(max(self._output.seek(0, os.SEEK_END) - 400, 0))
            return " ".join(self._output.read().decode(errors="replace").splitlines()[-2:])
        return ""

    def _note_death(self) -> None:
        self._server = None
        self._connection.send("noted")

    def restart(self) -> None:
        """End the server, whose state can no longer be trusted."""
        if self._server is not None:
            kill_descendants(self._server)
            with contextlib.suppress(psutil.Error):
                self._server.kill()
            while self._connection.recv()[0] != "died":
                pass
            self._note_death()

    def kill(self) -> None:
        """Safe from any thread: the one that is waiting for an answer gets an error."""
        with contextlib.suppress(psutil.Error, OSError):
            if self._process.is_running():
                family = [*self._process.children(recursive=True), self._process]
                kill_descendants(self._process)
                os.killpg(self._process.pid, signal.SIGKILL)
                # Until they have gone, they hold their card's memory.
                deadline = time.monotonic() + 10
                while any(map(_lives, family)) and time.monotonic() < deadline:
                    time.sleep(0.005)

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._output.close()
        os.close(self._lifeline)
        self._home.cleanup()


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
