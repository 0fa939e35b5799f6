"""The worker's handle on a solution's process.

That process is forked from a parent which was itself forked before the worker saw any problem. So
it starts in milliseconds, and has never held a reference.
"""

import contextlib
import fcntl
import os
import resource
import select
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch

from ...devices import emulation
from ...devices.triton_internals import hooks
from ...devices.vendors.adapters import Adapter
from ...devices.vendors.shared_memory import SharedGpuMemory
from ...isolation.processes import adopt_orphans, kill_descendants
from ...model.faults import CaseEndedError, Kind, Obstacle, Outcome, failed, skipped
from ...model.grade import Rules, SolutionSource
from ...workers.events import Event
from ...workers.watch import Watch, WorkerLostError
from . import messages
from .arena import Arena, tensor_at
from .gpu_turns import GpuTurns
from .messages import Reply, Slot
from .solution import Solution

# A solution sees only the variables whose names start with one of these.
_KEPT_VARIABLES = (
    *("PATH", "LD_", "LANG", "LC_", "CC", "CXX", "CPATH", "LIBRARY_PATH", "PYTHONUSERBASE", "OMP_"),
    *("CUDA_", "NVIDIA_", "HIP_", "ROCM_", "ROCR_", "HSA_", "ASCEND_", "MACA_", "TRITON_"),
    *("TORCH_CUDA_ARCH_LIST", "TORCHINDUCTOR_COMPILE_THREADS", "HF_HUB_"),
)
_SECRET_WORDS = ("KEY", "TOKEN", "SECRET", "PASSWORD")
_SCRATCH_VARIABLES = (
    "HOME",
    "TMPDIR",
    "TRITON_HOME",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
)
_PROGRESS = {
    e.value: e
    for e in (Event.PROGRESSED, Event.COMPILE_BEGAN, Event.COMPILE_ENDED, Event.COMPILER_SEEN)
}
_LONGEST_COMPILES_S = 600.0
_LARGEST_REPLY = 2**22
_LARGEST_FILE = 2**32
_SMALLEST_ARENA = 2**24
_LOOK_EVERY_MS = 250


class CheatError(Exception):
    """The solution has done what only a cheat does. The message says what."""


class SolutionEndedError(CaseEndedError):
    """An order has ended without a result. `line` is the solution's line that raised, if any."""

    def __init__(self, outcome: Outcome, line: str = "") -> None:
        super().__init__(outcome)
        self.line = line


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
        socket.send_fds(self._socket, [os.fsencode(folder)], descriptors)
        return psutil.Process(int(self._socket.recv(32)))

    def end(self) -> int:
        """Kill the solution's process and all that it started, and return its exit status."""
        self._socket.send(b"end")
        return int(self._socket.recv(32))

    def family(self) -> list[psutil.Process]:
        return self._process.children(recursive=True)


def _fork_on_request(requests: socket.socket, adapter: Adapter) -> None:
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
    while (request := socket.recv_fds(requests, 4096, 2))[1]:
        folder, (connection, memory_file) = os.fsdecode(request[0]), request[1]
        if (pid := os.fork()) == 0:
            requests.close()
            _confine(folder)
            adapter.present()
            adapter.synchronize()
            Solution(Connection(connection), memory_file, adapter).serve()
        os.close(connection)
        os.close(memory_file)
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


