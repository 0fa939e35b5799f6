"""The worker's handle on a solution's process: requests, replies, limits and shared memory.

A solution is untrusted code that was submitted for a benchmark problem, and the worker is the
process that grades it.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import struct
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch

from ...devices.vendors.adapters import Adapter
from ...devices.vendors.shared_memory import SharedGpuMemory
from ...model.faults import (
    NO_ROOM,
    CaseEndedError,
    Kind,
    Obstacle,
    Outcome,
    failed,
    not_checked,
    skipped,
)
from ...model.grade import Rules, SolutionSource
from ...workers.events import Event
from ...workers.watch import Watch, WorkerLostError
from . import messages
from .gpu_lock import GpuLock
from .handshake import Flag, Handshake, Round
from .launcher import Launcher
from .messages import Reply, TensorLocation
from .shared_buffer import SharedBuffer, tensor_at

_EVENTS = {event.value: event for event in messages.EVENTS}
_LONGEST_COMPILES_S = 600.0
_STARTING_S = 120.0  # many processes that start one GPU together wait for each other
_LARGEST_REPLY = 2**22  # bytes
_SMALLEST_BUFFER = 2**24  # bytes
_POLL_EVERY_S = 0.25
_LONGEST_SPIN_S = 0.05  # after this long, the time that a message takes no longer matters
_GETTING_READY_S = 2.0  # after this long, the clock starts although the process is not ready


class CheatError(Exception):
    """The solution has done what only a cheat does. The message says what."""


class SolutionEndedError(CaseEndedError):
    """A request has ended without a result. `line` is the solution's line that raised, if any."""

    def __init__(self, outcome: Outcome, line: str = "") -> None:
        super().__init__(outcome)
        self.line = line


def _memory_file(name: str) -> int:
    """Return a file in memory that cannot shrink, which would crash whoever has mapped it."""
    file = os.memfd_create(name, os.MFD_ALLOW_SEALING)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return file


