"""One call of an implementation, under guard; and what an exception from it means."""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..interpreter.state import STATE, NeedsCardError, StrayWriteError
from ..model.case import EXTREMES, Case
from ..model.faults import NOT_CHECKED, CaseEndedError, Fault, Outcome, failed
from ..specs.rows.row_spec import Spec
from ..vendors.adapters import Adapter
from ..vendors.limits import LimitError
from .guards import Allocations, Guarded, Poison

T = TypeVar("T")

# For a call in the interpreter. At a millisecond or more each, more would hold up the run.
_PROGRAMS, _TILES = 2500, 25_000
_FORCED_DRAWS = 8
_NEEDS_CARD = ("CPU Generator does not use offset", "not compiled with CUDA", "no NVIDIA driver")
_NOT_INTERPRETED = ("'InterpreterBuilder' object has no", "Unsupported data type", "`_semantic`")


@dataclass(frozen=True)
class Subject:
    """An implementation's function, and where it runs."""

    spec: Spec
    function: Callable[..., Any]
    adapter: Adapter
    bound_scale: float = 1.0
    # Entered round the user's code, the only time at which a hang is the user's.
    watched: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    # Inputs and references that subjects of one case share, where there is memory for them.
    memo: dict[Any, Any] | None = None

    def remembered(self, key: Any, make: Callable[[], Iterable[T]]) -> Iterable[T]:
        if self.memo is None:
            return make()
        if key not in self.memo:
            self.memo[key] = list(make())
        return self.memo[key]

    def inputs(self, case: Case) -> list[torch.Tensor]:
        device = self.adapter.reference_device
        return list(self.remembered(case, lambda: self.spec.inputs(case, device)))


class ImplementationError(CaseEndedError):
    """The implementation raised `error`, and the device still works."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(failed("raised", describe(error), "a result"))
        self.error = error


@dataclass(frozen=True)
class Called:
    result: Any
    faults: list[Fault]
    dispatches: set[str]
    raced: bool


def describe(error: BaseException) -> str:
    if type(error).__name__ == "CompilationError":  # its own text is mostly the kernel's source
        root = root_cause(error)
        return f"CompilationError: {getattr(root, 'error_message', None) or root}"[:400]
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    shown = lines if len(lines) <= 2 or "CUDA" in lines[0] else [lines[0], lines[-1]]
    return " ".join(shown[:1] if "CUDA" in lines[0] else shown)[:400]


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)


@contextlib.contextmanager
def attempt(subject: Subject) -> Iterator[None]:
    """Run the user's code to its end on the device, and turn its exceptions into outcomes."""
    STATE.programs_left, STATE.tiles_left = _PROGRAMS, _TILES
    try:
        with subject.watched():
            yield
            subject.adapter.synchronize()
    except SystemExit as error:
        raise CaseEndedError(failed("crash", f"the call exits, with status {error.code}")) from None
    except BaseException as error:
        raise _ending(subject.adapter, error) from None
    finally:
        # The API's caller goes on to launch kernels of its own.
        STATE.programs_left, STATE.tiles_left, STATE.extremes = math.inf, math.inf, 0


def _ending(adapter: Adapter, error: BaseException) -> CaseEndedError:
    try:
        adapter.synchronize()
    except Exception:
        return CaseEndedError(failed("crash", f"the device's context is lost: {describe(error)}"))
    root = root_cause(error)
    text = describe(root)
    if isinstance(root, StrayWriteError):
        return CaseEndedError(failed("stray_write", str(root)))
    if isinstance(root, LimitError) or type(root).__name__ == "OutOfResources":
        return CaseEndedError(failed("launch_limit", str(root)))
    if "exceeds triton maximum tensor numel" in text or "[CUDA]: invalid argument" in text:
        return CaseEndedError(failed("launch_limit", text))
    lacks_card = not adapter.on_card and any(sign in text for sign in _NEEDS_CARD)
    if isinstance(root, NeedsCardError) or lacks_card or _interpreter_lacks(error):
        return CaseEndedError(Outcome(NOT_CHECKED, reason=f"needs a card: {root}"))
    if isinstance(root, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        return CaseEndedError(failed("out_of_memory", text))
    return ImplementationError(root if type(error).__name__ == "InterpreterError" else error)


def _interpreter_lacks(error: BaseException) -> bool:
    """Whether a kernel has used a part of the language that only the compiler has."""
    root = root_cause(error)
    signs = isinstance(root, NotImplementedError) or any(s in str(root) for s in _NOT_INTERPRETED)
    return signs and type(error).__name__ == "InterpreterError"


def call(
    subject: Subject, case: Case, inputs: Sequence[Guarded], poison: Poison, **extra: Any
) -> Called:
    args, kwargs = subject.spec.call_args(case, [guarded.tensor for guarded in inputs])
    STATE.masked_byte, STATE.outside_byte = poison.masked, poison.around
    STATE.extremes, STATE.raced = _FORCED_DRAWS * (case.scenario == EXTREMES), False
    allocations = Allocations(subject.adapter.device, poison.fresh)
    with attempt(subject), allocations:
        result = subject.function(*args, **kwargs, **extra)
    faults = list(allocations.faults())
    for name, guarded in zip(subject.spec.tensors, inputs, strict=True):
        if not (guarded.bands_hold() and guarded.gaps_hold()):
            faults.append(
                Fault("stray_write", f"memory outside the elements of {name} was written")
            )
    return Called(result, faults, allocations.dispatches, STATE.raced)
