"""The kinds of fault, the statuses of a case, and the `Outcome` that holds both.

Code decides by these enums and never by a message, so a message can be reworded freely.
"""

import contextlib
import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET, UnsetType

from . import foreign_messages

# The documented JSON keys that differ from the names of their fields.
JSON_KEYS = {"actual": "came", "expected": "due", "category": "class"}


class TextEnum(str, enum.Enum):
    """An enum whose members are stored and printed as their values."""

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


class FaultClass(TextEnum):
    """The broad sorts of fault, which `fail-on` chooses among."""

    VALUE = "value"
    MEMORY = "memory"
    CRASH = "crash"
    CONTRACT = "contract"
    PRECISION = "precision"


class Severity(TextEnum):
    """How much a finding matters, worst first. docs/reference/findings.md describes each."""

    CRITICAL = "critical"  # silently wrong, or touches other memory, on ordinary input
    MAJOR = "major"  # does so only on unusual input, or crashes on input that it should take
    MINOR = "minor"  # breaks the contract harmlessly
    INFO = "info"  # a little imprecise, or cleanly refuses input that it need not support

    @property
    def rank(self) -> int:
        """0 for the worst severity, and so on."""
        return list(Severity).index(self)


class Kind(TextEnum):
    """What is wrong with a call. docs/reference/findings.md describes each kind."""

    WRONG_VALUE = "wrong_value"
    IMPRECISE = "imprecise"
    NON_FINITE = "non_finite"
    DISTRIBUTION = "distribution"
    ZERO_DRAW = "zero_draw"
    REPEATS = "repeats"
    SEEDING = "seeding"
    STREAM = "stream"
    FALSE_HINT = "false_hint"
    NONDETERMINISTIC = "nondeterministic"
    BATCH_VARIANT = "batch_variant"
    OFFSET_OVERFLOW = "offset_overflow"
    UNWRITTEN = "unwritten"
    STRAY_WRITE = "stray_write"
    STRAY_READ = "stray_read"
    MASKED_LOAD = "masked_load"
    INPUT_CHANGED = "input_changed"
    OUTPUT_REUSED = "output_reused"
    RAISED = "raised"
    CRASH = "crash"
    HANG = "hang"
    OUT_OF_MEMORY = "out_of_memory"
    LAUNCH_LIMIT = "launch_limit"
    COMPILE_ERROR = "compile_error"
    WRONG_SHAPE = "wrong_shape"
    WRONG_DTYPE = "wrong_dtype"
    WRONG_LAYOUT = "wrong_layout"
    WRONG_EXCEPTION = "wrong_exception"
    NO_EXCEPTION = "no_exception"
    IN_PLACE = "in_place"
    NOT_A_VIEW = "not_a_view"
    REPORTED = "reported"  # only in imported runs

    @property
    def fault_class(self) -> FaultClass:
        return KINDS[self][0]

    @property
    def meaning(self) -> str:
        return KINDS[self][1]


CLASSES = tuple(fault_class.value for fault_class in FaultClass)
DEFAULT_FAIL_ON = tuple(name for name in CLASSES if name != FaultClass.PRECISION)

# The lower precisions that a kernel may compute in, and that a user may declare.
TF32 = "tf32"
HALF_ACCUMULATOR = "half_accumulator"
PRECISIONS = (TF32, HALF_ACCUMULATOR)

