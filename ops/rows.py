"""A view of any strided tensors as rows, which is the only form that the kernels know.

A row is the set of elements that one result is reduced from. The dims that are not reduced are
merged into at most three axes, so that transposed and channels-last tensors are read in place.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Strides = tuple[int, ...]


class Axis(NamedTuple):
    """One dim, or several that merge into one, with its stride in each tensor of a call."""

    size: int
    strides: Strides


@dataclass(frozen=True)
class RowView:
    """The tensors of a call as rows: three axes that number the rows, and one along each row.

    A tile takes consecutive rows along `inner`. A softmax over dim 1 of a contiguous (2, 5, 3)
    tensor has 6 rows of 5 elements. Each axis has a stride for the input and one for the output:

        RowView(outer=Axis(2, (15, 15)), middle=Axis(1, (0, 0)), inner=Axis(3, (1, 1)),
                reduced=Axis(5, (3, 3)))
    """

    outer: Axis
    middle: Axis
    inner: Axis
    reduced: Axis

    @property
    def count(self) -> int:
        return self.outer.size * self.middle.size * self.inner.size

    def strides(self, tensor: int) -> Strides:
        """Return the four strides of the tensor at this index. The output is the last tensor."""
        outer, middle, inner, reduced = self.outer, self.middle, self.inner, self.reduced
        return (
            outer.strides[tensor],
            middle.strides[tensor],
            inner.strides[tensor],
            reduced.strides[tensor],
        )

    def alignment(self, tensors: Sequence[int]) -> int:
        """Return a power of two up to 16 that divides the inner size and the other axes' strides.

        The result is 16 if that holds for the tensors at the indices `tensors`, since Triton
        detects multiples of 16 in each argument separately. A smaller result must hold for every
        tensor, since the kernel gets it as one constant, DIVISOR.
        """
        axes = (self.outer, self.middle, self.reduced)
        if math.gcd(self.inner.size, *(axis.strides[t] for axis in axes for t in tensors)) % 16:
            return math.gcd(
                8, self.inner.size, *(stride for axis in axes for stride in axis.strides)
            )
        return 16

    def with_long_inner(self) -> "RowView":
        """Return the same rows with the longest axis as `inner`, if `inner` is shorter than 8.

        This is for targets whose tiles stop at the end of the inner axis, and would be nearly
        empty.
        """
        if self.inner.size >= 8:
            return self
        middle, outer, inner = sorted((self.outer, self.middle, self.inner), key=lambda a: a.size)
        return RowView(outer, middle, inner, self.reduced)

    @property
    def has_adjoining_slabs(self) -> bool:
        """Whether the first tensor's (reduced, inner) matrices are contiguous, with no gaps."""
        has_slabs = (self.middle.size, self.reduced.strides[0]) == (1, self.inner.size)
        slab_size = self.reduced.size * self.inner.size
        return has_slabs and (self.outer.size == 1 or self.outer.strides[0] == slab_size)

    @property
    def has_results_in_order(self) -> bool:
        """Whether a reduction's result has the rows of each slab together, and the slabs in order.

        It has not if the input is permuted, as an image is by `hwc.permute(2, 0, 1)`.
        """
        slabs_in_order = self.outer.size == 1 or self.outer.strides[-1] == self.inner.size
        return self.inner.strides[-1] == 1 and slabs_in_order

    @property
    def max_offset(self) -> int:
        """An upper bound on every offset and index that a kernel computes."""
        sizes = (self.outer.size, self.middle.size, self.inner.size, self.reduced.size)
        tensors = range(len(self.reduced.strides))
        spans = [sum(map(operator.mul, sizes, self.strides(tensor))) for tensor in tensors]
        return max(self.count * max(self.reduced.size, 1), *spans)


def contiguous_strides(shape: Sequence[int]) -> Strides:
    return tuple(math.prod(n or 1 for n in shape[dim + 1 :]) for dim in range(len(shape)))


def merged_axes(
    shape: Sequence[int], layouts: Sequence[Strides], dims: Iterable[int]
) -> list[Axis]:
    """Return the fewest axes that cover `dims`, from the first tensor's largest stride down.

    `layouts` has the strides of each tensor. Two dims merge only if they do so in every tensor.
    """
    axes = [Axis(shape[d], tuple(layout[d] for layout in layouts)) for d in dims if shape[d] != 1]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: axis.strides, reverse=True):
        if merged and merged[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return merged


def pad_axes(axes: Sequence[Axis], count: int, n_tensors: int) -> list[Axis]:
    """Return `axes`, with axes of size 1 in front to make at least `count`."""
    return [Axis(1, (0,) * n_tensors)] * (count - len(axes)) + list(axes)


def view_rows(
    shape: Sequence[int], layouts: Sequence[Strides], dims: Sequence[int]
) -> RowView | None:
    """View tensors as rows over `dims`, or return None if that needs more axes than a kernel has.

    `layouts` has the strides of each input, and then those of the output.
    """
    kept = merged_axes(shape, layouts, (d for d in range(len(shape)) if d not in dims))
    reduced = merged_axes(shape, layouts, dims)
    if len(kept) > 3 or len(reduced) > 1:
        return None
    (columns,) = pad_axes(reduced, 1, len(layouts))
    # A tile's rows should be adjacent in memory in the tensor whose columns are not adjacent.
    ordering_tensor = -1 if columns.strides[0] == 1 and columns.strides[-1] > 1 else 0
    kept.sort(key=lambda axis: axis.strides[ordering_tensor] or math.inf, reverse=True)
    outer, middle, inner = pad_axes(kept, 3, len(layouts))
    if outer.size == 1:  # Triton compiles away a middle axis of size 1.
        outer, middle = middle, outer
    return RowView(outer, middle, inner, columns)
