"""The verdict on a run, and what keeps records from being a pass even if none of them fails."""

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from reports.groups import abbreviated_list
from reports.verdict import counted, exit_status

from ...model.faults import JUDGED, Status
from ...model.record import Record
from ...store.folder import Run
from .coverage import Gap, gaps_in
from .invariants import unchecked_promises

_MAX_GAP_LINES = 7


class RunVerdict(NamedTuple):
    """How a run ended."""

    exit_status: int
    doubts: list[str]  # the reasons why it cannot be a pass, even if no case fails
    gaps: list[Gap]  # the ops that had no value compared, at all or in some group of their cases


def judge_run(run: Run, records: Sequence[Record], fail_on: Collection[str]) -> RunVerdict:
    """Return a run's verdict. `fail_on` lists the classes of fault that make it fail."""
    gaps = gaps_in(records, run.settings)
    doubts = doubts_about(run, records, gaps=gaps)
    failing = sum(record.gates(fail_on) for record in records)
    return RunVerdict(exit_status(failing, doubts), doubts, gaps)


def is_complete(records: Sequence[Record], implementations: int) -> bool:
    """Return whether each of the run's `implementations` has a judged case, and none an error."""
    judged = {record.impl for record in records if record.status in JUDGED}
    return len(judged) == implementations and all(r.status != Status.ERROR for r in records)


def doubts_about(
    run: Run,
    records: Sequence[Record],
    damage: Iterable[str] = (),
    gaps: Sequence[Gap] | None = None,
) -> list[str]:
    """Return the reasons why `records` cannot be a pass, even if none of them fails.

    Parameters:
        run: The newest run that the records come from.
        damage: Why parts of the run's files could not be read.
        gaps: The result of `gaps_in` for the records, if the caller has it already.
    """
    doubts = [f"Run {run.id} is damaged: {description}" for description in damage]
    doubts += run.header.program.doubts if run.header.program else ()
    # An absent op has a reason only if the user asked for it.
    absent = [record for record in records if record.status == Status.NOT_PROVIDED]
    doubts += dict.fromkeys(record.reason for record in absent if record.reason)
    if errors := [record for record in records if record.status == Status.ERROR]:
        commonest, _ = collections.Counter(record.reason for record in errors).most_common(1)[0]
        share = f"{len(errors):,} of {counted(len(records) - len(absent), 'case')}"
        doubts.append(f"{share} ended in an error of the harness or a spec: {commonest}")
    elif records and not any(record.status in JUDGED for record in records):
        doubts.append("No case was judged")
    elif not run.complete:
        doubts.append(f"Run {run.id} did not finish")
    doubts += unchecked_promises(records)
    return doubts + gap_lines(gaps_in(records, run.settings) if gaps is None else gaps)


def gap_lines(gaps: Sequence[Gap]) -> list[str]:
    """Return a line for each gap (an op that lacks compared values), or fewer if there are many.

    The gaps that have the same advice then share a line.
    """
    if len(gaps) <= _MAX_GAP_LINES:
        return list(map(str, gaps))
    ops = collections.defaultdict(list)
    for gap in gaps:
        # `missed` has the groups of cases with no value compared, if other groups had some.
        ops[bool(gap.missed), gap.advice].append(gap.op)
    return [
        f"No value was compared {'in some groups of cases of' if in_part else 'for'} "
        f"{abbreviated_list(names)}. {advice}".rstrip(". ")
        for (in_part, advice), names in ops.items()
    ]
