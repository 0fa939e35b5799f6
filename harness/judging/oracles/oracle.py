"""The interface of an oracle, which says whether the results of a call are right.

A result outside its bound may still pass within its `Leeway`, which is how far another correct
algorithm may be off.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

from ...model.faults import Fault
from .bound import Expected
from .closeness import Leeway
from .randomness import Sampler

Results = Mapping[str, Any]  # the results of one call, under the names that `bound.flatten` gives

SAVED_TENSORS = "saved_tensors"  # in `overwrites`: the backward pass changes what was saved for it


@dataclass(frozen=True)
class Tolerance:
    """What the user has declared about an implementation that changes how its calls are judged.

    `Tolerance(2.0, ("tf32",))` allows twice the error of a kernel that multiplies in tf32.
    """

    scale: float = 1.0  # multiplies the bound
    precision: tuple[str, ...] = ()  # the lower precisions that it may compute in, such as "tf32"
    # True if the implementation is the reference itself, which then cannot excuse its own error.
    is_reference: bool = False
    overwrites: tuple[str, ...] = ()  # the arguments that it uses as scratch memory
    masked_lanes_are_zero: bool = False  # it relies on 0 from a masked load with no `other`
    observed: tuple[str, ...] = ()  # the precisions that its kernels were seen to compute in
    # For each named size that it restricts, the only values that it supports.
    sizes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    is_strict: bool = False  # a result outside the bound is wrong, whatever algorithm gave it
    # True if only the verdict is wanted. It is the same, and comes sooner, but the error ratio of a
    # result that passes may then be several times too high.
    verdict_only: bool = False


@dataclass
class Tally:
    """The outcome of comparing one call's results with what is expected."""

    ratio: float | None = None  # the worst error divided by its bound; above 1 is wrong
    abs_error: float | None = None  # the largest absolute error
    compared: int = 0  # the number of elements that were compared
    unconstrained: int = 0  # the number of elements for which any value is right
    faults: dict[str, Fault] = field(default_factory=dict)  # the first fault of each kind
    reference_ratio: float | None = None  # `ratio` for the reference, run in the call's dtypes
    no_worse: bool = False  # the results pass only because the reference is as far off
    other_rounding: bool = False  # the results pass only as those of another algorithm
    # The fault of the least precise result that loses digits but is not wrong, if there is one.
    imprecision: Fault | None = None


class Oracle(Protocol):
    """Judges the results of one case."""

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        """Return a tally for the results of each call.

        `poison` lists the bytes that filled the results' memory before the call. A wrong element
        that still consists of one of them is reported as never written.
        """


@dataclass
class Piece:
    """What is expected of a slice of each result. A large call is judged piece by piece."""

    expected: Mapping[str, Expected]

    @property
    def is_provisional(self) -> bool:
        """Whether `expected` is still tighter than the bound, so that it can only show a pass."""
        return False

    def refine(self, worst: float) -> bool:
        """Improve the estimate of the bound, if that may let a failing result pass.

        `worst` is the largest error as a multiple of its bound. Return whether the bound was
        estimated again, in which case the results must be compared again.
        """
        return False

    def leeways(self, name: str) -> Iterator[Leeway]:
        """Yield ever better estimates of how far another algorithm may be from one result.

        There are none if the result must be within its bound.
        """
        return iter(())


class RandomOracle:
    """The base of the oracles for random results.

    `check` sees only the calls that it is given, while `examine` makes as many as it needs.
    """

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        raise NotImplementedError

    def examine(self, sampler: Sampler) -> Iterator[Fault]:
        """Call the sampler repeatedly, and yield the faults in its draws and its seeding."""
        raise NotImplementedError

    def script(self) -> tuple[list[ModuleType], str] | None:
        """Return what a repro script needs to judge the draws without the harness, if it can.

        That is the modules to copy, and an expression that lists the complaints about `sampler`.
        """
        return None
