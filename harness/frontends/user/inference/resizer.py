"""Asking the reference whether it takes the example with other sizes.

A reference often tolerates sizes that no kernel takes, by ignoring the rest of a tensor that is
too long. Such a call counts as refused here.

A "leaf" is one of the example's flattened arguments. A "partition" is a tensor of offsets or counts
that splits a size into parts, as `cu_seqlens` does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ....inputs.call import tensors_in
from ....inputs.domains import resized
from ....inputs.parameters import Choice, Domain
from ....judging.contract import watching_changes
from ....model.errors import HarnessError
from ..example import Example
from .draft import are_equal
from .order import rises
from .partitions import Partition, placeholder
from .uses import ADDRESSING_USES, Use, uses_of

# The index of a leaf and one of its dims. With None as the dim, it is the leaf itself if that is an
# integer, or the total that it adds up to if it is a tensor of offsets or counts.
Axis = tuple[int, int | None]
AxisSizes = Mapping[Axis, int]

_MAX_CPU_ELEMENTS = 2**20  # a larger example is tried on the meta device first
# A slice is overwritten with about these values, to see whether the reference reads it. NaN is not
# used, since it would get through a mask that multiplies by 0.
_FAR_VALUES = (101, -101)


class ExampleResizer:
    """Calls the reference on resized copies of the example, and remembers the answers.

    Attributes:
        uses: What the reference does with each integer tensor, by the index of its leaf.
        searched: The indices of the leaves over which the reference runs a binary search.
        partitions: The tensors that are taken for offsets or counts, which are made anew to fit.
    """

    def __init__(
        self,
        example: Example,
        reference: Callable[..., Any],
        arguments: Mapping[str, Sequence[Any]],
    ) -> None:
        """Raise HarnessError if the reference does not take the example as it is."""
        self._example, self._reference = example, reference
        # An argument that is varied (a `Choice`) gets the first of its values.
        self._leaves = [
            arguments[leaf.name][0] if isinstance(leaf, Choice) else leaf for leaf in example.leaves
        ]
        inputs = {index: example.leaves[index] for index in example.input_indices}
        integers = [index for index, tensor in inputs.items() if "int" in str(tensor.dtype)]
        # An example may be large, so the reference is watched only if that can tell something.
        small = (tensor for tensor in inputs.values() if tensor.numel() <= _MAX_CPU_ELEMENTS)
        # A float tensor that rises along its rows may be the subject of a binary search.
        needs_watching = integers or any(map(rises, small))
        try:
            uses = uses_of(self._call, self._leaves, inputs) if needs_watching else {}
        except Exception as error:
            raise HarnessError("on its example, its reference raises") from error
        self.uses = {index: uses[index] for index in integers}
        self.searched = {index for index, use in uses.items() if Use.SEARCHED in use}
        self.partitions: Mapping[int, Partition] = {}
        # This is true if some integer tensor decides what is read or written, as indices do.
        self._has_addressing = any(use & ADDRESSING_USES for use in self.uses.values())
        self._changed_in_place: set[int] = set()  # the leaves that a call has been seen to change

    def restart(self, partitions: Mapping[int, Partition]) -> bool:
        """Forget all answers, and treat these tensors as offsets or counts from now on.

        Return whether the reference takes the example with those tensors rebuilt as equal parts. If
        it does not, and `partitions` is empty, raise HarnessError.
        """
        self.partitions = partitions
        self._results: dict[frozenset[tuple[Axis, int]], list[torch.Tensor] | Exception] = {}
        self._is_read: dict[tuple[frozenset[tuple[Axis, int]], Axis, int], bool] = {}
        elements = sum(self._leaves[index].numel() for index in self._example.tensor_indices)
        # The first way of calling that works is kept. Integers are filled with a placeholder of 0
        # or 1 if the reference allows, so that their range limits no size.
        meta_attempts = [(True, True)] if elements > _MAX_CPU_ELEMENTS and not partitions else []
        for self._uses_meta, self._uses_placeholders in (
            *meta_attempts,
            (False, True),
            (False, False),
        ):
            if isinstance(results := self._run(self._leaves_with({})), list):
                self._results[frozenset()] = results
                return True
        if partitions:
            return False
        assert isinstance(results, Exception)
        raise HarnessError("on its example, its reference raises") from results

    def accepts(self, *changes: tuple[Sequence[Axis], int]) -> bool:
        """Return whether the reference works after these changes, each a pair (axes, new size)."""
        return isinstance(self._results_with(_merged(changes)), list)

    def accepts_and_reads_all(self, axes: Sequence[Axis], size: int) -> bool:
        """Return whether the reference takes these axes at this size, and ignores no input.

        The answer is False if the reference reads a tensor's last slice in the example, but not at
        the new size. If it does not read that slice even in the example, as with a cache, then all
        such tensors of the same shape must be resized together.
        """
        sizes, dims = dict.fromkeys(axes, size), [axis for axis in axes if axis[1] is not None]
        if not dims or self._separates_caches(dims) or not self.accepts((axes, size)):
            return False
        if self._uses_meta:
            return True
        if self._has_addressing and any(self._ignores_added_slices(sizes, axis) for axis in dims):
            return False
        # A size that changes a result's shape is read, unless it may be a partition's total.
        shapes = [_shapes(self._results_with(some)) for some in ({}, sizes)]
        totals = [partition.total for partition in self.partitions.values()]
        if shapes[0] != shapes[1] and self._size_of(dims[0]) not in totals:
            return True
        for axis in dims:
            if self._reads_last_slice({}, axis):
                if not self._reads_last_slice(sizes, axis):
                    return False
            elif any(
                a not in axes and not self._reads_last_slice({}, a)
                for a in self.same_shape_axes(axis)
            ):
                return False
        return True

    def accepts_by_ignoring_input(self, axes: Sequence[Axis], size: int) -> bool:
        """Return whether the reference takes this size only by ignoring part of a tensor."""
        return self.accepts((axes, size)) and not self.accepts_and_reads_all(axes, size)

    def ignores(self, axis: Axis, size: int) -> bool:
        """Return whether the results stay the same when one integer argument has this value."""
        return are_equal(self._results_with({}), self._results_with({axis: size}))

    def other_size(self, value: int) -> int:
        """Return a size with the divisors of `value` that is unlikely to be in the example."""
        if value <= 64:
            return 5 * value
        return value // 2 if value % 64 == 0 and self._uses_meta else 2 * value

    def same_shape_axes(self, axis: Axis) -> list[Axis]:
        """Return the same dim of each tensor that has the same shape in the example."""
        index, dim = axis
        if dim is None:
            return [axis]
        shape = self._leaves[index].shape
        return [(i, dim) for i in self._example.input_indices if self._leaves[i].shape == shape]

    def _size_of(self, axis: Axis) -> int:
        return self._leaves[axis[0]].shape[axis[1]]

    def _separates_caches(self, axes: Sequence[Axis]) -> bool:
        """Return whether resizing these axes gives another shape to one of several equal caches.

        A cache is a tensor that is changed in place where integers say. A kernel uses one offset
        for the caches of keys and of values, although its reference indexes each by itself.
        """
        caches = self._changed_in_place if self._has_addressing else set()
        alike = (
            other for axis in axes if axis[0] in caches for other in self.same_shape_axes(axis)
        )
        return any(other[0] in caches and other not in axes for other in alike)

    def _ignores_added_slices(self, sizes: AxisSizes, axis: Axis) -> bool:
        """Return whether a dim is used to its end in the example, yet not past that once it grows.

        For example, `x[torch.where(ids == expert)[0]]` tolerates an `x` with more rows than `ids`.
        """
        end = self._size_of(axis)
        return (
            sizes[axis] > end
            and not self._uses_slices_from(sizes, axis, end)
            and self._uses_slices_from({}, axis, end - 1)
        )

    def _uses_slices_from(self, sizes: AxisSizes, axis: Axis, start: int) -> bool:
        """Return whether the reference reads a dim from `start` on, or writes there in a cache."""
        index, dim = axis
        if index not in self._changed_in_place:
            return self._reads_slices_from(sizes, axis, start)
        leaves = self._leaves_with(sizes)
        slices = leaves[index].movedim(dim, 0)[start:]
        before = slices.clone()
        self._run(leaves)
        return not are_equal([before], [slices])

    def _reads_last_slice(self, sizes: AxisSizes, axis: Axis) -> bool:
        """Return whether the results depend on the last slice of a tensor along one dim."""
        return self._reads_slices_from(sizes, axis, -1)

    def _reads_slices_from(self, sizes: AxisSizes, axis: Axis, start: int) -> bool:
        """Return whether the results depend on a tensor's slices from `start` on along one dim."""
        key = (frozenset(sizes.items()), axis, start)
        if key not in self._is_read:
            expected = self._results_with(sizes)
            changed = (
                self._run(_with_slices_changed(self._leaves_with(sizes), axis, start, value))
                for value in _FAR_VALUES
            )
            is_read = not all(are_equal(expected, results) for results in changed)
            self._is_read[key] = is_read or self._reads_last_slice_without_ties(sizes, axis)
        return self._is_read[key]

    def _reads_last_slice_without_ties(self, sizes: AxisSizes, axis: Axis) -> bool:
        """Return whether the last slice of a grown dim matters once no other slice equals it.

        A dim grows by repeating the example, and a median or an argmin does not change if one of
        several equal values does. So here the added slices lie far out, on alternate sides.
        """
        (index, dim), length = axis, self._size_of(axis)
        if sizes.get(axis, length) <= length or not self._leaves[index].is_floating_point():
            return False

        def untied() -> list[Any]:
            leaves = self._leaves_with(sizes)
            added = leaves[index].movedim(dim, 0)[length - 1 : -1]
            for half, value in zip((added[::2], added[1::2]), _FAR_VALUES, strict=True):
                _fill_with_ramp(half, value / 2)
            return leaves

        if isinstance(expected := self._run(untied()), Exception):
            return False
        changed = (self._run(_with_slices_changed(untied(), axis, -1, n)) for n in _FAR_VALUES)
        return not all(are_equal(expected, results) for results in changed)

    def _results_with(self, sizes: AxisSizes) -> list[torch.Tensor] | Exception:
        """Return a summary of the reference's results at these sizes, or its exception. Cached."""
        key = frozenset(sizes.items())
        if key not in self._results:
            self._results[key] = self._run(self._leaves_with(sizes))
        return self._results[key]

    def _leaves_with(self, sizes: AxisSizes) -> list[Any]:
        """Return the example's flattened arguments, rebuilt at the given sizes."""
        leaves = [sizes.get((index, None), leaf) for index, leaf in enumerate(self._leaves)]
        for index in self._example.tensor_indices:
            tensor = self._leaves[index]
            shape = [sizes.get((index, dim), size) for dim, size in enumerate(tensor.shape)]
            if partition := self.partitions.get(index):
                total = sizes.get((index, None), partition.total)
                leaves[index] = _even_parts(partition.domain, shape[0], total).to(tensor.dtype)
                # These arguments give the longest part's length, as `max_seqlen` does.
                for scalar in partition.longest_at:
                    leaves[scalar] = total
            elif self._uses_meta:
                leaves[index] = torch.empty(shape, dtype=tensor.dtype, device="meta")
            elif self._uses_placeholders and "int" in str(tensor.dtype):
                value = placeholder(tensor, self.uses.get(index, Use.ARITHMETIC))
                leaves[index] = tensor.new_full(shape, value)
            else:
                leaves[index] = resized(tensor, shape)
        return leaves

    def _call(self, leaves: list[Any]) -> Any:
        # A user's dataclass may check its fields, and so refuse the sizes as a reference does.
        args, kwargs = pytree.tree_unflatten(leaves, self._example.structure)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self._reference(*args, **kwargs)

    def _run(self, leaves: list[Any]) -> list[torch.Tensor] | Exception:
        """Return a summary of each result and changed argument, or the reference's exception."""
        indices = self._example.tensor_indices
        try:
            with watching_changes([leaves[index] for index in indices]) as positions:
                returned = self._call(leaves)
        except Exception as error:
            return error.with_traceback(None) if self._results else error  # frames hold tensors
        changed = {indices[position]: leaves[indices[position]] for position in positions}
        self._changed_in_place.update(changed)
        return [_summary(result) for result in (*tensors_in(returned), *changed.values())]


