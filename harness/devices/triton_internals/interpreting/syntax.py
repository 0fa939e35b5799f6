"""Python constructs that the compiler and the interpreter read differently.

The interpreter rewrites a kernel's syntax tree before it runs it. The `_visit_*` functions extend
that rewrite, mostly by turning a construct into a call of the helper above them.
"""

import ast
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from ..patching import patch
from . import hints
from .program_choice import ProgramChoice
from .scalars import scalar


def _is_block(value: Any) -> bool:
    return isinstance(value, tl.tensor) and value.type.is_block()


def _logical(is_and: bool, first: Callable[[], Any], *rest: Callable[[], Any]) -> Any:
    """Evaluate `and` or `or`, lane by lane for masks, where Python would keep only one operand.

    As in the compiler, a bool that is known only at run time does not cut the evaluation short,
    and takes the shape of a mask that follows it. A constant that decides the result ends it.
    """
    result = first()
    for operand in rest:
        if _is_block(result):
            result = result & operand() if is_and else result | operand()
        elif isinstance(result, tl.tensor) and result.dtype.is_int1():
            if _is_block(other := operand()):
                result = result & other if is_and else result | other
            elif not isinstance(other, tl.tensor) and bool(other) != is_and:
                return other
            elif bool(result) == is_and:
                result = other
        elif bool(result) == is_and:
            result = operand()
    return result


def _visit_bool_op(self: ast.NodeTransformer, node: ast.BoolOp) -> ast.AST:
    """Rewrite `a and b` or `a or b` as a call of `_logical`, with each operand in a lambda."""
    no_parameters = ast.arguments(
        posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[]
    )
    operands = [ast.Lambda(no_parameters, self.visit(value)) for value in node.values]
    is_and = ast.Constant(isinstance(node.op, ast.And))
    return _helper_call("logical", is_and, *operands)


def _negated(value: Any) -> Any:
    """Evaluate `not`, lane by lane for a mask."""
    return value.__not__() if isinstance(value, tl.tensor) and value.dtype.is_int1() else not value


def _visit_unary_op(self: ast.NodeTransformer, node: ast.UnaryOp) -> ast.AST:
    if not isinstance(node.op, ast.Not):
        return self.generic_visit(node)
    return _helper_call("negated", self.visit(node.operand))


