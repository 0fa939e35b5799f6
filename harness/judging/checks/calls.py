"""Running an implementation's code, and deciding what an exception from it means.

With no GPU, kernels run in Triton's interpreter on a fake device, which is the CPU posing as a GPU.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from msgspec import UNSET

from ...devices.emulation.gaps import is_gap_in_the_fake_device
from ...devices.triton_internals.interpreting.budget import ProgramBudget
from ...devices.triton_internals.interpreting.errors import (
    NeedsGpuError,
    StrayWriteError,
    TooManyProgramsError,
)
from ...devices.vendors.adapters import Adapter
from ...devices.vendors.limits import Limit, LimitError
from ...model import foreign_messages
from ...model.case import Case
from ...model.errors import root_cause
from ...model.faults import CaseEndedError, Kind, Obstacle, failed, not_checked
from ..oracles.oracle import Oracle, Tolerance
from ..prepared_case import PreparedCase, prepare_case
from ..spec import Spec

# The most that the interpreter may run in one call. More would hold up the run.
_MAX_PROGRAMS = 2500
_MAX_LOADS_AND_STORES = 25_000
# This multiplies the budget if `has_larger_budget` is set, for a case that must not go unchecked.
_LARGER_BUDGET_FACTOR = 4
_FAILED_STATIC_ASSERT = "CompileTimeAssertionFailure"  # the name of Triton's exception


@dataclass(frozen=True)
class FunctionUnderTest:
    """The function under test, with its op and the device on which it runs.

    Example:
        judge(FunctionUnderTest(spec, my_softmax, adapter_for("cuda")), case)
    """

    spec: Spec
    function: Callable[..., Any]
    adapter: Adapter
    tolerance: Tolerance = Tolerance()
    # This is entered around the user's code, so that a hang inside it is blamed on that code.
    watched: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    # If set, this is reused for its case, so that several functions share one run of the reference.
    shared: PreparedCase | None = None
    has_larger_budget: bool = False  # whether the interpreter may run more programs for it
    default_config: int = 0  # the autotune config to force, from 1, if the case names none
    wants_digest: bool = False  # whether the outcome should have a hash of the results' bits
    # The lower precisions, such as tf32, in which its kernels were seen to compute.
    precisions: set[str] = field(default_factory=set)

    def oracle(self, prepared: PreparedCase) -> Oracle:
        """Return the case's oracle, whose bounds allow for the lower `precisions` seen so far."""
        return prepared.oracle(replace(self.tolerance, observed=tuple(sorted(self.precisions))))

    def prepared(self, case: Case) -> PreparedCase:
        """Return `case` with its input tensors and expected results, reusing `shared` if it can."""
        if self.shared and self.shared.case.replace(config=case.config) == case:
            return self.shared
        return prepare_case(self.spec, case, self.adapter)


class ImplementationError(CaseEndedError):
    """The implementation raised `error`, and the device still works."""

    def __init__(self, error: BaseException) -> None:
        exception = type(error).__name__
        fields = {"exception": exception, "deliberate": _is_deliberate(error) or UNSET}
        super().__init__(failed(Kind.RAISED, describe(error), "a result", **fields))
        self.error = error


class LaunchRefusedError(CaseEndedError):
    """A launch of the implementation exceeds a `limit` of the vendor's.

    `launch` describes it in words. For a grid, `excess` is its size as a multiple of the limit.
    """

    def __init__(
        self, message: str, limit: Limit = Limit.TILE, launch: str = "", excess: float = 0.0
    ) -> None:
        super().__init__(
            failed(Kind.LAUNCH_LIMIT, message, launch=launch or UNSET, excess=excess or UNSET)
        )
        self.limit = limit


