"""A view of any strided tensors as rows: (outer, middle, inner) by the reduced dim."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Strides = tuple[int, ...]


class Axis(NamedTuple):
    """A dim, or several that step as one, with its stride in each tensor of a call."""

    size: int
    strides: Strides


@dataclass(frozen=True)
class Rows:
    """A tile takes its rows along `inner`."""

    outer: Axis
    middle: Axis
    inner: Axis
    reduced: Axis

    @property
    def count(self) -> int:
        return self.outer.size * self.middle.size * self.inner.size

    def strides(self, tensor: int) -> Strides:
        outer, middle, inner, reduced = self.outer, self.middle, self.inner, self.reduced
        return (
            outer.strides[tensor],
            middle.strides[tensor],
            inner.strides[tensor],
            reduced.strides[tensor],
        )

    def unit(self, tensors: Sequence[int]) -> int:
        """A power of two to 16 that divides the inner size, and the other axes' steps.

        16 need hold only for `tensors`. Kernels are told of a smaller one for all tensors at once.
        """
        axes = (self.outer, self.middle, self.reduced)
        if math.gcd(self.inner.size, *(axis.strides[t] for axis in axes for t in tensors)) % 16:
            return math.gcd(8, self.inner.size, *(step for axis in axes for step in axis.strides))
        return 16

    def with_long_inner(self) -> "Rows":
        """For tiles that cannot run on past the inner axis, and so would be nearly empty."""
        if self.inner.size >= 8:
            return self
        middle, outer, inner = sorted((self.outer, self.middle, self.inner), key=lambda a: a.size)
        return Rows(outer, middle, inner, self.reduced)

    @property
    def is_slabs(self) -> bool:
        """Whether, in the first tensor, the inner axis runs on from one column to the next."""
        return (self.middle.size, self.reduced.strides[0]) == (1, self.inner.size)

    def grouped(self, groups: int) -> "Rows":
        """Of slabs: each row as so many, of which the g-th has columns g, g + groups, and so on."""
        steps = tuple(step * groups for step in self.reduced.strides)
        inner = Axis(self.inner.size * groups, self.inner.strides)
        return Rows(self.outer, self.middle, inner, Axis(self.reduced.size // groups, steps))

    @property
    def reach(self) -> int:
        """The largest offset or index that a kernel meets."""
        sizes = (self.outer.size, self.middle.size, self.inner.size, self.reduced.size)
        tensors = range(len(self.reduced.strides))
        spans = [sum(map(operator.mul, sizes, self.strides(tensor))) for tensor in tensors]
        return max(self.count * max(self.reduced.size, 1), *spans)


def contiguous_strides(shape: Sequence[int]) -> Strides:
    return tuple(math.prod(n or 1 for n in shape[dim + 1 :]) for dim in range(len(shape)))


def axes_of(shape: Sequence[int], layouts: Sequence[Strides], dims: Iterable[int]) -> list[Axis]:
    """The fewest axes that cover `dims`, in the first tensor's memory order, slowest first."""
    axes = [Axis(shape[d], tuple(layout[d] for layout in layouts)) for d in dims if shape[d] != 1]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: axis.strides, reverse=True):
        if merged and merged[-1].strides == tuple(step * axis.size for step in axis.strides):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return merged


def padded(axes: Sequence[Axis], count: int, tensors: int) -> list[Axis]:
    return [Axis(1, (0,) * tensors)] * (count - len(axes)) + list(axes)


def view_rows(shape: Sequence[int], layouts: Sequence[Strides], dims: Sequence[int]) -> Rows | None:
    """Rows over `dims`, the output's layout last; None if that takes more axes than there are."""
    kept = axes_of(shape, layouts, (d for d in range(len(shape)) if d not in dims))
    reduced = axes_of(shape, layouts, dims)
    if len(kept) > 3 or len(reduced) > 1:
        return None
    (along,) = padded(reduced, 1, len(layouts))
    # Rows side by side in a tile should be neighbours in whichever tensor the columns are not.
    leader = -1 if along.strides[0] == 1 and along.strides[-1] > 1 else 0
    kept.sort(key=lambda axis: axis.strides[leader] or math.inf, reverse=True)
    outer, middle, inner = padded(kept, 3, len(layouts))
    if outer.size == 1:  # a middle of size 1 is compiled away
        outer, middle = middle, outer
    return Rows(outer, middle, inner, along)