# The class and the meaning of each kind.
KINDS: dict[str, tuple[FaultClass, str]] = {
    Kind.WRONG_VALUE: (FaultClass.VALUE, "a result lies outside the bound"),
    Kind.IMPRECISE: (FaultClass.PRECISION, "a result is a little less precise than it could be"),
    Kind.NON_FINITE: (
        FaultClass.VALUE,
        "NaN or an infinity is missing, or stands where it should not",
    ),
    Kind.DISTRIBUTION: (FaultClass.VALUE, "the draws do not follow the distribution"),
    Kind.ZERO_DRAW: (FaultClass.VALUE, "a draw is zero, negative or not finite"),
    Kind.REPEATS: (FaultClass.VALUE, "draws repeat, within a call or between calls"),
    Kind.SEEDING: (
        FaultClass.VALUE,
        "the generator is ignored, or its state does not decide the draws",
    ),
    Kind.STREAM: (
        FaultClass.VALUE,
        "the call is wrong on a side stream, or leaves work on another stream",
    ),
    Kind.FALSE_HINT: (
        FaultClass.VALUE,
        "a hint to the compiler is false, and the result depends on it",
    ),
    Kind.NONDETERMINISTIC: (FaultClass.VALUE, "the same input gives other bits"),
    Kind.BATCH_VARIANT: (FaultClass.VALUE, "a row's bits depend on the batch that it is in"),
    Kind.OFFSET_OVERFLOW: (FaultClass.MEMORY, "an offset overflows 32 bits in a large tensor"),
    Kind.UNWRITTEN: (FaultClass.MEMORY, "part of the output is never written"),
    Kind.STRAY_WRITE: (FaultClass.MEMORY, "memory outside the output is written"),
    Kind.STRAY_READ: (FaultClass.MEMORY, "memory outside the input reaches the result"),
    Kind.MASKED_LOAD: (FaultClass.MEMORY, "a masked load with no `other` reaches the result"),
    Kind.INPUT_CHANGED: (FaultClass.MEMORY, "an input is changed"),
    Kind.OUTPUT_REUSED: (
        FaultClass.MEMORY,
        "a result shares memory with an input, or with a later result",
    ),
    Kind.RAISED: (FaultClass.CRASH, "an exception on input that the reference accepts"),
    Kind.CRASH: (FaultClass.CRASH, "the process dies, exits, or loses its device"),
    Kind.HANG: (FaultClass.CRASH, "the call does not return"),
    Kind.OUT_OF_MEMORY: (FaultClass.CRASH, "the call runs out of memory"),
    Kind.LAUNCH_LIMIT: (FaultClass.CRASH, "a launch passes a limit of the vendor"),
    Kind.COMPILE_ERROR: (FaultClass.CRASH, "the vendor's compiler refuses a kernel"),
    Kind.WRONG_SHAPE: (
        FaultClass.CONTRACT,
        "the result is not a tensor of the reference's shape, on the input's device",
    ),
    Kind.WRONG_DTYPE: (FaultClass.CONTRACT, "the result's dtype is not the reference's"),
    Kind.WRONG_LAYOUT: (FaultClass.CONTRACT, "the result is not contiguous"),
    Kind.WRONG_EXCEPTION: (
        FaultClass.CONTRACT,
        "bad input raises another kind of exception than in the reference",
    ),
    Kind.NO_EXCEPTION: (FaultClass.CONTRACT, "input that the reference refuses is accepted"),
    Kind.IN_PLACE: (
        FaultClass.CONTRACT,
        "an in-place op does not return its argument or raise its version",
    ),
    Kind.NOT_A_VIEW: (
        FaultClass.CONTRACT,
        "a result has memory of its own, where the reference gives a view",
    ),
    Kind.REPORTED: (FaultClass.CRASH, "the tool that the run was imported from reports a failure"),
}

# A fault of these kinds quotes an error message, and not a numerical error. `Fault.pattern`, which
# is that message without its numbers, tells one cause from another.
KINDS_WITH_ERROR_MESSAGE = (Kind.RAISED, Kind.LAUNCH_LIMIT, Kind.COMPILE_ERROR)
IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")  # as values of `Fault.exception`
GRADIENT_OF = "the gradient of "  # followed by an input's name, this names a backward pass's result
RACE_HINT = "a program reads what another writes in the same launch, with no atomic between them"


class Status(TextEnum):
    """How a case ended."""

    PASS = "pass"
    FAULT = "fault"
    KNOWN_FAILURE = "known_failure"
    UNSUPPORTED = "unsupported"
    NOT_CHECKED = "not_checked"
    NOT_PROVIDED = "not_provided"
    ERROR = "error"  # the harness itself, or a user's spec, failed on the case


JUDGED = (Status.PASS, Status.FAULT, Status.KNOWN_FAILURE)  # the case got a verdict

# The first words of the reason that is given for `Obstacle.MEMORY` and for `Obstacle.NO_BACKWARD`.
NO_ROOM = "too little memory to judge it"
NO_BACKWARD = "gradients were not checked"


class Obstacle(TextEnum):
    """What kept a case from being checked. docs/reference/verdicts.md describes each."""

    BUDGET = "budget"  # the time for the op's cases ran out
    HANGS = "hangs"  # the op has hung too often
    MEMORY = "memory"
    NO_GPU = "no_gpu"  # streams, a second GPU, or a very large input
    TOO_MANY_PROGRAMS = "too_many_programs"  # for the interpreter
    NOT_EMULATED = "not_emulated"  # the interpreter or the fake device lacks what the call uses
    REFERENCE_REFUSES = "reference_refuses"
    NO_SINGLE_ANSWER = "no_single_answer"  # the reference leaves the result open
    NO_BACKWARD = "no_backward"
    NO_BATCH = "no_batch"  # the reference has no independent rows
    HARNESS = "harness"  # any other limit of the harness
    NOT_RUN = "not_run"  # in a comparison of two runs, only the other run has the case


