"""A kernel's source as a tree of statements, each of which can be run, or replaced, by itself.

A helper is a `@triton.jit` function that a kernel calls.
"""

import ast
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from .kernel_trace import Line, syntax_tree_of
from .running_launch import RunningLaunch

VALUE = "_harness_value"  # holds a condition's truth, a loop's values, or what is returned


class Code(NamedTuple):
    """The compiled text of one statement, with the variables that it reads and assigns."""

    compiled: CodeType
    reads: tuple[str, ...]
    writes: tuple[str, ...]


def names_in(node: ast.AST, context: type[ast.expr_context] = ast.Load) -> list[str]:
    """Return the names that a node reads, or with `ast.Store` those that it assigns."""
    names = []
    for child in ast.walk(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, context):
            names.append(child.id)
        elif isinstance(child, ast.AugAssign) and context is ast.Load:
            names += names_in(child.target, ast.Store)
    return names


class Statement:
    """One statement of a kernel or a helper. Of an `if` or a loop, it is only the first line.

    For example, a loop has the `text` "for i in range(n):\\n    pass", and the rest in `body`.
    """

    def __init__(
        self, node: ast.stmt, function: Callable[..., Any], parent: "Statement | None"
    ) -> None:
        self.node, self.function, self.parent = copy.copy(node), function, parent
        self.line = Line(function.__code__.co_filename, node.lineno, function.__name__)
        self.body: list[Statement] = []
        self.orelse: list[Statement] = []
        if isinstance(node, ast.If | ast.For | ast.While):
            self.body = [Statement(child, function, self) for child in node.body]
            self.orelse = [Statement(child, function, self) for child in node.orelse]
            vars(self.node).update(body=[ast.Pass()], orelse=[])
        self.text = ast.unparse(self.node)
        self.reads, self.assigns = set(names_in(self.node)), set(names_in(self.node, ast.Store))

    @property
    def loop(self) -> "Statement | None":
        """Return the innermost loop around the statement, if there is one."""
        is_in_branch = self.parent and isinstance(self.parent.node, ast.If)
        return self.parent.loop if self.parent and is_in_branch else self.parent

    @functools.cached_property
    def code(self) -> Code:
        return self.compile(self.text)

    def compile(self, text: str) -> Code:
        """Return `text` as the interpreter would run it in this statement's place.

        If it ends in an `if`, a loop or a `return`, the code only assigns `VALUE`: the condition's
        truth, the loop's iterable, or the returned value in a tuple.
        """
        from triton.runtime.interpreter import ASTTransformer

        tree = ast.parse(text)
        reads, writes = names_in(tree), names_in(tree, ast.Store)
        tree = ASTTransformer().visit(tree)
        value: ast.expr | None = None
        match tree.body[-1]:
            case ast.If(test=test) | ast.While(test=test):
                value = ast.IfExp(test, ast.Constant(True), ast.Constant(False))
            case ast.For(iter=values):
                value, writes = values, []
            case ast.Return(value=returned):
                value = ast.Tuple([returned or ast.Constant(None)], ast.Load())
        if value:
            tree.body[-1] = ast.Assign([ast.Name(VALUE, ast.Store())], value)
            writes.append(VALUE)
        compiled = compile(ast.fix_missing_locations(tree), self.line.file, "exec")
        compiled = compiled.replace(co_name=self.line.function, co_firstlineno=self.line.line)
        return Code(compiled, tuple(dict.fromkeys(reads)), tuple(dict.fromkeys(writes)))


class ValueType(NamedTuple):
    """What an expression gives: "float", "int", "bool", "pointer" or "other", and its shape."""

    category: str
    shape: tuple[int, ...] = ()


def type_of(value: Any) -> ValueType:
    """Return the category and shape of a value in an interpreted Triton kernel."""
    if type(value).__name__ == "constexpr":
        value = value.value
    if type(value) in (float, int, bool):
        return ValueType(type(value).__name__)
    if not hasattr(value, "handle") or not hasattr(value, "dtype"):
        return ValueType("other")
    dtype = value.dtype
    tests = {"pointer": dtype.is_ptr, "bool": dtype.is_bool, "int": dtype.is_int}
    category = next((category for category, test in tests.items() if test()), "float")
    return ValueType(category, tuple(map(int, value.shape)))


def type_at(statement: Statement, expression: str, variables: dict[str, Any]) -> ValueType:
    """Evaluate an expression with a statement's `variables`, and return the type of its value.

    Its loads and stores touch no real memory. The category is "other" if the expression raises.
    """
    # With one empty storage, every address is stray. Once `stray_stores` is a number, a stray store
    # is counted and skipped, and does not raise.
    scope, launch = statement.function.__globals__ | variables, RunningLaunch(storages=[(0, 0)])
    launch.stray_stores = 0
    try:
        with launch:
            exec(statement.compile(f"return {expression}").compiled, scope)
    except Exception:
        return ValueType("other")
    return type_of(scope[VALUE][0])


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Yield the statements and all those inside them, in the order of the source."""
    for statement in statements:
        yield statement
        yield from walk([*statement.body, *statement.orelse])


class Source:
    """The statements of a kernel or a helper.

    The interpreter must have run the function before, which puts the names that its rewritten code
    needs among the function's globals.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, definition = function, syntax_tree_of(function)
        self.body = [Statement(node, function, None) for node in definition.body]
        # A function with the same signature, which only hands its arguments on.
        definition.body = ast.parse("return _harness_run(locals())").body
        self._stub = compile(ast.Module([definition], []), "<stub>", "exec", dont_inherit=True)

    def calling(self, run: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
        """Return a stand-in for the function, which passes its arguments by name to `run`."""
        scope = {**self.function.__globals__, "_harness_run": run, "__name__": __name__}
        exec(self._stub, scope)
        return scope[self.function.__name__]
