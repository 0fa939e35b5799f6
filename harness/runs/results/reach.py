"""How far a run has reached, as its closing lines say it, for the command and for pytest alike."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from reports.groups import some_of
from reports.verdict import counted

from ...model.case import GRADIENT, Case
from ...model.faults import Status
from ...model.record import Measure, Seen
from ...project.implementations import COMPILED_ATEN, OWN_ATEN
from .coverage import compared_values

Reach = dict[str, Any]  # `coverage` in the command's JSON


def reach_of(records: Sequence[Seen], elements_of: Callable[[Case], int]) -> Reach:
    """Return how many cases were compared and left, and the largest input that was compared."""
    records = [
        record for record in records if record["measure"] in (Measure.ACCURACY, Measure.LATENCY)
    ]
    compared = [Case.from_json(record["case"]) for record in records if compared_values(record)]
    largest = max(compared, key=elements_of, default=None)
    return {
        "compared": len(compared),
        "left": sum(
            record["status"] in (Status.NOT_CHECKED, Status.UNSUPPORTED, Status.ERROR)
            for record in records
        ),
        "largest_elements": elements_of(largest) if largest else 0,
        "largest_case": largest.id if largest else "",
    }


def merged_reach(parts: Sequence[Reach]) -> Reach:
    totals = {name: sum(part[name] for part in parts) for name in ("compared", "left")}
    return max(parts, key=lambda part: part["largest_elements"]) | totals


def reach_line(reach: Reach) -> str:
    said = f"{counted(reach['compared'], 'case')} compared, {reach['left']:,} left"
    if not reach["compared"]:
        return f"{said}; no size was compared."
    largest = counted(reach["largest_elements"], "element")
    return f"{said}; the largest size compared is {largest}, in {reach['largest_case']}."


def ops_without_a_kernel(records: Sequence[Seen]) -> list[dict[str, str]]:
    """Return each op whose function left all of its work to PyTorch, in every forward case."""
    launched = collections.defaultdict(set)
    for record in filter(compared_values, records):
        if "own_kernel" in record and record["case"].get("scenario") != GRADIENT:
            launched[record["impl"], record["op"]].add(record["own_kernel"])
    return [
        {"impl": impl, "op": op}
        for (impl, op), seen in launched.items()
        if True not in seen and impl not in (OWN_ATEN, COMPILED_ATEN)
    ]


def no_kernel_lines(entries: Sequence[dict[str, str]]) -> list[str]:
    ops = collections.defaultdict(list)
    for entry in entries:
        ops[entry["impl"]].append(entry["op"])
    return [
        f"{impl} launches no kernel of its own for {some_of(names, 12)}: PyTorch does all the work."
        for impl, names in ops.items()
    ]