def _merged(changes: Sequence[tuple[Sequence[Axis], int]]) -> dict[Axis, int]:
    return {axis: size for axes, size in changes for axis in axes}


def _with_slices_changed(leaves: list[Any], axis: Axis, start: int, value: int) -> list[Any]:
    """Overwrite a tensor's slices from `start` on with values near `value`. Return `leaves`."""
    index, dim = axis
    slices = leaves[index].movedim(dim, 0)[start:]
    if slices.is_floating_point():
        _fill_with_ramp(slices, value)
    else:
        slices.copy_(~slices if slices.dtype == torch.bool else slices + abs(value))
    return leaves


def _fill_with_ramp(tensor: torch.Tensor, end: float) -> None:
    """Fill a tensor with distinct values from `end / 2` to `end`."""
    tensor.copy_(end * torch.linspace(0.5, 1, tensor.numel()).view(tensor.shape))


def _even_parts(domain: Domain, length: int, total: int) -> torch.Tensor:
    """Return a tensor of this length that splits the total into nearly equal parts."""
    count = length - 1 if domain == Domain.OFFSETS else length
    offsets = torch.arange(count + 1) * total // max(count, 1)
    return {Domain.OFFSETS: offsets, Domain.ENDS: offsets[1:]}.get(domain, offsets.diff())


def _summary(result: torch.Tensor) -> torch.Tensor:
    """Return the shape of a result and a checksum of its values, which take little memory."""
    checksum = 0.0
    if not result.is_meta and result.layout == torch.strided and not result.is_complex():
        values = result.detach().double().flatten().nan_to_num(0.123, 1e6, -1e6)
        checksum = float(values @ torch.linspace(1, 2, len(values), dtype=torch.float64))
    return torch.tensor([*result.shape, checksum], dtype=torch.float64)


def _shapes(results: list[torch.Tensor] | Exception) -> list[list[float]]:
    """Return the shapes that are recorded in a list of summaries from `_summary`."""
    return [] if isinstance(results, Exception) else [summary[:-1].tolist() for summary in results]
