"""The changes that are tried on a launch's arguments, in case the host passes a wrong one."""

import itertools
from collections.abc import Iterator
from typing import Any

from ...devices.triton_internals.interpreting.kernel_trace import Line
from ...devices.triton_internals.interpreting.statements import Statement, type_of
from .operands import name_similarity
from .statement_editor import Edit

# Values to try for a float argument, whose name takes the place of the braces.
_FLOAT_TEMPLATES = ("1.0", "0.0", "-{}", "1 / {}", "{0} * {0}", "tl.sqrt({})", "1 - {}")


def argument_edits(first: Statement, arguments: dict[str, Any], launch: Line) -> Iterator[Edit]:
    """Yield edits that give arguments other values, ahead of a kernel's `first` statement.

    Each edit puts an assignment such as `a, b = b, a` or `n = n + 1` at the top of the kernel, and
    is blamed on the `launch` line. Its cost is lower the more plausible the mistake is.
    """

    def edit(cost: float, names: str, values: str) -> Edit:
        # The last two fields are the old and the new text, which the finding quotes.
        return Edit(cost, first, f"{names} = {values}\n{first.text}", launch, names, values)

    # Each is "float", "int", "bool", "pointer" or "other". A `tl.constexpr` has no `handle`.
    categories = {
        name: type_of(x).category for name, x in arguments.items() if hasattr(x, "handle")
    }
    for (one, category), (other, other_category) in itertools.permutations(categories.items(), 2):
        if category == other_category != "other":
            yield edit(4.5 - name_similarity(one, other), one, other)
            if one < other:
                yield edit(
                    3.5 - 1.5 * name_similarity(one, other), f"{one}, {other}", f"{other}, {one}"
                )
    for name, category in categories.items():
        templates = {"int": ("{} + 1", "{} - 1"), "float": _FLOAT_TEMPLATES}.get(category, ())
        yield from (edit(3.75, name, template.format(name)) for template in templates)
