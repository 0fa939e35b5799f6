"""What keeps stored records from being a pass, even if none of them fails."""

import collections
from collections.abc import Iterable, Sequence

from reports.groups import some_of
from reports.verdict import counted

from ...model.faults import JUDGED, Status
from ...model.record import Record, Seen
from ...store.folder import Run
from .coverage import Gap, gaps_in

_MOST_DOUBTS = 7


def is_complete(records: Sequence[Record], implementations: int) -> bool:
    judged = {record.impl for record in records if record.status in JUDGED}
    return len(judged) == implementations and all(
        record.status != Status.ERROR for record in records
    )


def doubts_about(run: Run, records: Sequence[Seen], damage: Iterable[str] = ()) -> list[str]:
    """Why `records`, of which `run` is the newest source, cannot be a pass."""
    doubts = [f"Run {run.id} is damaged: {each}" for each in damage]
    absent = [record for record in records if record["status"] == Status.NOT_PROVIDED]
    doubts += dict.fromkeys(record["reason"] for record in absent if record.get("reason"))
    if errors := [record for record in records if record["status"] == Status.ERROR]:
        reason = collections.Counter(r.get("reason", "") for r in errors).most_common(1)[0][0]
        share = f"{len(errors):,} of {counted(len(records) - len(absent), 'case')}"
        doubts.append(f"{share} ended in an error of the harness or a spec: {reason}")
    elif records and not any(record["status"] in JUDGED for record in records):
        doubts.append("No case was judged")
    elif not run.complete:
        doubts.append(f"Run {run.id} did not finish")
    return doubts + gap_lines(gaps_in(records, run.settings))


def gap_lines(gaps: Sequence[Gap]) -> list[str]:
    """Return a line for each gap or, if there are many, one for those that have the same advice."""
    if len(gaps) <= _MOST_DOUBTS:
        return list(map(str, gaps))
    ops = collections.defaultdict(list)
    for gap in gaps:
        ops[bool(gap.missed), gap.advice].append(gap.op)
    return [
        f"No value was compared {'in some groups of cases of' if in_part else 'for'} "
        f"{some_of(names)}. {advice}".rstrip(". ")
        for (in_part, advice), names in ops.items()
    ]
