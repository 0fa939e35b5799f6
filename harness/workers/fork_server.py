"""The fork server: it imports the service once, and forks a supervisor for each worker.

The service is the module that answers a worker's requests. Importing it and torch takes seconds,
and a run starts dozens of workers. A supervisor is a worker's parent process, which restarts the
worker after a crash.
"""

import atexit
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection

from ..model.errors import HarnessError
from ..project.implementations import ROOT
from . import serving, supervisor

# The fork server's program. Its arguments are a socket's descriptor, the folder that holds the
# harness, and the service. That folder goes last on the path, so it hides nothing of the user's.
_START = (
    "import sys; sys.path[0] = sys.argv[2]; import harness, reports; "
    "sys.path.append(sys.path.pop(0)); from harness.workers.fork_server import main; main()"
)
_fork_servers: dict[tuple[str, frozenset[tuple[str, str]]], "_ForkServer"] = {}
_lock = threading.Lock()


class _ForkServer:
    """The harness's handle on a fork server's process."""

    def __init__(self, service: str, environment: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs.fileno()), str(ROOT), service],
            pass_fds=(theirs.fileno(),),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            env=environment,
            start_new_session=True,  # Ctrl-C is the harness's to handle
        )
        theirs.close()
        atexit.register(self.process.wait)
        atexit.register(self.process.kill)  # the last to be registered runs first

    def fork(self, descriptors: Sequence[int]) -> int:
        """Have a supervisor forked with these file descriptors, and return its pid."""
        try:
            socket.send_fds(self._socket, [b"!"], descriptors)
            return int(self._socket.recv(32))
        except (OSError, ValueError) as error:
            self._output.seek(0)
            last_line = self._output.read().decode(errors="replace").splitlines()[-1:]
            raise HarnessError(f"a worker process cannot start. {''.join(last_line)}") from error


def fork_server(service: str, environment: Mapping[str, str]) -> _ForkServer:
    """Return the fork server that has imported `service` under `environment`, or start one."""
    environment = {k: v for k, v in environment.items() if k != "PYTEST_CURRENT_TEST"}
    key = (service, frozenset(environment.items()))
    if key not in _fork_servers or _fork_servers[key].process.poll() is not None:
        _fork_servers[key] = _ForkServer(service, environment)
    return _fork_servers[key]


def start_supervisor(
    service: str, environment: Mapping[str, str], descriptors: Sequence[int]
) -> int:
    """Start a supervisor, and return its pid.

    `descriptors` are its connection to the harness, a pipe that closes when the harness ends (the
    lifeline), and the file for its output.
    """
    with _lock:
        return fork_server(service, environment).fork(descriptors)


def main() -> None:
    """Import the service, then fork a supervisor on each request until the socket closes."""
    requests = socket.socket(fileno=int(sys.argv[1]))
    gc.disable()  # imports make no garbage
    importlib.import_module(sys.argv[3]).preload()
    gc.freeze()  # or each worker's collector would walk, and so copy, all that is loaded
    gc.set_threshold(20_000)  # the interpreter makes many short-lived objects, but few cycles
    gc.enable()

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no supervisor stays a zombie
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if (pid := os.fork()) == 0:
            try:
                requests.close()
                os.setsid()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                connection, lifeline, output = descriptors
                for stream in (1, 2):
                    os.dup2(output, stream)
                supervisor.supervise(Connection(connection), lifeline, serving.serve)
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        requests.send(str(pid).encode())