class SolutionProcess:
    """One process with one solution's files. Closing it leaves nothing of either behind.

    Parameters:
        forbidden: The problem's files, which a solution has no reason to open.
    """

    def __init__(
        self,
        launcher: Launcher,
        adapter: Adapter,
        gpu_lock: GpuLock,
        solution: SolutionSource,
        rules: Rules,
        forbidden: frozenset[str] = frozenset(),
    ) -> None:
        self._launcher, self._adapter, self._gpu_lock = launcher, adapter, gpu_lock
        self._rules, self._forbidden = rules, forbidden
        self._folder = tempfile.TemporaryDirectory(
            prefix="solution-", dir=Path.home(), ignore_cleanup_errors=True
        )
        for name, text in solution.files.items():
            (path := Path(self._folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8", errors="replace")
        self._file, flags = _memory_file("tensors"), _memory_file("flags")
        self._handshake = Handshake(flags)
        ours, theirs = socket.socketpair()
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # in case a message stops halfway
            ours.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", int(rules.timeout) + 10, 0)
            )
        with theirs:
            self._process = launcher.start(self._folder.name, [theirs.fileno(), self._file, flags])
        os.close(flags)
        self._connection, self._poll = Connection(ours.detach()), select.poll()
        self._poll.register(self._connection, select.POLLIN)
        self.buffer, self._buffer_is_on_gpu = SharedBuffer(adapter, self._file), adapter.on_gpu
        self._gpu_buffer_has_worked, self.is_alive, self._answered_at = False, True, 0.0

    @property
    def pid(self) -> int:
        return self._process.pid

    def ask(self, request: Any, extra_s: float = 0.0) -> Reply:
        """Return the reply to a request. Raises CaseEndedError or CheatError.

        Parameters:
            extra_s: The seconds that it may take beyond the rules' timeout.
        """
        with self._gpu_lock.without_pauses():  # keep the lock while the solution uses the GPU
            self._send(request)
            return self._reply(extra_s)

    def time_loop(self, request: messages.PrepareLoop, extra_s: float, has_own_cpu: bool) -> float:
        """Have the process make a loop of calls, and return the seconds until the GPU is idle.

        `extra_s` is as for `ask`. `has_own_cpu` says that this worker and the process are pinned to
        different CPUs. A short loop ends when the process sets its `DONE` flag, and a long one when
        its reply arrives.
        """
        # The handshake is flags in shared memory. A gentle wait is on a spin lock, and does not
        # poll.
        waiting = self._handshake.waiting_gently(_LONGEST_SPIN_S)
        with self._gpu_lock.without_pauses(), waiting if has_own_cpu else contextlib.nullcontext():
            self._handshake.clear()
            self.ask(request, extra_s)
            for each_round in Round:  # a warm-up, and then the round that is timed
                self._spin_until_ready(each_round)
                began = time.perf_counter()
                self._handshake.set(Flag.START, each_round)
                is_done = self._handshake.spin_until(Flag.DONE, each_round, _LONGEST_SPIN_S)
                ended = time.perf_counter()
            self._reply(extra_s)
        return (ended if is_done else self._answered_at) - began

    def _spin_until_ready(self, each_round: Round) -> None:
        """Wait until the process has its inputs in place, has sent a message, or takes too long."""
        for _ in range(round(_GETTING_READY_S / _LONGEST_SPIN_S)):
            is_ready = self._handshake.spin_until(Flag.READY, each_round, _LONGEST_SPIN_S)
            if is_ready or self._poll.poll(0):
                return

    def _send(self, request: Any) -> None:
        with contextlib.suppress(OSError):  # if it has died, waiting for its reply shows how
            self._connection.send(request)

    def _reply(self, extra_s: float) -> Reply:
        """Wait for the reply to the last request, and return it if that was carried out.

        Raises SolutionEndedError if the process failed, hung or died, and CheatError if it cheated.
        """
        watch = Watch(self._process, self._rules.timeout + extra_s, compiling_s=_LONGEST_COMPILES_S)
        watch.check([Event.CALLING])
        try:
            reply = self._await(watch)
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
        # `opened` has the source files outside its own folder that the solution has opened.
        for path in self._forbidden.intersection(reply.opened):
            raise CheatError(f"it reads {Path(path).name}, which holds the problem's reference")
        # `ended` means that the request stopped early. With no fault, it met a machine's limit.
        if reply.ended and not reply.faults:
            raise SolutionEndedError(skipped(reply.obstacle or Obstacle.HARNESS, reply.limit[:400]))
        if reply.ended:
            fault = reply.faults[0]
            if fault.kind is Kind.CRASH:
                self._end()
            raise SolutionEndedError(failed(fault.kind, fault.actual[:400]), reply.line[:300])
        return reply

    def _await(self, watch: Watch) -> Reply:
        """Return the next reply that is not a progress event. `watch` raises if the call hangs.

        While the solution compiles, this worker releases its lock on the GPU. It also asks a slow
        call to pause if another worker wants to time.
        """
        polled_at, open_compiles, is_released = time.monotonic(), 0, False
        with contextlib.ExitStack() as unlocked:
            while True:
                event = None
                if self._poll.poll(1e3 * _POLL_EVERY_S):
                    self._answered_at = time.perf_counter()
                    message = self._connection.recv_bytes(_LARGEST_REPLY)
                    if not (reply := msgspec.msgpack.decode(message, type=Reply)).event:
                        return reply
                    event = _EVENTS.get(reply.event)
                if event is Event.PAUSED:
                    with watch.stopped(), self._gpu_lock.released():
                        event = None  # a pause is no progress, or it would hide a hang
                    self._connection.send(None)
                open_compiles += (event is Event.COMPILE_BEGAN) - (event is Event.COMPILE_ENDED)
                is_compiling = open_compiles > 0 or event is Event.COMPILER_SEEN
                if is_compiling and not is_released:
                    unlocked.enter_context(self._gpu_lock.released())
                elif is_released and not is_compiling:
                    unlocked.close()
                    event = event or Event.COMPILER_SEEN  # the wait for the lock is no hang
                is_released = is_compiling
                if event is Event.COMPILE_ENDED:
                    self._connection.send(None)  # the lock is held again, so it may use the GPU
                if event:
                    watch.check([event])
                if time.monotonic() - polled_at > _POLL_EVERY_S:
                    polled_at = time.monotonic()
                    watch.check([])
                    self._check_memory()
                    if self._gpu_lock.is_wanted_alone():
                        os.kill(self.pid, messages.PAUSE_SIGNAL)

    def _check_memory(self) -> None:
        """Raise WorkerLostError if the solution's processes use more host memory than allowed."""
        with contextlib.suppress(psutil.Error):
            used = sum(m.rss - m.shared for m in (p.memory_info() for p in self._launcher.family()))
            if used - os.fstat(self._file).st_size > self._rules.memory * 1e9:
                message = f"it uses more than the {self._rules.memory:g} GB of --memory"
                raise WorkerLostError(failed(Kind.CRASH, message))

    def grow_buffer(self, size: int) -> None:
        """Grow the shared buffer to at least `size` bytes, and go back to writing at its start.

        If the first attempt to share GPU memory fails, host memory is used from then on. If a later
        one fails, the GPU is out of memory and the case is not checked.
        """
        self.buffer.rewind()
        if size <= len(self.buffer.memory) and len(self.buffer.memory):
            return
        size = max(size if size > 2**28 else 2 * size, _SMALLEST_BUFFER) // 512 * 512 + 512
        self.release_memory()
        if self._buffer_is_on_gpu:
            try:
                self.buffer.use(size, shared := SharedGpuMemory(self._adapter, size))
                self.buffer.memory.zero_()
                self.ask(messages.MapBuffer(size, shared.handle))
                self._gpu_buffer_has_worked = True
                return
            except (OSError, RuntimeError, CaseEndedError):
                self.buffer.close()
                if self._gpu_buffer_has_worked:
                    raise not_checked(NO_ROOM, Obstacle.MEMORY) from None
                self._buffer_is_on_gpu = False
        os.ftruncate(self._file, max(size, os.fstat(self._file).st_size))
        self.buffer.use(size, None)
        self.ask(messages.MapBuffer(size, b""))

    def release_memory(self) -> None:
        """Free the shared buffer, and have the process give back what it has cached."""
        if self.is_alive:
            self.ask(messages.MapBuffer(0, b""), _STARTING_S)
        self.buffer.close()

    def results(self, locations: dict[str, TensorLocation]) -> dict[str, torch.Tensor]:
        """Return copies of a call's results. One that did not fit is a meta tensor."""
        try:
            return {
                name: tensor_at(self.buffer.memory, location).to(self._adapter.device, copy=True)
                if location.offset >= 0
                else torch.empty(location.shape, dtype=vars(torch)[location.dtype], device="meta")
                for name, location in locations.items()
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
        """Kill the process and return its exit status, or 0 if it had been ended already."""
        was_alive, self.is_alive = self.is_alive, False
        return self._launcher.end() if was_alive else 0

    def close(self) -> None:
        self._end()
        self.buffer.close()
        self._connection.close()
        self._handshake.close()
        os.close(self._file)
        self._folder.cleanup()
