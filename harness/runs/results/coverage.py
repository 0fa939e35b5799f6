"""What a pass needs: for each op, values that were compared in each group of its cases.

The command, pytest, the reports and `compare` all ask here. A group that was missed makes the
verdict inconclusive, unless its cases could never be compared on this device, or the user has
accepted their failure.

A *group* is a class of cases, such as "float16", "strided inputs" or "K above 64". An *obstacle* is
what kept a case from being compared, such as the op's time budget.
"""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reports.groups import abbreviated_list

from ...model.case import ATEN
from ...model.faults import Flag, Obstacle, Status
from ...model.groups import Group, groups_of
from ...model.record import Evidence, Measure, Record
from ...model.settings import BUILT_IN_OPS, DEFAULT_IMPL, Settings

# The obstacles that can make a verdict inconclusive, and how to get past each.
_ADVICE = {
    Obstacle.BUDGET: "Raise --budget",
    Obstacle.HANGS: "Fix the hang, or raise --timeout",
    Obstacle.MEMORY: "Free some memory",
    Obstacle.NOT_EMULATED: "Check it on a GPU",
    Obstacle.NO_SINGLE_ANSWER: "Give the op sizes, dtypes or values that have one right answer",
    # The harness itself cannot judge the case, as when it cannot replay the reference.
    Obstacle.HARNESS: "Simplify the reference, or leave those cases out of the op",
    Obstacle.NOT_RUN: "Run the baseline's cases there with `harness check --cases RUN`",
}
_NEEDS_A_GPU = (Obstacle.NO_GPU, Obstacle.TOO_MANY_PROGRAMS)
_EASED_BY_SMALLER_SIZES = (Obstacle.BUDGET, Obstacle.MEMORY)
_EASED_BY_THE_SPEC = (Obstacle.NO_SINGLE_ANSWER, Obstacle.HARNESS)


@dataclass(frozen=True)
class Gap:
    """What keeps one op of one implementation from a pass."""

    impl: str
    op: str
    missed: tuple[str, ...]  # the groups; none if no value at all was compared
    reason: str  # the commonest among the cases that were not compared
    advice: str

    def __str__(self) -> str:
        groups = f" with {abbreviated_list(list(self.missed), 12)}" if self.missed else ""
        message = f"No value was compared for {self.op} of {self.impl}{groups}: {self.reason}"
        return f"{message}. {self.advice}" if self.advice else message


def gaps_in(records: Sequence[Record], settings: Settings) -> list[Gap]:
    """Return what each op lacks for a pass. An op that already fails the run is left out."""
    by_op = collections.defaultdict(list)
    for record in records:
        if (
            record.status not in (Status.NOT_PROVIDED, Status.ERROR)
            and record.measure != Measure.COMPILE
            and record.evidence != Evidence.IMPORTED
        ):
            by_op[record.impl, record.op].append(record)
    gaps = []
    for (impl, op), op_records in by_op.items():
        if any(record.gates(settings.fail_on) for record in op_records):
            continue
        if any(r.compared_values or r.status == Status.KNOWN_FAILURE for r in op_records):
            missed = dict(_missed_groups(op_records))
            uncompared = [record for members in missed.values() for record in members]
        else:
            missed, uncompared = {}, _should_have_compared(op_records, settings)
        if uncompared:
            causes = collections.Counter((_why_uncompared(r), r.obstacle) for r in uncompared)
            (reason, obstacle), _ = causes.most_common(1)[0]
            groups = tuple(group.name for group in missed)
            gaps.append(Gap(impl, op, groups, reason, _advice_for(obstacle, uncompared[0])))
    return gaps


def _advice_for(obstacle: Obstacle | None, record: Record) -> str:
    """Return what the user can do to get past an obstacle in this record's op, or ""."""
    if obstacle in _NEEDS_A_GPU:
        return "Check it on a GPU"
    if obstacle in _EASED_BY_THE_SPEC and not _has_users_spec(record):
        return "Choose other cases with --shape or --dtype"
    advice = _ADVICE.get(obstacle, "") if obstacle else ""
    if obstacle in _EASED_BY_SMALLER_SIZES and (settings := _settings_that_limit_sizes(record)):
        return f"{advice}, or limit the sizes with {settings}"
    return advice


