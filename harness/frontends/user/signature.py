"""A signature: every call of one form that an op takes, in terms of named sizes."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...inputs.call import leaves, map_leaves

ANY, POSITIVE, UNIT, PROBABILITIES = "any", "positive", "unit", "probabilities"
SORTED, INDICES, INTEGERS, MASK = "sorted", "indices", "integers", "mask"
# Its values are the example's own, those of a module's state, or made by the user's function.
EXAMPLE, STATE, MADE = "example", "state", "made"

ABSENT = "None"  # in a case, of an optional tensor


Sizes = Mapping[str, int]


def label_of(value: Any) -> Any:
    """An argument's value as a case holds it, in JSON's terms."""
    if isinstance(value, list | tuple) and all(type(item) in (int, str, bool) for item in value):
        return tuple(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return getattr(value, "__name__", None) or str(value).removeprefix("torch.")


@dataclass(frozen=True)
class Dim:
    """A product of named sizes and a number, plus a number."""

    names: tuple[str, ...] = ()
    times: int = 1
    plus: int = 0

    def at(self, sizes: Sizes) -> int:
        return math.prod(sizes[name] for name in self.names) * self.times + self.plus

    def __str__(self) -> str:
        factors = [str(self.times)] if self.times != 1 or not self.names else []
        return "*".join([*factors, *self.names]) + (f"{self.plus:+}" if self.plus else "")


@dataclass(frozen=True)
class Size:
    name: str
    example: int  # a value with which the reference works
    small: int = 0  # its value while another size is varied
    least: int = 1  # but for 0
    step: int = 1
    takes_zero: bool = True
    allowed: tuple[int, ...] = ()
    either: str = ""  # it is 1, or equal to this size
    at_least: tuple[str, ...] = ()

    def takes(self, value: int) -> bool:
        if self.allowed:
            return value in self.allowed
        return self.takes_zero if not value else value >= self.least and not value % self.step

    def nearest(self, value: int) -> int:
        """Upwards, if it cannot be `value` itself."""
        if self.allowed:
            return min(self.allowed, key=lambda each: (abs(each - value), -each))
        return value if self.takes(value) else -(-max(value, self.least) // self.step) * self.step

    def __str__(self) -> str:
        if self.either or self.allowed:
            choices = map(str, self.allowed) if self.allowed else ("1", self.either)
            return f"{self.name}: {' or '.join(choices)}"
        floors = [str(self.least)] if self.least > self.step else []
        rules = [f"a multiple of {self.step}"] if self.step > 1 else []
        rules += [f"at least {floor}" for floor in (*floors, *self.at_least)]
        if not (self.takes_zero or floors):
            rules.append("not 0")
        return f"{self.name}: {', '.join(rules) or 'any'}"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dims: tuple[Dim, ...]
    dtype: str = ""  # empty if it follows the case's
    domain: str = ANY
    low: int = 0
    below: Dim | None = None  # the end of its range, if it holds indices or integers
    from_the_end: bool = False  # negative indices count from the end
    ignored: tuple[int | str, ...] = ()  # indices with a meaning, or the arguments that give them
    scale: float = 1.0  # of its plainest values
    takes_masks: bool = False  # -inf
    changed: bool = False
    optional: bool = False
    gradient: bool = True
    layout: str = ""  # the example's, if it is not contiguous
    source: int = -1  # its place among the example's leaves

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(dim.at(sizes) for dim in self.dims)

    def __str__(self) -> str:
        notes = [self.domain] if self.domain not in (ANY, MASK) else []
        if self.below:
            start = f"-{self.below}" if self.from_the_end else self.low
            ignored = "".join(f" or {value}" for value in self.ignored)
            notes.append(f"in [{start}, {self.below}){ignored}")
        marks = {"or None": self.optional, "(changed in place)": self.changed}
        notes += [mark for mark, holds in marks.items() if holds]
        typed = f"{self.dtype or 'T'}[{', '.join(map(str, self.dims))}]"
        return f"{self.name}: {' '.join([typed, *notes])}"


@dataclass(frozen=True)
class Choice:
    """An argument that takes each of the values in the op's `arguments`."""

    name: str


@dataclass(frozen=True)
class Given:
    """An argument that is passed as the example has it, and that cannot be sent to a worker."""

    source: int


@dataclass(frozen=True)
class CaseDtype:
    """A dtype argument that follows the tensors'."""


@dataclass(frozen=True)
class Signature:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    sizes: tuple[Size, ...]
    dtypes: tuple[str, ...]
    scalars: Mapping[str, Any] = field(default_factory=dict)  # those that are fixed, by name
    notes: tuple[str, ...] = ()

    @functools.cached_property
    def tensors(self) -> list[TensorSpec]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, TensorSpec)]

    @functools.cached_property
    def by_name(self) -> dict[str, Size]:
        return {size.name: size for size in self.sizes}

    def is_leading(self, name: str) -> bool:
        """Whether it is a batch or a head: never one of a tensor's last two dims."""
        return not any(name in dim.names for tensor in self.tensors for dim in tensor.dims[-2:])

    def related(self, sizes: Sizes) -> dict[str, int]:
        """`sizes`, with those that depend on others brought into line."""
        sizes = dict(sizes)
        for size in self.sizes:
            floor = max((sizes[name] for name in size.at_least), default=0)
            if sizes[size.name] < floor:
                sizes[size.name] = size.nearest(floor)
        return sizes | {
            s.name: sizes[s.either] for s in self.sizes if s.either and sizes[s.name] != 1
        }

    def with_size(self, name: str, **changes: Any) -> "Signature":
        sizes = (dataclasses.replace(s, **changes) if s.name == name else s for s in self.sizes)
        return dataclasses.replace(self, sizes=tuple(sizes))

    def with_tensor(self, name: str, **changes: Any) -> "Signature":
        def changed(leaf: Any) -> Any:
            meant = isinstance(leaf, TensorSpec) and leaf.name == name
            return dataclasses.replace(leaf, **changes) if meant else leaf

        args, kwargs = map_leaves(changed, (self.args, dict(self.kwargs)))
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def text(self, op: str, choices: Mapping[str, Any]) -> str:
        def shown(tree: Any) -> str:
            if type(tree) in (list, tuple):
                return f"[{', '.join(map(shown, tree))}]"
            if isinstance(tree, Choice):
                return f"{tree.name}={' or '.join(map(repr, choices[tree.name]))}"
            if isinstance(tree, CaseDtype | Given):
                return "T" if isinstance(tree, CaseDtype) else "..."
            return str(tree) if isinstance(tree, TensorSpec | Dim) else repr(tree)

        named = (
            shown(value) if isinstance(value, Choice | TensorSpec) else f"{name}={shown(value)}"
            for name, value in self.kwargs.items()
        )
        return f"{op}({', '.join([*map(shown, self.args), *named])})"