def _min_or_max(builtin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Evaluate `min` or `max`, lane by lane for tensors, where Python would pick one of them.

    A module may have a function of its own under either name, as Triton's does.
    """
    if builtin not in (min, max) or not any(isinstance(arg, tl.tensor) for arg in args):
        return builtin(*args, **kwargs)
    lanewise = tl.minimum if builtin is min else tl.maximum
    return functools.reduce(lambda a, b: lanewise(a, b, **kwargs), args)


def _visit_call(self: ast.NodeTransformer, node: ast.Call) -> ast.AST:
    self.generic_visit(node)
    if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
        return _helper_call("min_or_max", node.func, *node.args, keywords=node.keywords)
    return node


def _loop(iterator: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Yield the values of `iterator(*args)` in a kernel's `for`, with the type of its bounds.

    Only `tl.static_range` gives constants. A `ProgramChoice`, by which the harness runs only some
    programs of a launch, may leave out steps of the loop too.
    """
    if iterator not in (range, tl.range):
        yield from iterator(*args, **kwargs)
        return
    # `args` is (end,), (start, end) or (start, end, step). The start defaults to 0, the step to 1.
    *bounds, step = (*args, None)[:2] if len(args) == 1 else (*args, None)[:3]
    step = kwargs.get("step", step) if step is None else step
    semantic = interpreter.interpreter_semantic
    operands = [
        semantic.to_tensor(operand) for operand in (0, *bounds, 1 if step is None else step)[-3:]
    ]
    dtype = functools.reduce(semantic.integer_promote_impl, (operand.dtype for operand in operands))
    if (choice := ProgramChoice.current) and (
        values := choice.loop(operands, dtype, sys._getframe(1))
    ):
        yield from values
        return
    start, end, stride = (int(operand.handle.data.item()) for operand in operands)
    if isinstance(step, tl.tensor) and stride < 0 and start >= end:
        return  # the compiler counts down only by a step that it knows to be negative
    for value in range(start, end, stride):
        yield scalar(value, dtype)


def _visit_for(self: ast.NodeTransformer, node: ast.For) -> ast.AST:
    self.generic_visit(node)
    if isinstance(call := node.iter, ast.Call):
        loop = _helper_call("loop", call.func, *call.args, keywords=call.keywords)
        node.iter = ast.copy_location(loop, call)
    return node


def _assigned(value: Any) -> Any:
    """Convert an assigned number to a tensor, as the compiler does, also inside a tuple."""
    if type(value) is tuple:
        return tuple(map(_assigned, value))
    return interpreter.interpreter_semantic.to_tensor(value, False)


def _visit_assign(self: ast.NodeTransformer, node: ast.Assign | ast.AnnAssign) -> ast.AST:
    """Pass an annotated or a tuple assignment's value through `_assigned`, unless constexpr."""
    self.generic_visit(node)
    if isinstance(node, ast.AnnAssign):
        is_converted = "constexpr" not in ast.unparse(node.annotation)
    else:  # the interpreter itself converts a single value
        is_converted = isinstance(node.targets[0], ast.Tuple)
    if is_converted and node.value:
        node.value = _helper_call("assigned", node.value)
    return node


def _value_of(constant: Any) -> Any:
    """Evaluate `x.value`. Only the compiler wraps a constant argument in a `tl.constexpr`."""
    return getattr(constant, "value", constant)


def _visit_attribute(self: ast.NodeTransformer, node: ast.Attribute) -> ast.AST:
    self.generic_visit(node)
    is_read = node.attr == "value" and isinstance(node.ctx, ast.Load)
    return _helper_call("value_of", node.value) if is_read else node


def _visit_assert(self: ast.NodeTransformer, node: ast.Assert) -> ast.AST:
    """Drop an `assert`, as the compiler does unless Triton is in debug mode."""
    return ast.copy_location(ast.Pass(), node)


def _helper_call(name: str, *args: ast.expr, keywords: Sequence[ast.keyword] = ()) -> ast.Call:
    """Return the syntax tree of a call of this module's helper `_<name>`."""
    return ast.Call(ast.Name(f"_harness_{name}", ast.Load()), list(args), list(keywords))


def install() -> None:
    """Extend the interpreter's rewrite of kernels, and patch the language once and for all."""
    # The interpreter's globals are copied into each kernel's.
    for helper in (_logical, _negated, _min_or_max, _loop, _assigned, _value_of):
        setattr(interpreter, f"_harness{helper.__name__}", helper)
    transformer = interpreter.ASTTransformer
    transformer.visit_BoolOp, transformer.visit_UnaryOp = _visit_bool_op, _visit_unary_op
    transformer.visit_Call, transformer.visit_For = _visit_call, _visit_for
    transformer.visit_Attribute, transformer.visit_Assert = _visit_attribute, _visit_assert
    transformer.visit_AnnAssign = _visit_assign
    assign: Any = patch(
        transformer, "visit_Assign", lambda self, node: assign(self, _visit_assign(self, node))
    )

    # Overflow checks double the cost of integer arithmetic, and report only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Triton swaps its interpreted functions into `tl` for every call of a `@triton.jit` function,
    # which is most of a program's cost. This process never compiles, so the swap is made once, and
    # before a library can keep a reference to one of the compiled versions.
    permanent = SimpleNamespace(restore=lambda: None)
    patch_language = patch(interpreter, "_patch_lang", lambda function: permanent, "fn")
    unpatched = {module: dict(vars(module)) for module in (tl, tl.core, tl.math)}
    patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    # The interpreter has one function for both kinds of loop, and `_loop` must tell them apart.
    tl.core.range = tl.range
    tl.static_range = tl.core.static_range = lambda *args, **kwargs: tl.range(*args, **kwargs)
    hints.install()
    # Each replacement takes its original's name, by which the compiler's process imports it.
    for module, members in unpatched.items():
        for name, member in vars(module).items():
            if member is not members.get(name) and inspect.isfunction(member):
                member.__module__, member.__name__ = module.__name__, name
    # Triton 3.6 makes an index of a one-element array, which NumPy 2.4 refuses.
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())
