"""The statements that are tried as additions to a kernel, in case one is missing.

Each has a cost: the lower it is, the more plausible the statement, and the sooner it is tried.

A variable is "fresh" if the statement just before the addition assigns it, or reads it in an update
such as `x += y`. A variable is "stuck" if it looks like an accumulator or a moving pointer of the
enclosing loop, but the loop never updates it. A value's `kind` is "float", "int", "bool", "pointer"
or "other".
"""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import Any

from ...devices.triton_internals.interpreting.statements import Statement, walk
from .candidate_edits import Edit
from .operands import Operands, likeness
from .variables import Variables

Addition = tuple[float, str, str]  # a cost, the variable that is updated, and the statement


def _updates(
    name: str, operands: Operands, fresh: set[str], is_stuck: bool, is_fresh: bool
) -> Iterator[Addition]:
    """Yield statements that update the variable `name`, such as `name += x` or `name = x`.

    Their right side uses one of the `fresh` variables. Most need not if `name` is stuck, and the
    simple ones need not if the statement before has assigned `name` itself (`is_fresh`).
    """
    value_type, unused = operands.types[name], operands.unused_floats
    for cost, symbol, operand in operands.operations(value_type):
        if is_stuck or is_fresh or not fresh.isdisjoint(re.findall(r"\w+", operand)):
            yield (
                cost + 0.25 - 1.5 * (is_stuck and symbol == "+"),
                name,
                f"{name} {symbol}= {operand}",
            )
    for other, other_type in operands.types.items():
        if other_type == value_type and other != name and (is_stuck or other in fresh):
            yield 5 - 2 * likeness(name, other) - is_stuck, name, f"{name} = {other}"
    if value_type.kind == "float" and (is_stuck or unused):
        factors = list(operands.of_kind("float", value_type.shape))
        tiles = [
            (-2.5 * (x in unused), x)
            for x, y in operands.types.items()
            if y.kind == "float" and len(y.shape) == 2
        ]
        products = [(a + b, f"{x} * {y}") for (a, x), (b, y) in itertools.combinations(factors, 2)]
        products += [
            (a + b, f"tl.dot({x}, {y})") for (a, x), (b, y) in itertools.permutations(tiles, 2)
        ]
        products += [
            (-1.0 - 2.0 * (x in unused), f"tl.sum({x}, 0)")
            for x, y in operands.types.items()
            if y.kind == "float" and y.shape and y.shape[1:] == value_type.shape
        ]
        for cost, product in products:
            if not fresh.isdisjoint(re.findall(r"\w+", product)):
                yield 6.5 + cost - 1.5 * is_stuck, name, f"{name} += {product}"


def _stores(operands: Operands, variables: Variables, fresh: set[str]) -> Iterator[Addition]:
    """Yield the stores of a fresh value, or to a fresh address, through an unused pointer."""
    for pointer, (kind, pointer_shape) in operands.types.items():
        if kind != "pointer" or not variables.disuse(pointer):
            continue
        for value, (value_kind, shape) in operands.types.items():
            if value_kind != "float" or fresh.isdisjoint((pointer, value)):
                continue
            addresses = [pointer] if shape == pointer_shape else []
            if not pointer_shape:
                offsets = (x for x, y in operands.types.items() if y == ("int", shape))
                addresses += [f"{pointer} + {offset}" for offset in offsets]
            masks = [f", mask={mask}" for _, mask in operands.of_kind("bool", shape)] or [""]
            cost = 3.5 - 2 * likeness(pointer, value) - variables.disuse(value)
            for address, mask in itertools.product(addresses, masks):
                yield cost + (address != pointer), "", f"tl.store({address}, {value}{mask})"


def _copies(statement: Statement, operands: Operands, variables: Variables) -> Iterator[Addition]:
    """Yield copies of an update such as `k_ptr += step`, made for each other variable of its kind.

    Updates mostly stand in the order in which their variables were defined, so the copy for the
    next variable costs least.
    """
    if (
        len(updated := statement.assigns & statement.reads & {*operands.types}) != 1
        or statement.body
    ):
        return
    (own,) = updated
    alike = [x for x, y in operands.types.items() if y.kind == operands.types[own].kind]
    for index, name in enumerate(alike):
        if name != own:
            distance = min(abs(index - alike.index(own) - 0.75), 5)
            cost = (
                3.5
                + distance / 5
                - likeness(name, own)
                - 2 * variables.is_stuck(name, statement.loop)
            )
            yield cost, name, re.sub(rf"\b{own}\b", name, statement.text)


def additions_after(
    statement: Statement, scope: dict[str, Any], variables: Variables
) -> Iterator[Edit]:
    """Yield an edit for each statement that might be missing after `statement`.

    `scope` has the values of the function's variables just after `statement` ran.
    """
    operands, loop = Operands(scope, variables), statement.loop
    fresh = {name for x in walk([statement]) if x in variables.ran for name in x.assigns}
    is_update = bool(statement.assigns & statement.reads)
    if is_update:  # updates from one value tend to stand together
        fresh |= statement.reads
    last = [x for x in walk([statement]) if x in variables.ran][-1]
    is_last = bool(loop and loop.body[-1] is statement)
    additions = [*_stores(operands, variables, fresh), *_copies(statement, operands, variables)]
    for name, (kind, _) in operands.types.items():
        is_stuck = variables.is_stuck(name, loop)
        # After a plain assignment, a further term is an edit of that statement.
        is_covered = name in statement.assigns and isinstance(statement.node, ast.Assign)
        if kind != "other" and not is_covered and (is_stuck or name in variables.assignments):
            additions += _updates(
                name,
                operands,
                fresh,
                is_stuck and (is_last or kind == "float"),
                any(name in x.assigns for x in walk([statement])),
            )
    for cost, name, text in additions:
        cost += 0.25 * bool(statement.body) - 0.25 * is_update
        yield Edit(cost, statement, text, last.line, "", text, name)