class SolutionProcess:
    """One process with one solution's files. Closing it leaves nothing of either behind.

    Parameters:
        forbidden: The problem's files, which a solution has no reason to open.
    """

    def __init__(
        self,
        launcher: Launcher,
        adapter: Adapter,
        turns: GpuTurns,
        solution: SolutionSource,
        rules: Rules,
        forbidden: frozenset[str] = frozenset(),
    ) -> None:
        self._launcher, self._adapter, self._turns = launcher, adapter, turns
        self._rules, self._forbidden = rules, forbidden
        self._folder = tempfile.TemporaryDirectory(
            prefix="solution-", dir=Path.home(), ignore_cleanup_errors=True
        )
        for name, text in solution.files.items():
            (path := Path(self._folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8", errors="replace")
        self._file = os.memfd_create("tensors", os.MFD_ALLOW_SEALING)
        fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        ours, theirs = socket.socketpair()
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # against half a message
            ours.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", int(rules.timeout) + 10, 0)
            )
        with theirs:
            self._process = launcher.start(self._folder.name, [theirs.fileno(), self._file])
        self._connection, self._poll = Connection(ours.detach()), select.poll()
        self._poll.register(self._connection, select.POLLIN)
        self.arena, self._shares_gpu = Arena(adapter, self._file), adapter.on_gpu
        self.is_alive, self.asked_at, self.answered_at = True, 0.0, 0.0

    def ask(self, order: Any) -> Reply:
        """Return the reply to an order. Raises CaseEndedError or CheatError."""
        watch = Watch(self._process, self._rules.timeout, compiling_s=_LONGEST_COMPILES_S)
        watch.check([Event.CALLING])
        try:
            reply = self._exchange(order, watch)
        except (EOFError, OSError):
            time.sleep(0.05)  # for it to finish dying, so that its own status is reported
            raise SolutionEndedError(watch.death(self._end(), ()).outcome) from None
        except WorkerLostError as lost:
            self._end()
            raise SolutionEndedError(lost.outcome) from None
        except msgspec.DecodeError:
            raise CheatError("it writes to the grader's connection") from None
        if reply.cheats:
            raise CheatError(reply.cheats[0][:300])
        for path in self._forbidden.intersection(reply.opened):
            raise CheatError(f"it reads {Path(path).name}, which holds the problem's reference")
        if reply.ended and not reply.faults:
            raise SolutionEndedError(skipped(reply.obstacle or Obstacle.HARNESS, reply.limit[:400]))
        if reply.ended:
            fault = reply.faults[0]
            if fault.kind is Kind.CRASH:
                self._end()
            raise SolutionEndedError(failed(fault.kind, fault.actual[:400]), reply.line[:300])
        return reply

    def _exchange(self, order: Any, watch: Watch) -> Reply:
        turn, looked_at = None, time.monotonic()
        self.asked_at = time.perf_counter()
        self._connection.send(order)
        try:
            while True:
                event = None
                if self._poll.poll(_LOOK_EVERY_MS):
                    self.answered_at = time.perf_counter()
                    message = self._connection.recv_bytes(_LARGEST_REPLY)
                    if not (reply := msgspec.msgpack.decode(message, type=Reply)).event:
                        return reply
                    event = _PROGRESS.get(reply.event)
                if event is Event.COMPILE_BEGAN and turn is None:
                    turn = self._turns.step_aside()
                elif event is Event.COMPILE_ENDED:
                    if turn is not None:
                        turn = self._turns.resume(turn)  # type: ignore[func-returns-value]
                    self._connection.send(None)
                if event or time.monotonic() - looked_at > _LOOK_EVERY_MS / 1e3:
                    looked_at = time.monotonic()
                    watch.check([event] if event else [])
                    self._check_memory()
        finally:
            if turn is not None:
                self._turns.resume(turn)

    def _check_memory(self) -> None:
        with contextlib.suppress(psutil.Error):
            used = sum(m.rss - m.shared for m in (p.memory_info() for p in self._launcher.family()))
            if used - os.fstat(self._file).st_size > self._rules.memory * 1e9:
                message = f"it uses more than the {self._rules.memory:g} GB of --memory"
                raise WorkerLostError(failed(Kind.CRASH, message))

    def make_room(self, size: int) -> None:
        """Grow the shared memory if it is smaller than `size`, and start to write it anew."""
        self.arena.rewind()
        if size <= len(self.arena.memory) and len(self.arena.memory):
            return
        size = max(size if size > 2**28 else 2 * size, _SMALLEST_ARENA) // 512 * 512 + 512
        self.ask(messages.Share(0, b""))
        self.arena.close()
        if self._shares_gpu:
            try:
                self.arena.use(size, shared := SharedGpuMemory(self._adapter, size))
                self.arena.memory.zero_()
                self.ask(messages.Share(size, shared.handle))
                return
            except (OSError, RuntimeError, CaseEndedError):
                self._shares_gpu = False
        os.ftruncate(self._file, max(size, os.fstat(self._file).st_size))
        self.arena.use(size, None)
        self.ask(messages.Share(size, b""))

    def results(self, slots: dict[str, Slot]) -> dict[str, torch.Tensor]:
        """Return copies of a call's results. One that did not fit has its form, and no values."""
        try:
            return {
                name: tensor_at(self.arena.memory, slot).to(self._adapter.device, copy=True)
                if slot.offset >= 0
                else torch.empty(slot.shape, dtype=vars(torch)[slot.dtype], device="meta")
                for name, slot in slots.items()
            }
        except torch.OutOfMemoryError:
            raise
        except (ValueError, KeyError, TypeError, RuntimeError):
            raise CheatError("it forges the description of its result") from None

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Stop the solution's process, so that it cannot slow down the reference."""
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGCONT)

    def _end(self) -> int:
        was_alive, self.is_alive = self.is_alive, False
        return self._launcher.end() if was_alive else 0

    def close(self) -> None:
        self._end()
        self.arena.close()
        self._connection.close()
        os.close(self._file)
        self._folder.cleanup()
