"""The statements that are tried as additions to a kernel, in case one is missing.

Each has a cost: the lower it is, the more plausible the statement, and the sooner it is tried.

A variable is "recent" if the statement just before the addition assigns it, or reads it in an
update such as `x += y`. A variable "lacks an update" if it looks like an accumulator or a moving
pointer of the enclosing loop, but the loop never updates it.

`Operands` has the variables in scope. Its `types` gives each a category, such as "float" or
"pointer", and a shape. `Variables.unused_score` says how surely one is unused, from 0 to 1.
"""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import Any

from ...devices.triton_internals.interpreting.statements import Statement, walk
from .operands import Operands, name_similarity
from .statement_editor import Edit
from .variables import Variables

Addition = tuple[float, str, str]  # a cost, the variable that is updated, and the statement


def _updates(
    name: str, operands: Operands, recent: set[str], lacks_update: bool, was_just_assigned: bool
) -> Iterator[Addition]:
    """Yield statements that update the variable `name`, such as `name += x` or `name = x`.

    Their right side uses one of the `recent` variables. Most need not if `name` lacks an update in
    its loop, and the simple ones need not if the statement before has just assigned `name`.
    """
    value_type, unused_floats = operands.types[name], operands.unused_floats
    for cost, symbol, operand in operands.operations(value_type):
        if lacks_update or was_just_assigned or not recent.isdisjoint(re.findall(r"\w+", operand)):
            yield (
                cost + 0.25 - 1.5 * (lacks_update and symbol == "+"),
                name,
                f"{name} {symbol}= {operand}",
            )
    for other, other_type in operands.types.items():
        if other_type == value_type and other != name and (lacks_update or other in recent):
            yield 5 - 2 * name_similarity(name, other) - lacks_update, name, f"{name} = {other}"
    if value_type.category == "float" and (lacks_update or unused_floats):
        factors = list(operands.of_category("float", value_type.shape))
        tiles = [
            (-2.5 * (x in unused_floats), x)
            for x, y in operands.types.items()
            if y.category == "float" and len(y.shape) == 2
        ]
        products = [(a + b, f"{x} * {y}") for (a, x), (b, y) in itertools.combinations(factors, 2)]
        products += [
            (a + b, f"tl.dot({x}, {y})") for (a, x), (b, y) in itertools.permutations(tiles, 2)
        ]
        products += [
            (-1.0 - 2.0 * (x in unused_floats), f"tl.sum({x}, 0)")
            for x, y in operands.types.items()
            if y.category == "float" and y.shape and y.shape[1:] == value_type.shape
        ]
        for cost, product in products:
            if not recent.isdisjoint(re.findall(r"\w+", product)):
                yield 6.5 + cost - 1.5 * lacks_update, name, f"{name} += {product}"


def _stores(operands: Operands, variables: Variables, recent: set[str]) -> Iterator[Addition]:
    """Yield the stores of a recent value, or to a recent address, through an unused pointer."""
    for pointer, (category, pointer_shape) in operands.types.items():
        if category != "pointer" or not variables.unused_score(pointer):
            continue
        for value, (value_category, shape) in operands.types.items():
            if value_category != "float" or recent.isdisjoint((pointer, value)):
                continue
            addresses = [pointer] if shape == pointer_shape else []
            if not pointer_shape:
                offsets = (x for x, y in operands.types.items() if y == ("int", shape))
                addresses += [f"{pointer} + {offset}" for offset in offsets]
            masks = [f", mask={mask}" for _, mask in operands.of_category("bool", shape)] or [""]
            cost = 3.5 - 2 * name_similarity(pointer, value) - variables.unused_score(value)
            for address, mask in itertools.product(addresses, masks):
                yield cost + (address != pointer), "", f"tl.store({address}, {value}{mask})"


def _copied_updates(
    statement: Statement, operands: Operands, variables: Variables
) -> Iterator[Addition]:
    """Yield copies of an update such as `k_ptr += step`, made for each variable of its category.

    Updates mostly stand in the order in which their variables were defined, so the copy for the
    next variable costs least.
    """
    updated = statement.assigns & statement.reads & {*operands.types}
    if len(updated) != 1 or statement.body:
        return
    (original,) = updated
    same_category = [
        x for x, y in operands.types.items() if y.category == operands.types[original].category
    ]
    for index, name in enumerate(same_category):
        if name != original:
            distance = min(abs(index - same_category.index(original) - 0.75), 5)
            cost = (
                3.5
                + distance / 5
                - name_similarity(name, original)
                - 2 * variables.lacks_update(name, statement.loop)
            )
            yield cost, name, re.sub(rf"\b{original}\b", name, statement.text)


def additions_after(
    statement: Statement, scope: dict[str, Any], variables: Variables
) -> Iterator[Edit]:
    """Yield an edit for each statement that might be missing after `statement`.

    `scope` has the values of the function's variables just after `statement` ran.
    """
    operands, loop = Operands(scope, variables), statement.loop
    recent = {name for x in walk([statement]) if x in variables.ran for name in x.assigns}
    is_update = bool(statement.assigns & statement.reads)
    if is_update:  # updates from one value tend to stand together
        recent |= statement.reads
    last = [x for x in walk([statement]) if x in variables.ran][-1]
    is_last = bool(loop and loop.body[-1] is statement)
    additions = [
        *_stores(operands, variables, recent),
        *_copied_updates(statement, operands, variables),
    ]
    for name, (category, _) in operands.types.items():
        lacks_update = variables.lacks_update(name, loop)
        # After a plain assignment, a further term is an edit of that statement.
        is_covered = name in statement.assigns and isinstance(statement.node, ast.Assign)
        if (
            category != "other"
            and not is_covered
            and (lacks_update or name in variables.assignments)
        ):
            additions += _updates(
                name,
                operands,
                recent,
                lacks_update and (is_last or category == "float"),
                any(name in x.assigns for x in walk([statement])),
            )
    for cost, name, text in additions:
        cost += 0.25 * bool(statement.body) - 0.25 * is_update
        # The empty string is the text that is replaced: an addition replaces none.
        yield Edit(cost, statement, text, last.line, "", text, name)