class Flag(TextEnum):
    """A remark on a case's verdict, or on its measured time."""

    # On a pass. The first two mean that no value was compared.
    BOTH_RAISE = "both_raise"
    EMPTY = "empty"
    OTHER_ROUNDING = "other_rounding"  # outside the bound, but as good as the inputs allow
    NO_WORSE = "no_worse_than_reference"  # outside the bound, but so is the reference's own result
    NOT_COMPILED = "not_compiled"  # with no GPU, the compiler's front end could not see a launch
    # On a case that tests an invariant.
    PROMISED = "promised"  # the user's settings say that the invariant holds
    DOES_NOT_HOLD = "does_not_hold"  # the invariant fails, but it was not promised
    BELOW_THE_LIMIT = "below_the_limit"  # no offset of a huge case was seen to pass 2^31
    # On a time.
    BEATS_MEMORY = "beats_memory"  # it seems faster than the GPU's memory allows
    HIDDEN_WORK = "hidden_work"  # the device kept working after the timing had ended
    CACHED = "cached_result"  # the call did not notice new values at the same address
    SYNCHRONISES = "synchronises"  # the call waits for the device, so its time includes the host's
    WARM_CACHE = "warm_cache"  # the input could not be kept out of L2
    # On a time that was imported from another tool's file.
    NOT_CREDIBLE = "not_credible"  # the speedup or the bandwidth is impossibly high
    FAILING_KERNEL = "failing_kernel"  # the same file says that the op fails
    NO_TIME = "no_time"  # the row has no time


NOTHING_COMPARED = frozenset({Flag.BOTH_RAISE, Flag.EMPTY})


class Place(msgspec.Struct, frozen=True):
    """A line of an implementation's source that a fault is traced to."""

    file: str
    line: int
    kernel: str  # empty for host code
    why: str  # the reason for blaming this line, as the user reads it
    source: str = ""  # the line's text
    certain: bool = True  # the line is stated as fact, and is not a guess
    clue: str = ""  # `why` without its numbers, for telling whether two faults share a cause


class Fault(msgspec.Struct, frozen=True, rename=JSON_KEYS):
    """One thing that is wrong with a call.

    For example, `Fault(Kind.WRONG_DTYPE, actual="float32", expected="float16")`.
    """

    kind: Kind
    actual: str
    expected: str = ""
    hint: str = ""  # a likely cause, in words
    known: bool = False  # the user has listed it as a known failure
    # The fields below are stored only where they apply.
    result: str | UnsetType = UNSET  # which result, where a call has several
    gradient_of: str | UnsetType = UNSET  # the input whose gradient that result is
    relative_error: float | UnsetType = UNSET  # the largest error, as a share of the result's RMS
    exception: str | UnsetType = UNSET  # the name of the type of the exception that was raised
    deliberate: bool | UnsetType = UNSET  # the implementation has raised or asserted on purpose
    excused: bool | UnsetType = UNSET  # it refuses input unlike any example or declaration
    pattern: str | UnsetType = UNSET  # the error message without its numbers and quoted names
    launch: str | UnsetType = UNSET  # the launch that exceeds a limit or varies with the batch
    precision: str | UnsetType = UNSET  # an undeclared precision that would explain the error
    may_race: bool | UnsetType = UNSET  # a program reads what another writes in the same launch
    config: str | UnsetType = UNSET  # the autotune config of each autotuned kernel that ran
    where: tuple[Place, ...] | UnsetType = UNSET  # the faulty lines, if they are known already
    excess: float | UnsetType = UNSET  # an offset or a grid, as a multiple of its limit

    def replace(self, **changes: Any) -> "Fault":
        return msgspec.structs.replace(self, **changes)

    def with_hint(self, hint: str, **changes: Any) -> "Fault":
        """Return the fault with one more hint, and with any other fields changed."""
        return self.replace(hint=f"{self.hint}; {hint}" if self.hint else hint, **changes)

    def __str__(self) -> str:
        text = f"{self.actual}; the launch is {self.launch}" if self.launch else self.actual
        return f"{text}; expected: {self.expected}" if self.expected else text


class ConfigUse(NamedTuple):
    """An autotune config that a call ran: the `number`-th, from 1, of a kernel's `total`."""

    kernel: str
    number: int
    total: int
    pruned: tuple[int, ...] = ()  # the numbers of those that the kernel rules out for this call


