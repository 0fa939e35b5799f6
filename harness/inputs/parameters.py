"""The parameters of a signature: tensors, arguments with a list of values, and fixed arguments.

They hold plain data only, since a signature is inferred once and then sent to each worker.
"""

import math
from dataclasses import dataclass
from typing import Any

from ..model.faults import TextEnum
from .sizes import Dim, Sizes

ABSENT = "None"  # a case has this as the value of an optional tensor that it leaves out


class Domain(TextEnum):
    """The set of values that a tensor may hold."""

    ANY = "any"
    POSITIVE = "positive"
    UNIT = "unit"  # from 0 to 1
    PROBABILITIES = "probabilities"  # each row sums to 1
    GATE = "gates"  # from 0 to 1, where a recurrence multiplies by them
    LOG_DECAY = "log decays"  # at most 0
    UNIT_NORM = "unit vectors"  # each row has a norm of 1
    SORTED = "sorted"
    INDICES = "indices"
    INTEGERS = "integers"  # from a fixed range
    NUMBERS = "numbers"  # any integers of the dtype
    OFFSETS = "offsets"  # they rise from 0 to a total
    ENDS = "ends"  # offsets without the leading 0
    COUNTS = "counts"  # they add up to a total
    LENGTHS = "lengths"  # each is at most a capacity
    MASK = "mask"
    EXAMPLE = "example"  # only its stored values are known to be valid
    STATE = "state"  # a module's parameter or buffer
    MADE = "made"  # the user's `make=` function gives them


# The domains that split a total into parts, as `cu_seqlens` splits tokens into sequences.
PARTS = (Domain.OFFSETS, Domain.ENDS, Domain.COUNTS)


class Distinct(TextEnum):
    """Which of a tensor's indices must differ from one another."""

    NO = ""
    WITHIN_ROWS = "distinct in each row"  # as in top-k routing, or a block table that is only read
    ALL = "all distinct"  # as the slots that a kernel writes
    PERMUTATION = "a permutation"


@dataclass(frozen=True)
class TensorParameter:
    """A tensor parameter. It prints as `target: int64[M] indices in [0, N)`.

    Attributes:
        dtype: Its dtype, or empty if it has the dtype of the case.
        low, below: The range of its values, if it holds integers or indices. For lengths and for
            the parts of a total, `low` is the shortest that one may be.
        total: What its parts add up to, or the capacity that limits its lengths.
        ends_early: Whether its offsets may leave padding rows at the end of the total.
        at_least: The name of a tensor of lengths or parts that its own are never shorter than.
        is_sorted: Whether its integers rise along each row, as (start, end) pairs do.
        has_padding_last: Whether negative integers come last in a sorted row, and not first.
        distinct: Which of its indices must differ from one another.
        takes_zero: Whether its numbers may be 0, which those of a divisor may not.
        takes_negative_indices: Whether indices from `-below` on count from the end.
        ignored: Indices outside the range that have a meaning, or the arguments that give them.
        scale: The factor by which the values of its default distribution are multiplied.
        takes_neg_inf: Whether -inf in it masks an element, as in attention scores.
        takes_nan: Whether NaN is tried in it, although it is not the first float tensor.
        is_mutated: Whether the op changes it in place.
        is_optional: Whether None may be passed for it.
        is_differentiable: Whether its gradient is judged.
        layout: The layout that it has in the example, if that is not contiguous.
        stored_at: The index of its stored values in the example's flattened arguments, if any.
    """

    name: str
    dims: tuple[Dim, ...]
    dtype: str = ""
    domain: Domain = Domain.ANY
    low: int = 0
    below: Dim | None = None
    takes_negative_indices: bool = False
    ignored: tuple[int | str, ...] = ()
    scale: float = 1.0
    takes_neg_inf: bool = False
    is_mutated: bool = False
    is_optional: bool = False
    is_differentiable: bool = True
    layout: str = ""
    stored_at: int | None = None
    total: Dim | None = None
    ends_early: bool = False
    at_least: str = ""
    is_sorted: bool = False
    has_padding_last: bool = False
    distinct: Distinct = Distinct.NO
    takes_zero: bool = True
    takes_nan: bool = False

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(dim.evaluate(sizes) for dim in self.dims)

    def part_count(self, sizes: Sizes) -> int:
        """Return how many sequences (or experts) these offsets, counts or lengths describe."""
        return math.prod(self.shape(sizes)) - (self.domain == Domain.OFFSETS)

    def __str__(self) -> str:
        """Return the tensor's name, dtype, dims and constraints as one line."""
        words = [f"{self.dtype or 'T'}[{', '.join(map(str, self.dims))}]"]
        if self.is_sorted:
            words.append("sorted")
        if self.domain not in (Domain.ANY, Domain.MASK):
            words.append(self.domain)
        if self.total:
            verb = {Domain.COUNTS: "that add up to", Domain.LENGTHS: f"from {self.low} to"}
            words.append(f"{verb.get(self.domain, 'up to')} {self.total}")
            words += [f"and no shorter than {self.at_least}"] if self.at_least else []
        elif self.below and self.domain != Domain.NUMBERS:
            start = f"-{self.below}" if self.takes_negative_indices else self.low
            words += [f"in [{start}, {self.below})", *(f"or {index}" for index in self.ignored)]
        if self.distinct != Distinct.NO:
            words.append(f"({self.distinct})")
        if self.is_optional:
            words.append("or None")
        if self.is_mutated:
            words.append("(changed in place)")
        return f"{self.name}: {' '.join(words)}"


@dataclass(frozen=True)
class Choice:
    """An argument that takes each of several values, such as `causal=True or False`.

    Attributes:
        labels: The values as a case holds them (see `label_of`). The simplest comes first.
        is_option: Whether a finding says only that it was given, as in `dtype=`, so that failures
            with any of its values count as one.
        selects_dims: Whether it names the dims that the op works along.
        usual: The value that the label None stands for, if the harness chose to vary the argument.
        is_default: Whether `usual` is the reference's default, so that it is not passed at all.
    """

    name: str
    labels: tuple[Any, ...]
    is_option: bool = False
    selects_dims: bool = False
    usual: Any = None
    is_default: bool = False

    def __str__(self) -> str:
        values = (self.usual if label is None else label for label in self.labels)
        return f"{self.name}={' or '.join(map(repr, values))}"


@dataclass(frozen=True)
class CaseDtype:
    """The value of a dtype argument that follows the dtype of the tensors."""

    def __repr__(self) -> str:
        return "T"


@dataclass(frozen=True)
class ExampleObject:
    """The value of an argument that cannot be sent to a worker, which reads it from the example."""

    stored_at: int  # its index in the example's flattened arguments

    def __repr__(self) -> str:
        return "..."


@dataclass(frozen=True)
class Scalar:
    """An argument that is not varied by itself.

    Attributes:
        value: A plain value, a `Dim` if it repeats a size, a `CaseDtype` or an `ExampleObject`.
        is_positional: Whether it is printed without its name.
    """

    name: str
    value: Any
    is_positional: bool = False

    def __str__(self) -> str:
        text = str(self.value) if isinstance(self.value, Dim) else repr(self.value)
        return text if self.is_positional else f"{self.name}={text}"


Parameter = TensorParameter | Choice | Scalar


def label_of(value: Any) -> Any:
    """Return an argument's value in a form that JSON can hold: `torch.half` gives "float16"."""
    if isinstance(value, list | tuple) and all(type(item) in (int, str, bool) for item in value):
        return tuple(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return getattr(value, "__name__", None) or str(value).removeprefix("torch.")
