"""Running an implementation's code, and what an exception from it means."""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ...devices.emulation.gaps import is_gap_in_the_fake_device
from ...devices.triton_internals.interpreting.state import (
    STATE,
    NeedsGpuError,
    StrayWriteError,
    TooManyProgramsError,
)
from ...devices.vendors.adapters import Adapter
from ...devices.vendors.limits import LimitError
from ...model.case import Case
from ...model.errors import is_out_of_host_memory, root_cause
from ...model.faults import CaseEndedError, Kind, Obstacle, failed, not_checked
from ..oracles.oracle import Tolerance
from ..problem import Problem, problem_of
from ..spec import Spec

# For a call in the interpreter. At a millisecond or more each, more would hold up the run.
_PROGRAMS, _TILES = 2500, 25_000
_PATIENCE = 4  # times as many, for a case without which a whole group would go unchecked


@dataclass(frozen=True)
class Subject:
    """An implementation's function, and where it runs."""

    spec: Spec
    function: Callable[..., Any]
    adapter: Adapter
    tolerance: Tolerance = Tolerance()
    # Entered round the user's code, the only time at which a hang is the user's.
    watched: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    shared: Problem | None = None  # one that several subjects are judged on
    patient: bool = False  # the interpreter takes more programs than usual

    def problem(self, case: Case) -> Problem:
        if self.shared and self.shared.case == case:
            return self.shared
        return problem_of(self.spec, case, self.adapter)


class ImplementationError(CaseEndedError):
    """The implementation raised `error`, and the device still works."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(failed(Kind.RAISED, describe(error), "a result"))
        self.error = error


def describe(error: BaseException) -> str:
    if type(error).__name__ == "CompilationError":  # its own text is mostly the kernel's source
        root = root_cause(error)
        return f"CompilationError: {getattr(root, 'error_message', None) or root}"[:400]
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    shown = lines if len(lines) <= 2 or "CUDA" in lines[0] else [lines[0], lines[-1]]
    return " ".join(shown[:1] if "CUDA" in lines[0] else shown)[:400]


@contextlib.contextmanager
def attempt(subject: Subject) -> Iterator[None]:
    """Run the user's code to its end on the device, and turn its exceptions into outcomes."""
    programs, tiles = (most * (_PATIENCE if subject.patient else 1) for most in (_PROGRAMS, _TILES))
    STATE.programs_left, STATE.tiles_left = programs, tiles
    try:
        with subject.watched():
            yield
            subject.adapter.synchronize()
    except SystemExit as error:
        raise CaseEndedError(
            failed(Kind.CRASH, f"the call exits, with status {error.code}")
        ) from None
    except BaseException as error:
        raise _ending(subject.adapter, error) from None
    finally:
        STATE.effort = programs - STATE.programs_left + (tiles - STATE.tiles_left) / 16
        # The API's caller goes on to launch kernels of its own.
        STATE.programs_left, STATE.tiles_left, STATE.extremes = math.inf, math.inf, 0


def _ending(adapter: Adapter, error: BaseException) -> CaseEndedError:
    try:
        adapter.synchronize()
    except Exception:
        return CaseEndedError(
            failed(Kind.CRASH, f"the device's context is lost: {describe(error)}")
        )
    if isinstance(root := root_cause(error), CaseEndedError):
        return root
    text = describe(root)
    if isinstance(root, StrayWriteError):
        return CaseEndedError(failed(Kind.STRAY_WRITE, str(root)))
    if isinstance(root, LimitError) or type(root).__name__ == "OutOfResources":
        return CaseEndedError(failed(Kind.LAUNCH_LIMIT, str(root)))
    if "exceeds triton maximum tensor numel" in text or "[CUDA]: invalid argument" in text:
        return CaseEndedError(failed(Kind.LAUNCH_LIMIT, text))
    if isinstance(root, TooManyProgramsError):
        return not_checked(f"needs a GPU: {root}", Obstacle.TOO_MANY_PROGRAMS)
    if isinstance(root, NeedsGpuError):
        return not_checked(f"needs a GPU: {root}", Obstacle.NOT_EMULATED)
    if not adapter.on_gpu and is_gap_in_the_fake_device(root):
        return not_checked(f"needs a GPU: the fake device gives {text}", Obstacle.NOT_EMULATED)
    if isinstance(root, torch.OutOfMemoryError) or is_out_of_host_memory(root):
        return CaseEndedError(failed(Kind.OUT_OF_MEMORY, text))
    return ImplementationError(root if type(error).__name__ == "InterpreterError" else error)
