"""Finding which of an example's sizes must be equal, multiples or 1, and which are fixed.

An `Axis` is one dim of one tensor of the example, or an integer argument, or the total of a tensor
of offsets. An `ExampleResizer` calls the reference with some axes resized, and says whether it
takes that. Axes that must be equal form a group, and each group that may vary becomes a named size.
"""

import collections
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ....inputs.sizes import Dim, Size
from ..example import Example
from .resizer import Axis, ExampleResizer

_MAX_SUBSETS = 600  # the subsets to try in one search among axes that are equal in the example
# Matches the names of integer arguments that probably repeat a size, such as `num_experts`.
_SIZE_NAME = re.compile(r"^(num|n)_|_dim$|head_size$")
_SPARE_NAMES = "PQRUVWXYZCF"


@dataclass(eq=False)
class _AxisGroup:
    """Axes that must all have the same size.

    Attributes:
        value: Their size in the example.
        step: The amount by which it may change, or 0 if it is fixed or follows `leader`.
        leader: The group whose size this one follows: times `factor` or, with no factor, plus 1.
        broadcasts_to: The group that this one must equal, unless it is 1.
    """

    axes: list[Axis]
    value: int
    step: int = 0
    leader: "_AxisGroup | None" = None
    factor: "_AxisGroup | None" = None
    broadcasts_to: "_AxisGroup | None" = None
    name: str = field(default="", init=False)


def infer_sizes(
    example: Example, resizer: ExampleResizer
) -> tuple[dict[Axis, Dim], tuple[Size, ...]]:
    """Return the dim of each axis that was tried, and the named sizes that those are made of."""
    axes_by_value: dict[int, list[Axis]] = collections.defaultdict(list)
    for index in example.input_indices:
        for dim, size in enumerate(example.leaves[index].shape):
            if not _is_batch_of_packed_sequences(example, resizer, (index, dim)):
                axes_by_value[size].append((index, dim))
    for index, partition in resizer.partitions.items():
        axes_by_value[partition.total].append((index, None))
    groups = [
        group
        for value, axes in axes_by_value.items()
        if value > 1
        for group in _groups_of_equal_axes(example, resizer, axes, value)
    ]
    # These sizes stay fixed, since the reference takes another only by ignoring part of a tensor.
    partly_ignored = [
        g for g in groups if resizer.accepts_by_ignoring_input(g.axes, resizer.other_size(g.value))
    ]
    for group in groups:
        group.step = 0 if group in partly_ignored else _step_of(resizer, group)
    _raise_steps_hidden_by_products(resizer, groups)
    _find_multiples(resizer, groups)
    for group in groups:  # a size may be limited by another, as that of gather's index is
        larger = ((other.axes, 2 * max(other.value, group.value)) for other in groups if other.step)
        if not (group.step or group.leader or group in partly_ignored):
            group.step = int(any(resizer.accepts((group.axes, group.value + 1), c) for c in larger))
    ones = _groups_of_ones(resizer, axes_by_value[1], groups)
    ones += _broadcast_batches(example, resizer, axes_by_value[1], ones, groups)
    _tie_unused_sizes(example, resizer, groups)
    _name_groups(example, groups + ones)
    return _dims_and_sizes(groups + ones)


def _is_batch_of_packed_sequences(example: Example, resizer: ExampleResizer, axis: Axis) -> bool:
    """Return whether this is the 1 in `[1, tokens, ...]`, where offsets split the tokens.

    A reference may take several such batches with the same offsets, but kernels take only one.
    """
    shape, totals = example.leaves[axis[0]].shape, [p.total for p in resizer.partitions.values()]
    return axis[1] == 0 and shape[0] == 1 and any(total in shape[1:] for total in totals)


