"""Starting and ending solutions' processes.

Each is forked from a parent which was itself forked before the worker saw any problem. So it starts
in milliseconds, and has never held a reference.

A solution is untrusted code that was submitted for a benchmark problem, and the worker is the
process that grades it against the problem's reference.
"""

import contextlib
import os
import resource
import socket
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from ...devices import emulation
from ...devices.triton_internals import hooks
from ...devices.vendors.adapters import Adapter
from ...isolation.processes import adopt_orphans, kill_descendants
from .inside.request_server import RequestServer

# A solution sees only the variables whose names start with one of these.
_KEPT_VARIABLES = (
    *("PATH", "LD_", "LANG", "LC_", "CC", "CXX", "CPATH", "LIBRARY_PATH", "PYTHONUSERBASE", "OMP_"),
    *("CUDA_", "NVIDIA_", "HIP_", "ROCM_", "ROCR_", "HSA_", "ASCEND_", "MACA_", "TRITON_"),
    *("TORCH_CUDA_ARCH_LIST", "TORCHINDUCTOR_COMPILE_THREADS"),
    *("HF_HUB_", "HF_ENDPOINT", "USE_HUB_KERNELS", "SSL_CERT_", "REQUESTS_CA_BUNDLE"),
)
_SECRET_WORDS = ("KEY", "TOKEN", "SECRET", "PASSWORD")
# Each of these is set to a new folder inside the solution's scratch folder.
_SCRATCH_VARIABLES = (
    "HOME",
    "TMPDIR",
    "TRITON_HOME",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
)
_LARGEST_FILE = 2**32  # bytes


class Launcher:
    """The parent of solutions' processes. Create it before a problem is loaded or a GPU started."""

    def __init__(self, adapter: Adapter) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if (pid := os.fork()) == 0:
            try:
                _fork_on_request(theirs, adapter)
            finally:
                os._exit(1)
        theirs.close()
        self._process = psutil.Process(pid)

    def start(self, folder: str, descriptors: list[int]) -> psutil.Process:
        """Fork a solution's process that works in `folder`, and return it.

        `descriptors` are its connection to the worker, and the shared files for tensors and for
        flags.
        """
        socket.send_fds(self._socket, [os.fsencode(folder)], descriptors)
        return psutil.Process(int(self._socket.recv(32)))

    def end(self) -> int:
        """Kill the solution's process and all that it started, and return its exit status."""
        self._socket.send(b"end")
        return int(self._socket.recv(32))

    def family(self) -> list[psutil.Process]:
        """Return the solution's process and all the processes that it has started."""
        return self._process.children(recursive=True)


def _fork_on_request(requests: socket.socket, adapter: Adapter) -> None:
    """Run the parent's loop, which serves `Launcher.start` and `Launcher.end` in turn.

    It forks a process and sends back its id. On the next message it kills all its descendants, and
    sends back that process's exit status.
    """
    # No way leads back to the harness, which unpickles what its workers send.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (null, requests.fileno()):
            os.dup2(null, descriptor)
    adopt_orphans()
    hooks.keep_autotuning_in_memory()
    hooks.shorten_autotuning()
    if not adapter.on_gpu:
        emulation.install(adapter.vendor, everywhere=False)
    while (request := socket.recv_fds(requests, 4096, 3))[1]:
        folder, (connection, *memory_files) = os.fsdecode(request[0]), request[1]
        if (pid := os.fork()) == 0:
            requests.close()
            _confine(folder)
            # These two calls start the device before the first request comes.
            adapter.present()
            adapter.synchronize()
            RequestServer(adapter, Connection(connection), *memory_files).serve()
        for descriptor in request[1]:
            os.close(descriptor)
        requests.send(str(pid).encode())
        requests.recv(32)
        kill_descendants()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with contextlib.suppress(ChildProcessError):
            while True:  # each orphan is adopted, so none can outlast this
                kill_descendants()
                os.wait()
        requests.send(str(status).encode())


def _confine(folder: str) -> None:
    """Give this process a scratch folder, a clean environment and limits on the files it writes."""
    os.setsid()
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != os.getcwd()]
    os.chdir(folder)
    # KernelBench's largest problems load pretrained models, which are not downloaded each time.
    downloads = os.environ.get("HF_HOME") or Path.home() / ".cache" / "huggingface"
    os.environ.setdefault("HF_HUB_CACHE", os.path.join(downloads, "hub"))
    for name in list(os.environ):
        if not name.startswith(_KEPT_VARIABLES) or any(word in name for word in _SECRET_WORDS):
            del os.environ[name]
    for name in _SCRATCH_VARIABLES:
        os.environ[name] = os.path.join(folder, f".{name.lower()}")
        os.mkdir(os.environ[name])
    tempfile.tempdir, sys.dont_write_bytecode = None, True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit may be lower already
        resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE, _LARGEST_FILE))
