"""Which of an example's sizes must be equal, multiples or 1, and which are fixed."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .example import Axis, Example, Prober
from .signature import Dim, Size

_MOST_PROBES = 600  # for the axes of one size
_OTHER_NAMES = "PQRUVWXYZCF"


@dataclass(eq=False)
class _Group:
    """Axes that must be equal."""

    axes: list[Axis]
    value: int
    step: int = 0  # by which it may change; 0 if it is fixed, or follows another
    base: "_Group | None" = None  # it is this group's size, times `factor` or plus 1
    factor: "_Group | None" = None
    either: "_Group | None" = None
    name: str = field(default="", init=False)


def infer_sizes(example: Example, prober: Prober) -> tuple[dict[Axis, Dim], tuple[Size, ...]]:
    """The dims that may change, and the sizes that they are made of."""
    by_value: dict[int, list[Axis]] = collections.defaultdict(list)
    for at in example.tensors:
        if example.leaf_names[at] not in example.state:
            for dim, size in enumerate(example.leaves[at].shape):
                by_value[size].append((at, dim))
    groups = [
        group
        for value, axes in by_value.items()
        if value > 1
        for group in _equal_axes(example, prober, axes, value)
    ]
    for group in groups:
        group.step = _step(prober, group)
    _find_multiples(prober, groups)
    for group in groups:  # one that may only be at most another, as an index of `gather` is
        wider = ((other.axes, 2 * max(other.value, group.value)) for other in groups if other.step)
        if not (group.step or group.base):
            group.step = int(any(prober.takes((group.axes, group.value + 1), w) for w in wider))
    ones = _groups_of_ones(example, prober, by_value[1], groups)
    return _named(example, groups + ones)


def _other_size(value: int) -> int:
    """One that keeps what divides `value`, and that `value`'s own multiples are unlikely to be."""
    return 5 * value if value <= 64 else value // 2 if value % 64 == 0 else 2 * value


def _subsets(prober: Prober, axes: Sequence[Axis], size: int) -> Iterator[list[Axis]]:
    """The smallest sets of `axes` that may take `size` together, and apart from the rest."""
    left, budget = list(axes), _MOST_PROBES
    for count in range(1, len(axes) + 1):
        for subset in itertools.combinations(tuple(left), count):
            if set(subset) <= set(left) and (budget := budget - 1) > 0:
                if prober.takes((subset, size)):
                    left = [axis for axis in left if axis not in subset]
                    yield list(subset)
            elif budget <= 0:
                return


def _equal_axes(example: Example, prober: Prober, axes: list[Axis], value: int) -> list[_Group]:
    size = _other_size(value)
    found = list(_subsets(prober, axes, size))
    left = [axis for axis in axes if not any(axis in each for each in found)]
    # An integer argument may repeat a size, as `normalized_shape` does.
    numbers: list[Axis] = [
        (at, None) for at, leaf in enumerate(example.leaves) if type(leaf) is int and leaf == value
    ]
    for number in numbers if left else ():
        for count in range(1, len(left) + 1):
            tied = ([*subset, number] for subset in itertools.combinations(left, count))
            if more := next((t for t in tied if prober.takes((t, size))), None):
                found.append(more)
                left = [axis for axis in left if axis not in more]
                break
    return [_Group(each, value) for each in (*found, left) if each]


def _step(prober: Prober, group: _Group) -> int:
    value = group.value
    for step in (step for step in range(1, value + 1) if value % step == 0):
        if all(prober.takes((group.axes, value + turn * step)) for turn in (1, 2)):
            return step
    return 0


