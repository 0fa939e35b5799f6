"""Python constructs that the compiler and the interpreter read differently, and its overheads."""

import ast
import dataclasses
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


def _is_block(value: Any) -> bool:
    return isinstance(value, tl.tensor) and value.type.is_block()


def _logical(conjunction: bool, first: Callable[[], Any], *rest: Callable[[], Any]) -> Any:
    """`and` and `or`: lane by lane between masks, where Python would keep only one of them."""
    result = first()
    for operand in rest:
        if _is_block(result):
            result = result & operand() if conjunction else result | operand()
        elif bool(result) == conjunction:
            result = operand()
    return result


def _visit_bool_op(self: ast.NodeTransformer, node: ast.BoolOp) -> ast.AST:
    none = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
    operands = [ast.Lambda(none, self.visit(value)) for value in node.values]
    conjunction = ast.Constant(isinstance(node.op, ast.And))
    return ast.Call(ast.Name("_harness_logical", ast.Load()), [conjunction, *operands], [])


def install() -> None:
    interpreter._harness_logical = _logical  # its globals are copied into each kernel's
    assign = interpreter.ASTTransformer.visit_Assign
    interpreter.ASTTransformer.visit_BoolOp = _visit_bool_op
    interpreter.ASTTransformer.visit_Assign = lambda self, node: assign(
        self, self.generic_visit(node)
    )

    # Overflow checks double the cost of integer arithmetic, and report only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # The language is patched anew for every call of a helper, which is most of a program's cost.
    # A worker never compiles, so once for each of the two ways to import it is enough.
    patch, done = interpreter._patch_lang, set()

    class Permanent:
        def restore(self) -> None:
            pass

    def patch_once(function: Any) -> Permanent:
        if function not in done:
            done.add(function)
            modules = {id(m) for m in function.__globals__.values() if m is tl or m is tl.core}
            if not modules <= done:
                done.update(modules)
                patch(function)
                # Triton 3.6 makes an index of a one-element array, which NumPy 2.4 refuses.
                tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return Permanent()

    interpreter._patch_lang = patch_once
