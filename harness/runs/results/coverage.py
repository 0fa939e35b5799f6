"""What a pass needs: for each op, values that were compared in each group of its cases.

The command, pytest, the reports and `compare` all ask here. A group that was missed makes the
verdict inconclusive, unless its cases could never be compared on this device, or the user has
accepted their failure.
"""

import collections
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from reports.groups import some_of

from ...model.case import ATEN, Case
from ...model.faults import JUDGED, KINDS, FaultClass, Flag, Kind, Obstacle, Status
from ...model.groups import Group, groups_of
from ...model.record import Evidence, Measure, Seen, dtype_of
from ...model.settings import Settings

# The obstacles that can make a verdict inconclusive, and how to get past each.
_ADVICE = {
    Obstacle.BUDGET: "Raise --budget, or give the op smaller sizes",
    Obstacle.HANGS: "Fix the hang, or raise --timeout",
    Obstacle.MEMORY: "Free some memory, or give the op smaller sizes",
    Obstacle.NOT_EMULATED: "Check it on a GPU",
    Obstacle.NO_SINGLE_ANSWER: "Give the op sizes, dtypes or values that have one right answer",
    Obstacle.HARNESS: "Simplify the reference, or leave those cases out of the op",
    Obstacle.NOT_RUN: "Run the baseline's cases there with `harness check --cases RUN`",
}
_NEEDS_A_GPU = (Obstacle.NO_GPU, Obstacle.TOO_MANY_PROGRAMS)
# With one of these faults, the call gave no result to compare.
_NO_RESULT = {Kind.WRONG_SHAPE, Kind.WRONG_EXCEPTION, Kind.NO_EXCEPTION} | {
    kind for kind, (category, _) in KINDS.items() if category == FaultClass.CRASH
}


@dataclass(frozen=True)
class Gap:
    """What keeps one op of one implementation from a pass."""

    impl: str
    op: str
    missed: tuple[str, ...]  # the groups; none if no value at all was compared
    reason: str  # the commonest among the cases that were left
    advice: str

    def __str__(self) -> str:
        groups = f" with {some_of(list(self.missed), 12)}" if self.missed else ""
        said = f"No value was compared for {self.op} of {self.impl}{groups}: {self.reason}"
        return ". ".join(filter(None, [said, self.advice]))


def fault_classes(record: Seen, known_too: bool = True) -> set[str]:
    faults = [fault for fault in record.get("faults", ()) if known_too or not fault.get("known")]
    return {KINDS.get(fault["kind"], (FaultClass.CRASH,))[0] for fault in faults}


def gates(record: Seen, fail_on: Collection[str]) -> bool:
    return record["status"] == Status.FAULT and not fault_classes(record, False).isdisjoint(fail_on)


def compared_values(record: Seen) -> bool:
    return (
        record["status"] in JUDGED
        and {Flag.BOTH_RAISE, Flag.EMPTY}.isdisjoint(record.get("flags", ()))
        and _NO_RESULT.isdisjoint(fault["kind"] for fault in record.get("faults", ()))
    )


def gaps_in(records: Sequence[Seen], settings: Settings) -> list[Gap]:
    """Return what the ops lack for a pass. An op with a fault that gates has its verdict."""
    by_op = collections.defaultdict(list)
    for record in records:
        counts = (
            record["status"] not in (Status.NOT_PROVIDED, Status.ERROR)
            and record["measure"] != Measure.COMPILE
        )
        if counts and record["evidence"] != Evidence.IMPORTED:
            by_op[record["impl"], record["op"]].append(record)
    gaps = []
    for (impl, op), own in by_op.items():
        if any(gates(record, settings.fail_on) for record in own):
            continue
        if any(
            compared_values(record) or record["status"] == Status.KNOWN_FAILURE for record in own
        ):
            missed = dict(_missed_groups(own))
            left = [record for each in missed.values() for record in each]
        else:
            missed, left = {}, _left_uncompared(own, settings)
        if left:
            reason, obstacle = collections.Counter(map(_why_left, left)).most_common(1)[0][0]
            advice = "Check it on a GPU" if obstacle in _NEEDS_A_GPU else _ADVICE.get(obstacle, "")
            gaps.append(Gap(impl, op, tuple(group.name for group in missed), reason, advice))
    return gaps


def _missed_groups(records: Sequence[Seen]) -> Iterator[tuple[Group, list[Seen]]]:
    """Yield each group that no compared case is in, with its cases that could have been."""
    checked = [record for record in records if record["measure"] == Measure.ACCURACY]
    if not any(record.get("obstacle") in _ADVICE for record in checked):
        return
    members = collections.defaultdict(list)
    cases = [Case.from_json(record["case"]) for record in checked]
    for record, groups in zip(checked, groups_of(cases), strict=True):
        for group in groups:
            members[group].append(record)
    for group, own in members.items():
        is_settled = any(compared_values(record) or _is_accepted(record) for record in own)
        if not is_settled and (left := [r for r in own if _could_be_compared(r, group)]):
            yield group, left


def _is_accepted(record: Seen) -> bool:
    """Return whether the user has let the case fail, or the function has no backward pass."""
    return (
        record["status"] in (Status.KNOWN_FAILURE, Status.FAULT)
        or record.get("obstacle") == Obstacle.NO_BACKWARD
    )


def _could_be_compared(record: Seen, group: Group) -> bool:
    obstacle = record.get("obstacle")
    # Special values, such as ties and NaN, may leave a result open by their nature. So may a case
    # of the catalogue, which is the same in every run and which the user cannot change.
    may_be_open = group.of_values or record["op"].startswith(ATEN)
    return obstacle in _ADVICE and not (may_be_open and obstacle == Obstacle.NO_SINGLE_ANSWER)


def _left_uncompared(records: Sequence[Seen], settings: Settings) -> list[Seen]:
    """Return the cases that should have compared a value, of an op in which none did."""
    if not (supported := [record for record in records if record["status"] != Status.UNSUPPORTED]):
        # The user's choice of cases, or a library's of dtypes, may rule a whole op out.
        chosen = settings.dtype or settings.own_cases or records[0]["op"].startswith(ATEN)
        return (
            []
            if chosen
            else [record for record in records if record["measure"] == Measure.ACCURACY]
        )
    # An op that takes no integers is right to refuse them.
    refused = {dtype_of(r) for r in supported if Flag.BOTH_RAISE in r.get("flags", ())}
    left = [r for r in supported if "float" in dtype_of(r) or dtype_of(r) not in refused]
    # A sweep may leave out what is too large for the device, and says so.
    only_left_out = all(
        r["measure"] != Measure.ACCURACY and r["status"] == Status.NOT_CHECKED for r in left
    )
    return [] if only_left_out else left


def _why_left(record: Seen) -> tuple[str, Obstacle]:
    flags, reason = record.get("flags", ()), record.get("reason", "")
    if Flag.EMPTY in flags:
        reason = "its results are empty"
    elif record["status"] == Status.FAULT:
        reason = f"it fails with {record['faults'][0]['kind']}, which is outside --fail-on"
    elif Flag.BOTH_RAISE in flags:
        reason = reason or "it refuses the call, as the reference does"
    return reason, record.get("obstacle", "")
