"""Named sizes, and the dims of tensors that are made from them."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass

Sizes = Mapping[str, int]

_MAX_FEW_VALUES = 64


@dataclass(frozen=True)
class Dim:
    """A dim of a tensor: a product of named sizes and a factor, plus an offset.

    For example, `Dim(("H", "G"))` is `H*G`, `Dim(("B",), 1, 1)` is `B+1`, and `Dim((), 16)` is 16.
    The range of an integer tensor may also subtract a size: T rows that are written into a cache of
    S rows may start anywhere below `S-T+1`, which is `Dim(("S",), 1, 1, minus="T")`.
    """

    names: tuple[str, ...] = ()
    factor: int = 1
    offset: int = 0
    minus: str = ""

    @property
    def depends_on(self) -> tuple[str, ...]:
        """Return the names of all the sizes in the formula."""
        return (*self.names, self.minus) if self.minus else self.names

    def added(self, sizes: Sizes) -> int:
        """Return what is added to the product: `offset`, less the size that `minus` names."""
        return self.offset - (sizes[self.minus] if self.minus else 0)

    def evaluate(self, sizes: Sizes) -> int:
        return math.prod(sizes[name] for name in self.names) * self.factor + self.added(sizes)

    def __str__(self) -> str:
        factors = [str(self.factor)] if self.factor != 1 or not self.names else []
        minus = f"-{self.minus}" if self.minus else ""
        offset = f"{self.offset:+}" if self.offset else ""
        return "*".join([*factors, *self.names]) + minus + offset


@dataclass(frozen=True)
class Size:
    """A named size, with the values that it may take.

    For example, `Size("K", example=64, step=32)` takes 0, 32, 64, 96 and so on.

    Attributes:
        example: A value with which the reference is known to work.
        small: The value that it keeps while another size is varied. 0 means `example`.
        minimum: Its smallest value other than 0.
        step: It is a multiple of this.
        takes_zero: Whether it may be 0.
        allowed: If not empty, its only values, in rising order.
        broadcasts_to: If not empty, it is either 1 or equal to the size of this name.
        at_least: The names of sizes that it may not be smaller than.
        at_least_multiples: Multiples of other sizes that it may not be smaller than. For example, a
            head is at least `2*E` wide if a rotary table has E angles.
        is_swept: Whether the fixed cases try it at values around the usual tile sizes.
        minimum_drawn: Its smallest value in a randomly drawn case.
    """

    name: str
    example: int
    small: int = 0
    minimum: int = 1
    step: int = 1
    takes_zero: bool = True
    allowed: tuple[int, ...] = ()
    broadcasts_to: str = ""
    at_least: tuple[str, ...] = ()
    is_swept: bool = True
    minimum_drawn: int = 0
    at_least_multiples: tuple[Dim, ...] = ()

    @property
    def few_values(self) -> tuple[int, ...]:
        """Return `allowed` if it is short enough to try each value, and otherwise nothing.

        A size with a longer list, such as `range(1, 65537)`, is varied as if it had no list, and
        `nearest` keeps it within the list.
        """
        return self.allowed if len(self.allowed) <= _MAX_FEW_VALUES else ()

    def takes(self, value: int) -> bool:
        """Return whether the size may have this value."""
        if self.allowed:
            return self.nearest(value) == value
        if value == 0:
            return self.takes_zero
        return value >= self.minimum and value % self.step == 0

    def nearest(self, value: int) -> int:
        """Return the closest value in `allowed` or, if that is empty, round up to a valid value."""
        if self.allowed:
            index = bisect.bisect_left(self.allowed, value)
            neighbours = self.allowed[max(index - 1, 0) : index + 1]
            return min(neighbours, key=lambda allowed: (abs(allowed - value), -allowed))
        if self.takes(value):
            return value
        return -(-max(value, self.minimum) // self.step) * self.step

    def round_up(self, value: int) -> int:
        """Return its smallest value that is at least `value` or, if it has none, its largest."""
        if self.allowed:
            return self.allowed[min(bisect.bisect_left(self.allowed, value), len(self.allowed) - 1)]
        return self.nearest(value)

    def lower_limit(self, sizes: Sizes) -> int:
        """Return the minimum that the other sizes set for it."""
        multiples = (dim.evaluate(sizes) for dim in self.at_least_multiples)
        return max([0, *(sizes[name] for name in self.at_least), *multiples])

    def values_below(self, value: int) -> range | list[int]:
        """Return its values that are smaller than `value`, in rising order."""
        if self.allowed:
            return list(self.allowed[: bisect.bisect_left(self.allowed, value)])
        return range(self.nearest(1), value, self.step)

    def __str__(self) -> str:
        if self.allowed and not self.few_values:
            first, last = self.allowed[0], self.allowed[-1]
            return f"{self.name}: one of {len(self.allowed):,} values from {first:,} to {last:,}"
        if self.broadcasts_to or self.allowed:
            choices = map(str, self.allowed) if self.allowed else ("1", self.broadcasts_to)
            return f"{self.name}: {' or '.join(choices)}"
        minimums = [str(self.minimum)] if self.minimum > self.step else []
        rules = [f"a multiple of {self.step}"] if self.step > 1 else []
        limits = (*minimums, *self.at_least, *self.at_least_multiples)
        rules += [f"at least {limit}" for limit in limits]
        if not (self.takes_zero or minimums):
            rules.append("not 0")
        return f"{self.name}: {', '.join(rules) or 'any'}"
