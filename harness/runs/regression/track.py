"""One case followed from run to run: its baseline, and its verdict on each."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...model.faults import JUDGED, Status
from ...model.record import Evidence, Measure, Seen
from ..results.coverage import fault_classes
from . import changing
from .baseline import LASTING_NIGHTS, Baseline
from .machine import Machine, Reading
from .times import (
    FASTER,
    LEAST_CHANGE,
    LEAST_LEFT,
    SAME,
    SLOWER,
    UNSURE,
    Change,
    is_timed,
    judge_change,
    scatter_of,
)

NEWLY_FAILING, FIXED, ERROR_GROWN = "newly failing", "fixed", "error grown"
NEW, MISSING = "new", "missing"
VERDICTS = (NEWLY_FAILING, SLOWER, ERROR_GROWN, MISSING, UNSURE, FIXED, FASTER, NEW, SAME)


@dataclass(frozen=True)
class Night:
    """A run, as one implementation's history sees it."""

    run: str
    started: str = ""
    commit: str = ""  # short, and marked if the checkout had changes
    source_hash: str = ""
    versions: tuple[tuple[str, str], ...] = ()
    timed_cases: int = 1
    upgraded: bool = False  # a version differs from the night before's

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


class Judged(NamedTuple):
    record: Seen
    verdict: Verdict
    gates: bool


_UNCHANGED = Verdict(SAME)


def version_changes(before: Night | None, now: Night) -> str:
    old = dict(before.versions) if before else {}
    return ", ".join(f"{n} {old[n]} to {v}" for n, v in now.versions if old.get(n, v) != v)


def _detail(record: Seen) -> str:
    said = "; ".join(f"{fault['kind']}: {fault['came']}" for fault in record.get("faults", ()))
    return (
        said if record["status"] == Status.FAULT else f"known failure: {record.get('reason', said)}"
    )


