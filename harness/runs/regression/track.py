"""One case followed from run to run: its baseline, and its verdict on each night.

The baseline moves only to a gain that is trusted, or to a result that the user has accepted. So a
regression is reported on every night until it is fixed, and a slow drift adds up until it shows.

A *night* is one run, and the *baseline* is the earlier time or error that it is compared with. A
change is *open* from the night on which it begins until it ends. A *confirmation* is a second
timing on the same night. *Changing shapes* is the timing of calls that each have a new shape.
"""

import dataclasses
import math

from ...model.faults import JUDGED, FaultClass, Status
from ...model.record import Evidence, Measure, Record
from . import changing
from .baseline import LASTING_NIGHTS, Baseline
from .machine import ImpliedLevel, Machine
from .memory import MemoryTrack
from .times import (
    MIN_CHANGE,
    MIN_REMAINDER,
    TimeChange,
    is_timed,
    judge_change,
    nightly_scatter,
    time_us,
)
from .verdicts import COSTLIER, TIME_CHANGED, Assessment, CaseVerdict, Night

# The verdicts that `harness accept` can clear. `COSTLIER` is "slower" and "more memory".
ACCEPTABLE = (*COSTLIER, CaseVerdict.ERROR_GROWN, CaseVerdict.UNSURE)
# An error has grown if its share of the bound is up by both this factor and this margin.
_ERROR_FACTOR, _ERROR_MARGIN = 1.5, 0.15
_UNCHANGED = Assessment(CaseVerdict.SAME)


def _describe_failure(record: Record) -> str:
    faults = "; ".join(f"{fault.kind}: {fault.actual}" for fault in record.faults)
    return faults if record.status == Status.FAULT else f"known failure: {record.reason or faults}"


