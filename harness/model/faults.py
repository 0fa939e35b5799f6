"""The kinds of fault, and the outcome of a case."""

import contextlib
import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

CLASSES = ("value", "memory", "crash", "contract")

# kind: (class, what it means)
KINDS = {
    "wrong_value": ("value", "a result lies outside the bound"),
    "non_finite": ("value", "NaN or an infinity is missing, or stands where it should not"),
    "distribution": ("value", "the draws do not follow the distribution"),
    "zero_draw": ("value", "a draw is zero, negative or not finite"),
    "repeats": ("value", "draws repeat, within a call or between calls"),
    "seeding": ("value", "the generator is ignored, or its state does not decide the draws"),
    "stream": ("value", "the call is wrong on a side stream, or leaves work on another stream"),
    "false_hint": ("value", "a hint to the compiler is false, and the result depends on it"),
    "unwritten": ("memory", "part of the output is never written"),
    "stray_write": ("memory", "memory outside the output is written"),
    "stray_read": ("memory", "memory outside the input reaches the result"),
    "masked_load": ("memory", "a masked load with no `other` reaches the result"),
    "input_changed": ("memory", "an input is changed"),
    "output_reused": ("memory", "a result shares memory with an input, or with a later result"),
    "raised": ("crash", "an exception on input that aten takes"),
    "crash": ("crash", "the process dies, exits, or loses its device"),
    "hang": ("crash", "the call does not return"),
    "out_of_memory": ("crash", "the call runs out of memory"),
    "launch_limit": ("crash", "a launch passes a limit of the vendor"),
    "compile_error": ("crash", "the vendor's compiler refuses a kernel"),
    "wrong_shape": ("contract", "the result is no tensor of aten's shape, on the input's device"),
    "wrong_dtype": ("contract", "the result's dtype is not aten's"),
    "wrong_layout": ("contract", "the result is not contiguous"),
    "wrong_exception": ("contract", "bad input raises another kind of exception than in aten"),
    "no_exception": ("contract", "input that aten refuses is accepted"),
    "in_place": ("contract", "an in-place op does not return its argument or raise its version"),
    "not_a_view": ("contract", "a result has memory of its own, where the reference gives a view"),
}

RACE_HINT = "a program reads what another writes in the same launch, with no atomic between them"

PASS, FAULT, KNOWN = "pass", "fault", "known_failure"
UNSUPPORTED, NOT_CHECKED, NOT_PROVIDED = "unsupported", "not_checked", "not_provided"
ERROR = "error"  # the harness itself, or a user's spec, failed on the case
JUDGED = (PASS, FAULT, KNOWN)
NO_ROOM = "too little memory to judge it"  # how the reason of such a case begins
NO_BACKWARD = "gradients were not checked"  # likewise


class Obstacle(str, enum.Enum):
    """What kept a case from being checked. docs/verdicts.md says what each means for a pass."""

    BUDGET = "budget"
    HANGS = "hangs"  # the op has hung too often
    MEMORY = "memory"
    NO_GPU = "no_gpu"  # streams, a second GPU, or a very large input
    TOO_MANY_PROGRAMS = "too_many_programs"  # for the interpreter
    NOT_EMULATED = "not_emulated"  # the interpreter or the fake device lacks what the call uses
    REFERENCE_REFUSES = "reference_refuses"
    NO_SINGLE_ANSWER = "no_single_answer"  # the reference leaves the result open
    NO_BACKWARD = "no_backward"
    HARNESS = "harness"  # any other limit of the harness
    NOT_RUN = "not_run"  # in a comparison, only the other side has the case


# Flags on a pass. The first two mean that no value was compared.
BOTH_RAISE, EMPTY, NO_WORSE = "both_raise", "empty", "no_worse_than_reference"
NOT_COMPILED = "not_compiled"  # with no GPU, a launch could not be put to the compiler's front end


class Fault(msgspec.Struct, frozen=True):
    kind: str
    actual: str = msgspec.field(name="came")
    expected: str = msgspec.field(name="due", default="")
    hint: str = ""
    known: bool = False  # the user has listed it as a known failure
    result: str | msgspec.UnsetType = msgspec.UNSET  # which one, where a call has several

    def replace(self, **changes: Any) -> "Fault":
        return msgspec.structs.replace(self, **changes)

    def __str__(self) -> str:
        return self.actual + (f"; expected: {self.expected}" if self.expected else "")


@dataclass(frozen=True)
class Outcome:
    status: str
    faults: tuple[Fault, ...] = ()
    reason: str = ""  # why it was not judged, or why its failure is known
    error_ratio: float | None = None  # the worst error as a share of the bound
    max_abs_error: float | None = None
    aten_error_ratio: float | None = None
    dispatches: tuple[str, ...] = ()  # the aten ops that the implementation computed with
    flags: tuple[str, ...] = ()
    obstacle: Obstacle | None = None  # of a case that was not checked
    own_kernel: bool | None = None  # whether anything but PyTorch's ops computed in the call

    @property
    def compared_nothing(self) -> bool:
        return not {BOTH_RAISE, EMPTY}.isdisjoint(self.flags)

    def showing(self, kind: str) -> list[Fault]:
        """The faults that may be one of `kind` in a new form: all but others of the contract."""
        return [f for f in self.faults if f.kind == kind or KINDS[f.kind][0] != "contract"]

    def fault(self, kind: str) -> Fault | None:
        return next((fault for fault in self.faults if fault.kind == kind), None)


def outcome_of(faults: Iterable[Fault], **figures: Any) -> Outcome:
    """A pass, or the first fault of each kind."""
    firsts: dict[str, Fault] = {}
    for fault in faults:
        firsts.setdefault(fault.kind, fault)
    return Outcome(FAULT if firsts else PASS, tuple(firsts.values()), **figures)


def failed(kind: str, actual: str, expected: str = "") -> Outcome:
    return Outcome(FAULT, (Fault(kind, actual, expected),))


class CaseEndedError(Exception):
    """The case can go no further; `outcome` says why."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def skipped(obstacle: Obstacle, reason: str) -> Outcome:
    return Outcome(NOT_CHECKED, reason=reason, obstacle=obstacle)


def not_checked(reason: str, obstacle: Obstacle = Obstacle.HARNESS) -> CaseEndedError:
    """For a limit of the harness's, which is no fault of the kernel's."""
    return CaseEndedError(skipped(obstacle, reason))


@contextlib.contextmanager
def harness_work(task: str) -> Iterator[None]:
    """Round what the harness does in the midst of a user's call."""
    try:
        yield
    except CaseEndedError:
        raise
    except Exception as error:
        if "out of memory" in str(error).lower():
            raise
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        raise not_checked(f"the harness cannot {task} here ({cause[:160]})") from None
