"""What a run's records say about each op's invariants.

An *invariant* is a property beyond the values of one call, such as determinism. It is *promised* if
the op's spec or the implementation declares that it holds.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ...model.case import (
    BATCH_INVARIANT,
    CUDA_GRAPH,
    DETERMINISTIC,
    ISOLATION,
    LARGE_SIZES,
    PROMISES,
    TRAINING,
)
from ...model.faults import Flag, Kind, Obstacle, Status
from ...model.record import Evidence, Record

INVARIANTS = (DETERMINISTIC, BATCH_INVARIANT, ISOLATION, CUDA_GRAPH, TRAINING, LARGE_SIZES)


class InvariantResult(msgspec.Struct, frozen=True):
    """Whether one invariant holds for one op. `holds` is None if that could not be checked."""

    impl: str
    op: str
    invariant: str
    holds: bool | None
    promised: bool
    detail: str
    evidence: Evidence


def _verdict(records: Sequence[Record]) -> tuple[bool | None, str]:
    """Return whether an invariant holds (None if it was not checked), and the grounds.

    It does not hold if any record fails, or has an overflow even where that is excused. A pass
    proves nothing if no offset of the case was seen to reach 2^31 (`BELOW_THE_LIMIT`). An invariant
    that nothing has broken still counts as unchecked if any of its cases needed a GPU.
    """
    for record in records:
        overflows = [fault for fault in record.faults if fault.kind is Kind.OFFSET_OVERFLOW]
        if faults := record.failures or overflows:
            return False, str(faults[0])
        if Flag.DOES_NOT_HOLD in record.flags:
            return False, record.reason
    if undecided := [record for record in records if record.obstacle is Obstacle.NO_GPU]:
        return None, undecided[0].reason
    passes = [r for r in records if r.status is Status.PASS and Flag.BELOW_THE_LIMIT not in r.flags]
    if not passes:
        return None, records[0].reason
    # Quote the first pass of each test, with and without another autotune config.
    one_of_each = {
        (record.invariant, record.to_case().config > 0): record for record in passes[::-1]
    }
    return True, "; ".join(record.reason for record in reversed(one_of_each.values()))


def invariant_results(records: Iterable[Record]) -> Iterator[InvariantResult]:
    """Yield whether each invariant holds, for each implementation and op that it applies to."""
    groups = collections.defaultdict(list)
    tested = (r for r in records if r.invariant)
    # An op with no batch dim has no rows to keep apart, so it is listed only if it promised to.
    applying = (
        r for r in tested if r.obstacle is not Obstacle.NO_BATCH or Flag.PROMISED in r.flags
    )
    for record in sorted(applying, key=lambda record: record.case_id):
        groups[record.impl, record.op, PROMISES.get(record.invariant, record.invariant)].append(
            record
        )
    for key in sorted(groups, key=lambda key: (key[:2], INVARIANTS.index(key[2]))):
        holds, detail = _verdict(members := groups[key])
        is_promised = any(Flag.PROMISED in record.flags for record in members)
        yield InvariantResult(*key, holds, is_promised, detail, members[0].evidence)


def unchecked_promises(records: Sequence[Record]) -> Iterator[str]:
    """Yield a sentence for each promise that was not checked, though this device could have."""
    promised = [record for record in records if Flag.PROMISED in record.flags]
    need_a_gpu = {
        (r.impl, r.op, PROMISES[r.invariant]) for r in promised if r.obstacle is Obstacle.NO_GPU
    }
    for result in invariant_results(promised):
        if result.holds is None and (result.impl, result.op, result.invariant) not in need_a_gpu:
            promise = f"{result.op} of {result.impl} promises {result.invariant}"
            yield f"{promise}, which was not checked: {result.detail}"
