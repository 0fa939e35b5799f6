"""What stored records come to: which of them gate, and what keeps the rest from being a pass."""

import collections
from collections.abc import Collection, Iterable, Sequence

from reports.groups import some_of
from reports.verdict import counted

from ..model.faults import (
    BOTH_RAISE,
    EMPTY,
    ERROR,
    FAULT,
    JUDGED,
    KINDS,
    NOT_PROVIDED,
    UNSUPPORTED,
)
from ..model.record import ACCURACY, COMPILE, IMPORTED, Record, Seen, dtype_of
from ..store import Run

_MOST_DOUBTS = 7


def fault_classes(record: Seen, known_too: bool = True) -> set[str]:
    faults = [fault for fault in record.get("faults", ()) if known_too or not fault.get("known")]
    return {KINDS.get(fault["kind"], ("crash",))[0] for fault in faults}


def gates(record: Seen, fail_on: Collection[str]) -> bool:
    return record["status"] == FAULT and not fault_classes(record, False).isdisjoint(fail_on)


def is_complete(records: Sequence[Record], implementations: int) -> bool:
    judged = {record.impl for record in records if record.status in JUDGED}
    return len(judged) == implementations and all(record.status != ERROR for record in records)


def _compared_values(record: Seen) -> bool:
    return record["status"] in JUDGED and {BOTH_RAISE, EMPTY}.isdisjoint(record.get("flags", ()))


def _why_not_compared(record: Seen) -> str:
    flags, reason = record.get("flags", ()), record.get("reason", "")
    if EMPTY in flags:
        return "its results are empty"
    return reason or ("it refuses the call, as the reference does" if BOTH_RAISE in flags else "")


def nothing_compared(records: Sequence[Seen]) -> list[dict[str, str]]:
    """Each op of an implementation for which no value was compared, with the commonest reason.

    Cases that the implementation declares to be outside its range do not count, and nor do
    integers, for an op that takes none.
    """
    groups = collections.defaultdict(list)
    for record in records:
        declared = record["status"] in (NOT_PROVIDED, UNSUPPORTED, ERROR)
        if not declared and record["measure"] != COMPILE and record["evidence"] != IMPORTED:
            groups[record["impl"], record["op"]].append(record)
    found = []
    for (impl, op), group in groups.items():
        if any(map(_compared_values, group)):
            continue
        refused = {dtype_of(r) for r in group if BOTH_RAISE in r.get("flags", ())}
        group = [r for r in group if "float" in dtype_of(r) or dtype_of(r) not in refused]
        # A sweep may leave out what is too large for the device, and says so.
        if any(r["measure"] == ACCURACY or BOTH_RAISE in r.get("flags", ()) for r in group):
            reasons = collections.Counter(map(_why_not_compared, group))
            found.append({"impl": impl, "op": op, "reason": reasons.most_common(1)[0][0]})
    return found


def doubts_about(run: Run, records: Sequence[Seen], damage: Iterable[str] = ()) -> list[str]:
    """Why `records`, of which `run` is the newest source, cannot be a pass."""
    doubts = [f"Run {run.id} is damaged: {each}" for each in damage]
    if errors := [record for record in records if record["status"] == ERROR]:
        reason = collections.Counter(r.get("reason", "") for r in errors).most_common(1)[0][0]
        share = f"{len(errors):,} of {counted(len(records), 'case')}"
        doubts.append(f"{share} ended in an error of the harness or a spec: {reason}")
    elif records and not any(record["status"] in JUDGED for record in records):
        doubts.append("No case was judged")
    elif not run.complete:
        doubts.append(f"Run {run.id} did not finish")
    if len(idle := nothing_compared(records)) > _MOST_DOUBTS:
        return [*doubts, f"No value was compared for {some_of([entry['op'] for entry in idle])}"]
    return doubts + ["No value was compared for {op} of {impl}: {reason}".format(**e) for e in idle]