def _settings_that_limit_sizes(record: Record) -> str:
    """Name the settings with which the user can limit the sizes of this record's op, if any.

    `sizes=` is an argument of the user's spec, and `supports` describes the user's implementation.
    """
    if _has_users_spec(record):
        return "`sizes=` or `supports`"
    return "" if record.impl == DEFAULT_IMPL else "`supports`"


def _has_users_spec(record: Record) -> bool:
    # A spec of the user's may take a built-in op's name. Its cases then have named sizes.
    is_built_in = record.op in BUILT_IN_OPS and not (record.case or {}).get("names")
    return not (is_built_in or record.op.startswith(ATEN))


def _missed_groups(records: Sequence[Record]) -> Iterator[tuple[Group, list[Record]]]:
    """Yield each group in which no value was compared, with the cases that the user could unblock.

    A group with no such case is not yielded, and so does not prevent a pass.
    """
    checked = [record for record in records if record.measure == Measure.ACCURACY]
    if not any(record.obstacle in _ADVICE for record in checked):
        return
    by_group = collections.defaultdict(list)
    cases = [record.to_case() for record in checked]
    for record, groups in zip(checked, groups_of(cases), strict=True):
        for group in groups:
            by_group[group].append(record)
    for group, members in by_group.items():
        if any(record.compared_values or _is_accepted(record) for record in members):
            continue
        smallest = min(members, key=lambda record: (record.to_case().numel, record.is_gradient))
        if smallest.obstacle is Obstacle.TOO_MANY_PROGRAMS:  # more time would not help the others
            continue
        if comparable := [record for record in members if _could_be_compared(record, group)]:
            yield group, comparable


def _is_accepted(record: Record) -> bool:
    """Return whether the user has let the case fail, or the function has no backward pass."""
    is_failure = record.status in (Status.KNOWN_FAILURE, Status.FAULT)
    return is_failure or record.obstacle == Obstacle.NO_BACKWARD


def _could_be_compared(record: Record, group: Group) -> bool:
    """Return whether the user could remove the obstacle that kept this case uncompared."""
    # A group of special values (`of_values`), such as ties or NaN, may by its nature have no single
    # right result. So may a case of an aten operator, which the user cannot change.
    may_have_no_single_answer = group.of_values or record.op.startswith(ATEN)
    if may_have_no_single_answer and record.obstacle == Obstacle.NO_SINGLE_ANSWER:
        return False
    return record.obstacle in _ADVICE


def _should_have_compared(records: Sequence[Record], settings: Settings) -> list[Record]:
    """Given an op's records, none of which compared a value, return those that should have."""
    supported = [record for record in records if record.status != Status.UNSUPPORTED]
    if not supported:
        # The user's choice of cases, or a library's of dtypes, may rule a whole op out.
        if settings.dtype or settings.has_users_cases or records[0].op.startswith(ATEN):
            return []
        return [record for record in records if record.measure == Measure.ACCURACY]
    # An op that takes no integers is right to refuse them. `BOTH_RAISE` marks a case that the
    # reference refuses too.
    refused_dtypes = {record.dtype for record in supported if Flag.BOTH_RAISE in record.flags}
    expected = [r for r in supported if "float" in r.dtype or r.dtype not in refused_dtypes]
    # A captured call has the argument "call". A program may use an operator only on empty tensors,
    # as in making a cache.
    if records[0].op.startswith(ATEN) and records[0].to_case().arg("call"):
        expected = [record for record in expected if Flag.EMPTY not in record.flags]
    # A benchmark may leave out what is too large for the device, and says so.
    if all(r.measure != Measure.ACCURACY and r.status == Status.NOT_CHECKED for r in expected):
        return []
    return expected


def _why_uncompared(record: Record) -> str:
    if Flag.EMPTY in record.flags:
        return "its results are empty"
    if record.status == Status.FAULT:
        return f"it fails with {record.faults[0].kind}, which is outside --fail-on"
    if Flag.BOTH_RAISE in record.flags and not record.reason:
        return "it refuses the call, as the reference does"
    return record.reason
