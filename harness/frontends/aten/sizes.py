"""Which sizes of an example may grow, and what its indices range over, by asking the reference."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...model.case import Case
from . import schemas
from .forms import Works
from .operands import Operand, edited, leaves_of, operands, with_operands

Place = tuple[str, int]  # a leaf, and a dim of it or -1
_MOST_PROBES = 250
STRUCTURED = re.compile(r"offset|length|sorter|split")  # their values follow a rule
_UNBOUNDED = 5


@dataclass
class Size:
    """Places that change together, each with its value in the example."""

    places: dict[Place, int]
    step: int = 1

    @property
    def example(self) -> int:
        return min(self.places.values())


def _set(case: Case, values: Mapping[Place, int]) -> Case:
    def change(_: str, leaf: str, value: Any) -> Any:
        if not isinstance(value, Operand):
            return values.get((leaf, -1), value)
        shape = tuple(values.get((leaf, dim), size) for dim, size in enumerate(value.shape))
        return value._replace(shape=shape, below=values.get((leaf, -1), value.below))

    return edited(case, change)


class Form:
    def __init__(self, example: Case, works: Works) -> None:
        self.example, self._works, self._probes = example, works, 0
        # While the sizes are sought, each index is 0.
        indices = {
            name: own._replace(below=1, listed=None)
            for name, own in operands(example).items()
            if not own.is_data and own.dtype != "bool" and not STRUCTURED.search(name)
        }
        if not works(zeroed := with_operands(example, indices)):
            indices, zeroed = {}, example
        self._case, self.sizes = zeroed, list[Size]()
        self._find_sizes()
        for name in indices:
            self._find_range(name)

    def at(self, values: Sequence[int]) -> Case:
        """With each size near its value; those not given are the example's."""
        chosen = {}
        for size, value in zip(self.sizes, values, strict=False):
            value = -(-value // size.step) * size.step
            for place, own in size.places.items():
                chosen[place] = own * value // size.example if size.step > 1 else value
        return _set(self._case, chosen)

    def _takes(self, values: Mapping[Place, int]) -> bool:
        self._probes += 1
        return self._probes < _MOST_PROBES and self._works(_set(self._case, values))

    def _find_sizes(self) -> None:
        left = {
            (leaf, dim): n
            for leaf, own in operands(self._case).items()
            if own.listed is None
            for dim, n in enumerate(own.shape)
            if n > 1
        }
        left |= {
            (leaf, -1): n
            for name, leaf, n in leaves_of(self._case)
            if name in schemas.SIZE_NAMES and type(n) is int and n > 1
        }

        if operands(self._case):  # beside tensors, these count something else
            left = {place: n for place, n in left.items() if place[0] not in ("n", "end")}

        def take(places: Sequence[Place], step: int = 1) -> None:
            self.sizes.append(Size({place: left.pop(place) for place in places}, step))

        for value in sorted(set(left.values())):
            equal = [place for place in left if left[place] == value]
            counts = [*range(1, min(len(equal), 4)), len(equal)]
            for places in (p for count in counts for p in itertools.combinations(equal, count)):
                if set(places) <= set(left) and self._takes(dict.fromkeys(places, 2 * value + 3)):
                    take(places)
            if (rest := [p for p in equal if p in left]) and self._takes(
                dict.fromkeys(rest, 2 * value + 3)
            ):
                take(rest)
        # One that may only be at most another, as an index of `gather` is.
        for place, size in itertools.product(list(left), self.sizes):
            if place in left and self._takes(
                dict.fromkeys([place, *size.places], 2 * max(left[place], size.example) + 3)
            ):
                size.places[place] = left.pop(place)
        # Multiples, such as channels of groups, and a product of sizes.
        for places in (
            p for count in range(1, 6) for p in itertools.combinations(list(left), count)
        ):
            if set(places) <= set(left) and self._takes({p: 3 * left[p] for p in places}):
                take(places, min(left[place] for place in places))
        order = {leaf: at for at, (_, leaf, _) in enumerate(leaves_of(self._case))}
        self.sizes.sort(key=lambda size: min((order[leaf], dim) for leaf, dim in size.places))

    def _find_range(self, name: str) -> None:
        """The largest size that its values may reach. A few with no limit are counts."""
        distinct = self.at(
            [max(size.places.values()) + 2 + 7 * at for at, size in enumerate(self.sizes)]
        )
        own = operands(distinct)[name]
        held = {
            (leaf, dim): n
            for leaf, x in operands(distinct).items()
            for dim, n in enumerate(x.shape)
            if leaf != name
        }
        held |= {
            (leaf, -1): n
            for key, leaf, n in leaves_of(distinct)
            if key in schemas.SIZE_NAMES and type(n) is int
        }

        def reaches(count: int) -> bool:
            return self._works(
                with_operands(
                    distinct, {name: own._replace(below=None, listed=(count - 1,) * own.numel)}
                )
            )

        if reaches(max(held.values(), default=0) + 40):
            self._case = _set(self._case, {(name, -1): _UNBOUNDED})
        elif place := next(
            (p for p in sorted(held, key=lambda p: -held[p]) if held[p] > 0 and reaches(held[p])),
            None,
        ):
            size = next((size for size in self.sizes if place in size.places), None)
            self._case = _set(self._case, {(name, -1): size.places[place] if size else held[place]})
            if size:
                size.places[name, -1] = size.places[place]
