"""Python constructs that the compiler and the interpreter read differently, and its overheads."""

import ast
import dataclasses
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from ..patching import patch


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


def _negated(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) and value.dtype.is_int1() else not value


def _visit_unary_op(self: ast.NodeTransformer, node: ast.UnaryOp) -> ast.AST:
    if not isinstance(node.op, ast.Not):
        return self.generic_visit(node)
    return ast.Call(ast.Name("_harness_negated", ast.Load()), [self.visit(node.operand)], [])


def install() -> None:
    # The interpreter's globals are copied into each kernel's.
    interpreter._harness_logical, interpreter._harness_negated = _logical, _negated
    transformer = interpreter.ASTTransformer
    transformer.visit_BoolOp, transformer.visit_UnaryOp = _visit_bool_op, _visit_unary_op
    tl.dtype.value = property(lambda self: self)  # the compiler hands a helper a constexpr of it
    assign: Any = patch(
        transformer, "visit_Assign", lambda self, n: assign(self, self.generic_visit(n))
    )

    # Overflow checks double the cost of integer arithmetic, and report only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # The language is patched anew for every call of a helper, which is most of a program's cost.
    # A worker never compiles, so it is done once, before a library can keep a function of it.
    permanent = SimpleNamespace(restore=lambda: None)
    patch_language = patch(interpreter, "_patch_lang", lambda function: permanent, "fn")
    plain = {module: dict(vars(module)) for module in (tl, tl.core, tl.math)}
    patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    for module, members in plain.items():
        for name, member in vars(module).items():
            if member is not members.get(name) and inspect.isfunction(member):
                member.__module__, member.__name__ = module.__name__, name
    # Triton 3.6 makes an index of a one-element array, which NumPy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
