"""Detecting a compiler of any library at work, so that a slow build is not taken for a hang.

A compiler runs either as a child process (nvcc, g++) or inside this process (NVRTC, Helion). The
first kind is known by its program's name. The second is known by the stack: libraries keep such
code in modules with names like `compiler` or `autotuner`. A kernel that hangs has no such module on
its stack, or else sleeps, or waits for the GPU.
"""

import contextlib
import sys
import time
from collections.abc import Iterable
from types import FrameType

import psutil

LONGEST_BUILD_S = 3600.0  # a compiler that has not finished by then is taken to be stuck

# A process is a compiler if its name starts with one of these.
_COMPILER_EXECUTABLES = (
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
_COMPILER_MODULES = {"compiler", "nvrtc", "hiprtc", "cpp_extension", "autotuner"}
_MIN_CPU_FRACTION = 0.02  # of the wall time; a process that computes for less is asleep


def includes_a_compiler(processes: Iterable[psutil.Process]) -> bool:
    """Return whether one of the processes runs a compiler or a build tool."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.name().startswith(_COMPILER_EXECUTABLES):
                return True
    return False


def _is_in_a_compiler(frame: FrameType | None) -> bool:
    """Return whether, going outwards from `frame`, a compiler's module comes before any script."""
    while frame:
        package, *modules = str(frame.f_globals.get("__name__")).split(".")
        is_script = not frame.f_globals.get("__package__") and not modules
        if is_script and package not in sys.stdlib_module_names:
            return False  # the compiler has called a user's file, or code that it has generated
        # Triton is skipped: a hook reports its compiles, and it launches from such modules too.
        if package != "triton" and any(name.lstrip("_") in _COMPILER_MODULES for name in modules):
            return True
        frame = frame.f_back
    return False


class CompilerDetector:
    """Says whether this process is compiling. Each call measures its CPU use since the last."""

    def __init__(self) -> None:
        self._wall_s, self._cpu_s = time.monotonic(), time.process_time()

    def is_compiling(self, frames: Iterable[FrameType | None]) -> bool:
        """Return whether a thread is compiling, given the innermost frame of each thread."""
        elapsed_s = time.monotonic() - self._wall_s
        is_busy = time.process_time() - self._cpu_s > _MIN_CPU_FRACTION * elapsed_s
        try:
            return any(frame and _is_compiling(frame, is_busy) for frame in frames)
        finally:  # afterwards, so that the search itself does not count as work
            self._wall_s, self._cpu_s = time.monotonic(), time.process_time()


def _is_compiling(frame: FrameType, is_busy: bool) -> bool:
    """Return whether the thread with this innermost frame is compiling, or waits for a build.

    `is_busy` says whether this process has used the CPU since it was last looked at.
    """
    if frame.f_code.co_name == "synchronize":
        return False  # an autotuner that waits for the GPU may be waiting for a hung kernel
    if frame.f_globals.get("__name__") == "torch.utils.file_baton":
        # The thread waits for another process to build an extension, unless the lock is stale.
        return includes_a_compiler(psutil.process_iter())
    return _is_in_a_compiler(frame) and (is_busy or _has_a_running_child())


def _has_a_running_child() -> bool:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                return True
    return False
