"""Faults of logic and of indexing, planted one at a time in any library's kernel."""

import ast
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

KINDS = (
    "dropped statement",
    "early return",
    "swapped variable",
    "wrong formula",
    "wrong index",
    "wrong mask",
)
_ARITHMETIC = {ast.Add: "-", ast.Sub: "+", ast.Mult: "/", ast.Div: "*"}
_INDEXING = {ast.Add: "-", ast.Sub: "+", ast.Mult: "+", ast.FloorDiv: "%", ast.Mod: "//"}
_COMPARISONS = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">", ast.Eq: "!="}
_FUNCTIONS = {"exp": "tl.exp2", "exp2": "tl.exp", "log": "tl.log2", "rsqrt": "tl.sqrt"}
_FUNCTIONS |= {"sum": "tl.max", "max": "tl.min", "maximum": "tl.minimum", "sqrt": "tl.rsqrt"}
_UNARY = ("exp", "exp2", "log", "sqrt", "rsqrt", "sigmoid", "tanh", "trans", "abs")

Change = tuple[str, ast.AST, str]  # its kind, and the new text of a node


@dataclass(frozen=True)
class Mutation:
    """The replacement of a span of a file. Earlier lines keep their numbers."""

    kind: str
    span: tuple[int, int, int, int]  # the first line and column, and the last
    before: str
    after: str
    lines: tuple[int, ...]  # a finding is right if it names one of these

    def applied(self, source: str) -> str:
        first, start, last, end = self.span
        lines = source.encode().splitlines(keepends=True)
        new = lines[first - 1][:start] + self.after.encode() + lines[last - 1][end:]
        blank = [b"\n"] * (last - first - self.after.count("\n"))
        return b"".join([*lines[: first - 1], new, *blank, *lines[last:]]).decode()


def _header(statement: ast.stmt) -> ast.stmt | ast.expr:
    """Return the condition of an `if` or `while`, the range of a `for`, or else the statement."""
    return getattr(statement, "test", None) or getattr(statement, "iter", None) or statement


def _header_lines(statement: ast.stmt) -> range:
    """Return the lines of a statement, without those of the block that it opens."""
    return range(statement.lineno, (_header(statement).end_lineno or 0) + 1)


def _last_inside(statement: ast.stmt) -> ast.stmt:
    block = getattr(statement, "orelse", None) or getattr(statement, "body", None)
    return _last_inside(block[-1]) if block else statement


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for child in ast.walk(node):
        for field in ("body", "orelse"):
            if isinstance(block := getattr(child, field, None), list):
                yield block


def _expression_changes(node: ast.AST, is_float: bool) -> Iterator[Change]:
    """Yield the faults that can be planted at one node, which computes on floats if `is_float`."""
    text = ast.unparse
    kind, operators = ("wrong formula", _ARITHMETIC) if is_float else ("wrong index", _INDEXING)
    match node:
        case ast.BinOp(op=ast.BitAnd(), left=left, right=right):
            yield from (("wrong mask", node, text(side)) for side in (left, right))
        case ast.BinOp(op=op, left=left, right=right) if type(op) in operators:
            yield kind, node, f"({text(left)}) {operators[type(op)]} ({text(right)})"
            yield kind, node, text(left)
            if isinstance(op, ast.Sub | ast.Div):
                yield kind, node, text(ast.BinOp(right, op, left))
            elif isinstance(op, ast.Mult):
                yield kind, node, text(right)
            if not is_float and isinstance(op, ast.Add):
                yield kind, node, f"{text(node)} + 1"
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            yield kind, node, text(operand)
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _COMPARISONS:
            yield "wrong mask", node, f"{text(left)} {_COMPARISONS[type(op)]} {text(right)}"
            yield "wrong mask", right, f"{text(right)} - 1"
        case ast.Constant(value=float(value)):
            yield "wrong formula", node, repr(value * 1.1 or 1.0)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args):
            if name in _FUNCTIONS and args:
                yield "wrong formula", node.func, _FUNCTIONS[name]
            if name in _UNARY and args:
                yield "wrong formula", node, text(args[0])
            if name == "where":
                yield "wrong mask", node, text(args[1])
            if name in ("load", "store") and "mask" in text(node):
                needed = args[: 1 if name == "load" else 2]
                yield "wrong mask", node, f"tl.{name}({', '.join(map(text, needed))})"


