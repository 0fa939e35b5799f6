"""The harness's handle on one worker: send a request, and tell an answer from a death or a hang."""

import contextlib
import os
import signal
import socket
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import psutil

from ..errors import HarnessError
from ..model.faults import ERROR, NOT_CHECKED, Fault
from .fork_server import fork_server, start_supervisor
from .setup import Setup
from .supervisor import kill_descendants

_PATIENCE = 20  # a request may take this many time limits, if it compiles or makes progress
OWN_WORK_S = 600.0
# Workers are the pool: none starts one of its own, or spins while it waits for a core.
_SHARING_CORES = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
_COMPILERS = (
    "ptxas",
    "nvcc",
    "cicc",
    "cc1",
    "gcc",
    "g++",
    "c++",
    "clang",
    "ninja",
    "hipcc",
    "bisheng",
)


class WorkerLostError(Exception):
    """The request ended the worker. The next one starts another."""

    def __init__(self, fault: Fault, in_users_code: bool, called: bool = True) -> None:
        """`called` says whether the request had got as far as the user's code."""
        super().__init__(str(fault))
        self.fault, self.in_users_code, self.called = fault, in_users_code, called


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
        self._connection.send((setup, os.getcwd()))
        self._server: psutil.Process | None = None
        self._compiling_s = setup.compiling_s

    def ask(self, request: Any, timeout_s: float = OWN_WORK_S, imports_too: bool = False) -> Any:
        """`timeout_s` runs only in the user's code, and starts again at each sign of progress.

        With `imports_too`, importing the implementation counts as the user's code.
        """
        try:
            if self._server is None:
                self._connection.send("fork")
                self._server = psutil.Process(self._connection.recv()[1])
            self._output.seek(0)
            self._output.truncate()
            self._connection.send((request,))
            return self._await(timeout_s, imports_too)
        except (EOFError, OSError, psutil.NoSuchProcess) as error:
            raise HarnessError(f"a worker process was lost. {self._last_words()}") from error

    def _await(self, timeout_s: float, imports_too: bool) -> Any:
        began = heard = time.monotonic()
        calling, called, compiling, compiled_s = False, False, 0, 0.0
        while True:
            was_compiling, polled = bool(compiling), time.monotonic()
            if self._connection.poll(0.25):
                event, payload = self._connection.recv()
                heard = time.monotonic()
                if event == "result":
                    return payload
                if event == "refused":
                    raise HarnessError(payload)
                if event == "broke":
                    self.restart()
                    raise WorkerLostError(Fault(ERROR, payload), in_users_code=False)
                if event == "died":
                    self._note_death()
                    raise WorkerLostError(self._death(payload), calling, called)
                stages = {"calling": True, "importing": imports_too, "returned": False}
                calling = stages.get(event, calling)
                called |= calling
                began = heard if event == "importing" else began
                compiling += {"compiling": 1, "compiled": -1}.get(event, 0)
            elif not calling or compiling or self._runs_compiler():
                heard = time.monotonic()
            now = time.monotonic()
            compiled_s += (now - polled) * was_compiling
            if compiling and compiled_s > self._compiling_s:
                self.restart()
                said = f"it was still compiling after {self._compiling_s:g} s; --budget gives more"
                raise WorkerLostError(Fault(NOT_CHECKED, said), in_users_code=True)
            longest = max(OWN_WORK_S, _PATIENCE * timeout_s) if compiling or not calling else 0
            if now - heard > timeout_s or now - began > max(longest, _PATIENCE * timeout_s):
                self.restart()
                said = f"no return after {now - began:.0f} s"
                raise WorkerLostError(Fault("hang", said, "a result"), calling)

    def _runs_compiler(self) -> bool:
        assert self._server
        with contextlib.suppress(psutil.Error):
            children = self._server.children(recursive=True)
            return any(child.name().startswith(_COMPILERS) for child in children)
        return False

    def _death(self, status: int) -> Fault:
        if status == -signal.SIGKILL:
            return Fault("out_of_memory", "the process was killed, as when memory runs out")
        if status >= 0:
            return Fault("crash", f"the process exits, with status {status}")
        return Fault("crash", f"the process dies of {signal.Signals(-status).name}")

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


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
