"""Small edits that would undo the usual mistakes in a kernel, such as `<=` in node_index of `<`."""

import ast
import copy
import enum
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


class EditRank(enum.IntEnum):
    """The order in which edits are tried. The less one invents, the more its success means."""

    REMOVES = 0  # drops a term, a clamp or a cast
    FLIPS = 1  # flips a comparison, or uses an argument that was unused
    REPLACES = 2  # changes a fill value, or rounds a constant
    SWAPS = 3  # uses another size or stride, or a neighbouring integer


@dataclass(frozen=True)
class Edit:
    """The replacement of one expression in a kernel or a helper."""

    function: Callable[..., Any]
    node_index: int  # of the old expression, in the order of `ast.walk`
    new: ast.expr
    rank: EditRank
    line: Line
    old_text: str

    def __str__(self) -> str:
        return f"with `{ast.unparse(self.new)[:60]}` for `{self.old_text[:60]}`, the case passes"

    def applied(self) -> Callable[..., Any]:
        """Return the edited function, ready for the interpreter."""
        tree = source_of(self.function)
        old, new = list(ast.walk(tree))[self.node_index], copy.deepcopy(self.new)
        for node in ast.walk(new):
            ast.copy_location(node, old)

        class Swap(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> Any:
                return new if node is old else self.generic_visit(node)

        return compiled(self.function, Swap().visit(tree))


def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _is_number(node: ast.AST) -> bool:
    """Return whether an expression is a literal number, such as `-1` or `float("inf")`."""
    names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
    return names <= {"float"} and isinstance(node, ast.Constant | ast.UnaryOp | ast.Call)


def _changes(
    node: ast.AST, integers: list[str], unused: set[str]
) -> Iterator[tuple[EditRank, ast.expr, ast.expr]]:
    """Yield each edit of one node, as its rank, the old expression and the new one."""
    match node:
        case (
            ast.BinOp(op=ast.Mult(), left=ast.BinOp(op=ast.FloorDiv(), left=kept))
            | ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult(), left=kept, right=ast.Constant())
        ):
            yield EditRank.REMOVES, node, kept
        case ast.Call(
            func=ast.Attribute(attr="minimum") | ast.Name(id="min"), args=[kept, ast.Constant()]
        ):
            yield EditRank.REMOVES, node, kept
        case ast.Call(
            func=ast.Attribute(attr="to", value=uncast),
            args=[ast.Attribute(attr="float16" | "bfloat16" | "float32" as dtype)],
        ):
            yield EditRank.SWAPS if dtype == "float32" else EditRank.REMOVES, node, uncast
        case ast.Call(
            func=ast.Name(id="range") | ast.Attribute(attr="range"),
            args=[ast.Constant(value=start) as first, _, *_],
        ) if start:
            yield EditRank.REMOVES, first, _parsed("0")
        case ast.Compare(ops=[op]) if type(op) in _COMPARISONS:
            yield (
                EditRank.FLIPS,
                node,
                ast.Compare(node.left, [_COMPARISONS[type(op)]()], node.comparators),
            )
        case ast.Call(
            func=ast.Attribute(attr="load" | "where" | "full" as callee),
            args=args,
            keywords=keywords,
        ):
            fills = [
                *args[1 if callee != "load" else 2 :],
                *(keyword.value for keyword in keywords if keyword.arg == "other"),
            ]
            for fill in filter(_is_number, fills):
                yield from (
                    (EditRank.REPLACES, fill, _parsed(x))
                    for x in _IDENTITIES
                    if x != ast.unparse(fill)
                )
        case ast.Constant(value=float(value)) if value != round(value):
            yield EditRank.REPLACES, node, _parsed(repr(float(round(value))))
        case ast.Constant(value=int(value)) if value > 2:
            yield from ((EditRank.SWAPS, node, _parsed(repr(value + step))) for step in (-1, 1))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for factor in (node.left, node.right):
            if isinstance(factor, ast.Name) and factor.id in integers:
                for name in (name for name in integers if name != factor.id):
                    yield (
                        EditRank.FLIPS if name in unused else EditRank.SWAPS,
                        factor,
                        _parsed(name),
                    )


def edits_of(function: Callable[..., Any], integers: list[str]) -> Iterator[Edit]:
    """Yield the candidate edits of a function. `integers` names its sizes and strides."""
    nodes = list(ast.walk(source_of(function)))
    node_indices = {id(node): node_index for node_index, node in enumerate(nodes)}
    unused = set(integers) - {node.id for node in nodes if isinstance(node, ast.Name)}
    for rank, old, new in (change for node in nodes for change in _changes(node, integers, unused)):
        line = Line(function.__code__.co_filename, old.lineno, function.__name__)
        yield Edit(function, node_indices[id(old)], new, rank, line, ast.unparse(old))
