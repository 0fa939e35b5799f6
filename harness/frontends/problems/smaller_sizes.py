"""Making a workload small enough for Triton's interpreter.

A workload is one call that a benchmark problem lists. The problem's domain is the sizes that it
says a solution must handle. `inputs.declared` is empty if it does not state its tensors' shapes.
"""

import math
from typing import TYPE_CHECKING

from ...devices.emulation.host import OnTheHost
from ...inputs.domains import PLAIN
from ...judging.prepared_case import META
from ...model.case import Case
from .draws import DrawTracker

if TYPE_CHECKING:
    from .inputs import ProblemInputs

_TARGET_ELEMENTS = 2**17  # sizes are halved until the largest tensor has about this many elements
# A halving that leaves the largest tensor as it is goes ahead only while the variable sizes
# multiply to more than this.
_MIN_PRODUCT_OF_SIZES = 8


def fitted(inputs: "ProblemInputs", case: Case) -> Case:
    """Halve sizes until the call is small enough to interpret, inside the domain if possible.

    If the problem states its shapes but the reference raises at the halved sizes, the halving is
    done again without such sizes. If it does not state them, and the call stays far too large
    inside the domain, the sizes leave the domain.
    """
    whole = case.replace(seed=0, values=PLAIN)
    case = _halved(inputs, whole, _TARGET_ELEMENTS)
    if inputs.declared and case != whole and _is_refused(inputs, case):  # by an unwritten rule
        careful = _halved(inputs, whole, _TARGET_ELEMENTS, avoids_refusals=True)
        return case if careful == whole else careful
    if not inputs.declared and inputs.largest_or_zero(case) > 8 * _TARGET_ELEMENTS:
        case = _halved(inputs, case, _TARGET_ELEMENTS, floor_outside_domain=16)
        case = _halved(inputs, case, 2 * _TARGET_ELEMENTS, floor_outside_domain=4)
    return case


def _is_refused(inputs: "ProblemInputs", case: Case) -> bool:
    """Return whether the reference raises on meta tensors, as it does if it needs values."""
    try:
        with OnTheHost("meta"), DrawTracker(True, math.inf):
            # `make` runs the problem's generator, and `function` is its reference.
            args = inputs.problem.make(inputs.workload(case), META, False)
        with OnTheHost("meta"), DrawTracker(True, math.inf):
            inputs.problem.function(*args)
    except Exception:
        return True
    return False


def _halved(
    inputs: "ProblemInputs",
    case: Case,
    most_elements: int,
    floor_outside_domain: int = 0,
    avoids_refusals: bool = False,
) -> Case:
    """Halve sizes, the largest first, until no tensor exceeds `most_elements` or none can shrink.

    Equal sizes are halved together. `largest_or_zero` gives the element count of the largest
    tensor, or 0 if the problem refuses the sizes.

    Parameters:
        floor_outside_domain: If not 0, sizes may leave the domain, but do not go below this.
        avoids_refusals: Whether to avoid sizes at which the reference raises.
    """
    while (largest := inputs.largest_or_zero(case)) > most_elements:
        halved = (
            inputs.with_sizes(
                case, {n: -(-value // 2) for n in case.names if case.sizes[n] == value}
            )
            for value in sorted(set(case.shape), reverse=True)
            if value >= 2 * max(floor_outside_domain, 1)
        )
        may_stay_as_large = math.prod(case.shape) > _MIN_PRODUCT_OF_SIZES
        limit = largest if may_stay_as_large else largest - 1
        smaller = (
            each
            for each in halved
            if (floor_outside_domain or inputs.has_stated_sizes(each))
            and inputs.problem.allows(each.sizes)
            if 0 < inputs.largest_or_zero(each) <= limit
            if not (avoids_refusals and _is_refused(inputs, each))
        )
        if (found := next(smaller, None)) is None:
            break
        case = found
    return case
