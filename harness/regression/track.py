"""One case followed from run to run: its baseline, and its verdict on each."""

import collections
import math
from dataclasses import dataclass

from ..model.faults import FAULT, JUDGED, KINDS, PASS
from ..model.record import ACCURACY, MEASURED
from .times import FASTER, LEAST_CHANGE, SAME, SLOWER, UNSURE, Seen, compare_times, is_timed

NEWLY_FAILING, FIXED, ERROR_GROWN = "newly failing", "fixed", "error grown"
NEW, MISSING = "new", "missing"
VERDICTS = (NEWLY_FAILING, SLOWER, ERROR_GROWN, MISSING, UNSURE, FIXED, FASTER, NEW, SAME)

_BASELINE_RUNS = 3


@dataclass(frozen=True)
class Night:
    """A run, as one implementation's history sees it."""

    run: str
    started: str = ""
    commit: str = ""
    source_hash: str = ""
    versions: tuple[tuple[str, str], ...] = ()
    timed_cases: int = 1

    @property
    def label(self) -> str:
        return self.commit or f"run {self.run}"


@dataclass(frozen=True, slots=True)
class Verdict:
    verdict: str
    reason: str = ""
    before: float | None = None  # microseconds, or an error as a share of the bound
    now: float | None = None
    since: Night | None = None  # where it began
    last_good: Night | None = None


_UNCHANGED = Verdict(SAME)


def fault_classes(record: Seen, known_too: bool = True) -> set[str]:
    faults = [fault for fault in record.get("faults", ()) if known_too or not fault.get("known")]
    return {KINDS.get(fault["kind"], ("crash",))[0] for fault in faults}


def _detail(record: Seen) -> str:
    said = "; ".join(f"{fault['kind']}: {fault['came']}" for fault in record.get("faults", ()))
    return said if record["status"] == FAULT else f"known failure: {record.get('reason', said)}"


