"""Whether two timings of one case differ. docs/nightly.md gives the reasons for each figure."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from ...model.record import DISCREDITING, Evidence, Seen

SLOWER, FASTER, SAME, UNSURE = "slower", "faster", "same", "unsure"

LEAST_CHANGE = math.log(1.03)
LEAST_LEFT = math.log(1.025)  # of a slowdown that is not yet fixed
LEAST_SUSPECT = math.log(1.02)  # in one of two measurements, whose mean then decides
_LEAST_CHANGE_US = 0.5
_LEAST_BEYOND_ATEN = math.log(1.025)
_FALSE_ALARMS = 0.01  # for a whole run, before the second measurement


class Change(NamedTuple):
    """From a baseline to one measurement, as logarithms, with the machine's part taken out."""

    own: float
    aten: float
    standard_error: float
    now_us: float

    @property
    def is_shared(self) -> bool:
        """Whether aten moved alike."""
        own, aten = abs(self.own), math.copysign(1, self.own) * self.aten
        return own / 2 <= aten <= 2 * own and own - aten < _LEAST_BEYOND_ATEN

    def is_at_least(self, least: float) -> bool:
        moved_us = abs(self.now_us * math.expm1(-self.own))
        return abs(self.own) >= least and moved_us >= _LEAST_CHANGE_US


def is_timed(record: Seen) -> bool:
    """Whether it holds a card's time that can be believed."""
    believed = not any(flag in DISCREDITING for flag in record.get("flags", ()))
    passed = record["status"] == "pass" and record["evidence"] == Evidence.MEASURED
    return passed and believed and 0 < record.get("time_us", 0) < math.inf


def standard_error(record: Seen) -> float:
    low, high = record.get("time_low_us", 0), record.get("time_high_us", 0)
    return math.log(high / low) / 4 if min(low, high) > 0 else 0.0


@functools.cache
def _deviations(cases: int) -> float:
    """Bonferroni's correction for the number of cases."""
    return statistics.NormalDist().inv_cdf(1 - _FALSE_ALARMS / max(cases, 1))


def scatter_of(quiet: Iterable[float]) -> float:
    """The deviation from night to night, which neither a step nor a drift inflates."""
    moves = sorted(abs(b - a) for a, b in itertools.pairwise(quiet))[:-1]
    return statistics.fmean(moves) if len(moves) > 3 else 0.0


def _once(change: Change, cases: int, scatter: float) -> tuple[str, str]:
    if not change.is_at_least(LEAST_CHANGE):
        return SAME, ""
    if abs(change.own) < _deviations(cases) * change.standard_error:
        return UNSURE, "the samples scatter as much"
    if abs(change.own) < _deviations(cases) * scatter:
        return UNSURE, "this case scatters as much from night to night"
    if change.is_shared:
        return UNSURE, f"aten moved too, by {math.expm1(change.aten):+.1%}: it may be the machine"
    return SLOWER if change.own > 0 else FASTER, ""


def judge_change(
    change: Change, again: Change | None, cases: int, scatter: float
) -> tuple[str, str]:
    """The verdict and its reason. `again` is by a second measurement."""
    verdict, reason = _once(change, cases, scatter)
    if again is None:
        return verdict, "measured once" if verdict in (SLOWER, FASTER) else reason
    if change.own * again.own > 0 and all(c.is_at_least(LEAST_SUSPECT) for c in (change, again)):
        # The baseline's own error is in both, so the mean's is not much less than either's.
        means = ((a + b) / 2 for a, b in zip(change, again, strict=True))
        both, reason = _once(Change(*means), cases, 0.85 * scatter)
        return both, "measured twice" if both in (SLOWER, FASTER) else reason
    if verdict in (SLOWER, FASTER):
        return UNSURE, f"{verdict} at first, but not when measured again"
    return verdict, reason