def _smallest_subsets(
    resizer: ExampleResizer, axes: Sequence[Axis], size: int
) -> Iterator[list[Axis]]:
    """Yield the smallest sets of axes that may take this size while the others keep theirs."""
    remaining_axes = list(axes)
    subsets = (
        c
        for count in range(len(axes))
        for c in itertools.combinations(tuple(remaining_axes), count + 1)
    )
    # With many tensors there are too many subsets, but tensors of one shape mostly change together.
    shape_classes = dict.fromkeys(
        tuple(a for a in resizer.same_shape_axes(axis) if a in axes) for axis in axes
    )
    unions = (
        c
        for count in range(len(shape_classes))
        for c in itertools.combinations(shape_classes, count + 1)
    )
    by_class = (
        [axis for part in union for axis in part if axis in remaining_axes] for union in unions
    )
    for candidates in (subsets, by_class):
        remaining = (
            subset for subset in candidates if subset and set(subset) <= set(remaining_axes)
        )
        for subset in itertools.islice(remaining, _MAX_SUBSETS):
            if resizer.accepts_and_reads_all(subset, size):
                remaining_axes = [axis for axis in remaining_axes if axis not in subset]
                yield list(subset)


def _groups_of_equal_axes(
    example: Example, resizer: ExampleResizer, axes: list[Axis], value: int
) -> list[_AxisGroup]:
    """Split the axes that have one size in the example into those that really must be equal."""
    # The size to try instead is one that is unlikely to occur in the example.
    size = resizer.other_size(value)
    subsets = list(_smallest_subsets(resizer, axes, size))
    remaining_axes = [axis for axis in axes if not any(axis in subset for subset in subsets)]
    # An integer argument may repeat a size, as `normalized_shape` does.
    for index, leaf in enumerate(example.leaves):
        if remaining_axes and type(leaf) is int and leaf == value:
            parts = (
                c
                for n in range(len(remaining_axes))
                for c in itertools.combinations(remaining_axes, n + 1)
            )
            with_integer = ([*part, (index, None)] for part in parts)
            # Other sizes may be multiples of it, as of a head size. They are of its half too.
            sizes = (size, value // 2) if value % 2 == 0 and value > 2 else (size,)
            tries = itertools.product(with_integer, sizes)
            if tied := next((s for s, n in tries if resizer.accepts((s, n))), None):
                subsets.append(tied)
                remaining_axes = [axis for axis in remaining_axes if axis not in tied]
    # A total of offsets that is tied to no dim was a wrong guess, and is dropped.
    remaining_axes = [axis for axis in remaining_axes if axis[1] is not None]
    return [_AxisGroup(subset, value) for subset in (*subsets, remaining_axes) if subset]


def _step_of(resizer: ExampleResizer, group: _AxisGroup, *others: tuple[list[Axis], int]) -> int:
    """Return the smallest divisor of the group's size by which it may grow, or 0 if it may not.

    Each of `others` gives some other axes a new size meanwhile.
    """
    for step in (step for step in range(1, group.value + 1) if group.value % step == 0):
        if all(resizer.accepts((group.axes, group.value + n * step), *others) for n in (1, 2)):
            return step
    return 0


def _raise_steps_hidden_by_products(resizer: ExampleResizer, groups: list[_AxisGroup]) -> None:
    """Raise each step that was enough only because the example's other sizes are round numbers.

    For example, `x.view(-1, 32)` takes 4 rows of any multiple of 8, but 5 rows need a multiple of
    32. The innermost size gets the rule, since a kernel's groups lie within a row.
    """
    free = _free_groups(groups)
    if len(free) < 2 or resizer.accepts(*((g.axes, g.value + g.step) for g in free)):
        return
    for group in sorted(free, key=lambda g: -max(dim or 0 for _, dim in g.axes)):
        others = [(g.axes, g.value + 1) for g in free if g is not group and g.step == 1]
        if others and resizer.accepts(*others):
            group.step = math.lcm(group.step, _step_of(resizer, group, *others) or 1)


def _find_multiples(resizer: ExampleResizer, groups: list[_AxisGroup]) -> None:
    """Tie sizes that grow only together, such as query and key heads, or B rows and B+1 offsets."""
    for leader in sorted((g for g in groups if not g.step), key=lambda group: group.value):
        untied = [
            g for g in groups if g.step != 1 and g is not leader and not (g.leader or leader.leader)
        ]
        multiples = [
            g for g in untied if g.value % leader.value == 0 and g.step in (0, leader.value)
        ]
        one_more = [g for g in untied if g.value == leader.value + 1 and not g.step]
        sets = (c for n in (1, 2, 3) for c in itertools.combinations([*multiples, *one_more], n))
        for followers, step in itertools.product(sets, (1, 2, leader.value)):
            sizes = (leader.value + step, leader.value + 2 * step)
            if leader.value % step == 0 and all(
                _can_grow_together(resizer, leader, followers, n) for n in sizes
            ):
                leader.step = step
                for group in followers:
                    if group.value % leader.value == 0:
                        group.factor = _AxisGroup(
                            [], group.value // leader.value, min(group.step, 1)
                        )
                    group.leader, group.step = leader, 0
                break


def _can_grow_together(
    resizer: ExampleResizer, leader: _AxisGroup, followers: Sequence[_AxisGroup], size: int
) -> bool:
    """Return whether the reference takes `leader` at this size if the followers grow with it."""
    changes = [
        (group.axes, size + 1 if group.value % leader.value else size * group.value // leader.value)
        for group in followers
    ]
    return resizer.accepts((leader.axes, size), *changes)


def _groups_of_ones(
    resizer: ExampleResizer, axes: list[Axis], groups: list[_AxisGroup]
) -> list[_AxisGroup]:
    """Return the groups of those axes of size 1 that may take any size."""
    unused = (
        n
        for n in itertools.chain((7, 11, 13), itertools.count(17, 2))
        if all(g.value != n for g in groups)
    )
    size, other_size = itertools.islice(unused, 2)
    ones: list[_AxisGroup] = []
    for subset in _smallest_subsets(resizer, axes, size):
        # Two axes may each grow alone by broadcasting, and yet have to be equal if both do.
        tied = next(
            (g for g in ones if not resizer.accepts((g.axes, size), (subset, other_size))), None
        )
        if tied is None:
            ones.append(_AxisGroup(subset, 1, 1))
        elif resizer.accepts(([*tied.axes, *subset], size)):
            tied.axes += subset
    return ones


def _broadcast_batches(
    example: Example,
    resizer: ExampleResizer,
    axes: list[Axis],
    ones: list[_AxisGroup],
    groups: list[_AxisGroup],
) -> list[_AxisGroup]:
    """Return a group for the first dims of size 1 that may equal the batch, as in a rotary table.

    The list is empty if there are none. Two tensors' batch sizes may be independent while such a
    dim is 1, and yet have to be equal once it grows. Their groups are then merged in `groups`.
    """
    shared: list[Axis] = [
        (index, dim)
        for index, dim in axes
        if dim == 0 and example.leaves[index].dim() > 2
        if not any((index, dim) in group.axes for group in ones)
    ]
    for batch in [g for g in groups if shared and g.step and any(dim == 0 for _, dim in g.axes)]:
        alike = [g for g in groups if g.value == batch.value and all(d == 0 for _, d in g.axes)]
        for merged in ([batch], alike):
            merged_axes = [axis for group in merged for axis in group.axes]
            if batch in merged and resizer.accepts(
                ([*shared, *merged_axes], batch.value + batch.step)
            ):
                batch.axes = merged_axes
                groups[:] = [group for group in groups if group is batch or group not in merged]
                return [_AxisGroup(shared, 1, 1, broadcasts_to=batch)]
    return []


def _tie_unused_sizes(example: Example, resizer: ExampleResizer, groups: list[_AxisGroup]) -> None:
    """Tie an argument like `num_experts` to the size it repeats, if only the kernel reads it."""
    tied = {axis for group in groups for axis in group.axes}
    for index, leaf in enumerate(example.leaves):
        if (
            type(leaf) is int
            and (index, None) not in tied
            and _SIZE_NAME.search(example.names[index])
        ):
            equal = [
                group for group in groups if group.value == leaf and (group.step or group.leader)
            ]
            if len(equal) == 1 and resizer.ignores((index, None), leaf + 1):
                equal[0].axes.append((index, None))


def _first_axis(group: _AxisGroup, groups: list[_AxisGroup]) -> tuple[int, int]:
    """Return the first dim in the call that depends on the group's size."""
    axes = (axis for other in groups if group in (other, other.leader) for axis in other.axes)
    return min(((index, dim) for index, dim in axes if dim is not None), default=(0, 0))


def _free_groups(groups: list[_AxisGroup]) -> list[_AxisGroup]:
    """Return the groups whose size may vary on its own, in the order in which the call has them."""
    free = (group for group in groups if group.step and not group.broadcasts_to)
    return sorted(free, key=lambda group: _first_axis(group, groups))


def _free_factors(groups: list[_AxisGroup]) -> list[_AxisGroup]:
    """Return the factors that may vary, such as the number of query heads for each key head."""
    return [group.factor for group in groups if group.factor and group.factor.step]


def _name_groups(example: Example, groups: list[_AxisGroup]) -> None:
    """Give the sizes customary names, such as M, K, N for a matmul and B, H, L, D for attention."""
    free, first = _free_groups(groups), example.tensor_indices[0]
    rank = example.leaves[first].dim()
    shares_last_dim = any((first, rank - 1) in g.axes and len(g.axes) > 1 for g in free)
    matrix_names = "BMK" if shares_last_dim and len(free) > rank else "BMN"
    first_names = "BHLD" if rank > 3 else matrix_names[3 - rank :] if rank > 1 else "N"[:rank]
    spare = dict.fromkeys(("SE" if rank > 3 else "NMK") + _SPARE_NAMES)
    other_names = (name for name in spare if name not in first_names)
    for number, group in enumerate(free):
        index, dim = _first_axis(group, groups)
        is_in_first = index == first and dim < len(first_names)
        group.name = first_names[dim] if is_in_first else next(other_names, f"N{number}")
    for number, factor in enumerate(_free_factors(groups)):
        factor.name = f"G{number + 1}" if number else "G"


def _as_head_count(size: Size) -> Size:
    """Limit the number of heads G in a dim `head_size*G` to a few values, to keep the dim small."""
    return replace(size, allowed=tuple(sorted({1, 2, 3, 5, size.example})))


def _dims_and_sizes(groups: list[_AxisGroup]) -> tuple[dict[Axis, Dim], tuple[Size, ...]]:
    """Return each axis's symbolic dim, and the named sizes that those dims use."""
    sizes = [
        Size(g.name, g.value, step=g.step) for g in _free_groups(groups) + _free_factors(groups)
    ]
    dims = {}
    for group in groups:
        if group.factor and group.leader and any(dim is None for _, dim in group.leader.axes):
            sizes = [_as_head_count(s) if s.name == group.factor.name else s for s in sizes]
        if group.broadcasts_to:
            group.name = f"{group.broadcasts_to.name}1"
            sizes.append(Size(group.name, 1, broadcasts_to=group.broadcasts_to.name))
        if not group.leader:
            dim = Dim((group.name,)) if group.step else Dim((), group.value)
        elif not group.factor:
            dim = Dim((group.leader.name,), offset=1)
        elif group.factor.step:
            dim = Dim((group.leader.name, group.factor.name))
        else:
            dim = Dim((group.leader.name,), group.factor.value)
        dims.update(dict.fromkeys(group.axes, dim))
    return dims, tuple(sizes)