class Track:
    """The baseline moves only to a gain that is believed, or to a result that was accepted."""

    def __init__(self, machine: Machine) -> None:
        self.classes: set[str] | None = None  # of the faults when it was last judged
        self._machine = machine
        self._first_error: Seen | None = None
        self._first_changing: Seen | None = None
        self._baselines: dict[str, Baseline] = {}  # for each timing method
        self._change = 0.0  # over the baseline, when it was last timed
        self._dearer: Verdict | None = None  # on changing shapes
        self._changing_good: Night | None = None
        self._gains = 0
        self._passed: Night | None = None
        self._last_good: Night | None = None
        self._began: dict[str, tuple[Night, str]] = {}  # for each verdict that is standing

    def readings(self, record: Seen) -> dict[str, Reading]:
        baseline = self._baselines.get(record.get("method", ""))
        return baseline.readings(record) if baseline and is_timed(record) else {}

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
        if record["status"] != Status.PASS:
            since, _ = self._begin(NEWLY_FAILING, (earlier is None and fault_began) or night)
            if earlier is None:
                return Verdict(NEW, _detail(record), since=since)
            if self._passed or self.classes - earlier:
                return Verdict(NEWLY_FAILING, _detail(record), None, None, since, self._passed)
            return Verdict(SAME, f"failed before too; {_detail(record)}", since=since)

        self._passed = night
        self._began.pop(NEWLY_FAILING, None)
        if record["measure"] == Measure.ACCURACY:
            verdict = self._error(record, night)
        else:
            verdict = self._changing(record, night, self._time(record, night, again, before_again))
        if accepted and verdict.verdict in (SLOWER, ERROR_GROWN, UNSURE):
            self._restart(record, night)
            self._first_changing = record if changing.has_figures(record) else None
            self._dearer = None
            return Verdict(SAME, f"{verdict.verdict}, and accepted", verdict.before, verdict.now)
        if earlier is None:
            return Verdict(NEW, now=verdict.now)
        return Verdict(FIXED) if earlier and verdict.verdict != SLOWER else verdict

    def _begin(self, verdict: str, night: Night, how: str = "") -> tuple[Night, str]:
        return self._began.setdefault(verdict, (night, how))

    def _restart(self, record: Seen, night: Night) -> None:
        method = record.get("method", "")
        kept = self._baselines.get(method) if is_timed(record) else None
        self._baselines = {method: kept} if kept else {}
        if kept:
            kept.restart(record)
        self._first_error = record if "error_ratio" in record else None
        self._began, self._change, self._gains, self._last_good = {}, 0.0, 0, night

    def _error(self, record: Seen, night: Night) -> Verdict:
        if "error_ratio" not in record:
            return _UNCHANGED
        before = self._first_error = self._first_error or record
        old, new = before["error_ratio"], record["error_ratio"]
        # The absolute error too, since the share also grows when a scaled bound is taken back.
        absolute = record.get("max_abs_error", 1) > before.get("max_abs_error", 0)
        if new > 1.5 * old and new > old + 0.15 and absolute:
            since, _ = self._begin(ERROR_GROWN, night)
            return Verdict(ERROR_GROWN, "still within the bound", old, new, since, self._last_good)
        self._began.clear()
        self._last_good = night
        return _UNCHANGED

    def _changing(self, record: Seen, night: Night, on_device: Verdict) -> Verdict:
        """A night without these figures fixes nothing."""
        if changing.has_figures(record):
            self._first_changing = self._first_changing or record
            if reason := changing.how_worse(self._first_changing, record):
                since = self._dearer.since if self._dearer else night
                self._dearer = Verdict(SLOWER, reason, None, None, since, self._changing_good)
            else:
                self._dearer, self._changing_good = None, night
        return self._dearer if self._dearer and on_device.verdict != SLOWER else on_device

    def _undecided(self, reason: str, now_us: float | None = None) -> Verdict:
        """A night that cannot tell fixes nothing."""
        if SLOWER not in self._began:
            return Verdict(UNSURE, reason)
        before_us, since = now_us and now_us / math.exp(self._change), self._began[SLOWER][0]
        reason = f"not seen to be fixed; {reason}"
        return Verdict(SLOWER, reason, before_us, now_us, since, self._last_good)

    def _time(
        self, record: Seen, night: Night, again: Seen | None, before_again: Seen | None
    ) -> Verdict:
        if record["evidence"] != Evidence.MEASURED:
            return Verdict(SAME, "right both times; only a card's times are compared")
        if not is_timed(record):
            flags = ", ".join(record.get("flags", ()))
            return self._undecided(f"the time is flagged {flags}" if flags else "it has no time")
        now_us, method = record["time_us"], record.get("method", "")
        if not (baseline := self._baselines.get(method)):
            slowdown = self._change if SLOWER in self._began else 0.0
            self._baselines[method] = Baseline(record, self._machine, slowdown)
            if len(self._baselines) > 1:
                return self._undecided("it is the first night of this timing method", now_us)
            self._last_good = night
            return Verdict(NEW, now=now_us)

        change = baseline.change(record, self._machine)
        if not again or not is_timed(again):
            second = change._replace(own=0.0) if again else None
        elif before_again and is_timed(before_again):
            second = Baseline(before_again, Machine()).change(again, Machine())
        else:
            second = baseline.change(again, self._machine)
        verdict, reason = judge_change(
            change, second, night.timed_cases, scatter_of(baseline.quiet)
        )
        left = change._replace(own=max(0, (change.own + (second or change).own) / 2))
        if verdict != SLOWER and SLOWER in self._began and left.is_at_least(LEAST_LEFT):
            verdict, reason = SLOWER, "; ".join(filter(None, ["not seen to be fixed", reason]))
        shared = min(change.own, change.aten, key=abs) if change.is_shared else 0.0
        baseline.note(record, self._machine, shared if verdict != SLOWER else 0, night.upgraded)
        if verdict in (SAME, UNSURE):
            baseline.quiet.append(change.own - (shared if verdict == UNSURE else 0))
        return self._conclude(verdict, reason, change, record, night)

    def _conclude(
        self, verdict: str, reason: str, change: Change, record: Seen, night: Night
    ) -> Verdict:
        figures = (change.now_us / math.exp(change.own), change.now_us)
        gradual, self._change = change.own - self._change < LEAST_CHANGE, change.own
        self._gains = self._gains + 1 if verdict == FASTER else 0
        for ended in {SLOWER, FASTER} - {verdict}:
            self._began.pop(ended, None)
        if verdict == UNSURE:
            return Verdict(UNSURE, reason, *figures, None, self._last_good)
        if verdict == SLOWER:
            since, how = self._begin(SLOWER, night, "; a drift over several runs" * gradual)
            return Verdict(SLOWER, reason + how, *figures, since, self._last_good)
        edited = night.source_hash != (self._last_good or night).source_hash
        self._last_good = night
        if verdict == SAME:
            self._baselines[record.get("method", "")].add_quiet_night(record)
            return Verdict(SAME, reason, *figures)
        since, _ = self._begin(FASTER, night)
        # With no change of code to explain it, a gain may be luck: it must last.
        if edited or self._gains == LASTING_NIGHTS:
            self._restart(record, night)
        return Verdict(FASTER, reason, *figures, since)
