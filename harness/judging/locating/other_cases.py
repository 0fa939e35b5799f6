"""Choosing the other cases on which an edit is tried, since a tiny case lets wrong edits pass.

An edit is a small change to a kernel that may fix the failing case.
"""

import contextlib
from collections.abc import Iterator, Sequence

from ...model.case import Case
from ...model.errors import HarnessError
from ...model.faults import CaseEndedError
from ..prepared_case import PreparedCase
from .reference_values import count_reference_ops

_MAX_ELEMENTS = 2**15  # in a case's inputs, unless the failing case is itself large
_MAX_REFERENCE_OPS = 800  # computing the error bound repeats each aten op many times
_PAST_A_TILE = 130  # added to a size, so that it spans more than one tile of 128
_OTHER_DISTRIBUTIONS = ("normal", "wide", "negative")  # how the input distributions' names end


def _resized(prepared: PreparedCase) -> list[Case]:
    """Return the case in other sizes: slightly larger and unequal, then smaller, then much larger.

    The "tiled" sizes are those that a kernel is likely to cut into tiles, unlike a batch size.
    """
    inputs, case = prepared.spec.inputs, prepared.case
    signature = inputs.signature(case)
    sizes, names = signature.sizes_of(case), inputs.size_names(case)
    tiled = [name for name in names if not signature.is_batch(name)]
    grown = {name: max(sizes[name], 2) for name in names}
    grown |= {name: max(sizes[name] + 1, 3 + index) for index, name in enumerate(tiled)}
    wanted = [grown, {name: max(size // 2, 1) for name, size in sizes.items()}]
    wanted += [grown | {name: sizes[name] + _PAST_A_TILE} for name in reversed(tiled)]
    wanted.append(
        {name: size + (_PAST_A_TILE // 2 if name in tiled else 1) for name, size in grown.items()}
    )
    wanted += [
        grown | {name: grown[name] + _PAST_A_TILE // 2} for name in names if name not in tiled
    ]
    return [inputs.with_sizes(case, changed) for changed in wanted]


def similar_cases(prepared: PreparedCase, unshrunk: Sequence[Case]) -> Iterator[PreparedCase]:
    """Yield calls like the failing one, with other sizes, arguments or values.

    The first is only a little larger. `unshrunk` are larger cases that fail for the same cause.
    Calls whose results would take long to check are left out.
    """
    inputs, case = prepared.spec.inputs, prepared.case
    grown, smaller, *larger = _resized(prepared)
    # A choice is an argument that takes several values, and its `labels` are those values.
    with_other_arguments = [
        grown.with_args(**{choice.name: label})
        for choice in inputs.signature(case).choices
        if not choice.selects_dims  # an argument such as `dim` stays as it is
        for label in choice.labels[:2]
        if label != case.arg(choice.name)
    ]
    distributions = [*inputs.plain_distributions(case)[:1], *inputs.special_distributions(case)]
    with_other_values = [
        grown.replace(values=x) for x in distributions if x.endswith(_OTHER_DISTRIBUTIONS)
    ]
    smallest = sorted(unshrunk, key=inputs.elements)[:2]
    cases = [grown, smaller, *smallest, *with_other_arguments[:3], *with_other_values[:3], *larger]
    max_ops = max(_MAX_REFERENCE_OPS, 2 * count_reference_ops(prepared, 5000))
    for other in dict.fromkeys(cases):
        if other == case or not inputs.is_valid(other):
            continue
        if inputs.elements(other) <= max(_MAX_ELEMENTS, 4 * prepared.elements):
            # The op may rule these sizes out.
            with contextlib.suppress(CaseEndedError, HarnessError):
                candidate = prepared.with_case(other)
                if (
                    count_reference_ops(candidate, max_ops) <= max_ops
                    and not candidate.contract.raises
                ):
                    yield candidate
