"""Finding the smallest sizes at which an offset overflows, or a grid passes its limit.

Each try runs the host code and several of the kernel's programs, so the usual search for a smaller
failing case would take minutes. But the fault's `excess` gives the offset or the grid as a multiple
of its limit, and dividing a size by that nearly gives the answer at once.
"""

import bisect
import time
from collections.abc import Callable, Mapping

from ...inputs.op_inputs import OpInputs
from ...inputs.traits import Topic, needs
from ...model.case import Case
from ...model.faults import Fault, Outcome
from .findings import Cause

_AT_THE_LIMIT = 1.001  # with an `excess` up to this, no size that matters can be lowered


def _smallest_failing_sizes(
    inputs: OpInputs, case: Case, fault: Fault, judge: Callable[[Case], Outcome], seconds: float
) -> tuple[Case, Fault]:
    """Return the smallest failing case that is found within `seconds`, and its fault.

    The largest sizes are lowered first, each to the least value at which the case still fails.
    """
    deadline = time.monotonic() + seconds

    def try_case(smaller: Case) -> bool:
        """Keep this case in place of the current one if it still fails. Return whether it does."""
        nonlocal case, fault
        if time.monotonic() > deadline or smaller == case or not inputs.is_valid(smaller):
            return False
        if (new := judge(smaller).fault(fault.kind)) is None:
            return False
        case, fault = smaller, new
        return True

    def try_size(name: str, value: int) -> bool:
        return try_case(inputs.with_sizes(case, {name: value}))

    # Anything unusual that remains is reported as a condition of the fault. So first try a plain
    # forward call, and the simplest value of each argument.
    try_case(case.replace(scenario=""))
    for choice in inputs.signature(case).choices:
        try_case(case.with_args(**{choice.name: choice.labels[0]}))
    sizes = inputs.signature(case).sizes_of(case)
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        values = inputs.smaller_sizes(case, name)
        if values and (fault.excess or 0) <= _AT_THE_LIMIT:
            try_size(name, values[0])  # it is smaller only if the fault does not depend on it
            continue
        # Search `values` between the indices `passing` and `failing`. Start at the estimate that
        # `excess` gives, and take ever longer steps from there.
        passing, failing, step = -1, len(values), 1
        while failing - passing > 1:
            if passing < 0:
                estimate = inputs.signature(case).sizes_of(case)[name] / (fault.excess or 1)
                index = max(min(bisect.bisect_left(values, estimate), failing - step), 0)
            else:
                index = min(passing + step, (passing + failing) // 2)
            if try_size(name, values[index]):
                failing = index
            else:
                passing = index
            step *= 3
    return case, fault


def cause_at_smallest_sizes(
    inputs: OpInputs,
    failures: Mapping[Case, Fault],
    judge: Callable[[Case], Outcome],
    seconds: float,
) -> Cause:
    """Return one `Cause` (one bug) for all of an op's huge cases that have one kind of fault.

    Its case has the smallest failing sizes, and its fault lists the source lines of all of them.
    """
    first = min(failures, key=lambda case: (inputs.elements(case), case.id))
    case, fault = _smallest_failing_sizes(inputs, first, failures[first], judge, seconds)
    places = [place for each in (fault, *failures.values()) for place in each.where or ()]
    by_line = {(place.file, place.line): place for place in reversed(places)}
    where = tuple(dict.fromkeys(by_line[place.file, place.line] for place in places))
    # `needs` lists what is unusual about the case, which the finding gives as its conditions. Half
    # precision is left out, since the cases use it only so that a GPU could hold them.
    needed = [need for need in needs(inputs, case) if need.topic is not Topic.HALF]
    return Cause(case, fault.replace(where=where), needed, dict(failures))