@dataclass(frozen=True)
class Outcome:
    """How one case ended. A `Record` is an outcome as it is stored.

    For example, `Outcome(Status.PASS, error_ratio=0.25)` is a pass whose worst error is a quarter
    of the bound.

    Faults of severity `info` do not make the status `fault`. A case that is only `imprecise` is a
    pass. A clean refusal is `unsupported` if neither the spec's examples nor the user's `supports`
    settings have such input.
    """

    status: Status
    faults: tuple[Fault, ...] = ()  # at most one of each kind
    reason: str = ""  # why it was not judged, why its failure is known, or what an invariant showed
    error_ratio: float | None = None  # the worst error as a share of the bound
    max_abs_error: float | None = None
    aten_error_ratio: float | None = None  # the reference's own `error_ratio`, in the same dtype
    dispatches: tuple[str, ...] = ()  # the aten ops that the implementation computed with
    flags: tuple[Flag, ...] = ()
    obstacle: Obstacle | None = None  # of a case that was not checked
    own_kernel: bool | None = None  # whether the call ran a kernel other than PyTorch's
    configs: tuple[ConfigUse, ...] = ()
    digest: str = ""  # of the results' bits, where they are compared between configs or processes

    @property
    def has_failed(self) -> bool:
        return self.status is Status.FAULT

    @property
    def compared_nothing(self) -> bool:
        """Whether no value was compared, since the result is empty or both calls raise."""
        return not NOTHING_COMPARED.isdisjoint(self.flags)

    def unfixed_faults(self, kind: str) -> list[Fault]:
        """Return the faults that keep an attempt to fix a fault of `kind` from being a success.

        A partial fix can turn one kind into another, so every fault counts, except a breach of
        the contract or a loss of precision that is of another kind.
        """
        harmless = (FaultClass.CONTRACT, FaultClass.PRECISION)
        return [f for f in self.faults if f.kind == kind or f.kind.fault_class not in harmless]

    def fault(self, kind: str) -> Fault | None:
        """Return the fault of this kind, if there is one."""
        return next((fault for fault in self.faults if fault.kind == kind), None)


def outcome_of(faults: Iterable[Fault], **fields: Any) -> Outcome:
    """Return an outcome with the first fault of each kind. `fields` are further fields of it.

    If the only fault is an imprecise result, the case passes and keeps that fault as a remark.
    Beside any other fault, an imprecise result is left out.
    """
    first_of_kind: dict[Kind, Fault] = {}
    for fault in faults:
        first_of_kind.setdefault(fault.kind, fault)
    status = Status.FAULT if first_of_kind.keys() - {Kind.IMPRECISE} else Status.PASS
    if status is Status.FAULT:
        first_of_kind.pop(Kind.IMPRECISE, None)
    return Outcome(status, tuple(first_of_kind.values()), **fields)


def failed(kind: str, actual: str, expected: str = "", **fields: Any) -> Outcome:
    """Return the outcome of a case that has one fault. `fields` are further fields of `Fault`."""
    if kind in KINDS_WITH_ERROR_MESSAGE:
        fields["pattern"] = foreign_messages.pattern_of(actual)
    return Outcome(Status.FAULT, (Fault(Kind(kind), actual, expected, **fields),))


class CaseEndedError(Exception):
    """The case can go no further; `outcome` says why."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def skipped(obstacle: Obstacle, reason: str) -> Outcome:
    """Return the outcome of a case that was not checked."""
    return Outcome(Status.NOT_CHECKED, reason=reason, obstacle=obstacle)


def not_checked(reason: str, obstacle: Obstacle = Obstacle.HARNESS) -> CaseEndedError:
    """Return the exception that ends a case at a limit of the harness, with no fault."""
    return CaseEndedError(skipped(obstacle, reason))


@contextlib.contextmanager
def harness_work(task: str) -> Iterator[None]:
    """Wrap work that the harness does during a user's call, so the kernel is not blamed for it.

    An exception inside ends the case as not checked, unless the device ran out of memory. `task`
    completes the reason "the harness cannot ...", as "hold a stream" does.
    """
    try:
        yield
    except CaseEndedError:
        raise
    except Exception as error:
        if foreign_messages.is_out_of_memory(error):
            raise
        first_line = next(iter(str(error).splitlines()), "")
        cause = f"{type(error).__name__}: {first_line}"
        raise not_checked(f"the harness cannot {task} here ({cause[:160]})") from None