class Track:
    """The baseline moves only to a gain that is believed, or to a result that was accepted."""

    def __init__(self) -> None:
        self.classes: set[str] | None = None  # of the faults when it was last judged
        self._baseline: list[tuple[Seen, Night]] = []
        self._past_us: collections.deque[float] = collections.deque(maxlen=20)
        self._gains: list[tuple[Seen, Night]] = []
        self._quiet_aten_us: float | None = None
        self._passed: Night | None = None
        self._last_good: Night | None = None
        self._began: dict[str, tuple[Night, str]] = {}  # for each verdict that is standing

    def step(
        self,
        record: Seen,
        night: Night,
        again: Seen | None = None,
        before_again: Seen | None = None,
        accepted: bool = False,
        fault_began: Night | None = None,
    ) -> Verdict:
        """Judge a record of `JUDGED` status, and take it into the history.

        `fault_began` is since when other cases have shown its fault. A new case dates from then.
        """
        assert record["status"] in JUDGED
        earlier, self.classes = self.classes, fault_classes(record)
        if record["status"] != PASS:
            since, _ = self._begin(NEWLY_FAILING, (earlier is None and fault_began) or night)
            if earlier is None:
                return Verdict(NEW, _detail(record), since=since)
            if self._passed or self.classes - earlier:
                return Verdict(NEWLY_FAILING, _detail(record), None, None, since, self._passed)
            return Verdict(SAME, f"failed before too; {_detail(record)}", since=since)

        self._passed = night
        self._began.pop(NEWLY_FAILING, None)
        if record["measure"] == ACCURACY:
            verdict = self._error(record, night)
        else:
            verdict = self._time(record, night, again, before_again)
        if accepted and verdict.verdict in (SLOWER, ERROR_GROWN, UNSURE):
            self._restart([(record, night)] if "error_ratio" in record or is_timed(record) else [])
            return Verdict(SAME, f"{verdict.verdict}, and accepted", verdict.before, verdict.now)
        if earlier is None:
            return Verdict(NEW, now=verdict.now)
        return Verdict(FIXED) if earlier and verdict.verdict != SLOWER else verdict

    def _begin(self, verdict: str, night: Night, how: str = "") -> tuple[Night, str]:
        return self._began.setdefault(verdict, (night, how))

    def _restart(self, baseline: list[tuple[Seen, Night]]) -> None:
        self._baseline, self._gains, self._quiet_aten_us = baseline, [], None
        self._began.clear()
        self._last_good = baseline[-1][1] if baseline else None

    def _error(self, record: Seen, night: Night) -> Verdict:
        if "error_ratio" not in record:
            return _UNCHANGED
        before = self._baseline[0][0] if self._baseline else record
        old, new = before["error_ratio"], record["error_ratio"]
        # The absolute error too, since the share also grows when a scaled bound is taken back.
        absolute = record.get("max_abs_error", 1) > before.get("max_abs_error", 0)
        if new > 1.5 * old and new > old + 0.15 and absolute:
            since, _ = self._begin(ERROR_GROWN, night)
            return Verdict(ERROR_GROWN, "still within the bound", old, new, since, self._last_good)
        if self._began or not self._baseline:
            self._restart(self._baseline or [(record, night)])
        self._last_good = night
        return _UNCHANGED

    def _time(
        self, record: Seen, night: Night, again: Seen | None, before_again: Seen | None
    ) -> Verdict:
        if record["evidence"] != MEASURED:
            return Verdict(SAME, "right both times; only a card's times are compared")
        if not is_timed(record):
            return Verdict(UNSURE, f"the time is flagged {', '.join(record.get('flags', ()))}")
        now_us = record["time_us"]
        if not self._baseline:
            self._restart([(record, night)])
            self._past_us.append(now_us)
            return Verdict(NEW, now=now_us)
        ordered = sorted(self._baseline, key=lambda entry: entry[0]["time_us"])
        before = ordered[len(ordered) // 2][0]
        if before.get("method") != record.get("method"):
            self._restart([(record, night)])
            return Verdict(UNSURE, "the timing method has changed; this is the new baseline")
        if self._quiet_aten_us:  # aten itself may have changed for good since the baseline
            before = {**before, "aten_time_us": self._quiet_aten_us}
        pair = again and (before_again or before, again)
        verdict, reason = compare_times(
            before, record, night.timed_cases, pair or None, self._past_us
        )
        least_us = min(now_us, again["time_us"]) if again and is_timed(again) else now_us
        still_slow = math.log(least_us / before["time_us"]) >= LEAST_CHANGE
        if verdict == UNSURE and SLOWER in self._began and still_slow:
            verdict, reason = SLOWER, f"not seen to be fixed; {reason}"
        last_us = self._past_us[-1]
        self._past_us.append(now_us)
        if verdict == SLOWER:
            gradual = math.log(now_us / last_us) < LEAST_CHANGE
            since, how = self._begin(
                SLOWER, night, "; a drift over several runs" if gradual else ""
            )
            self._gains = []
            return Verdict(SLOWER, reason + how, before["time_us"], now_us, since, self._last_good)
        last_good = self._last_good if verdict == UNSURE else None
        result = Verdict(verdict, reason, before["time_us"], now_us, None, last_good)
        if verdict == FASTER:
            self._gains.append((record, night))
            edited = night.source_hash != (self._last_good or night).source_hash
            result = Verdict(FASTER, reason, before["time_us"], now_us, self._gains[0][1])
            # With no change of code to explain it, a gain may be luck: it must last.
            if edited or len(self._gains) == _BASELINE_RUNS:
                self._restart(self._gains)
        elif verdict == SAME:
            self._restart([*self._baseline, (record, night)][:_BASELINE_RUNS])
            self._quiet_aten_us = record.get("aten_time_us")
        if verdict != UNSURE:
            self._began.pop(SLOWER, None)
            self._last_good = night
        return result
