"""Whether two timings of one case differ. docs/reference/regressions.md explains each threshold."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from ...model.faults import Status
from ...model.record import DISCREDITING, Evidence, Record
from .verdicts import TIME_CHANGED, CaseVerdict

MIN_CHANGE = math.log(1.03)  # a smaller change is never reported
_MIN_CHANGE_US = 0.5  # nor is a change of fewer microseconds than this
MIN_REMAINDER = math.log(1.025)  # a slowdown stays open while this much of it is left
MIN_SUSPECT = math.log(1.02)  # a change of this size is measured again, and the mean decides
_MIN_BEYOND_ATEN = math.log(1.025)  # a kernel must move this much more than aten did
_FALSE_ALARM_RATE = 0.01  # for a whole run, before the second measurement


class TimeChange(NamedTuple):
    """The change from a baseline to one measurement, less any change in the machine's speed.

    The first three fields are natural logarithms: `kernel` is 0.095 for a slowdown of 10%. `aten`
    is the change in aten's time on the same case, and `now_us` is the kernel's new time.
    """

    kernel: float
    aten: float
    standard_error: float  # of `kernel`
    now_us: float

    @property
    def aten_moved_too(self) -> bool:
        """Whether aten moved in the same direction, and about as far."""
        kernel = abs(self.kernel)
        aten = math.copysign(1, self.kernel) * self.aten
        return kernel / 2 <= aten <= 2 * kernel and kernel - aten < _MIN_BEYOND_ATEN

    def is_at_least(self, threshold: float) -> bool:
        """Return whether the kernel moved by `threshold`, and by half a microsecond too."""
        moved_us = abs(self.now_us * math.expm1(-self.kernel))
        return abs(self.kernel) >= threshold and moved_us >= _MIN_CHANGE_US


def is_timed(record: Record) -> bool:
    """Return whether the record holds a GPU time that can be trusted."""
    return (
        record.status == Status.PASS
        and record.evidence == Evidence.MEASURED
        and not any(flag in DISCREDITING for flag in record.flags)
        and 0 < (record.time_us or 0) < math.inf
    )


def time_us(record: Record) -> float:
    """Return the time of a record that `is_timed`."""
    assert record.time_us
    return record.time_us


def standard_error(record: Record) -> float:
    """Return the standard error of the log time: a quarter of its confidence interval's width."""
    low, high = record.time_low_us or 0, record.time_high_us or 0
    return math.log(high / low) / 4 if min(low, high) > 0 else 0.0


@functools.cache
def _critical_z(cases: int) -> float:
    """Return how many standard errors a change must exceed, by Bonferroni's correction."""
    return statistics.NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / max(cases, 1))


def nightly_scatter(noise_changes: Iterable[float]) -> float:
    """Return how far a case's log time usually moves between nightly runs, or 0 if too few tell.

    `noise_changes` are its changes from the baseline in the runs that found it neither slower nor
    faster. The largest move is dropped, since it may be a real change.
    """
    moves = sorted(abs(b - a) for a, b in itertools.pairwise(noise_changes))[:-1]
    return statistics.fmean(moves) if len(moves) > 3 else 0.0


def _judge_once(change: TimeChange, cases: int, scatter: float) -> tuple[CaseVerdict, str]:
    """Return the verdict on one measured change in time, and a reason if it is unsure.

    `cases` and `scatter` are as in `judge_change`.
    """
    if not change.is_at_least(MIN_CHANGE):
        return CaseVerdict.SAME, ""
    if abs(change.kernel) < _critical_z(cases) * change.standard_error:
        return CaseVerdict.UNSURE, "the samples scatter as much"
    if abs(change.kernel) < _critical_z(cases) * scatter:
        return CaseVerdict.UNSURE, "this case scatters as much from night to night"
    if change.aten_moved_too:
        aten_moved = f"aten moved too, by {math.expm1(change.aten):+.1%}"
        return CaseVerdict.UNSURE, f"{aten_moved}: it may be the machine"
    return CaseVerdict.SLOWER if change.kernel > 0 else CaseVerdict.FASTER, ""


def judge_change(
    first: TimeChange, second: TimeChange | None, cases: int, scatter: float
) -> tuple[CaseVerdict, str]:
    """Return the verdict on a change of time, and its reason.

    If both measurements move in one direction by `MIN_SUSPECT`, their mean is judged. Otherwise the
    first is, and a change that the second does not confirm is unsure.

    Parameters:
        first: The change by the first measurement.
        second: The change by a second measurement, if there was one.
        cases: How many cases the run timed. More cases give more chances of a false alarm.
        scatter: The case's `nightly_scatter`.
    """
    verdict, reason = _judge_once(first, cases, scatter)
    if second is None:
        return verdict, "measured once" if verdict in TIME_CHANGED else reason
    same_direction = first.kernel * second.kernel > 0
    if same_direction and first.is_at_least(MIN_SUSPECT) and second.is_at_least(MIN_SUSPECT):
        mean = TimeChange(*((a + b) / 2 for a, b in zip(first, second, strict=True)))
        # The baseline's error is in both measurements, so their mean scatters nearly as much.
        verdict, reason = _judge_once(mean, cases, 0.85 * scatter)
        return verdict, "measured twice" if verdict in TIME_CHANGED else reason
    if verdict in TIME_CHANGED:
        return CaseVerdict.UNSURE, f"{verdict} at first, but not when measured again"
    return verdict, reason
