"""What a run's records come to."""

import collections
from collections.abc import Mapping, Sequence

from ..model.faults import BOTH_RAISE, EMPTY, ERROR, JUDGED, NOT_PROVIDED, UNSUPPORTED
from ..model.record import ACCURACY, COMPILE, Record
from ..specs.spec import Spec
from .policy import Policy


def is_complete(records: Sequence[Record], implementations: int) -> bool:
    judged = {record.impl for record in records if record.status in JUDGED}
    return len(judged) == implementations and all(record.status != ERROR for record in records)


def nothing_compared(records: Sequence[Record], specs: Mapping[str, Spec]) -> list[dict[str, str]]:
    """Each op of an implementation for which no value was compared, with the commonest reason.

    Cases that the op or the implementation declares to be outside its range do not count.
    """
    groups = collections.defaultdict(list)
    for record in records:
        declared = record.status in (NOT_PROVIDED, UNSUPPORTED, ERROR) or record.measure == COMPILE
        if not declared and record.dtype in specs[record.op].calls.dtypes:
            groups[record.impl, record.op].append(record)
    found = []
    for (impl, op), group in groups.items():
        # A sweep may leave out what is too large for the device, and says so.
        checked = any(r.measure == ACCURACY or BOTH_RAISE in r.flags for r in group)
        if checked and not any(record.compared_values for record in group):
            reasons = collections.Counter(
                "its results are empty" if EMPTY in r.flags else r.reason for r in group
            )
            found.append({"impl": impl, "op": op, "reason": reasons.most_common(1)[0][0]})
    return found


def exit_status(
    records: Sequence[Record], complete: bool, policy: Policy, specs: Mapping[str, Spec]
) -> int:
    if any(policy.gates(r.op, r.dtype, fault.kind) for r in records for fault in r.faults):
        return 1
    return 0 if complete and not nothing_compared(records, specs) else 2