def _find_multiples(prober: Prober, groups: list[_Group]) -> None:
    """Such as query heads of key heads, a width of its half, and offsets one more than rows."""
    for base in sorted((g for g in groups if not g.step), key=lambda group: group.value):
        bound = [g for g in groups if g.step != 1 and g is not base and not (g.base or base.base)]
        multiples = [g for g in bound if g.value % base.value == 0 and g.step in (0, base.value)]
        ones_more = [g for g in bound if g.value == base.value + 1 and not g.step]
        candidates = [*multiples, *ones_more]
        tries = (c for n in (1, 2, 3) for c in itertools.combinations(candidates, n))
        for followers, step in itertools.product(tries, (1, 2, base.value)):

            def takes(
                size: int, base: _Group = base, followers: Sequence[_Group] = followers
            ) -> bool:
                changes = [
                    (g.axes, size + 1 if g.value % base.value else size * g.value // base.value)
                    for g in followers
                ]
                return prober.takes((base.axes, size), *changes)

            if base.value % step == 0 and takes(base.value + step) and takes(base.value + 2 * step):
                base.step = step
                for group in followers:
                    if group.value % base.value == 0:
                        group.factor = _Group([], group.value // base.value, int(group.step > 0))
                    group.base, group.step = base, 0
                break


def _groups_of_ones(
    example: Example, prober: Prober, axes: list[Axis], groups: list[_Group]
) -> list[_Group]:
    """A size of 1 may be any other, or the batch of a table that a batch shares."""
    sizes = [size for size in (7, 11, 13, 17, 19) if all(g.value != size for g in groups)][:2]
    found: list[_Group] = []
    for subset in _subsets(prober, axes, sizes[0]):
        # Two that may each grow alone, by broadcasting, may yet have to be equal.
        tied = (g for g in found if not prober.takes((g.axes, sizes[0]), (subset, sizes[1])))
        if group := next(tied, None):
            if prober.takes(([*group.axes, *subset], sizes[0])):
                group.axes += subset
        else:
            found.append(_Group(subset, 1, 1))
    tables: list[tuple[int, int | None]] = [
        (at, dim)
        for at, dim in axes
        if dim == 0 and example.leaves[at].dim() > 2 and not any((at, 0) in g.axes for g in found)
    ]
    for batch in [g for g in groups if g.step and any(dim == 0 for _, dim in g.axes)]:
        batches = [g for g in groups if g.value == batch.value and all(d == 0 for _, d in g.axes)]
        # Batches that may differ while the table is shared must agree once it is not.
        for joined in ([batch], batches) if tables else ():
            own = [axis for group in joined for axis in group.axes]
            if batch in joined and prober.takes(([*tables, *own], batch.value + batch.step)):
                batch.axes, groups[:] = own, [g for g in groups if g is batch or g not in joined]
                return [*found, _Group(tables, 1, 1, either=batch)]
    return found


def _named(example: Example, groups: list[_Group]) -> tuple[dict[Axis, Dim], tuple[Size, ...]]:
    def place(group: _Group) -> tuple[int, int]:
        own = (a for g in groups if group in (g, g.base) for a in g.axes if a[1] is not None)
        return min((at, dim or 0) for at, dim in own)

    free = sorted((g for g in groups if g.step and not g.either), key=place)
    first, rank = example.tensors[0], example.leaves[example.tensors[0]].dim()
    shared = any((first, rank - 1) in g.axes and len(g.axes) > 1 for g in free)
    inner = "MK" if shared and len(free) > rank else "MN"
    own = "N"[:rank] if rank < 2 else ("B" + inner)[-rank:] if rank < 4 else "BHLD"
    names = iter(
        dict.fromkeys(n for n in ("SE" if rank > 3 else "NMK") + _OTHER_NAMES if n not in own)
    )
    for number, group in enumerate(free):
        at, dim = place(group)
        group.name = own[dim] if at == first and dim < len(own) else next(names, f"N{number}")
    factors = [g.factor for g in groups if g.factor and g.factor.step]
    for number, factor in enumerate(factors):
        factor.name = f"G{number + 1}" if number else "G"
    sizes = [Size(group.name, group.value, step=group.step) for group in (*free, *factors)]
    dims = {}
    for group in groups:
        if group.either:
            group.name = f"{group.either.name}1"
            sizes.append(Size(group.name, 1, either=group.either.name))
        if group.base and group.factor and group.factor.step:
            made = Dim((group.base.name, group.factor.name))
        elif group.base:
            made = Dim((group.base.name,), *((group.factor.value, 0) if group.factor else (1, 1)))
        else:
            made = Dim((group.name,)) if group.step else Dim((), group.value)
        dims.update(dict.fromkeys(group.axes, made))
    return dims, tuple(sizes)
