"""Asking aten which sizes of an example may grow, and what its indices range over.

A `SizeLocation` says where a size occurs: `("self", 1)` is dim 1 of `self`. With None as the dim,
it is an integer argument or the end of an index tensor's range. A `SizeGroup` holds locations that
must change together, such as the two K dims of `mm`. `works` says whether aten accepts a case.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence

from ...model.case import Case
from .operands import (
    SizeLocation,
    leaves_of,
    operands,
    sizes_by_location,
    with_operands,
    with_sizes_at,
)
from .signature import SizeGroup

# The names of integer tensors whose values follow a rule of their own, as offsets must rise. Such a
# tensor keeps the example's values.
STRUCTURED = re.compile(r"offset|length|sorter|split")
_MAX_TRIALS = 250  # the trial calls of aten for one example
_UNLIMITED_RANGE = 5  # integers that aten sets no limit to, such as `repeats`, stay below this


def infer_sizes(example: Case, works: Callable[[Case], bool]) -> tuple[Case, list[SizeGroup]]:
    """Return the example with a range for each index tensor, and its groups of sizes."""
    # While the sizes are sought, every index is 0. An operand is a tensor argument. It has a range
    # that ends at `below`, or its values `listed`, or else it `is_data`: any numbers will do.
    indices = {
        name: operand._replace(below=1, listed=None)
        for name, operand in operands(example).items()
        if not operand.is_data and operand.dtype != "bool" and not STRUCTURED.search(name)
    }
    if not works(case := with_operands(example, indices)):
        indices, case = {}, example
    groups = _size_groups(case, works)
    for name in indices:
        case = _with_index_range(name, case, groups, works)
    return case, groups


def _sizes_without_ranges(case: Case) -> dict[SizeLocation, int]:
    """Return the case's sizes by location, leaving out the ranges of index tensors."""
    ranges = {(leaf, None) for leaf in operands(case)}
    return {
        location: size
        for location, size in sizes_by_location(case).items()
        if location not in ranges
    }


def _size_groups(case: Case, works: Callable[[Case], bool]) -> list[SizeGroup]:
    """Return the smallest groups of locations that may change size, in the order of the call."""
    ungrouped = {
        location: size for location, size in _sizes_without_ranges(case).items() if size > 1
    }
    if operands(case):  # `n` and `end` are sizes only in a call with no tensor, such as `eye(n)`
        ungrouped = {
            location: size
            for location, size in ungrouped.items()
            if location[0] not in ("n", "end")
        }
    groups: list[SizeGroup] = []
    trial_count = itertools.count(1)

    def is_accepted(sizes: Mapping[SizeLocation, int]) -> bool:
        return next(trial_count) < _MAX_TRIALS and works(with_sizes_at(case, sizes))

    def try_group(
        locations: Sequence[SizeLocation], sizes: Mapping[SizeLocation, int], step: int = 1
    ) -> None:
        """Make the locations a group, if none is in one yet and aten accepts these sizes."""
        if locations and set(locations) <= set(ungrouped) and is_accepted(sizes):
            groups.append(
                SizeGroup({location: ungrouped.pop(location) for location in locations}, step)
            )

    # Of the locations with one size, try each alone, then in twos and threes, then all together.
    for size in sorted(set(ungrouped.values())):
        equal = [location for location in ungrouped if ungrouped[location] == size]
        for count in (*range(1, min(len(equal), 4)), len(equal)):
            for locations in itertools.combinations(equal, count):
                try_group(locations, dict.fromkeys(locations, 2 * size + 3))
        rest = [location for location in equal if location in ungrouped]
        try_group(rest, dict.fromkeys(rest, 2 * size + 3))
    # A size that may only be at most another, as that of gather's index, joins that one's group.
    for location, group in itertools.product(list(ungrouped), groups):
        larger = 2 * max(ungrouped.get(location, 0), group.example) + 3
        if location in ungrouped and is_accepted(
            dict.fromkeys([location, *group.locations], larger)
        ):
            group.locations[location] = ungrouped.pop(location)
    # Other sizes may be multiples of one another, as a convolution's channels are of its groups.
    examples = dict(ungrouped)
    for count in range(1, 6):
        for locations in itertools.combinations(list(ungrouped), count):
            step = min(examples[location] for location in locations)
            try_group(locations, {location: 3 * examples[location] for location in locations}, step)
    order = {leaf: index for index, (_, leaf, _) in enumerate(leaves_of(case))}
    return sorted(groups, key=lambda g: min((order[leaf], dim or 0) for leaf, dim in g.locations))


def _with_index_range(
    name: str, case: Case, groups: list[SizeGroup], works: Callable[[Case], bool]
) -> Case:
    """Return the case with the range of one index tensor: the largest size that it may reach.

    If that size is in one of the groups, the range joins the group, which is changed in place. If
    aten accepts an index past every size, the tensor holds no indices, and gets a small range.
    """
    distinct = case  # with all sizes different, so that the range points to only one of them
    for number, group in enumerate(groups):
        size = max(group.locations.values()) + 2 + 7 * number
        distinct = with_sizes_at(distinct, group.at_size(-(-size // group.step) * group.step))
    indices = operands(distinct)[name]
    sizes = {
        location: n
        for location, n in _sizes_without_ranges(distinct).items()
        if location[0] != name
    }

    def accepts_range(end: int) -> bool:
        """Return whether aten accepts the index `end - 1`."""
        last = indices._replace(below=None, listed=(end - 1,) * indices.numel)
        return works(with_operands(distinct, {name: last}))

    if accepts_range(max(sizes.values(), default=0) + 40):
        return with_sizes_at(case, {(name, None): _UNLIMITED_RANGE})
    for location in sorted(sizes, key=lambda location: -sizes[location]):
        if sizes[location] > 0 and accepts_range(sizes[location]):
            end = sizes_by_location(case)[location]
            for group in (group for group in groups if location in group.locations):
                group.locations[name, None] = end
            return with_sizes_at(case, {(name, None): end})
    return case