def _is_deliberate(error: BaseException) -> bool:
    """Return whether the error comes from a check of the inputs, and not from a bug.

    Such checks are a `raise` or an `assert` in the user's code, `torch._check`, `tl.static_assert`,
    and the least size that `tl.dot` takes.
    """
    root = root_cause(error)
    if getattr(root, "is_static_assert", False) or type(root).__name__ == _FAILED_STATIC_ASSERT:
        return True
    if foreign_messages.is_too_small_for_dot(root):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not (frames and foreign_messages.was_raised_in_python(error)):
        return False
    package = frames[-1].f_globals.get("__name__", "").partition(".")[0]
    is_torch_check = package == "torch" and frames[-1].f_code.co_name == "_check_with"
    is_library_code = package in ("torch", "triton", "numpy", "harness", *sys.stdlib_module_names)
    return is_torch_check or not is_library_code


def describe(error: BaseException) -> str:
    """Return an exception's type and message on one line."""
    if type(error).__name__ == "CompilationError":  # its own text is mostly the kernel's source
        root = root_cause(error)
        return f"CompilationError: {getattr(root, 'error_message', None) or root}"[:400]
    text = "".join(traceback.format_exception_only(error)).strip()
    if complaint := foreign_messages.assembler_error(text):
        return f"{type(error).__name__}: {complaint}"[:400]
    lines = text.splitlines()
    if len(lines) == 1 or foreign_messages.is_followed_by_advice(lines[0]):
        return lines[0][:400]
    return f"{lines[0]} {lines[-1]}"[:400]


@contextlib.contextmanager
def attempt(under_test: FunctionUnderTest) -> Iterator[ProgramBudget]:
    """Run the user's code in the block, and wait for the device.

    Yield the object that counts and limits the interpreter's work. Any exception becomes a
    CaseEndedError, whose outcome says what it means for the case.
    """
    factor = _LARGER_BUDGET_FACTOR if under_test.has_larger_budget else 1
    try:
        with (
            ProgramBudget(factor * _MAX_PROGRAMS, factor * _MAX_LOADS_AND_STORES) as budget,
            under_test.watched(),
        ):
            yield budget
            under_test.adapter.synchronize()
    except KeyboardInterrupt:  # the Python API runs in the user's process, which gets Ctrl-C
        raise
    except SystemExit as error:
        outcome = failed(Kind.CRASH, f"the call exits, with status {error.code}")
        raise CaseEndedError(outcome) from None
    except BaseException as error:
        raise _case_ending_for(under_test.adapter, error) from None


def _case_ending_for(adapter: Adapter, error: BaseException) -> CaseEndedError:
    """Return what an exception from the user's code means: a fault, or a limit of this machine."""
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
    if isinstance(root, LimitError):
        return LaunchRefusedError(str(root), root.limit, root.launch, root.excess)
    if type(root).__name__ == "OutOfResources":
        return LaunchRefusedError(str(root))
    if foreign_messages.is_refused_tile(root):
        return LaunchRefusedError(text)
    if foreign_messages.is_refused_grid(root):
        return LaunchRefusedError(text, Limit.GRID, excess=1.0)  # by how much is not known
    if isinstance(root, TooManyProgramsError):
        return not_checked(f"needs a GPU: {root}", Obstacle.TOO_MANY_PROGRAMS)
    if isinstance(root, NeedsGpuError):
        return not_checked(f"needs a GPU: {root}", Obstacle.NOT_EMULATED)
    if not adapter.on_gpu and is_gap_in_the_fake_device(root):
        return not_checked(f"needs a GPU: the fake device gives {text}", Obstacle.NOT_EMULATED)
    if foreign_messages.is_missing_build_tool(root):
        return not_checked(f"this machine cannot build the extension: {text}")
    if isinstance(root, torch.OutOfMemoryError) or foreign_messages.is_out_of_host_memory(root):
        return CaseEndedError(failed(Kind.OUT_OF_MEMORY, text))
    # The interpreter wraps a kernel's own exception in an `InterpreterError`.
    return ImplementationError(root if type(error).__name__ == "InterpreterError" else error)
