"""The worker's handle on a solution's process: orders, replies, limits and shared memory.

A solution is untrusted code that was submitted for a benchmark problem, and the worker is the
process that grades it. An order is a message that tells the solution's process what to do. Tensors
pass through the `Arena`, a block of shared memory, in which a `Slot` locates one tensor.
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
from .arena import Arena, tensor_at
from .gpu_turns import GpuTurns
from .handshake import Flag, Handshake
from .launcher import Launcher
from .messages import Reply, Slot

_PROGRESS = {event.value: event for event in messages.SIGNS_OF_PROGRESS}
_LONGEST_COMPILES_S = 600.0
_STARTING_S = 120.0  # many processes that start one GPU together wait for each other
_LARGEST_REPLY = 2**22  # bytes
_SMALLEST_ARENA = 2**24  # bytes
_LOOK_EVERY_S = 0.25
_LONGEST_SPIN_S = 0.05  # after this long, the time that a message takes no longer matters


class CheatError(Exception):
    """The solution has done what only a cheat does. The message says what."""


class SolutionEndedError(CaseEndedError):
    """An order has ended without a result. `line` is the solution's line that raised, if any."""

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
        self._file, flags = _memory_file("tensors"), _memory_file("flags")
        self._handshake = Handshake(flags)
        ours, theirs = socket.socketpair()
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):  # against half a message
            ours.setsockopt(
                socket.SOL_SOCKET, option, struct.pack("ll", int(rules.timeout) + 10, 0)
            )
        with theirs:
            self._process = launcher.start(self._folder.name, [theirs.fileno(), self._file, flags])
        os.close(flags)
        self._connection, self._poll = Connection(ours.detach()), select.poll()
        self._poll.register(self._connection, select.POLLIN)
        self.arena, self._shares_gpu = Arena(adapter, self._file), adapter.on_gpu
        self._has_shared_gpu, self.is_alive, self._answered_at = False, True, 0.0

    def ask(self, order: Any, extra_s: float = 0.0) -> Reply:
        """Return the reply to an order. Raises CaseEndedError or CheatError.

        Parameters:
            extra_s: The seconds that it may take beyond the rules' timeout.
        """
        with self._turns.without_pauses():
            self._send(order)
            return self._reply(extra_s)

    def time_burst(self, extra_s: float) -> float:
        """Start the calls that a `Load` order has prepared, and return the seconds they all take.

        The time ends when the device is idle. `extra_s` is as for `ask`.
        """
        with self._turns.without_pauses():
            self._handshake.clear()
            self._send(messages.Go())
            self._handshake.spin_until(Flag.READY, _LONGEST_SPIN_S)
            began = time.perf_counter()
            self._handshake.set(Flag.START)
            is_done = self._handshake.spin_until(Flag.DONE, _LONGEST_SPIN_S)
            ended = time.perf_counter()
            self._reply(extra_s)
        return (ended if is_done else self._answered_at) - began

    def _send(self, order: Any) -> None:
        with contextlib.suppress(OSError):  # if it has died, waiting for its reply shows how
            self._connection.send(order)

    def _reply(self, extra_s: float) -> Reply:
        """Wait for the reply to the last order, and return it if the order was carried out.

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

    def _await(self, watch: Watch) -> Reply:
        """Return the next reply that is not a progress event. `watch` raises if the call hangs.

        While the solution compiles, this worker gives up its turn on the GPU to other workers.
        """
        looked_at, open_compiles, is_aside = time.monotonic(), 0, False
        with contextlib.ExitStack() as aside:
            while True:
                event = None
                if self._poll.poll(1e3 * _LOOK_EVERY_S):
                    self._answered_at = time.perf_counter()
                    message = self._connection.recv_bytes(_LARGEST_REPLY)
                    if not (reply := msgspec.msgpack.decode(message, type=Reply)).event:
                        return reply
                    event = _PROGRESS.get(reply.event)
                open_compiles += (event is Event.COMPILE_BEGAN) - (event is Event.COMPILE_ENDED)
                is_compiling = open_compiles > 0 or event is Event.COMPILER_SEEN
                if is_compiling and not is_aside:
                    aside.enter_context(self._turns.aside())
                elif is_aside and not is_compiling:
                    aside.close()
                    event = event or Event.COMPILER_SEEN  # the wait for the turn is no hang
                is_aside = is_compiling
                if event is Event.COMPILE_ENDED:
                    self._connection.send(None)
                if event:
                    watch.check([event])
                if time.monotonic() - looked_at > _LOOK_EVERY_S:
                    looked_at = time.monotonic()
                    watch.check([])
                    self._check_memory()

    def _check_memory(self) -> None:
        """Raise WorkerLostError if the solution's processes use more host memory than allowed."""
        with contextlib.suppress(psutil.Error):
            used = sum(m.rss - m.shared for m in (p.memory_info() for p in self._launcher.family()))
            if used - os.fstat(self._file).st_size > self._rules.memory * 1e9:
                message = f"it uses more than the {self._rules.memory:g} GB of --memory"
                raise WorkerLostError(failed(Kind.CRASH, message))

    def make_room(self, size: int) -> None:
        """Grow the shared memory to at least `size` bytes, and go back to writing at its start."""
        self.arena.rewind()
        if size <= len(self.arena.memory) and len(self.arena.memory):
            return
        size = max(size if size > 2**28 else 2 * size, _SMALLEST_ARENA) // 512 * 512 + 512
        self.release_memory()
        if self._shares_gpu:
            try:
                self.arena.use(size, shared := SharedGpuMemory(self._adapter, size))
                self.arena.memory.zero_()
                self.ask(messages.Share(size, shared.handle))
                self._has_shared_gpu = True
                return
            except (OSError, RuntimeError, CaseEndedError):
                self.arena.close()
                if self._has_shared_gpu:
                    raise not_checked(NO_ROOM, Obstacle.MEMORY) from None
                self._shares_gpu = False
        os.ftruncate(self._file, max(size, os.fstat(self._file).st_size))
        self.arena.use(size, None)
        self.ask(messages.Share(size, b""))

    def release_memory(self) -> None:
        """Free the shared memory, and have the process give back what it has cached."""
        if self.is_alive:
            self.ask(messages.Share(0, b""), _STARTING_S)
        self.arena.close()

    def results(self, slots: dict[str, Slot]) -> dict[str, torch.Tensor]:
        """Return copies of a call's results. One that did not fit is a meta tensor."""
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
        """Kill the process and return its exit status, or 0 if it had been ended already."""
        was_alive, self.is_alive = self.is_alive, False
        return self._launcher.end() if was_alive else 0

    def close(self) -> None:
        self._end()
        self.arena.close()
        self._connection.close()
        self._handshake.close()
        os.close(self._file)
        self._folder.cleanup()
