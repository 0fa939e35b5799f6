"""The small edits that are tried on a kernel's statement, to see if one fixes a failing case.

The edits are not a list of known mistakes. They are the neighbours of a statement in the language:
another operator, function, constant or variable of the same type, and one term or one statement
more or less. An edit that puts an unused variable to use costs less.

An edit's cost has no unit. The more new code the edit invents, the higher its cost, and the later
it is tried. A value's `category` is "float", "int", "bool", "pointer" or "other".
"""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import Any

from ...devices.triton_internals.interpreting.statements import (
    ValueType,
)
from .operands import FUNCTIONS, name_similarity
from .statement_editor import Edit, StatementEditor, is_literal, parenthesized

Change = tuple[float, str]  # a cost, and the new text of an expression
_NUMBERS = ("float", "int")
_OPERATORS = {"float": "+ - * /", "int": "+ - * // %", "pointer": "+ -", "bool": "& |"}
_INVERSE_OPERATORS = ({"+", "-"}, {"*", "/"}, {"//", "%"}, {"&", "|"})
_SYMBOLS: dict[Any, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
}
_SYMBOLS |= {ast.Mod: "%", ast.BitAnd: "&", ast.BitOr: "|"}
_COMPARISONS = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
# A function may be replaced by any other in its set.
_RELATED_FUNCTIONS = [
    {
        "exp",
        "exp2",
        "log",
        "log2",
        "sqrt",
        "rsqrt",
        "sigmoid",
        "sin",
        "cos",
        "abs",
        "floor",
        "ceil",
    },
    {"sum", "max", "min"},
    {"maximum", "minimum"},
    {"argmax", "argmin"},
    {"cumsum", "cumprod"},
    {"program_id", "num_programs"},
    {"store", "atomic_add", "atomic_max", "atomic_min"},
]
_FLOAT_TEMPLATES = ("-{}", "{0} * {0}", "1 - {}", "1 + {}", "1 / {}", "{} * 2", "{} * 0.5")
_MAX_PAIRED_MASKS = 8  # only this many of the cheapest masks are also tried as `a & b`
# The identity elements of a sum, a product, a maximum and a minimum.
_IDENTITIES = ("0.0", "1.0", "-float('inf')", "float('inf')")


def _callee(node: ast.AST) -> str:
    """Return the name of the function that `node` calls ("load" for `tl.load(p)`), or ""."""
    function = getattr(node, "func", None)
    return getattr(function, "attr", "") or getattr(function, "id", "")