def _changes(
    statement: ast.stmt, types: dict[str, str], earlier: Sequence[str], rng: random.Random
) -> Iterator[Change]:
    """Yield the faults inside one statement.

    `earlier` are the variables that it can read, and `types` has each one's dtype and shape.
    """

    def is_float(node: ast.AST) -> bool:
        names = (child.id for child in ast.walk(node) if isinstance(child, ast.Name))
        return any(re.match("fp|bf", types.get(name, "")) for name in names)

    for node in ast.walk(_header(statement)):
        yield from _expression_changes(node, is_float(node))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in types:
            alike = [x for x in earlier if x != node.id and types.get(x) == types[node.id]]
            if alike:
                yield "swapped variable", node, rng.choice(alike)
    if isinstance(statement, ast.AugAssign):
        kind = "wrong formula" if is_float(statement) else "wrong index"
        yield kind, statement, f"{ast.unparse(statement.target)} = {ast.unparse(statement.value)}"


def mutations_of(
    kernel: ast.FunctionDef, lines_run: set[int], types: dict[str, str], rng: random.Random
) -> Iterator[Mutation]:
    """Yield the faults that can be planted in those statements of a kernel that run.

    Parameters:
        kernel: Its syntax tree, with the file's line numbers.
        lines_run: The lines on which something is computed.
        types: The dtype and shape of each variable, as in "fp32[16, 64]".
        rng: Chooses among the variables that could take another's place.
    """
    parameters = [argument.arg for argument in kernel.args.args]
    targets = [n for n in ast.walk(kernel) if isinstance(getattr(n, "ctx", None), ast.Store)]
    for block in _blocks(kernel):
        for index, statement in enumerate(block):
            if lines_run.isdisjoint(lines := _header_lines(statement)):
                continue
            assigned = [n.id for n in targets if isinstance(n, ast.Name) and n.lineno < lines[0]]
            earlier = list(dict.fromkeys(parameters + assigned))
            for kind, node, text in _changes(statement, types, earlier, rng):
                is_bare = isinstance(node, ast.stmt | ast.Name | ast.Attribute | ast.Constant)
                after = text if is_bare and " - " not in text else f"({text})"
                after = text if isinstance(node, ast.stmt) else after
                yield Mutation(kind, _span(node), ast.unparse(node), after, tuple(lines))
            is_store = isinstance(statement, ast.Expr)
            is_update = isinstance(statement, ast.AugAssign) or (
                isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in earlier
            )
            if (is_store or is_update) and len(block) > 1:
                # The fault has no line of its own, so the statements on both sides stand for it.
                before = map(_last_inside, block[max(index - 1, 0) : index])
                beside = [*before, *block[index + 1 : index + 2]]
                gap = tuple(line for other in beside for line in _header_lines(other))
                yield Mutation(
                    "dropped statement", _span(statement), ast.unparse(statement), "", gap
                )
            integers = [
                name for name in assigned if re.fullmatch(r"u?int\d\d", types.get(name, ""))
            ]
            if integers and block is kernel.body and index:
                condition = f"{rng.choice(integers)} {rng.choice(['== 0', '> 0', '>= 2'])}"
                start = (statement.lineno, statement.col_offset)
                indent = " " * statement.col_offset
                after = f"if {condition}:\n{indent}    return\n{indent}"
                yield Mutation(
                    "early return", (*start, *start), "", after, (start[0], start[0] + 1)
                )


def _span(node: ast.AST) -> tuple[int, int, int, int]:
    fields = ("lineno", "col_offset", "end_lineno", "end_col_offset")
    first, start, last, end = (getattr(node, field) for field in fields)
    return first, start, last, end
