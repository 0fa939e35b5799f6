"""One statement of a kernel, with the means to change a part of it.

A change is made either to show which results depend on the statement, as here, or in the hope of a
fix, as in `candidate_edits.py`. A value's `category` is "float", "int", "bool", "pointer" or
"other".
"""

import ast
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...devices.triton_internals.interpreting.kernel_trace import Line
from ...devices.triton_internals.interpreting.statements import (
    Statement,
    ValueType,
    names_in,
    type_at,
    type_of,
)
from .operands import Operands
from .variables import Variables


class Edit(NamedTuple):
    """A change to one statement. `text` is the whole new statement, or the one that is added."""

    cost: float  # the higher it is, the less plausible the edit, and the later it is tried
    statement: Statement
    text: str
    line: Line
    old: str  # the text that is replaced, or "" if a statement is added after it
    new: str  # what takes its place, or "" if the statement is removed
    updated: str = ""  # the variable that an added statement updates

    def __str__(self) -> str:
        if not self.new:
            return "without this statement"
        new = ast.unparse(ast.parse(self.new))[:80]
        if self.old:
            return f"with `{new}` for `{self.old[:80]}`"
        return f"with `{new}` after {'this block' if self.statement.body else 'it'}"


def parenthesized(node: ast.AST) -> str:
    """Return an expression's text in parentheses, so that any operator can be applied to it."""
    return f"({ast.unparse(node)})"


def is_literal(node: ast.AST) -> bool:
    """Return whether an expression is a literal number, such as `-1` or `float("inf")`."""
    is_call_or_constant = isinstance(node, ast.Constant | ast.UnaryOp | ast.Call)
    return is_call_or_constant and set(names_in(node)) <= {"float"}


class StatementEditor:
    """Parses one statement, finds the types of its expressions, and replaces them one at a time.

    Parameters:
        statement: A statement that ran.
        scope: The values of its function's variables, just before it first ran.
        variables: How its function uses those variables.
    """

    def __init__(self, statement: Statement, scope: dict[str, Any], variables: Variables) -> None:
        self._statement, self._scope, self._variables = statement, scope, variables
        self._operands = Operands(scope, variables)
        self._types = self._operands.types
        self._node = ast.parse(statement.text).body[0]
        pairs = zip(ast.walk(self._node), ast.walk(statement.node), strict=False)
        self._lines = {node: getattr(original, "lineno", 0) for node, original in pairs}
        self._parents = {x: node for node in self._lines for x in ast.iter_child_nodes(node)}
        self._type = functools.cache(self._find_type)
        # The expression whose value the statement assigns, stores, returns or tests.
        self._value = getattr(self._node, "value", None) or getattr(self._node, "test", None)
        if isinstance(self._node, ast.Expr):
            arguments = getattr(self._value, "args", [])
            self._value = arguments[1] if len(arguments) > 1 else None

    @property
    def assigned_text(self) -> str:
        """Return the expression whose value the statement gives to a variable, or ""."""
        return (
            ast.unparse(self._value) if self._value and isinstance(self._node, ast.Assign) else ""
        )

    def _find_type(self, node: ast.AST) -> ValueType:
        """Return the type of an expression in the statement, evaluating it if that is needed."""
        if isinstance(node, ast.Name):
            return self._types.get(node.id) or type_of(
                self._statement.function.__globals__.get(node.id)
            )
        if isinstance(node, ast.Constant):
            return type_of(node.value)
        if not isinstance(node, ast.expr):
            return ValueType("other")
        return type_at(self._statement, ast.unparse(node), self._scope)

    def _edit(self, cost: float, node: Any, new: str) -> Edit:
        """Return the edit that puts `new` in the place of one expression.

        The edit costs more if it removes the only use of a variable.
        """
        text = self._statement.text.encode()
        before, after = text[: node.col_offset].decode(), text[node.end_col_offset :].decode()
        old = text[node.col_offset : node.end_col_offset].decode()
        lost = set(re.findall(r"\w+", old)) - set(re.findall(r"\w+", new))
        cost += 1.5 * any(
            name in self._types and self._variables.has_one_use(name) for name in lost
        )
        line = self._statement.line._replace(line=self._lines[node] or self._statement.line.line)
        return Edit(cost, self._statement, f"{before}({new}){after}", line, old, new)

    def _replace_statement(self, cost: float, text: str, old: str, new: str) -> Edit:
        """Return the edit that replaces the whole statement by `text`."""
        return Edit(cost, self._statement, text, self._statement.line, old, new)

    def _expressions(self) -> Iterator[tuple[Any, ValueType]]:
        """Yield each expression that the statement's first line evaluates, with its type."""
        for node in self._lines:
            is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
            is_callee = getattr(self._parents.get(node), "func", None) is node
            if isinstance(node, ast.expr) and is_read and not is_callee and node.end_lineno == 1:
                yield node, self._type(node)

    def is_constant_if(self) -> bool:
        """Return whether the statement is an `if` that tests only constants of the launch."""
        # In the interpreter, a run-time value has a `handle`, and a `tl.constexpr` has none.
        values = (self._scope.get(name) for name in self._statement.reads)
        return isinstance(self._node, ast.If) and not any(hasattr(x, "handle") for x in values)

    def perturbation(self) -> Edit | None:
        """Return an edit that perturbs the statement's value, or None if it has no such value.

        A number or pointer is changed a little, a condition is inverted, and a loop is skipped.
        """
        if isinstance(self._node, ast.For):
            return self._edit(0, self._node.iter, "()")
        if not self._value:
            return None
        templates = {
            "float": "{} * 1.25 + 0.125",
            "int": "{} + 1",
            "pointer": "{} + 1",
            "bool": "{} == 0",
        }
        is_test = isinstance(self._node, ast.If)
        category = "bool" if is_test else self._type(self._value).category
        if category not in templates:
            return None
        return self._edit(0, self._value, templates[category].format(parenthesized(self._value)))

    def scalings(self) -> Iterator[Edit]:
        """Yield the edits that make one float in the statement a little larger.

        The float is the statement's whole value, a term of a sum or a difference, or a literal.
        """
        for node, (category, _) in self._expressions():
            parent = self._parents[node]
            is_term = isinstance(getattr(parent, "op", None), ast.Add | ast.Sub)
            if category == "float" and (node is self._value or is_term or is_literal(node)):
                yield self._edit(0, node, f"{parenthesized(node)} * 1.03125")
