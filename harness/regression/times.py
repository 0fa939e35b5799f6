"""Whether two timings of one case differ. docs/nightly.md gives the reasons for each figure."""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ..model.record import DISCREDITING, MEASURED

SLOWER, FASTER, SAME, UNSURE = "slower", "faster", "same", "unsure"

LEAST_CHANGE = math.log(1.03)
_LEAST_CHANGE_US = 0.5
_LEAST_BEYOND_ATEN = math.log(1.025)
_FALSE_ALARMS = 0.01  # for a whole run, before the second measurement

Seen = Mapping[str, Any]  # a record, as it is stored


def is_timed(record: Seen) -> bool:
    """Whether it holds a card's time that can be believed."""
    believed = not any(flag in DISCREDITING for flag in record.get("flags", ()))
    passed = record["status"] == "pass" and record["evidence"] == MEASURED
    return passed and believed and record.get("time_us", 0) > 0


def _standard_error(record: Seen) -> float:
    low, high = record.get("time_low_us"), record.get("time_high_us")
    return math.log(high / low) / 4 if low and high else 0.0


@functools.cache
def _deviations(cases: int) -> float:
    """Bonferroni's correction for the number of cases."""
    return statistics.NormalDist().inv_cdf(1 - _FALSE_ALARMS / max(cases, 1))


def _scatter(times_us: Sequence[float]) -> float:
    """The deviation from night to night, which neither a step nor a drift inflates."""
    if len(times_us) < 6:
        return 0.0
    moves = [math.log(b / a) for a, b in zip(times_us, list(times_us)[1:], strict=False)]
    middle = statistics.median(moves)
    return 1.48 * statistics.median(abs(move - middle) for move in moves) / math.sqrt(2)


def _once(before: Seen, now: Seen, cases: int, past_us: Sequence[float]) -> tuple[str, str]:
    change = math.log(now["time_us"] / before["time_us"])
    if abs(change) < LEAST_CHANGE or abs(now["time_us"] - before["time_us"]) < _LEAST_CHANGE_US:
        return SAME, ""
    noise = math.hypot(_standard_error(before), _standard_error(now))
    if abs(change) < _deviations(cases) * noise:
        return UNSURE, "the samples scatter as much"
    if abs(change) < _deviations(cases) * _scatter(past_us):
        return UNSURE, "this case scatters as much from night to night"
    if before.get("aten_time_us") and now.get("aten_time_us"):
        control = math.log(now["aten_time_us"] / before["aten_time_us"])
        if math.copysign(1, change) * (change - control) < _LEAST_BEYOND_ATEN:
            return UNSURE, f"aten moved too, by {math.expm1(control):+.1%}: it may be the machine"
    return SLOWER if change > 0 else FASTER, ""


def compare_times(
    before: Seen,
    now: Seen,
    cases: int,
    again: tuple[Seen, Seen] | None = None,
    past_us: Sequence[float] = (),
) -> tuple[str, str]:
    """The verdict and its reason. `again` is the pair of a second measurement."""
    verdict, reason = _once(before, now, cases, past_us)
    if verdict not in (SLOWER, FASTER):
        return verdict, reason
    if again is None:
        return verdict, "measured once"
    if not all(map(is_timed, again)) or _once(*again, cases, past_us)[0] != verdict:
        return UNSURE, f"{verdict} at first, but not when measured again"
    return verdict, "measured twice"
