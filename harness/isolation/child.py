"""Calling a reference in a child process, on inputs that it may crash or hang on."""

import contextlib
import ctypes
import faulthandler
import itertools
import math
import mmap
import os
import resource
import signal
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any, NamedTuple, TypeVar

import psutil
import torch

from ..model.errors import BrokenReferenceError, HarnessError
from .import_hooks import on_each_import
from .processes import adopt_orphans, die_with_parent, kill_descendants

T = TypeVar("T")
Function = Callable[..., Any]


class TimeLimits(NamedTuple):
    """The seconds that the work in a child may take."""

    call_s: float = math.inf  # for one call of the reference; each import resets the clock
    total_s: float = math.inf


class _LatestCall(ctypes.Structure):
    """Memory that the child updates at each call of the reference, and at each import.

    `number` counts the calls from 1, and `progressed` is the `time.monotonic()` of the update.
    """

    _fields_ = (("number", ctypes.c_long), ("progressed", ctypes.c_double))


class _CrashError(Exception):
    """The child died of a signal, as when one of PyTorch's kernels trusts a bad size."""


def isolated(
    work: Callable[[Function], T],
    reference: Function,
    max_crashes: int = 40,
    limits: TimeLimits = TimeLimits(),
) -> T:
    """Return `work(reference)`, computed in a child process.

    If a call of the reference crashes the child, a new child starts again, and in it that call
    raises RuntimeError. A reference that exits, hangs or runs out of memory raises HarnessError.

    Parameters:
        work: Calls the function that it is given, in the same order every time.
        reference: The function that may crash.
        max_crashes: HarnessError is raised after this many.
        limits: The time limits for one call and for all the work.
    """
    crashing_calls: set[int] = set()
    latest, began = _LatestCall.from_buffer(mmap.mmap(-1, 16)), time.monotonic()

    def note_progress() -> None:
        latest.progressed = time.monotonic()

    def numbered_work() -> T:
        """Do the work, numbering the calls so that the parent knows which one crashed."""
        numbers = itertools.count(1)

        def numbered(*args: Any, **kwargs: Any) -> Any:
            if (number := next(numbers)) in crashing_calls:
                raise RuntimeError("the process dies")
            latest.number = number
            note_progress()
            return reference(*args, **kwargs)

        with on_each_import(note_progress):
            return work(numbered)

    def check_limits() -> None:
        """Raise HarnessError if the current call, or all calls together, took too long."""
        if time.monotonic() - latest.progressed > limits.call_s:
            raise HarnessError(
                f"the reference hangs: no return after {limits.call_s:g} s. If it needs longer, "
                "raise --timeout"
            )
        if time.monotonic() - began > limits.total_s:
            raise HarnessError(
                f"trying the reference on other inputs took over {limits.total_s:g} s. Give it a "
                "smaller example, or raise --budget"
            )

    while len(crashing_calls) < max_crashes:
        note_progress()
        with contextlib.suppress(_CrashError):
            return _in_a_child(numbered_work, check_limits)
        if latest.number in crashing_calls:  # the crash came from no new call, so it would repeat
            break
        crashing_calls.add(latest.number)
    raise HarnessError("the reference ends its process when it is asked about other sizes")


def _in_a_child(work: Callable[[], T], check_limits: Callable[[], None]) -> T:
    """Return `work()` from a forked child, calling `check_limits` while it runs.

    Raise _CrashError if the child crashes, and HarnessError if it exits or is killed.
    """
    answers, to_parent = Pipe(duplex=False)
    parent_pipe, parents_end = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (pid := os.fork()) == 0:
            try:
                os.close(parents_end)
                _detach(parent_pipe)
                try:
                    to_parent.send(work())
                except (HarnessError, BrokenReferenceError) as error:
                    to_parent.send(HarnessError(str(error)))
            finally:
                kill_descendants()
                # The child ends by a signal, so that a plain exit can only be the reference's.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
    to_parent.close()
    os.close(parent_pipe)
    answer = []
    try:
        while not answers.poll(0.1):
            check_limits()
        with contextlib.suppress(EOFError):
            answer.append(answers.recv())
    finally:
        kill_descendants(psutil.Process(pid))
        with contextlib.suppress(ProcessLookupError):  # it may not lead a group yet
            os.killpg(pid, signal.SIGKILL)
        os.close(parents_end)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if answer and not isinstance(answer[0], HarnessError):
        return answer[0]
    if answer:
        raise answer[0]
    if status >= 0:
        raise HarnessError(f"the reference exits, with status {status}")
    if status == -signal.SIGKILL:
        raise HarnessError("the reference's process was killed, as when memory runs out")
    raise _CrashError


def _detach(parent_pipe: int) -> None:
    """Silence this child, and make it end when the pipe `parent_pipe` closes with its parent."""
    os.setpgid(0, 0)
    adopt_orphans()
    die_with_parent(parent_pipe)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)  # the parent's threads are not here
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115 - it lasts as long as the child
    for stream in (1, 2):
        os.dup2(sys.stdout.fileno(), stream)
