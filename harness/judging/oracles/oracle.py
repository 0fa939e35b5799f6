"""The two kinds of oracle. A call's results reach them by name, as `bound.flatten` gives them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

from ...model.faults import Fault
from .bound import Expected
from .randomness import Sampler

Results = Mapping[str, Any]

TF32, HALF_ACCUMULATOR = "tf32", "half_accumulator"
PRECISIONS = (TF32, HALF_ACCUMULATOR)


@dataclass(frozen=True)
class Tolerance:
    """What the user has declared of an implementation's accuracy."""

    scale: float = 1.0
    precision: tuple[str, ...] = ()
    is_reference: bool = False  # so that being no worse than the reference would prove nothing


@dataclass
class Tally:
    """The comparison of one call's results."""

    ratio: float | None = None  # the worst error, as a share of the bound
    abs_error: float | None = None
    compared: int = 0  # elements
    open: int = 0  # those for which any value is right
    faults: dict[str, Fault] = field(default_factory=dict)  # the first of each kind
    reference_ratio: float | None = None  # of the reference's own results, in their own dtype
    no_worse: bool = False  # it is right only in that the reference is as far off


class Oracle(Protocol):
    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        """Judge the results of each call. Memory that holds a `poison` byte was never written."""


@dataclass
class Piece:
    """What is expected of some part of each result."""

    expected: Mapping[str, Expected]

    def refine(self, worst: float) -> bool:
        """Work the bound out more exactly, given the worst ratio; False if that is no use."""
        return False


class Distribution:
    """Results that are random. `check` sees one call, and `examine` makes as many as it needs."""

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        raise NotImplementedError

    def examine(self, sampler: Sampler) -> Iterator[Fault]:
        raise NotImplementedError

    def script(self) -> tuple[list[ModuleType], str] | None:
        """For a repro script with no harness: a module to copy, and the call that complains."""
        return None
