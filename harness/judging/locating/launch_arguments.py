"""The changes that are tried on a launch's arguments, in case the host passes a wrong one."""

import itertools
from collections.abc import Iterator
from typing import Any

from ...devices.triton_internals.interpreting.statements import Statement, type_of
from ...devices.triton_internals.interpreting.tape import Line
from .candidate_edits import Edit
from .operands import likeness

# Values to try for a float.
_OF_A_FLOAT = ("1.0", "0.0", "-{}", "1 / {}", "{0} * {0}", "tl.sqrt({})", "1 - {}")


def argument_edits(first: Statement, arguments: dict[str, Any], launch: Line) -> Iterator[Edit]:
    """Yield edits that give arguments other values, ahead of a kernel's `first` statement.

    Each edit puts an assignment such as `a, b = b, a` or `n = n + 1` at the top of the kernel, and
    is blamed on the `launch` line. Its cost is lower the more plausible the mistake is.
    """

    def edit(cost: float, names: str, values: str) -> Edit:
        return Edit(cost, first, f"{names} = {values}\n{first.text}", launch, names, values)

    kinds = {name: type_of(x).kind for name, x in arguments.items() if hasattr(x, "handle")}
    for (one, kind), (other, other_kind) in itertools.permutations(kinds.items(), 2):
        if kind == other_kind != "other":
            yield edit(4.5 - likeness(one, other), one, other)
            if one < other:
                yield edit(3.5 - 1.5 * likeness(one, other), f"{one}, {other}", f"{other}, {one}")
    for name, kind in kinds.items():
        forms = {"int": ("{} + 1", "{} - 1"), "float": _OF_A_FLOAT}.get(kind, ())
        yield from (edit(3.75, name, form.format(name)) for form in forms)