class Editor(StatementEditor):
    """Makes the candidate edits of one statement."""

    def edits(self) -> Iterator[Edit]:
        """Yield every candidate edit, in no particular order."""
        if isinstance(self._node, ast.Assert | ast.Pass):
            return
        for node, value_type in self._expressions():
            changes = itertools.chain(
                self._other_operators(node, value_type),
                self._other_calls(node),
                self._other_names_and_constants(node, value_type),
                self._added_terms(node, value_type),
            )
            yield from (self._edit(cost, node, new) for cost, new in changes)
        yield from self._other_statements()

    def variants_of(self, edit: Edit) -> Iterator[Edit]:
        """Yield copies of `edit` with one of its new variables swapped for another of that type.

        An edit that brings fewer than two variables into the statement has no variants.
        """
        new_variables = sorted(
            {*re.findall(r"\w+", edit.new)} & {*self._types} - {*re.findall(r"\w+", edit.old)}
        )
        for name, other in itertools.product(
            new_variables if len(new_variables) > 1 else (), self._types
        ):
            if other not in new_variables and self._types[other] == self._types[name]:
                new = re.sub(rf"\b{name}\b", other, edit.new)
                cost = edit.cost + 1.25 - name_similarity(name, other) / 2
                yield edit._replace(cost=cost, text=edit.text.replace(edit.new, new), new=new)

    def _other_operators(self, node: ast.AST, value_type: ValueType) -> Iterator[Change]:
        """Yield the expression with another operator, its operands swapped, or one of them gone."""
        match node:
            case ast.BinOp(left=left, op=op, right=right):
                current = _SYMBOLS.get(type(op))
                operands = parenthesized(left), parenthesized(right)
                for symbol in _OPERATORS.get(value_type.category, "").split():
                    is_inverse = {symbol, current} in _INVERSE_OPERATORS
                    if symbol != current:
                        yield 1.5 if is_inverse else 2.5, f" {symbol} ".join(operands)
                if current in ("-", "/", "//", "%"):
                    yield 2, f" {current} ".join(operands[::-1])
                if current == "//":
                    yield 1.5, f"tl.cdiv({', '.join(operands)})"
                yield 1.25 if is_literal(right) else 2, operands[0]
                yield 2.5, operands[1]
                if current == "*" and isinstance(getattr(left, "op", None), ast.FloorDiv):
                    yield 1.5, parenthesized(vars(left)["left"])  # no longer rounded down
            case ast.BoolOp(op=op, values=values):
                other_operator = " or " if isinstance(op, ast.And) else " and "
                yield 2, other_operator.join(map(parenthesized, values))
                yield from ((2, parenthesized(value)) for value in values)
            case ast.UnaryOp(operand=operand):
                yield 1.5, parenthesized(operand)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                yield 2, ast.unparse(ast.IfExp(test, orelse, body))
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _COMPARISONS:
                current = _COMPARISONS[type(op)]
                for symbol in sorted({*_COMPARISONS.values()} - {current}):
                    is_near = symbol[0] == current[0] or {symbol, current} == {"==", "!="}
                    yield (
                        1 if is_near else 2.5,
                        f"{parenthesized(left)} {symbol} {parenthesized(right)}",
                    )
            case ast.Subscript(value=value, slice=ast.Tuple(elts=[first, second])):
                yield 2, f"{parenthesized(value)}[{ast.unparse(second)}, {ast.unparse(first)}]"

    def _other_calls(self, node: ast.AST) -> Iterator[Change]:
        """Yield the call with a related function, with other arguments, or without the function.

        A cast such as `x.to(...)` is only removed. `cdiv` also becomes `//`, and a load or a store
        gets the mask that it lacks.
        """
        if not isinstance(node, ast.Call):
            return
        name, function = _callee(node), ast.unparse(node.func)
        args = [*map(ast.unparse, node.args), *map(ast.unparse, node.keywords)]
        if name in ("to", "cast") and not function.startswith("tl."):
            is_narrow = re.search(r"float(16|8)", args[0])
            yield 1 if is_narrow else 3, function.rpartition(".")[0]
            return
        for family in (family for family in _RELATED_FUNCTIONS if name in family):
            prefix = "" if function in ("min", "max") else "tl."
            for other in sorted(family - {name}):
                yield (
                    (1.5 if len(family) < 4 else 3.5 - 2.5 * name_similarity(name, other)),
                    f"{prefix}{other}({', '.join(args)})",
                )
        for index, argument in enumerate(node.args):
            if self._type(argument) == self._type(node) != ValueType("other"):
                is_clamp = len(node.args) == 2 and is_literal(node.args[1 - index])
                yield 1.5 if is_clamp else 2.5, args[index]
            if index and self._type(argument).category == self._type(node.args[index - 1]).category:
                swapped = [*args[: index - 1], args[index], args[index - 1], *args[index + 1 :]]
                yield 2.5, f"{function}({', '.join(swapped)})"
        if name == "cdiv":
            yield 2, " // ".join(map(parenthesized, node.args))
        if name in ("load", "store", "atomic_add") and node.args:
            yield from self._with_missing_mask(node, function, args)

    def _with_missing_mask(
        self, node: ast.Call, function: str, args: list[str]
    ) -> Iterator[Change]:
        """Yield the access with the mask, the `other` or the bounds check that it lacks."""
        is_load, keywords = _callee(node) == "load", {keyword.arg for keyword in node.keywords}
        optional = len(node.args) - (1 if is_load else 2)  # positional `mask` and `other`
        call, shape = f"{function}({', '.join(args)}, {{}})", self._type(node.args[0]).shape
        fills = [f"other={fill}" for fill in _IDENTITIES] if is_load else []
        if optional or "mask" in keywords:
            if optional < 2 and "other" not in keywords:
                yield from ((1.5, call.format(fill)) for fill in fills)
        elif "boundary_check" not in keywords:
            masks = [*self._operands.of_category("bool", shape), *self._bounds_masks(node.args[0])]
            cheapest = sorted(masks)[:_MAX_PAIRED_MASKS] if len(shape) > 1 else []
            for (a, one), (b, other) in itertools.combinations(cheapest, 2):
                masks.append((a + b + 0.25, f"{one} & {other}"))
            for cost, mask in masks:
                for index, fill in enumerate(fills or [""]):
                    yield 1.25 + cost + (index > 0) / 2, call.format(f"mask={mask}, {fill}")
            yield from ((2, call.format(f"boundary_check={dims}")) for dims in ("(0,)", "(0, 1)"))

    def _bounds_masks(self, node: ast.AST) -> Iterator[Change]:
        """Yield masks such as `(offs < n)`, for each index tile in `node` and each integer.

        A comparison costs less if the kernel has it already, or uses that integer as a limit.
        """
        known = self._variables.comparisons  # the text of each comparison in the kernel
        sizes = [name for name, value_type in self._types.items() if value_type == ("int", ())]
        indices = {ast.unparse(x): 0.0 for x in ast.walk(node) if self._is_an_index(x)}
        if node is self._node and isinstance(node, ast.Assign):  # a mask need not name its indices
            tiles = (
                name
                for name, (category, shape) in self._types.items()
                if category == "int" and shape
            )
            indices = dict.fromkeys(tiles, 0.25) | indices
        for index, extra in indices.items():
            for size in sizes:
                cost = 1.0 if size in self._variables.limits else 1.75
                yield extra + cost * (f"{index} < {size}" not in known), f"({index} < {size})"

    def _is_an_index(self, node: ast.AST) -> bool:
        """Return whether a node names a tile of integers, as `rows` or `rows[:, None]` does."""
        if isinstance(self._parents.get(node), ast.Subscript):
            return False
        name = getattr(node.value if isinstance(node, ast.Subscript) else node, "id", "")
        category, shape = self._types.get(name, ("", ()))
        return category == "int" and bool(shape)

    def _other_names_and_constants(self, node: Any, value_type: ValueType) -> Iterator[Change]:
        """Yield the variables and constants that could stand in place of this one."""
        category, shape = value_type
        if isinstance(node, ast.Name) and category != "other":
            for name, other in self._types.items():
                if name != node.id and other.category == category:
                    cost = (
                        3.25 - 1.5 * name_similarity(name, node.id) + 2.0 * (other.shape != shape)
                    )
                    # `unused_score` says, from 0 to 1, how surely the kernel never uses the
                    # variable.
                    yield cost - 2 * self._variables.unused_score(name), name
        elif is_literal(node) and category in _NUMBERS and not is_literal(self._parents[node]):
            value = eval(ast.unparse(node))  # it names nothing but `float`
            parent = self._parents[node]
            is_other_argument = getattr(parent, "arg", "") == "other"
            is_fill = is_other_argument or _callee(parent) in ("load", "where", "full")
            if category == "int":
                yield from ((2, repr(x)) for x in (value - 1, value + 1))
                yield from ((3, repr(x)) for x in {0, -value, value * 2, value // 2} - {value})
            elif abs(value) < 2**31:
                rounded = {
                    float(round(value)),
                    -value,
                    float(f"{value:.0e}"),
                    float(f"{value:.1e}"),
                }
                yield from ((2, repr(x)) for x in sorted(rounded - {value}))
            if category == "float" or is_fill:
                yield from ((2 if is_fill else 2.5, x) for x in _IDENTITIES if eval(x) != value)
            yield from (
                (3.5 + cost, name) for cost, name in self._operands.of_category(category, ())
            )
        elif isinstance(node, ast.Constant) and category == "bool":
            yield 2, repr(not node.value)

    def _added_terms(self, node: ast.AST, value_type: ValueType) -> Iterator[Change]:
        """Yield the expression inside a function, or with another variable as a term or factor.

        A float is also tried under `tl.where`, an integer or a pointer with 1 more or less, and a
        mask with one more bound. Terms that the kernel has elsewhere are tried too.
        """
        category, shape = value_type
        text = parenthesized(node)
        extra_cost = 0.25 * (node is not self._value) + 0.5 * ("load(" in ast.unparse(node))
        # A mask is better changed in the statement that makes it than where its name is used.
        extra_cost += category == "bool" and isinstance(node, ast.Name)
        if category == "float":
            yield from ((3.5 + extra_cost, template.format(text)) for template in _FLOAT_TEMPLATES)
            yield from ((3.5 + extra_cost, f"tl.{function}({text})") for function in FUNCTIONS)
            if len(shape) == 2:
                yield 3.5, f"tl.trans({text})"
            for cost, mask in self._operands.of_category("bool", shape):
                yield from (
                    (4 + extra_cost + cost, f"tl.where({mask}, {text}, {x})")
                    for x in _IDENTITIES[::2]
                )
        elif category in ("int", "pointer") and not is_literal(node):
            yield from ((3 + extra_cost, f"{text} {sign} 1") for sign in "+-")
        elif (
            category == "bool"
            and shape
            and not isinstance(getattr(self._parents[node], "op", None), ast.BitAnd)
        ):
            bounds = (
                x for x in self._bounds_masks(self._node) if x[1][1:-1] not in self._statement.text
            )
            yield from ((1.5 + extra_cost + cost, f"{text} & {bound}") for cost, bound in bounds)
            known = (x for x in self._variables.comparisons if x not in self._statement.text)
            yield from ((3 + extra_cost, f"{text} & ({comparison})") for comparison in known)
        if not is_literal(node):
            for cost, symbol, other in self._operands.operations(value_type):
                yield cost + extra_cost, f"{text} {symbol} {other}"
            if category != "other":
                compounds = self._variables.binary_operations_on(ast.unparse(node))
                yield from ((3, x) for x in compounds if x not in self._statement.text)
        is_address = self._type(self._parents[node]).category != "pointer" and category == "pointer"
        if is_address or (node is self._value and category in _NUMBERS):
            # These are the terms of sums in statements that read many of the same variables.
            terms = dict.fromkeys(self._variables.terms_near(self._statement))
            yield from ((3, f"{text} + {x}") for x in terms if x not in self._statement.text)

    def _other_statements(self) -> Iterator[Edit]:
        """Yield the edits that remove the statement, force an `if`, or swap `=`, `+=` and so on."""
        node, text = self._node, self._statement.text
        if self.is_constant_if():
            return
        if isinstance(node, ast.If):
            yield self._edit(1.5, node.test, "False")
            yield self._edit(2.5, node.test, "True")
        elif not self._statement.body:
            yield self._replace_statement(2.5, "pass", text, "")
        target = getattr(node, "target", None) or getattr(node, "targets", [None])[0]
        if (
            isinstance(node, ast.Assign | ast.AugAssign)
            and getattr(target, "id", "") in self._types
        ):
            current = _SYMBOLS.get(type(getattr(node, "op", None)), "")
            for symbol in sorted({"", "+", "-", "*", "/"} - {current}):
                new = f"{ast.unparse(target)} {symbol}= {ast.unparse(node.value)}"
                yield self._replace_statement(
                    1.5 if {symbol, current} <= {"", "+", "-"} else 2, new, text, new
                )
