"""Small edits that would undo the usual slips in a kernel."""

import ast
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...devices.triton_internals.interpreting.tape import Line, compiled, source_of

_COMPARISONS = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
_IDENTITIES = ("0", "-float('inf')", "float('inf')", "1")
# The less an edit invents, the more its success says.
_REMOVES, _FLIPS, _REPLACES, _SWAPS = range(4)


@dataclass(frozen=True)
class Edit:
    function: Callable[..., Any]
    place: int  # among the function's nodes
    new: ast.expr
    rank: int
    at: Line
    old_text: str

    def __str__(self) -> str:
        return f"with `{ast.unparse(self.new)[:60]}` for `{self.old_text[:60]}`, the case passes"

    def applied(self) -> Callable[..., Any]:
        tree = source_of(self.function)
        old, new = list(ast.walk(tree))[self.place], copy.deepcopy(self.new)
        for node in ast.walk(new):
            ast.copy_location(node, old)

        class Swap(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> Any:
                return new if node is old else self.generic_visit(node)

        return compiled(self.function, Swap().visit(tree))


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _is_number(node: ast.AST) -> bool:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    return names <= {"float"} and isinstance(node, ast.Constant | ast.UnaryOp | ast.Call)


def _changes(
    node: ast.AST, integers: list[str], unused: set[str]
) -> Iterator[tuple[int, ast.expr, ast.expr]]:
    """Each with its rank, the node to go and the one to come."""
    match node:
        case (
            ast.BinOp(op=ast.Mult(), left=ast.BinOp(op=ast.FloorDiv(), left=whole))
            | ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult(), left=whole, right=ast.Constant())
        ):
            yield _REMOVES, node, whole
        case ast.Call(
            func=ast.Attribute(attr="minimum") | ast.Name(id="min"), args=[whole, ast.Constant()]
        ):
            yield _REMOVES, node, whole
        case ast.Call(
            func=ast.Attribute(attr="to", value=wide),
            args=[ast.Attribute(attr="float16" | "bfloat16" | "float32")],
        ):
            yield _REMOVES if node.args[0].attr != "float32" else _SWAPS, node, wide  # type: ignore[attr-defined]
        case ast.Call(
            func=ast.Name(id="range") | ast.Attribute(attr="range"),
            args=[ast.Constant(value=start) as first, _, *_],
        ) if start:
            yield _REMOVES, first, _parsed("0")
        case ast.Compare(ops=[op]) if type(op) in _COMPARISONS:
            yield _FLIPS, node, ast.Compare(node.left, [_COMPARISONS[type(op)]()], node.comparators)
        case ast.Call(
            func=ast.Attribute(attr="load" | "where" | "full" as name), args=args, keywords=named
        ):
            fills = [
                *args[1 if name != "load" else 2 :],
                *(each.value for each in named if each.arg == "other"),
            ]
            for fill in filter(_is_number, fills):
                yield from (
                    (_REPLACES, fill, _parsed(x)) for x in _IDENTITIES if x != ast.unparse(fill)
                )
        case ast.Constant(value=float(value)) if value != round(value):
            yield _REPLACES, node, _parsed(repr(float(round(value))))
        case ast.Constant(value=int(value)) if value > 2:
            yield from ((_SWAPS, node, _parsed(repr(value + step))) for step in (-1, 1))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for factor in (
            x for x in (node.left, node.right) if isinstance(x, ast.Name) and x.id in integers
        ):
            others = (name for name in integers if name != factor.id)
            yield from (
                (_FLIPS if name in unused else _SWAPS, factor, _parsed(name)) for name in others
            )


def edits_of(function: Callable[..., Any], integers: list[str]) -> Iterator[Edit]:
    """`integers` names the kernel's arguments that may be sizes or strides."""
    nodes = list(ast.walk(source_of(function)))
    places = {id(node): place for place, node in enumerate(nodes)}
    unused = set(integers) - {node.id for node in nodes if isinstance(node, ast.Name)}
    for rank, old, new in (change for node in nodes for change in _changes(node, integers, unused)):
        at = Line(function.__code__.co_filename, old.lineno, function.__name__)
        yield Edit(function, places[id(old)], new, rank, at, ast.unparse(old))