class CaseTrack:
    """The history of one case's accuracy or latency. Call `step` with its record of each night."""

    def __init__(self, machine: Machine) -> None:
        # The classes of its faults when it was last judged, or None if it never was.
        self.fault_classes: set[FaultClass] | None = None
        self._machine = machine
        self._before_failure: Night | None = None  # the last night before its present failure
        self._last_tolerated: Night | None = None  # its last night, if its fault did not gate
        self._last_good: Night | None = None  # it passed, with no slowdown or grown error
        self._open_since: dict[CaseVerdict, Night] = {}  # for each verdict that still holds
        self._error_baseline: Record | None = None
        self._time_baselines: dict[str, Baseline] = {}  # for each timing method
        self._last_change = 0.0  # the log of its time over the baseline, when it was last timed
        self._is_drift = False  # the open slowdown built up over several nights
        self._faster_nights = 0  # in a row
        self._new_shapes_baseline: Record | None = None
        self._new_shapes_slowdown: Assessment | None = None
        self._new_shapes_last_good: Night | None = None
        self._memory = MemoryTrack()
        # Its last timing whose verdict was "same" or "new".
        self._last_unchanged: Record | None = None

    def implied_levels(self, record: Record) -> dict[str, ImpliedLevel]:
        """Return how slow the machine is, as the kernel's, aten's and a copy's time each imply.

        The result is empty if the record has no trusted time, or no baseline yet.
        """
        baseline = self._time_baselines.get(record.method)
        return baseline.implied_levels(record) if baseline and is_timed(record) else {}

    def step(
        self,
        record: Record,
        night: Night,
        confirmation: Record | None = None,
        base_confirmation: Record | None = None,
        accepted: bool = False,
        fault_began: Night | None = None,
        gates: bool = False,
    ) -> Assessment:
        """Assess a record that has a verdict, and add it to the history.

        Parameters:
            confirmation: The second timing of the case, if there was one.
            base_confirmation: With `--against`, the base's timing in those same rounds.
            accepted: The user has made this night the baseline, with `harness accept`.
            fault_began: The night since which other cases have shown the same fault. If this case
                is new, its failure is dated from that night.
            gates: The record has a fault that makes the run fail.
        """
        assert record.status in JUDGED
        # A case that passes may still have a fault of severity `info`, which is no failure.
        classes = set() if record.status == Status.PASS else record.fault_classes()
        earlier_classes, self.fault_classes = self.fault_classes, classes
        tolerated, self._last_tolerated = self._last_tolerated, None
        if record.status != Status.PASS:
            has_new_class = not classes <= (earlier_classes or set())
            if not gates:
                self._last_tolerated = night
            elif tolerated and has_new_class:  # a new bug in a case that had, say, a known failure
                self._open_since[CaseVerdict.NEWLY_FAILING], self._before_failure = night, tolerated
            began = fault_began if earlier_classes is None and fault_began else night
            since = self._open_since.setdefault(CaseVerdict.NEWLY_FAILING, began)
            failure = _describe_failure(record)
            if earlier_classes is None:
                return Assessment(CaseVerdict.NEW, failure, since=since)
            if self._before_failure or has_new_class:
                return Assessment(
                    CaseVerdict.NEWLY_FAILING, failure, since=since, last_good=self._before_failure
                )
            return Assessment(CaseVerdict.SAME, f"failed before too; {failure}", since=since)

        self._before_failure = night
        self._open_since.pop(CaseVerdict.NEWLY_FAILING, None)
        if record.measure == Measure.ACCURACY:
            result = self._assess_error(record, night)
        else:
            earlier = self._last_unchanged
            result = self._assess_time(record, night, confirmation, base_confirmation)
            self._update_changing_shapes(record, night)
            result = self._with_memory(result, record, confirmation, night)
            if result.verdict not in (CaseVerdict.SAME, CaseVerdict.NEW):
                result = dataclasses.replace(result, earlier=earlier)
            elif is_timed(record):
                self._last_unchanged = record
            if self._new_shapes_slowdown and result.verdict not in COSTLIER:
                result = self._new_shapes_slowdown
        if accepted and result.verdict in ACCEPTABLE:
            self._restart(record, night)
            self._new_shapes_baseline = (
                record if changing.has_changing_shape_times(record) else None
            )
            self._new_shapes_slowdown = None
            self._memory.restart(record, night)
            reason = f"{result.verdict}, and accepted"
            return Assessment(CaseVerdict.SAME, reason, result.before, result.now)
        if earlier_classes is None:
            return Assessment(CaseVerdict.NEW, now=result.now)
        if earlier_classes and result.verdict not in COSTLIER:
            return Assessment(CaseVerdict.FIXED)
        return result

    def _with_memory(
        self, of_time: Assessment, record: Record, confirmation: Record | None, night: Night
    ) -> Assessment:
        """Add any growth of the extra memory to the assessment of a time."""
        self._memory.step(record, confirmation, night)
        if not (growth := self._memory.growth):
            return of_time
        if of_time.verdict == CaseVerdict.SLOWER:
            return dataclasses.replace(of_time, extra_bytes=growth.extra_bytes)
        return dataclasses.replace(growth, before=of_time.before, now=of_time.now)

    def _restart(self, record: Record, night: Night) -> None:
        """Make the record the baseline of both time and error."""
        baseline = self._time_baselines.get(record.method) if is_timed(record) else None
        self._time_baselines = {}
        if baseline:
            baseline.restart(record)
            self._time_baselines[record.method] = baseline
            self._last_unchanged = record
        self._error_baseline = None if record.error_ratio is None else record
        self._open_since = {}
        self._last_change = 0.0
        self._faster_nights = 0
        self._last_good = night

    def _assess_error(self, record: Record, night: Night) -> Assessment:
        """Assess whether a passing case's error has grown markedly since its baseline."""
        if record.error_ratio is None:
            return _UNCHANGED
        baseline = self._error_baseline = self._error_baseline or record
        old, new = baseline.error_ratio or 0.0, record.error_ratio
        # The ratio also grows when a `bound-scale` is removed, so the absolute error must grow too.
        new_absolute = 1 if record.max_abs_error is None else record.max_abs_error
        has_grown = new > _ERROR_FACTOR * old and new > old + _ERROR_MARGIN
        if has_grown and new_absolute > (baseline.max_abs_error or 0):
            since = self._open_since.setdefault(CaseVerdict.ERROR_GROWN, night)
            reason = "still within the bound"
            return Assessment(CaseVerdict.ERROR_GROWN, reason, old, new, since, self._last_good)
        self._open_since.clear()
        self._last_good = night
        return _UNCHANGED

    def _update_changing_shapes(self, record: Record, night: Night) -> None:
        """Open or close a slowdown on changing shapes. A record without such times does neither."""
        if not changing.has_changing_shape_times(record):
            return
        self._new_shapes_baseline = self._new_shapes_baseline or record
        if reason := changing.describe_slowdown(self._new_shapes_baseline, record):
            since = self._new_shapes_slowdown.since if self._new_shapes_slowdown else night
            self._new_shapes_slowdown = Assessment(
                CaseVerdict.SLOWER,
                reason,
                since=since,
                last_good=self._new_shapes_last_good,
                on_changing_shapes=True,
            )
        else:
            self._new_shapes_slowdown, self._new_shapes_last_good = None, night

    def _assess_without_comparison(self, reason: str, now_us: float | None = None) -> Assessment:
        """Assess a night whose time cannot be compared. An open slowdown stays open."""
        if not (since := self._open_since.get(CaseVerdict.SLOWER)):
            return Assessment(CaseVerdict.UNSURE, reason)
        before_us = now_us / math.exp(self._last_change) if now_us else None
        reason = f"not seen to be fixed; {reason}"
        return Assessment(CaseVerdict.SLOWER, reason, before_us, now_us, since, self._last_good)

    def _assess_time(
        self,
        record: Record,
        night: Night,
        confirmation: Record | None,
        base_confirmation: Record | None,
    ) -> Assessment:
        """Assess a case's time against its baseline and any second timing; update the baseline.

        Each timing method (`record.method`) has a baseline of its own. An open slowdown stays open
        while `MIN_REMAINDER` of it is left, even if tonight's change alone would not be reported.
        """
        if record.evidence != Evidence.MEASURED:
            return Assessment(CaseVerdict.SAME, "right both times; only GPU times are compared")
        # It has no time, or one that cannot be trusted.
        if not is_timed(record):
            flags = ", ".join(record.flags)
            reason = f"the time is flagged {flags}" if flags else "it has no time"
            return self._assess_without_comparison(reason)
        was_slower = CaseVerdict.SLOWER in self._open_since
        if not (baseline := self._time_baselines.get(record.method)):
            slowdown = self._last_change if was_slower else 0.0
            self._time_baselines[record.method] = Baseline(record, self._machine, slowdown)
            if len(self._time_baselines) > 1:
                reason = "it is the first night of this timing method"
                return self._assess_without_comparison(reason, time_us(record))
            self._last_good = night
            return Assessment(CaseVerdict.NEW, now=record.time_us)

        # `first` and `second` are the changes that the two timings show. Their fields `kernel` and
        # `aten` are logs of a time over its baseline, with the machine's part taken out.
        first = baseline.change(record, self._machine)
        if confirmation is None:
            second = None
        elif not is_timed(confirmation):  # it confirms nothing
            second = first._replace(kernel=0.0)
        elif base_confirmation and is_timed(base_confirmation):
            second = Baseline(base_confirmation, Machine()).change(confirmation, Machine())
        else:
            second = baseline.change(confirmation, self._machine)
        # The scatter is how far this case's log time usually moves from night to night.
        scatter = nightly_scatter(baseline.noise_changes)
        verdict, reason = judge_change(first, second, night.timed_cases, scatter)
        slowdown_left = first._replace(kernel=max(0, (first.kernel + (second or first).kernel) / 2))
        if (
            was_slower
            and verdict != CaseVerdict.SLOWER
            and slowdown_left.is_at_least(MIN_REMAINDER)
        ):
            verdict = CaseVerdict.SLOWER
            reason = "; ".join(filter(None, ["not seen to be fixed", reason]))
        # A change that aten made too, in the same direction and about as far, may be the machine's.
        shared_with_aten = 0.0
        if first.aten_moved_too and verdict != CaseVerdict.SLOWER:
            shared_with_aten = min(first.kernel, first.aten, key=abs)
        baseline.update(record, self._machine, shared_with_aten, night.upgraded)
        if verdict == CaseVerdict.SAME:
            baseline.noise_changes.append(first.kernel)
        elif verdict == CaseVerdict.UNSURE:
            baseline.noise_changes.append(first.kernel - shared_with_aten)
        return self._apply_time_verdict(verdict, reason, first, record, night)

    def _apply_time_verdict(
        self, verdict: CaseVerdict, reason: str, change: TimeChange, record: Record, night: Night
    ) -> Assessment:
        """Open or close a change of time as the verdict says, and return the night's assessment.

        A faster time becomes the baseline if the source has changed, or once it has lasted.
        """
        times_us = (change.now_us / math.exp(change.kernel), change.now_us)
        is_small_step = change.kernel - self._last_change < MIN_CHANGE
        self._last_change = change.kernel
        self._faster_nights = self._faster_nights + 1 if verdict == CaseVerdict.FASTER else 0
        for ended in set(TIME_CHANGED) - {verdict}:
            self._open_since.pop(ended, None)
        if verdict == CaseVerdict.UNSURE:
            return Assessment(verdict, reason, *times_us, None, self._last_good)
        if verdict == CaseVerdict.SLOWER:
            if verdict not in self._open_since:
                self._open_since[verdict], self._is_drift = night, is_small_step
            if self._is_drift:
                reason += "; a drift over several runs"
            return Assessment(
                verdict, reason, *times_us, self._open_since[verdict], self._last_good
            )
        edited = night.source_hash != (self._last_good or night).source_hash
        self._last_good = night
        if verdict == CaseVerdict.SAME:
            self._time_baselines[record.method].add_unchanged_night(record)
            return Assessment(verdict, reason, *times_us)
        since = self._open_since.setdefault(verdict, night)
        # With no change of code to explain it, a gain may be luck: it must last.
        if edited or self._faster_nights == LASTING_NIGHTS:
            self._restart(record, night)
        return Assessment(verdict, reason, *times_us, since)
