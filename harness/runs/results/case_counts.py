"""How much a run has covered, for the closing lines of both the command and pytest."""

import collections
from collections.abc import Callable, Iterable, Sequence

import msgspec

from reports.groups import abbreviated_list
from reports.verdict import counted

from ...model.case import Case
from ...model.faults import Status
from ...model.record import Measure, Record
from ...project.implementations import COMPILED_ATEN, EAGER_ATEN

_NO_VERDICT = (Status.NOT_CHECKED, Status.UNSUPPORTED, Status.ERROR)


class CaseCounts(msgspec.Struct, frozen=True):
    """How many cases a run compared, and the largest. This is `coverage` in the command's JSON."""

    compared: int  # cases in which a value was compared
    left: int  # cases that got no verdict, or that the run stopped before
    largest_elements: int  # of a compared case
    largest_case: str

    def __str__(self) -> str:
        counts = f"{counted(self.compared, 'case')} compared, {self.left:,} left"
        if not self.compared:
            return f"{counts}; no size was compared."
        largest = counted(self.largest_elements, "element")
        return f"{counts}; the largest size compared is {largest}, in {self.largest_case}."


def count_cases(
    records: Sequence[Record], elements_of: Callable[[Case], int], unreached: int = 0
) -> CaseCounts:
    """Count the cases that a run compared or left. It stopped before `unreached` of them."""
    records = [
        r for r in records if r.measure in (Measure.ACCURACY, Measure.LATENCY) and not r.invariant
    ]
    compared = [record.to_case() for record in records if record.compared_values]
    largest = max(compared, key=elements_of, default=None)
    return CaseCounts(
        compared=len(compared),
        left=unreached + sum(record.status in _NO_VERDICT for record in records),
        largest_elements=elements_of(largest) if largest else 0,
        largest_case=largest.id if largest else "",
    )


def total_case_counts(parts: Sequence[CaseCounts]) -> CaseCounts:
    """Return the total counts of several runs, with the largest case of any."""
    return msgspec.structs.replace(
        max(parts, key=lambda part: part.largest_elements),
        compared=sum(part.compared for part in parts),
        left=sum(part.left for part in parts),
    )


def ops_without_a_kernel(records: Sequence[Record]) -> list[tuple[str, str]]:
    """Return each implementation and op that left all the work to PyTorch, in forward cases."""
    # A record's `own_kernel` says whether its call ran a kernel other than PyTorch's.
    launched: dict[tuple[str, str], bool] = collections.defaultdict(bool)
    for record in records:
        if record.own_kernel is not None and record.compared_values and not record.is_gradient:
            launched[record.impl, record.op] |= record.own_kernel
    return [
        (impl, op)
        for (impl, op), has_kernel in launched.items()
        if not has_kernel and impl not in (EAGER_ATEN, COMPILED_ATEN)
    ]


def no_kernel_lines(without_a_kernel: Iterable[tuple[str, str]]) -> list[str]:
    """Return a warning for each implementation in the result of `ops_without_a_kernel`."""
    ops_by_impl = collections.defaultdict(list)
    for impl, op in without_a_kernel:
        ops_by_impl[impl].append(op)
    return [
        f"{impl} launches no kernel of its own for {abbreviated_list(ops, 12)}: "
        "PyTorch does all the work."
        for impl, ops in ops_by_impl.items()
    ]
