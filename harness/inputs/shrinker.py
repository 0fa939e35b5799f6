"""Shrinking a failing case, and reading from the result what its failure needs.

Hypothesis shrinks only what it drew itself, and most failures are found by fixed cases.
"""

import bisect
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..model.case import Case

_SMALL = 4  # any kernel needs a few elements to be wrong in; more than this is a threshold
_FIRST_TRIES = 3


class _OutOfTimeError(Exception):
    pass


def shrink(calls: Any, case: Case, fails: Callable[[Case], bool], budget_s: float) -> Case:
    """The simplest case found within the budget that still `fails`."""
    best, tried, deadline = case, {case}, time.monotonic() + budget_s

    def adopt(candidate: Case) -> bool:
        nonlocal best
        if candidate in tried or not calls.is_valid(candidate):
            return False
        if time.monotonic() > deadline:
            raise _OutOfTimeError
        tried.add(candidate)
        best = candidate if fails(candidate) else best
        return best is candidate

    with contextlib.suppress(_OutOfTimeError):
        before = None
        while before != best:
            before = best
            for axis in calls.resize_order(best):
                smallest = calls.smaller_sizes(best, axis)[:_FIRST_TRIES]
                any(adopt(calls.resized(best, axis, size)) for size in smallest)
            while any(adopt(candidate) for candidate in _simpler(calls, best)):
                pass
            for axis in range(len(best.shape)):
                left = calls.smaller_sizes(best, axis)[_FIRST_TRIES:]
                while left:
                    at = _next_try(left)
                    left = (
                        left[:at] if adopt(calls.resized(best, axis, left[at])) else left[at + 1 :]
                    )
    return best


def _next_try(sizes: Sequence[int]) -> int:
    """Thresholds mostly sit at powers of two, so sizes at and just past those are tried first."""
    edges = [2**k + step for k in range(sizes[-1].bit_length()) for step in (0, 1)]
    inside = [edge for edge in edges if sizes[0] <= edge <= sizes[-1]]
    return bisect.bisect_left(sizes, inside[len(inside) // 2]) if inside else len(sizes) // 2


def _simpler(calls: Any, case: Case) -> Iterator[Case]:
    inputs = len(calls.call(case).tensors)
    yield case.replace(seed=0, scenario="", layouts=case.layouts[:inputs])
    yield case.replace(seed=0)
    yield case.replace(layouts=())
    for at, layout in enumerate(case.layouts):
        # A stepped tensor stays strided with one row, as a transposed one does not.
        for plainer in ("contiguous", "stepped")[: 2 if layout == "transposed" else 1]:
            yield case.replace(layouts=[*case.layouts[:at], plainer, *case.layouts[at + 1 :]])
    yield from calls.simpler(case)


def needs(calls: Any, shrunk: Case) -> list[str]:
    sizes = calls.extents(shrunk).items()
    return [
        *calls.traits(shrunk),
        *(phrase.format(size) for phrase, size in sizes if size > _SMALL),
    ]


def explains(calls: Any, shrunk: Case, other: Case) -> bool:
    """Whether `other` has all that the shrunk case's failure needs."""
    sizes = calls.extents(other)
    extents = calls.extents(shrunk).items()
    large_enough = all(least <= max(_SMALL, sizes.get(phrase, 0)) for phrase, least in extents)
    return large_enough and set(calls.traits(shrunk)) <= set(calls.traits(other))
