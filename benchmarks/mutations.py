"""Small faults, planted one at a time in the Triton kernels of a file."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

_COMPARISONS = {ast.Lt: "<=", ast.LtE: "<", ast.Eq: "!=", ast.NotEq: "=="}
_OTHER_STRIDE = {"_row": "_col", "_col": "_row"}  # by the ending of a stride's name

Change = tuple[str, ast.expr, str]  # its kind, and the new text of a node


@dataclass(frozen=True)
class Mutant:
    """A file's `source` in which the expression `before` has become `after`."""

    kind: str
    line: int
    before: str
    after: str
    source: str


def mutants_of(source: str) -> Iterator[Mutant]:
    """Yield the source with each possible change made in turn. Line numbers stay the same."""
    kernels = [
        node
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef) and "triton.jit" in str(list(_decorators(node)))
    ]
    nodes = (node for kernel in kernels for line in kernel.body for node in ast.walk(line))
    for kind, node, text in (change for each in nodes for change in _changes(each)):
        if node.lineno == node.end_lineno:
            lines = source.splitlines(keepends=True)
            old = lines[node.lineno - 1]
            lines[node.lineno - 1] = f"{old[: node.col_offset]}({text}){old[node.end_col_offset :]}"
            yield Mutant(kind, node.lineno, ast.unparse(node), text, "".join(lines))


def _decorators(function: ast.FunctionDef) -> Iterator[str]:
    return map(ast.unparse, function.decorator_list)


def _changes(node: ast.AST) -> Iterator[Change]:
    """Yield the faults that can be planted at one node of a kernel's syntax tree.

    Some match by the names of variables in examples/, such as `keys` and `scale`.
    """
    text = ast.unparse
    match node:
        case ast.Call(func=ast.Attribute(attr="load" | "store" as access), args=args):
            unmasked = args[: 1 if access == "load" else 2]
            if len(args) > len(unmasked):
                yield "mask dropped", node, f"tl.{access}({', '.join(map(text, unmasked))})"
            yield "offset shifted", args[0], f"{text(args[0])} + 1"
        case ast.BinOp(op=ast.BitAnd(), left=left, right=right):
            yield from (("mask dropped", node, text(side)) for side in (left, right))
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _COMPARISONS:
            yield "comparison altered", node, f"{text(left)} {_COMPARISONS[type(op)]} {text(right)}"
            if isinstance(op, ast.Lt | ast.LtE):
                yield "bound shifted", right, f"{text(right)} - 1"
        case ast.For(iter=ast.Call(args=[start, end, step]), body=body):
            yield "bound shifted", start, "1"
            yield "bound shifted", end, f"{text(end)} - 1"
            yield "bound shifted", end, f"{text(end)} // {text(step)} * {text(step)}"
            yield "bound shifted", end, f"tl.minimum({text(end)}, 4096)"
            for line in body:
                if isinstance(line, ast.Assign) and _accumulates(line):
                    for half in ("float16", "bfloat16"):
                        narrowed = f"({text(line.value)}).to(tl.{half}).to(tl.float32)"
                        yield "accumulator narrowed", line.value, narrowed
        case ast.Name(id=name, ctx=ast.Load()) if name[-4:] in _OTHER_STRIDE:
            yield "strides swapped", node, name[:-4] + _OTHER_STRIDE[name[-4:]]
        case ast.BinOp(op=ast.Mult(), right=ast.Name(id="n" | "keys" | "queries" as size) as row):
            yield "strides swapped", row, {"n": "m", "keys": "queries", "queries": "keys"}[size]
        case ast.BinOp(op=ast.Mult(), right=ast.Name(id="scale") as factor):
            yield "constant altered", factor, "scale * 1.02"
        case ast.keyword(arg="other", value=ast.Constant() as other):
            yield "constant altered", other, "2" if other.value == 1 else "1"
        case ast.Call(func=ast.Name(id="float")):
            yield "constant altered", node, "0.0"
        case ast.Constant(value=float(value)):
            yield "constant altered", node, repr(value * 1.02 or 0.02)
        case ast.Constant(value=int(value)) if value > 1:
            yield "constant altered", node, repr(value + 1)


def _accumulates(line: ast.Assign) -> bool:
    """Return whether an assignment reads the variable that it writes."""
    read = {node.id for node in ast.walk(line.value) if isinstance(node, ast.Name)}
    return ast.unparse(line.targets[0]) in read
