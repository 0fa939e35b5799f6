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

from ..isolation.processes import kill, kill_descendants
from ..model.errors import HarnessError
from .events import Event, EventFile
from .fork_server import fork_server, start_supervisor
from .setup import Setup
from .watch import HARNESS_WORK_S, Watch, WorkerLostError

# Workers share the cores, so none starts a compile pool or spins while it waits for a core.
_SHARING_CORES = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
# Each case makes and frees tensors of a few MB. glibc would give their pages back every time.
_KEEPING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
_NO_MESSAGE: tuple[Any, Any] = None, None  # no event, and no payload


class NodeLostError(Exception):
    """The machine that a worker ran on is gone, through no fault of the request."""


def _environment(interpreted: bool) -> dict[str, str]:
    """Return a worker's environment variables, with Triton's interpreter on or off."""
    return {
        **_SHARING_CORES,
        **_KEEPING_MEMORY,
        **os.environ,
        "TRITON_INTERPRET": str(int(interpreted)),
    }


def start_early(interpreted: bool, service: str = "") -> None:
    """Start the process that forks workers now, so that it imports torch while this one does.

    `service` is the module that it imports, by default the one that answers workers' requests.
    """
    fork_server(service or Setup.preload, _environment(interpreted))


class Worker:
    """A process that runs the user's code, and that is replaced when it crashes or hangs.

    It is really two processes. The server answers requests. Its parent, the supervisor, forks a new
    server when asked, and reports the server's death.

    Example:
        outcome = Worker(setup).ask(Judge("my_kernels", case), timeout_s=30)
    """

    is_local = True  # it runs on this machine

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        ours, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()  # the supervisor ends when this pipe closes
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
        self._events = EventFile(self._home.name)
        self._connection.send((setup, os.getcwd(), self._home.name))
        self._server: psutil.Process | None = None
        self._compiling_s = setup.compiling_s

    def ask(
        self,
        request: Any,
        timeout_s: float = HARNESS_WORK_S,
        imports_too: bool = False,
        budget_s: float = math.inf,
    ) -> Any:
        """Return the answer to a request. Raise WorkerLostError on a crash or past a time limit.

        The user's code may run for `timeout_s` between two signs of progress, and the whole request
        may take `budget_s` without its compiles. With `imports_too`, importing the code under test
        is held to `timeout_s` as well.
        """
        try:
            if self._server is None:
                self._connection.send("fork")
                self._server = psutil.Process(self._connection.recv()[1])
            self._output.seek(0)
            self._output.truncate()
            self._events.clear()
            self._connection.send((request,))
            return self._await(
                Watch(self._server, timeout_s, budget_s, self._compiling_s, imports_too)
            )
        except (EOFError, OSError, psutil.NoSuchProcess) as error:
            raise HarnessError(f"a worker process was lost. {self._last_output()}") from error

    def _await(self, watch: Watch) -> Any:
        """Return the answer to the request in hand, and pass the other events to `watch`."""
        while True:
            event, payload = self._connection.recv() if self._connection.poll(0.25) else _NO_MESSAGE
            if event is Event.ANSWERED:
                return payload
            if event is Event.REFUSED:  # the worker raised HarnessError, which ends the command
                raise HarnessError(payload)
            if event is Event.DIED:
                self._note_death()
                raise watch.death(payload, self._events.unread())
            try:
                # Any other error costs one case. It is not certain that this request is to blame.
                if event is Event.FAILED:
                    raise WorkerLostError(payload, is_certain=False)
                watch.check(self._events.unread())
            except WorkerLostError:
                self.restart()
                raise

    def _last_output(self) -> str:
        """Return the last two lines that the worker printed."""
        with contextlib.suppress(OSError, ValueError):
            self._output.seek(max(self._output.seek(0, os.SEEK_END) - 400, 0))
            return " ".join(self._output.read().decode(errors="replace").splitlines()[-2:])
        return ""

    def _note_death(self) -> None:
        """Forget the dead server, and tell the supervisor, which waits for this before it forks."""
        self._server = None
        self._connection.send("noted")

    def restart(self) -> None:
        """Kill the serving process, whose state cannot be trusted. The next request starts one."""
        if self._server is not None:
            kill_descendants(self._server)
            kill(self._server)
            while self._connection.recv()[0] is not Event.DIED:
                pass
            self._note_death()

    def kill(self) -> None:
        """Kill all the worker's processes. A thread that waits for an answer gets an error."""
        with contextlib.suppress(psutil.Error, OSError):
            if self._process.is_running():
                processes = [*self._process.children(recursive=True), self._process]
                kill_descendants(self._process)
                os.killpg(self._process.pid, signal.SIGKILL)
                # Until they have gone, they hold their GPU memory.
                deadline = time.monotonic() + 10
                while any(map(_is_alive, processes)) and time.monotonic() < deadline:
                    time.sleep(0.005)
                for process in processes:  # this process may have adopted them, so reap them
                    with contextlib.suppress(ChildProcessError):
                        os.waitpid(process.pid, os.WNOHANG)

    def close(self) -> None:
        self.kill()
        self._connection.close()
        self._output.close()
        self._events.close()
        os.close(self._lifeline)
        self._home.cleanup()


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
