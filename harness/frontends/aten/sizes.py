"""Asking aten which sizes of an example may grow, and what its indices range over.

A "place" is where a size occurs in a call: a tensor and one of its dims, or with None as the dim,
an integer argument or the end of an index tensor's range. A `SizeGroup` is the places that must
change together, such as the two K dims of `mm`. `works` says whether aten accepts a case.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence

from ...model.case import Case
from .operands import Place, leaves_of, operands, sizes_by_place, with_operands, with_places
from .signature import SizeGroup

# The names of integer tensors whose values follow a rule of their own, so that they are kept.
STRUCTURED = re.compile(r"offset|length|sorter|split")
_MAX_PROBES = 250  # the trial calls of aten for one example
_RANGE_OF_COUNTS = 5  # for integers that the reference sets no limit to


def infer_sizes(example: Case, works: Callable[[Case], bool]) -> tuple[Case, list[SizeGroup]]:
    """Return the example with a range for each index tensor, and its groups of sizes."""
    # While the sizes are sought, every index is 0.
    indices = {
        name: operand._replace(below=1, listed=None)
        for name, operand in operands(example).items()
        if not operand.is_data and operand.dtype != "bool" and not STRUCTURED.search(name)
    }
    if not works(case := with_operands(example, indices)):
        indices, case = {}, example
    groups = _size_groups(case, works)
    for name in indices:
        case = _with_range_of(name, case, groups, works)
    return case, groups


def _sizes_without_ranges(case: Case) -> dict[Place, int]:
    ranges = {(leaf, None) for leaf in operands(case)}
    return {place: size for place, size in sizes_by_place(case).items() if place not in ranges}


def _size_groups(case: Case, works: Callable[[Case], bool]) -> list[SizeGroup]:
    """Return the smallest groups of places that may change size, in the order of the call."""
    left = {place: size for place, size in _sizes_without_ranges(case).items() if size > 1}
    if operands(case):  # in a call with tensors, these two count something else
        left = {place: size for place, size in left.items() if place[0] not in ("n", "end")}
    groups: list[SizeGroup] = []
    probes = itertools.count(1)

    def takes(sizes: Mapping[Place, int]) -> bool:
        return next(probes) < _MAX_PROBES and works(with_places(case, sizes))

    def try_group(places: Sequence[Place], sizes: Mapping[Place, int], step: int = 1) -> None:
        """Make the places a group, if none is in one yet and aten accepts these sizes."""
        if places and set(places) <= set(left) and takes(sizes):
            groups.append(SizeGroup({place: left.pop(place) for place in places}, step))

    for size in sorted(set(left.values())):
        equal = [place for place in left if left[place] == size]
        for count in (*range(1, min(len(equal), 4)), len(equal)):
            for places in itertools.combinations(equal, count):
                try_group(places, dict.fromkeys(places, 2 * size + 3))
        rest = [place for place in equal if place in left]
        try_group(rest, dict.fromkeys(rest, 2 * size + 3))
    # A size that may only be at most another, as that of gather's index, joins that one's group.
    for place, group in itertools.product(list(left), groups):
        larger = 2 * max(left.get(place, 0), group.example) + 3
        if place in left and takes(dict.fromkeys([place, *group.places], larger)):
            group.places[place] = left.pop(place)
    # Other sizes may be multiples of one another, as a convolution's channels are of its groups.
    examples = dict(left)
    for count in range(1, 6):
        for places in itertools.combinations(list(left), count):
            step = min(examples[place] for place in places)
            try_group(places, {place: 3 * examples[place] for place in places}, step)
    order = {leaf: index for index, (_, leaf, _) in enumerate(leaves_of(case))}
    return sorted(groups, key=lambda g: min((order[leaf], dim or 0) for leaf, dim in g.places))


def _with_range_of(
    name: str, case: Case, groups: list[SizeGroup], works: Callable[[Case], bool]
) -> Case:
    """Return the case with the range of one index tensor: the largest size that it may reach.

    If that size is in one of the groups, the range joins the group.
    """
    distinct = case  # with all sizes different, so that the range points to only one of them
    for number, group in enumerate(groups):
        size = max(group.places.values()) + 2 + 7 * number
        distinct = with_places(distinct, group.at_size(-(-size // group.step) * group.step))
    indices = operands(distinct)[name]
    sizes = {place: n for place, n in _sizes_without_ranges(distinct).items() if place[0] != name}

    def reaches(end: int) -> bool:
        """Return whether aten accepts the index `end - 1`."""
        last = indices._replace(below=None, listed=(end - 1,) * indices.numel)
        return works(with_operands(distinct, {name: last}))

    if reaches(max(sizes.values(), default=0) + 40):
        return with_places(case, {(name, None): _RANGE_OF_COUNTS})
    for place in sorted(sizes, key=lambda place: -sizes[place]):
        if sizes[place] > 0 and reaches(sizes[place]):
            end = sizes_by_place(case)[place]
            for group in (group for group in groups if place in group.places):
                group.places[name, None] = end
            return with_places(case, {(name, None): end})
    return case
