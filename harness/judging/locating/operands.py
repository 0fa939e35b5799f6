"""The variables that an edit may bring into a statement, each with what that costs.

An edit is a trial change to a kernel, in the search for its faulty line. A cost is a penalty with
no unit: cheaper edits are tried first. A value's `category` is "float", "int", "bool", "pointer" or
"other". A variable's `unused_score` runs from 0, if the kernel uses it, to 1, if nothing does.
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
def name_similarity(one: str, other: str) -> float:
    """Return how alike two names are, from 0 to 1."""
    return difflib.SequenceMatcher(None, one, other).ratio()


def _broadcast_expressions(name: str, shape: Shape, to: Shape) -> list[str]:
    """Return the ways to write a variable of `shape` so that it broadcasts to the shape `to`."""
    if len(shape) == 1 and len(to) == 2:
        expressions = zip((f"{name}[:, None]", f"{name}[None, :]"), to, strict=True)
        return [expression for expression, size in expressions if size in (1, shape[0])]
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return [name] if len(shape) <= len(to) and all(a in (1, b) for a, b in pairs) else []


class Operands:
    """The variables in a `scope`. Those that the function does not use cost less."""

    def __init__(self, scope: dict[str, Any], variables: Variables) -> None:
        self.types = {name: type_of(value) for name, value in scope.items() if name != "_"}
        self._unused_scores = {name: variables.unused_score(name) for name in self.types}
        self.unused_floats = {
            x for x, y in self.types.items() if y.category == "float" and self._unused_scores[x]
        }
        self.operations = functools.cache(lambda value_type: list(self._operations(value_type)))

    def of_category(self, category: str, shape: Shape) -> Iterator[tuple[float, str]]:
        """Yield the cost and text of each variable of a category that broadcasts to `shape`."""
        for name, other in self.types.items():
            if other.category == category and (other.shape or category != "bool"):
                is_tile = category == "float" or (category == "int" and other.shape)
                discount = self._unused_scores[name] * (2.5 if is_tile else 1.25)
                # An unused tile is offered for a scalar too, which may be a scalar only because
                # that tile was left out of it.
                expressions = _broadcast_expressions(name, other.shape, shape)
                if not expressions and discount and not shape:
                    expressions = [name]
                yield from ((-discount, expression) for expression in expressions)

    def _operations(self, value_type: ValueType) -> Iterator[tuple[float, str, str]]:
        """Yield each operator and operand that could be applied to a value, with its cost."""
        category, shape = value_type
        for cost, other in self.of_category("int" if category == "pointer" else category, shape):
            for rank, symbol in enumerate(_OPERATORS.get(category, "").split()):
                yield (3 if category == "bool" else 4) + cost + rank / 4, symbol, other
            if category == "float" and cost < 0:
                for symbol, function in itertools.product("*+", FUNCTIONS):
                    yield 5.25 + cost, symbol, f"tl.{function}({other})"
        if category == "float":
            yield from ((5.5 + cost, "/", other) for cost, other in self.of_category("int", ()))
        elif category in ("int", "pointer"):
            for (a, one), (b, other) in itertools.combinations(self.of_category("int", ()), 2):
                if min(a, b) <= -1:
                    yield 5.5 + a + b, "+", f"{one} * {other}"
