"""The variables that an edit may bring into a statement, each with what that costs.

A cost is a penalty with no unit: cheaper edits are tried first. A value's `kind` is "float", "int",
"bool", "pointer" or "other". A variable's `disuse` runs from 0, if the kernel uses it, to 1, if
nothing does.
"""

import difflib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from ...devices.triton_internals.interpreting.statements import ValueType, type_of
from .variables import Variables

Shape = tuple[int, ...]
FUNCTIONS = ("exp", "exp2", "log", "sqrt", "rsqrt", "sigmoid", "abs")
_OPERATORS = {"float": "* + - /", "int": "+ * - // %", "pointer": "+ -", "bool": "&"}


@functools.lru_cache(4096)
def likeness(one: str, other: str) -> float:
    """Return how alike two names are, from 0 to 1."""
    return difflib.SequenceMatcher(None, one, other).ratio()


def _fitted(name: str, shape: Shape, to: Shape) -> list[str]:
    """Return the ways to write a variable of `shape` so that it broadcasts to the shape `to`."""
    if len(shape) == 1 and len(to) == 2:
        forms = zip((f"{name}[:, None]", f"{name}[None, :]"), to, strict=True)
        return [form for form, size in forms if size in (1, shape[0])]
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return [name] if len(shape) <= len(to) and all(a in (1, b) for a, b in pairs) else []


class Operands:
    """The variables in a `scope`. Those that the function does not use cost less."""

    def __init__(self, scope: dict[str, Any], variables: Variables) -> None:
        self.types = {name: type_of(value) for name, value in scope.items() if name != "_"}
        self._disuse = {name: variables.disuse(name) for name in self.types}
        self.unused_floats = {
            x for x, y in self.types.items() if y.kind == "float" and self._disuse[x]
        }
        self.operations = functools.cache(lambda value_type: list(self._operations(value_type)))

    def of_kind(self, kind: str, shape: Shape) -> Iterator[tuple[float, str]]:
        """Yield the cost and the text of each variable of one kind that broadcasts to `shape`."""
        for name, other in self.types.items():
            if other.kind == kind and (other.shape or kind != "bool"):
                is_tile = kind == "float" or (kind == "int" and other.shape)
                discount = self._disuse[name] * (2.5 if is_tile else 1.25)
                # An unused tile is offered for a scalar too, which may be a scalar only because
                # that tile was left out of it.
                forms = _fitted(name, other.shape, shape) or (
                    [name] if discount and not shape else []
                )
                yield from ((-discount, form) for form in forms)

    def _operations(self, value_type: ValueType) -> Iterator[tuple[float, str, str]]:
        """Yield each operator and operand that could be applied to a value, with its cost."""
        kind, shape = value_type
        for cost, other in self.of_kind("int" if kind == "pointer" else kind, shape):
            for rank, symbol in enumerate(_OPERATORS.get(kind, "").split()):
                yield (3 if kind == "bool" else 4) + cost + rank / 4, symbol, other
            if kind == "float" and cost < 0:
                for symbol, function in itertools.product("*+", FUNCTIONS):
                    yield 5.25 + cost, symbol, f"tl.{function}({other})"
        if kind == "float":
            yield from ((5.5 + cost, "/", other) for cost, other in self.of_kind("int", ()))
        elif kind in ("int", "pointer"):
            for (a, one), (b, other) in itertools.combinations(self.of_kind("int", ()), 2):
                if min(a, b) <= -1:
                    yield 5.5 + a + b, "+", f"{one} * {other}"
