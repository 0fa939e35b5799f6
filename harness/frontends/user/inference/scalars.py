"""Choosing other values for an example's flags and numbers, and for the reference's defaults.

The values are recorded in a draft of the op's signature. There, a `Scalar` is a fixed argument, and
a `Choice` is one with several values (`labels`), where None means the usual value.
"""

import dataclasses
import math
from typing import Any

from ....inputs.parameters import Choice, Domain, Scalar
from .draft import SignatureDraft, are_equal

_MAX_OTHER_VALUES = 2
# These defaults of torch's own functions are deprecated, or change what the call is.
_NEVER_VARIED = ("inplace", "size_average", "reduce", "sparse", "non_blocking")


def vary_scalars(draft: SignatureDraft) -> None:
    """Turn each flag and number that changes the reference's results into an argument to vary."""
    parameters = draft.signature.parameters
    given = {parameter.name for parameter in parameters} | set(draft.argument_names)
    candidates = [
        Choice(p.name, (None,), usual=p.value) for p in parameters if isinstance(p, Scalar)
    ]
    candidates += [
        Choice(name, (None,), usual=default, is_default=True)
        for name, default in draft.definition.defaults.items()
        if name not in given and name not in _NEVER_VARIED
    ]
    for choice in candidates:
        if others := _nearby_values(choice.usual):
            before = draft.signature
            draft.set_choice(choice)
            others = _other_divisors(draft, choice) or others
            others = [value for value in others if not _cuts_off_ids(draft, choice.usual, value)]
            labels = [value for value in others if _changes_results(draft, choice.name, value)]
            draft.set_choice(
                dataclasses.replace(choice, labels=(None, *labels[:_MAX_OTHER_VALUES]))
            )
            if not labels:
                draft.signature = before


def _nearby_values(value: Any) -> list[Any]:
    """Return values to try in place of `value`. A power of two, such as a block size, stays one."""
    if type(value) is bool:
        return [not value]
    if type(value) is int:
        if value >= 4 and value.bit_count() == 1:
            return [value // 2, value * 2]
        return [value + 1, value - 1] if value > 1 else [value + 1, value + 2]
    if type(value) is float:
        return [value * 0.75 if abs(value) > 1e-3 else 0.125]
    return []


def _other_divisors(draft: SignatureDraft, choice: Choice) -> list[int]:
    """If the argument must divide a size, return the nearest other values that always do.

    With a group size of 32, rows are a multiple of 32 long. So 16 fits every case, but 64 does not.
    """
    value = choice.usual
    if type(value) is not int or value < 2:
        return []
    # A size is always a multiple of its `step`. The reference's run gives a list unless it raises,
    # so a list for `value + 1` shows that the argument need not divide anything.
    step = math.gcd(*(size.step for size in draft.signature.sizes if size.step % value == 0))
    if not step or isinstance(draft.run_reference(arguments={choice.name: value + 1}), list):
        return []
    divisors = (n for n in range(1, step + 1) if step % n == 0 and n != value)
    return sorted(divisors, key=lambda n: max(n / value, value / n))[:_MAX_OTHER_VALUES]


def _cuts_off_ids(draft: SignatureDraft, usual: Any, value: Any) -> bool:
    """Return whether a tensor's integers stay below an argument's `usual` value, but not `value`.

    A reference may tolerate ids past `num_experts`, but a kernel indexes with them.
    """
    # `below` is the upper limit of a tensor's integers. Only limits that depend on no size count.
    ends = (
        tensor.below.evaluate({})
        for tensor in draft.signature.tensors
        if tensor.domain in (Domain.INDICES, Domain.INTEGERS)
        if tensor.below and not tensor.below.depends_on
    )
    return type(usual) is int and any(value < end <= usual for end in ends)


def _changes_results(draft: SignatureDraft, name: str, value: Any) -> bool:
    """Return whether this value of an argument changes the results, with no error and no NaN."""
    for sizes in (None, draft.example_sizes if draft.is_example_small else None):
        results = draft.run_reference(sizes, arguments={name: value})
        gives_no_nan = isinstance(results, list) and not any(x.isnan().any() for x in results)
        if gives_no_nan and not are_equal(results, draft.run_reference(sizes)):
            return True
    return False
